-- Every copy of every event. The key holds only time and event_id, so copies collapse whatever else differs.
CREATE TABLE IF NOT EXISTS usage_raw
(
    event_id UUID CODEC(NONE),
    ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    provider LowCardinality(String) CODEC(ZSTD),
    model LowCardinality(String) CODEC(ZSTD),
    status LowCardinality(String) CODEC(ZSTD),
    schema_version UInt16,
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
    raw_usage String CODEC(ZSTD),
    estimated_input_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_output_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_system_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_tools_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_history_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_chunk_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_question_tokens Nullable(Int64) CODEC(T64, ZSTD),
    estimated_framing_tokens Nullable(Int64) CODEC(T64, ZSTD),
    prompt_profile String CODEC(ZSTD),
    billed_cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD),
    estimated_cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD),
    rate_card LowCardinality(String),
    price_basis LowCardinality(String) CODEC(ZSTD),
    pricing_revision UInt32,
    job_linked Bool,
    -- 1 on the last copy of a span whose call another event records. It outranks all copies, and FINAL then hides it.
    superseded UInt8,
    -- The copy that knows most wins: usage first, so that a replayed placeholder never erases real usage; then the
    -- newer price; then the copy with its submitter's tags or its prompt's segments.
    version UInt64 MATERIALIZED
        bitShiftLeft(toUInt64(multiIf(superseded, 4, usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != 'process_died')), 48)
        + bitShiftLeft(toUInt64(pricing_revision), 16) + 2 * job_linked + (prompt_profile != '') CODEC(ZSTD),
    INDEX by_trace trace_id TYPE bloom_filter(0.01) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(version, superseded)
PARTITION BY toYYYYMM(ts)
ORDER BY (ts, event_id)
-- A merge costs as much as an insert, and parts of different times are cheap to read, so twice as many merge at once.
-- Large granules spare each of the many empty columns some work.
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_level_for_wide_part = 1, auto_statistics_types = '',
    merge_selector_base = 10, index_granularity = 32768, merge_max_block_size = 32768;

CREATE OR REPLACE VIEW usage_events AS
SELECT * EXCEPT (job_linked, superseded) FROM usage_raw FINAL;

-- What each event adds to a total. Every aggregate and report sums these columns, so each is defined once.
CREATE OR REPLACE VIEW usage_measures AS
SELECT
    * EXCEPT (billed_input_tokens, billed_cache_read_tokens, billed_cache_write_tokens, billed_output_tokens,
        billed_reasoning_tokens, billed_cost_usd, estimated_input_tokens, estimated_output_tokens, estimated_cost_usd),
    toStartOfHour(ts) AS hour,
    part = 0 AS calls,
    part = 0 AND status = 'error' AS error_calls,
    part = 0 AND status = 'cancelled' AS cancelled_calls,
    part = 0 AND tenant = '' AS untagged_calls,
    CAST(position(price_basis, 'unpriced') > 0, 'UInt8') AS unpriced_calls,
    position(price_basis, ':') > 0 AND NOT unpriced_calls AND e.billed_cost_usd IS NOT NULL AS approximate_calls,
    usage_state = 'missing' AND e.billed_cost_usd IS NULL AND NOT startsWith(price_basis, 'no_charge') AS missing_usage_calls,
    CAST(usage_state = 'partial', 'UInt8') AS partial_usage_calls,
    ifNull(e.billed_input_tokens, 0) AS billed_input_tokens,
    ifNull(e.billed_cache_read_tokens, 0) AS billed_cache_read_tokens,
    ifNull(e.billed_cache_write_tokens, 0) AS billed_cache_write_tokens,
    ifNull(e.billed_output_tokens, 0) AS billed_output_tokens,
    ifNull(e.billed_reasoning_tokens, 0) AS billed_reasoning_tokens,
    ifNull(e.billed_cost_usd, 0) AS billed_cost_usd,
    ifNull(e.estimated_input_tokens, 0) AS estimated_input_tokens,
    ifNull(e.estimated_output_tokens, 0) AS estimated_output_tokens,
    ifNull(e.estimated_cost_usd, 0) AS estimated_cost_usd
FROM usage_events AS e;

-- A counter for each hour, bumped after every write to that hour. A seal is valid while the counter stands still.
CREATE TABLE IF NOT EXISTS hour_bumps
(
    hour DateTime('UTC'),
    bumps UInt64,
    bumped_at SimpleAggregateFunction(max, DateTime('UTC')) DEFAULT now()
)
ENGINE = SummingMergeTree(bumps)
ORDER BY hour
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE OR REPLACE VIEW hour_counters AS
SELECT hour, sum(bumps) AS counter, max(bumped_at) AS last_bump FROM hour_bumps GROUP BY hour;

-- `seal` is the hour's counter shifted left by 32, plus a random number that tells two seals of one counter apart.
-- A seal is one block: its rows and a header row, which sorts first so that finding the valid seals reads little.
-- Readers take the rows of an hour's highest seal only; merges keep those, and drop most of the others.
CREATE TABLE IF NOT EXISTS hourly_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    tenant LowCardinality(String),
    feature LowCardinality(String),
    step LowCardinality(String),
    category LowCardinality(String),
    provider LowCardinality(String),
    account LowCardinality(String),
    model LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    error_calls UInt64 CODEC(T64, LZ4),
    cancelled_calls UInt64 CODEC(T64, LZ4),
    untagged_calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    billed_cache_read_tokens Int64 CODEC(T64, LZ4),
    billed_cache_write_tokens Int64 CODEC(T64, LZ4),
    billed_output_tokens Int64 CODEC(T64, LZ4),
    billed_reasoning_tokens Int64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD),
    estimated_input_tokens Int64 CODEC(T64, LZ4),
    estimated_output_tokens Int64 CODEC(T64, LZ4),
    estimated_cost_usd Decimal(38, 12) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, tenant, feature, step, category, provider, account, model)
SETTINGS auto_statistics_types = '';

CREATE OR REPLACE VIEW hourly_live AS
SELECT hour, tenant, feature, step, category, provider, account, model,
    sum(m.calls) AS calls,
    sum(m.error_calls) AS error_calls,
    sum(m.cancelled_calls) AS cancelled_calls,
    sum(m.untagged_calls) AS untagged_calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.billed_input_tokens) AS billed_input_tokens,
    sum(m.billed_cache_read_tokens) AS billed_cache_read_tokens,
    sum(m.billed_cache_write_tokens) AS billed_cache_write_tokens,
    sum(m.billed_output_tokens) AS billed_output_tokens,
    sum(m.billed_reasoning_tokens) AS billed_reasoning_tokens,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_input_tokens) AS estimated_input_tokens,
    sum(m.estimated_output_tokens) AS estimated_output_tokens,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_measures AS m
GROUP BY hour, tenant, feature, step, category, provider, account, model;

CREATE OR REPLACE VIEW hourly_seals AS
SELECT hour, max(seal) AS latest FROM hourly_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_hourly AS
SELECT * EXCEPT (is_row, seal) FROM hourly_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT hour, latest FROM hourly_seals)
UNION ALL
SELECT * FROM hourly_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT hour FROM hourly_seals));

-- With many tenants an hour has nearly as many groups as events, so long periods are read from days. A day is sealed
-- like an hour. Its counter is the sum of its hours' counters, which only grow.
CREATE OR REPLACE VIEW day_counters AS
SELECT toStartOfDay(hour) AS day, sum(bumps) AS counter, max(bumped_at) AS last_bump FROM hour_bumps GROUP BY day;

CREATE TABLE IF NOT EXISTS daily_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    day DateTime('UTC') CODEC(ZSTD),
    tenant LowCardinality(String),
    feature LowCardinality(String),
    category LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    error_calls UInt64 CODEC(T64, LZ4),
    cancelled_calls UInt64 CODEC(T64, LZ4),
    untagged_calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    billed_cache_read_tokens Int64 CODEC(T64, LZ4),
    billed_cache_write_tokens Int64 CODEC(T64, LZ4),
    billed_output_tokens Int64 CODEC(T64, LZ4),
    billed_reasoning_tokens Int64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD),
    estimated_input_tokens Int64 CODEC(T64, LZ4),
    estimated_output_tokens Int64 CODEC(T64, LZ4),
    estimated_cost_usd Decimal(38, 12) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(day)
ORDER BY (is_row, day, tenant, feature, category)
SETTINGS auto_statistics_types = '';

CREATE OR REPLACE VIEW daily_live AS
SELECT toStartOfDay(hour) AS day, tenant, feature, category,
    sum(m.calls) AS calls,
    sum(m.error_calls) AS error_calls,
    sum(m.cancelled_calls) AS cancelled_calls,
    sum(m.untagged_calls) AS untagged_calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.billed_input_tokens) AS billed_input_tokens,
    sum(m.billed_cache_read_tokens) AS billed_cache_read_tokens,
    sum(m.billed_cache_write_tokens) AS billed_cache_write_tokens,
    sum(m.billed_output_tokens) AS billed_output_tokens,
    sum(m.billed_reasoning_tokens) AS billed_reasoning_tokens,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_input_tokens) AS estimated_input_tokens,
    sum(m.estimated_output_tokens) AS estimated_output_tokens,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_hourly AS m
GROUP BY day, tenant, feature, category;

CREATE OR REPLACE VIEW daily_seals AS
SELECT day, max(seal) AS latest FROM daily_sealed WHERE is_row = false GROUP BY day
HAVING (day, bitShiftRight(latest, 32)) IN (SELECT day, counter FROM day_counters);

CREATE OR REPLACE VIEW usage_daily AS
SELECT * EXCEPT (is_row, seal) FROM daily_sealed
WHERE is_row = true AND (day, seal) IN (SELECT day, latest FROM daily_seals)
UNION ALL
SELECT * FROM daily_live
WHERE day IN (SELECT day FROM day_counters WHERE day NOT IN (SELECT day FROM daily_seals));

-- The values that `usage_metrics` shows by name; the rest are `other`. A worker offers a value before it inserts the
-- value's first event, and the earliest offers win, so all workers and all seals agree.
CREATE TABLE IF NOT EXISTS metric_label_offers
(
    dimension LowCardinality(String),
    value String,
    position UInt32,
    offered_at DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = MergeTree
ORDER BY (dimension, value);

CREATE OR REPLACE VIEW metric_labels AS
SELECT dimension, value FROM metric_label_offers
GROUP BY dimension, value
ORDER BY min((offered_at, position)), value
LIMIT 100 BY dimension;

CREATE TABLE IF NOT EXISTS metrics_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    minute DateTime('UTC') CODEC(ZSTD),
    service LowCardinality(String),
    feature LowCardinality(String),
    category LowCardinality(String),
    provider LowCardinality(String),
    model LowCardinality(String),
    status LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    error_calls UInt64 CODEC(T64, LZ4),
    cancelled_calls UInt64 CODEC(T64, LZ4),
    untagged_calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    billed_cache_read_tokens Int64 CODEC(T64, LZ4),
    billed_cache_write_tokens Int64 CODEC(T64, LZ4),
    billed_output_tokens Int64 CODEC(T64, LZ4),
    billed_reasoning_tokens Int64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD),
    estimated_input_tokens Int64 CODEC(T64, LZ4),
    estimated_output_tokens Int64 CODEC(T64, LZ4),
    estimated_cost_usd Decimal(38, 12) CODEC(ZSTD),
    timed_calls UInt64 CODEC(T64, LZ4),
    latency_ms_sum UInt64 CODEC(T64, LZ4)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, minute, service, feature, category, provider, model, status)
SETTINGS auto_statistics_types = '';

CREATE OR REPLACE VIEW metrics_live AS
SELECT hour, toStartOfMinute(ts) AS minute,
    if(m.service IN (SELECT value FROM metric_labels WHERE dimension = 'service'), m.service, 'other') AS service,
    if(m.feature IN (SELECT value FROM metric_labels WHERE dimension = 'feature'), m.feature, 'other') AS feature,
    if(m.category IN (SELECT value FROM metric_labels WHERE dimension = 'category'), m.category, 'other') AS category,
    if(m.provider IN (SELECT value FROM metric_labels WHERE dimension = 'provider'), m.provider, 'other') AS provider,
    if(m.model IN (SELECT value FROM metric_labels WHERE dimension = 'model'), m.model, 'other') AS model,
    status,
    sum(m.calls) AS calls,
    sum(m.error_calls) AS error_calls,
    sum(m.cancelled_calls) AS cancelled_calls,
    sum(m.untagged_calls) AS untagged_calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.billed_input_tokens) AS billed_input_tokens,
    sum(m.billed_cache_read_tokens) AS billed_cache_read_tokens,
    sum(m.billed_cache_write_tokens) AS billed_cache_write_tokens,
    sum(m.billed_output_tokens) AS billed_output_tokens,
    sum(m.billed_reasoning_tokens) AS billed_reasoning_tokens,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_input_tokens) AS estimated_input_tokens,
    sum(m.estimated_output_tokens) AS estimated_output_tokens,
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    countIf(m.calls AND latency_ms IS NOT NULL) AS timed_calls,
    sumIf(toUInt64(round(ifNull(latency_ms, 0))), m.calls) AS latency_ms_sum
FROM usage_measures AS m
GROUP BY hour, minute, service, feature, category, provider, model, status;

CREATE OR REPLACE VIEW metrics_seals AS
SELECT hour, max(seal) AS latest FROM metrics_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_metrics AS
SELECT * EXCEPT (is_row, seal) FROM metrics_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT hour, latest FROM metrics_seals)
UNION ALL
SELECT * FROM metrics_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT hour FROM metrics_seals));

-- Records that could not be stored as events. `ts` is null when the record gives no believable time.
CREATE TABLE IF NOT EXISTS dead_letter_records
(
    id String,
    received_at DateTime64(3, 'UTC') DEFAULT now64(3),
    topic String,
    partition Int32,
    offset Int64,
    ts Nullable(DateTime64(6, 'UTC')),
    field String,
    reason String,
    payload Nullable(String) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree
ORDER BY id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Kept apart from the records, so that reading the topic again reopens nothing.
CREATE TABLE IF NOT EXISTS dead_letter_resolutions
(
    id String,
    action Enum8('replayed' = 1, 'discarded' = 2),
    actor String,
    at DateTime64(3, 'UTC') DEFAULT now64(3)
)
ENGINE = MergeTree
ORDER BY id;

CREATE OR REPLACE VIEW dead_letters AS
SELECT * FROM dead_letter_records FINAL WHERE id NOT IN (SELECT id FROM dead_letter_resolutions);

-- One table for each kind of notice, named `<kind>_notices`.
CREATE TABLE IF NOT EXISTS drop_notices
(event_id UUID, ts DateTime64(6, 'UTC'), until DateTime64(6, 'UTC'), count UInt64, reason String, service String)
ENGINE = ReplacingMergeTree(count)
ORDER BY event_id;

CREATE TABLE IF NOT EXISTS probe_notices
(event_id UUID, ts DateTime64(6, 'UTC'))
ENGINE = ReplacingMergeTree
ORDER BY event_id
TTL toDateTime(ts) + INTERVAL 7 DAY;

CREATE TABLE IF NOT EXISTS job_output_notices
(event_id UUID, ts DateTime64(6, 'UTC'), provider String, job_id String, output_id String)
ENGINE = ReplacingMergeTree
ORDER BY (provider, output_id);

CREATE TABLE IF NOT EXISTS outcome_notices
(event_id UUID, ts DateTime64(6, 'UTC'), trace_id String, correct Bool)
ENGINE = ReplacingMergeTree
ORDER BY (trace_id, ts, event_id);

-- Where to find the submissions and results of batches and background responses in `usage_raw`. A result can be
-- fetched many times with many times of its own; its earliest claim here fixes the one that is stored.
CREATE TABLE IF NOT EXISTS job_claims
(
    event_id UUID,
    ts DateTime64(6, 'UTC'),
    provider String,
    job_id String,
    job_role LowCardinality(String),
    claimed_at DateTime64(9, 'UTC') DEFAULT now64(9),
    INDEX by_job job_id TYPE bloom_filter(0.01) GRANULARITY 1
)
ENGINE = MergeTree
ORDER BY event_id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- An event of `minute` may record the same call as a span that began in the minute `started`.
CREATE TABLE IF NOT EXISTS span_minutes
(minute DateTime('UTC'), started DateTime('UTC'))
ENGINE = ReplacingMergeTree
ORDER BY (minute, started)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- All that Kafka held for a partition at `through` is stored. `latest` is a time, and the records that waited then.
CREATE TABLE IF NOT EXISTS worker_progress
(
    topic String,
    partition Int32,
    through SimpleAggregateFunction(max, Nullable(DateTime64(3, 'UTC'))),
    latest SimpleAggregateFunction(max, Tuple(DateTime64(3, 'UTC'), UInt64))
)
ENGINE = AggregatingMergeTree
ORDER BY (topic, partition);

-- Secrets are stored as SHA-256 hashes. A revoked token stays revoked.
CREATE TABLE IF NOT EXISTS api_tokens
(
    secret_hash String,
    name String,
    scope LowCardinality(String),
    tenant Nullable(String),
    created_by String,
    created_at DateTime64(3, 'UTC'),
    revoked UInt8
)
ENGINE = ReplacingMergeTree(revoked)
ORDER BY secret_hash;
