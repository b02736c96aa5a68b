-- A worker stores a report while it has a problem, when the problem ends, and when it stops.
CREATE TABLE IF NOT EXISTS worker_reports
(
    worker String,
    at DateTime64(6, 'UTC'),
    outages Array(String),
    failures Map(String, String),
    is_stuck Bool,
    is_stopped Bool
)
ENGINE = ReplacingMergeTree(at)
ORDER BY worker
TTL toDateTime(at) + INTERVAL 1 DAY;

-- Each console's running total of refused ingest requests. `token` is a token's name, never its secret.
CREATE TABLE IF NOT EXISTS ingest_refusals
(
    hour DateTime('UTC'),
    console_id UUID,
    route String,
    status UInt16,
    cause String,
    field String,
    token String,
    requests UInt64,
    last_at DateTime64(6, 'UTC')
)
ENGINE = ReplacingMergeTree(requests)
ORDER BY (hour, console_id, route, status, cause, field, token)
TTL hour + INTERVAL 30 DAY;

-- For the audit log. `revoked_at` is null in a row that an earlier release revoked.
ALTER TABLE api_tokens
    ADD COLUMN IF NOT EXISTS revoked_by String,
    ADD COLUMN IF NOT EXISTS revoked_at Nullable(DateTime64(3, 'UTC')),
    ADD COLUMN IF NOT EXISTS revocation_reason String;

ALTER TABLE dead_letter_resolutions ADD COLUMN IF NOT EXISTS reason String;
