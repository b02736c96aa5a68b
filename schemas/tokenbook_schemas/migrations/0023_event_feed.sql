-- The log behind `GET /v1/events?cursor=`. It stays empty until the feed is read. An entry adds a version of an event
-- (`sign` 1) or retracts it (`sign` -1). It counts only if `feed_batches` has its `number` and `batch_id`.
-- `is_erased` marks an entry whose identifiers were cleared after it was published.
CREATE TABLE IF NOT EXISTS feed_entries
(
    number UInt64 CODEC(ZSTD),
    batch_id String CODEC(ZSTD),
    sign Int8 CODEC(ZSTD),
    is_erased Bool CODEC(ZSTD),
    event_id UUID CODEC(NONE),
    ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    provider LowCardinality(String) CODEC(ZSTD),
    model LowCardinality(String) CODEC(ZSTD),
    status LowCardinality(String) CODEC(ZSTD),
    call_id String CODEC(ZSTD),
    attempt UInt16 CODEC(ZSTD),
    part UInt16,
    request_id String CODEC(ZSTD),
    response_id String CODEC(ZSTD),
    job_id String CODEC(ZSTD),
    job_role LowCardinality(String),
    from_span String CODEC(ZSTD),
    operation LowCardinality(String) CODEC(ZSTD),
    category LowCardinality(String) CODEC(ZSTD),
    requested_model LowCardinality(String) CODEC(ZSTD),
    service_tier LowCardinality(String) CODEC(ZSTD),
    speed LowCardinality(String),
    region LowCardinality(String) CODEC(ZSTD),
    effort LowCardinality(String) CODEC(ZSTD),
    streamed Bool CODEC(ZSTD),
    account LowCardinality(String) CODEC(ZSTD),
    usage_state LowCardinality(String) CODEC(ZSTD),
    http_status Nullable(UInt16) CODEC(ZSTD),
    error_type LowCardinality(String) CODEC(ZSTD),
    latency_ms Nullable(Float32) CODEC(ZSTD),
    ttft_ms Nullable(Float32) CODEC(ZSTD),
    tenant String CODEC(ZSTD),
    feature LowCardinality(String) CODEC(ZSTD),
    workflow LowCardinality(String) CODEC(ZSTD),
    step LowCardinality(String) CODEC(ZSTD),
    trace_id String CODEC(ZSTD),
    user_id String CODEC(ZSTD),
    prompt_version LowCardinality(String) CODEC(ZSTD),
    index_version LowCardinality(String) CODEC(ZSTD),
    service LowCardinality(String) CODEC(ZSTD),
    environment LowCardinality(String) CODEC(ZSTD),
    tags Map(String, String) CODEC(ZSTD),
    billed_input_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_cache_read_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_cache_write_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_output_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_reasoning_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_units Map(String, Float64) CODEC(ZSTD),
    reported_cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD),
    usage_flag LowCardinality(String),
    estimated_input_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_output_tokens Nullable(Int64) CODEC(T64, ZSTD),
    billed_cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD),
    estimated_cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD),
    price_context LowCardinality(String),
    price_basis LowCardinality(String) CODEC(ZSTD),
    event_revision UInt8 CODEC(ZSTD)
)
ENGINE = MergeTree
PARTITION BY intDiv(number, 100000)
ORDER BY (number, ts, event_id, sign)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_level_for_wide_part = 1, auto_statistics_types = '',
    index_granularity = 4096;

-- Commits a batch of entries, and indexes it: under `all`, under its own id, and under each tenant and hour that it
-- has entries for. A batch's rows are one block, with its number as the deduplication token, so of two writers that
-- race for a number the table keeps one. `entry_count` is that of the whole batch.
CREATE TABLE IF NOT EXISTS feed_batches
(
    index_name Enum8('all' = 1, 'id' = 2, 'tenant' = 3, 'hour' = 4),
    index_key String CODEC(ZSTD),
    number UInt64 CODEC(Delta, ZSTD),
    batch_id String CODEC(ZSTD),
    entry_count UInt64 CODEC(ZSTD),
    first_ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    last_ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD)
)
ENGINE = MergeTree
ORDER BY (index_name, index_key, number)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, auto_statistics_types = '', index_granularity = 1024,
    non_replicated_deduplication_window = 1000;

-- The write counter up to which each hour and minute is published. A row is written after its batch is committed, so
-- losing one only repeats a comparison.
CREATE TABLE IF NOT EXISTS feed_counters
(
    grain Enum8('hour' = 1, 'minute' = 2),
    start DateTime('UTC') CODEC(Delta, ZSTD),
    counter UInt64 CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(counter)
ORDER BY (grain, start)
SETTINGS auto_statistics_types = '';

-- A sender corrects an event by sending it with a higher `event_revision`, which outranks every other term.
-- Existing rows keep their versions.
ALTER TABLE usage_raw
    ADD COLUMN IF NOT EXISTS event_revision UInt8 CODEC(ZSTD) AFTER schema_version,
    MODIFY COLUMN version UInt64 MATERIALIZED
        bitShiftLeft(toUInt64(event_revision), 56)
        + bitShiftLeft(toUInt64(multiIf(superseded AND NOT is_resend, 4, usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != 'process_died')), 48)
        + bitShiftLeft(toUInt64(is_resend), 47) + bitShiftLeft(toUInt64(merge_version), 39)
        + bitShiftLeft(toUInt64(pricing_revision), 16) + bitShiftLeft(toUInt64(job_linked), 15)
        + bitShiftLeft(toUInt64(is_erased), 14) + 4 * length(retag_revisions) + had_prompt_profile CODEC(ZSTD);

CREATE OR REPLACE VIEW usage_events AS
SELECT * EXCEPT (job_linked, superseded, had_prompt_profile, is_resend, merge_version, observer, superseded_by_id,
    superseded_by_ts, match_rule, original_labels, retag_revisions, is_erased),
    tags['agent'] AS agent, tags['tool'] AS tool, tags['session_id'] AS session_id, tags['call_path'] AS call_path
FROM usage_raw FINAL;
