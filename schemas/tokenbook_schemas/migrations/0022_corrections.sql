-- The timeline of retags and erasures, and their audit trail. Revisions are claimed like those of `rate_timeline`.
-- A condition on an identifier is matched by its HMAC under `hash_key`, which is the same in every row. An erasure
-- has the user's id only in `condition_hashes`. `other_tenants` are the other names under which that user is stored.
CREATE TABLE IF NOT EXISTS corrections
(
    revision UInt32,
    kind LowCardinality(String),
    start DateTime64(6, 'UTC'),
    end DateTime64(6, 'UTC'),
    conditions Map(String, String),
    condition_hashes Map(String, String),
    labels Map(String, String),
    other_tenants Array(String),
    hash_key String,
    actor String,
    reason String,
    recorded_at DateTime64(6, 'UTC'),
    event_count UInt64,
    cost_usd Decimal(38, 12),
    change_usd Decimal(38, 12),
    claim String
)
ENGINE = MergeTree
ORDER BY revision
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, non_replicated_deduplication_window = 1000;

-- A correction is finished when `through` is its `end`. It did not reach the events before `expired_before`.
-- An erasure's last run began at `started_at`, and its last complete run at `checked_at`. It runs again once a later
-- `recheck_at` has passed.
CREATE TABLE IF NOT EXISTS correction_progress
(
    revision UInt32,
    through SimpleAggregateFunction(max, DateTime64(6, 'UTC')),
    expired_before SimpleAggregateFunction(max, DateTime64(6, 'UTC')),
    recheck_at SimpleAggregateFunction(max, DateTime64(6, 'UTC')),
    started_at SimpleAggregateFunction(max, DateTime64(6, 'UTC')),
    checked_at SimpleAggregateFunction(max, DateTime64(6, 'UTC'))
)
ENGINE = AggregatingMergeTree
ORDER BY revision
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW unfinished_corrections AS
SELECT revision, kind, start, end FROM corrections
WHERE (revision, end) NOT IN (SELECT revision, through FROM correction_progress);

-- The spend that a retag moved between tenants or accounts. The rows count once `corrections` has their `claim`.
CREATE TABLE IF NOT EXISTS retag_movements
(
    claim String,
    day Date,
    provider LowCardinality(String),
    old_tenant String,
    new_tenant String,
    old_account LowCardinality(String),
    new_account LowCardinality(String),
    volume Int64,
    old_cost_usd Decimal(38, 12),
    new_cost_usd Decimal(38, 12)
)
ENGINE = MergeTree
ORDER BY (day, claim)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- A retagged row lists its retags, and has its labels as they were sent in `original_labels`, as JSON. Each correction
-- raises the version, so a replay cannot undo it. A link to a job can end a retag's match, so it outranks both terms.
-- Existing rows keep their versions.
ALTER TABLE usage_raw
    ADD COLUMN IF NOT EXISTS original_labels String CODEC(ZSTD),
    ADD COLUMN IF NOT EXISTS retag_revisions Array(UInt32) CODEC(ZSTD),
    ADD COLUMN IF NOT EXISTS is_erased Bool CODEC(ZSTD),
    MODIFY COLUMN version UInt64 MATERIALIZED
        bitShiftLeft(toUInt64(multiIf(superseded AND NOT is_resend, 4, usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != 'process_died')), 48)
        + bitShiftLeft(toUInt64(is_resend), 47) + bitShiftLeft(toUInt64(merge_version), 39)
        + bitShiftLeft(toUInt64(pricing_revision), 16) + bitShiftLeft(toUInt64(job_linked), 15)
        + bitShiftLeft(toUInt64(is_erased), 14) + 4 * length(retag_revisions) + had_prompt_profile CODEC(ZSTD);
