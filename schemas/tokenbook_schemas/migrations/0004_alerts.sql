-- Every change of every alert. A worker writes one revision as one block, under a lock and only on top of the revision
-- that it decided from. Should two ever write the same revision, their ids are equal and collapse.
CREATE TABLE IF NOT EXISTS alert_changes
(
    id String,
    alert_id String,
    revision UInt64,
    at DateTime64(3, 'UTC'),
    rule String,
    state LowCardinality(String),
    severity LowCardinality(String),
    summary String,
    channels Array(String),
    body String CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree
ORDER BY (revision, alert_id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW alert_history AS
SELECT * FROM alert_changes FINAL;

CREATE OR REPLACE VIEW active_alerts AS
SELECT * FROM alert_history WHERE (revision, alert_id) IN
    (SELECT max(revision), alert_id FROM alert_changes GROUP BY alert_id HAVING argMax(state, revision) != 'resolved');

CREATE TABLE IF NOT EXISTS alert_attempts
(
    id String,
    channel String,
    at DateTime64(3, 'UTC') DEFAULT now64(3),
    outcome Enum8('pending' = 1, 'failed' = 2, 'sent' = 3),
    detail String,
    wait_s UInt32
)
ENGINE = MergeTree
ORDER BY (channel, id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- What each change owes each channel. It follows from the change, so no crash can store one without the other.
CREATE OR REPLACE VIEW alert_deliveries AS
SELECT c.id AS id, c.channel AS channel, c.alert_id AS alert_id, c.revision AS revision, c.at AS at,
    multiIf(a.best = 3, 'sent', a.best = 2 OR c.at < now() - INTERVAL 3 DAY, 'failed', 'pending') AS status,
    a.attempts AS attempts, a.last_detail AS detail, a.next_at AS next_attempt_at
FROM (SELECT id, arrayJoin(channels) AS channel, alert_id, revision, at FROM alert_history) AS c
LEFT JOIN
(
    SELECT id, channel, max(toInt8(outcome)) AS best, count() AS attempts, argMax(detail, at) AS last_detail,
        max(at + toIntervalSecond(wait_s)) AS next_at
    FROM alert_attempts GROUP BY id, channel
) AS a ON c.id = a.id AND c.channel = a.channel;

CREATE TABLE IF NOT EXISTS alert_locks
(name String, holder UUID, until DateTime64(3, 'UTC'), released UInt8)
ENGINE = ReplacingMergeTree(released)
ORDER BY (name, holder)
TTL toDateTime(until) + INTERVAL 1 HOUR;

-- Each set of rules that has run, as JSON. It names environment variables, and holds none of their values.
CREATE TABLE IF NOT EXISTS alert_rule_sets
(at DateTime64(6, 'UTC') DEFAULT now64(6), digest String, body String CODEC(ZSTD))
ENGINE = MergeTree
ORDER BY at;

CREATE TABLE IF NOT EXISTS alert_rounds
(at DateTime64(6, 'UTC') DEFAULT now64(6), problems Array(String))
ENGINE = ReplacingMergeTree(at)
ORDER BY tuple();

-- The pairs that `/metrics` shows by name. The earliest offers win, so all consoles agree, and for good.
CREATE TABLE IF NOT EXISTS metric_pair_offers
(provider String, model String, position UInt32, offered_at DateTime64(9, 'UTC') DEFAULT now64(9))
ENGINE = MergeTree
ORDER BY (provider, model);
