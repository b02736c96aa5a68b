-- Finds the events that different observers recorded with one response id or request id. A row lists the ids of one
-- batch and minute. As in `event_times`, each `writer` inserts its rows in the order of `sequence`.
CREATE TABLE IF NOT EXISTS call_ids
(
    minute DateTime('UTC'),
    writer UInt64,
    sequence UInt64,
    id_hashes Array(UInt64) CODEC(NONE),
    timestamps Array(DateTime64(6, 'UTC')) CODEC(NONE),
    observer_hashes Array(UInt32),
    stored_on Date DEFAULT toDate(now(), 'UTC')
)
ENGINE = MergeTree
PARTITION BY stored_on
ORDER BY (minute, writer, sequence)
TTL stored_on + INTERVAL 8 DAY
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, ttl_only_drop_parts = 1, auto_statistics_types = '',
    merge_selector_base = 10, index_granularity = 256, index_granularity_bytes = 1048576;

-- `merge_version` counts the rewrites of a row by deduplication. It outranks the pricing revision, so that neither a
-- replay nor a concurrent re-pricing restores the original labels. `observer` identifies the row's sender once those
-- labels have changed. A superseded row names the row that counts instead, and the rule that matched them.
-- The versions of existing rows are unchanged.
ALTER TABLE usage_raw
    ADD COLUMN IF NOT EXISTS merge_version UInt8 CODEC(ZSTD),
    ADD COLUMN IF NOT EXISTS observer LowCardinality(String) CODEC(ZSTD),
    ADD COLUMN IF NOT EXISTS superseded_by_id String CODEC(ZSTD),
    ADD COLUMN IF NOT EXISTS superseded_by_ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    ADD COLUMN IF NOT EXISTS match_rule LowCardinality(String) CODEC(ZSTD),
    MODIFY COLUMN version UInt64 MATERIALIZED
        bitShiftLeft(toUInt64(multiIf(superseded AND NOT is_resend, 4, usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != 'process_died')), 48)
        + bitShiftLeft(toUInt64(is_resend), 47) + bitShiftLeft(toUInt64(merge_version), 39)
        + bitShiftLeft(toUInt64(pricing_revision), 16) + 2 * job_linked + had_prompt_profile CODEC(ZSTD);

CREATE OR REPLACE VIEW usage_events AS
SELECT * EXCEPT (job_linked, superseded, had_prompt_profile, is_resend, merge_version, observer, superseded_by_id,
    superseded_by_ts, match_rule)
FROM usage_raw FINAL;
