-- `hourly_sealed` without the tenant. With many tenants it has a thousandth of the rows.
CREATE TABLE IF NOT EXISTS model_hours_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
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
    estimated_cost_usd Decimal(38, 12) CODEC(ZSTD),
    refused_calls UInt64 CODEC(T64, LZ4)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, feature, step, category, provider, account, model)
SETTINGS auto_statistics_types = '';

CREATE OR REPLACE VIEW model_hours_live AS
SELECT hour, feature, step, category, provider, account, model,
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
    sum(m.refused_calls) AS refused_calls
FROM hourly_ungrouped AS m
GROUP BY hour, feature, step, category, provider, account, model;

CREATE OR REPLACE VIEW model_hours_seals AS
SELECT hour, max(seal) AS latest FROM model_hours_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_model_hours AS
WITH (SELECT groupArray((hour, latest)) FROM model_hours_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM model_hours_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM model_hours_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));

-- Reports read the hours and days of users too, so these have every measure, and the events without a user. Their
-- earlier seals lack both, and the worker seals those periods again from the raw rows.
-- `categories` joins a row's categories with the byte 0xFF, which no UTF-8 text contains. A row for each category would
-- double the rows of a RAG service, and an array is several times slower to aggregate.
DROP TABLE IF EXISTS user_hours_sealed;

CREATE TABLE IF NOT EXISTS user_hours_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    tenant String,
    feature LowCardinality(String),
    user_id String,
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    unestimated_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    estimated_cost_usd Decimal(38, 12),
    error_calls UInt64 CODEC(T64, LZ4),
    cancelled_calls UInt64 CODEC(T64, LZ4),
    untagged_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    billed_cache_read_tokens Int64 CODEC(T64, LZ4),
    billed_cache_write_tokens Int64 CODEC(T64, LZ4),
    billed_output_tokens Int64 CODEC(T64, LZ4),
    billed_reasoning_tokens Int64 CODEC(T64, LZ4),
    estimated_input_tokens Int64 CODEC(T64, LZ4),
    estimated_output_tokens Int64 CODEC(T64, LZ4),
    refused_calls UInt64 CODEC(T64, LZ4),
    event_count UInt64 CODEC(T64, LZ4),
    categories LowCardinality(String)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, tenant, user_id, feature)
SETTINGS auto_statistics_types = '';

DROP TABLE IF EXISTS user_days_sealed;

CREATE TABLE IF NOT EXISTS user_days_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    day DateTime('UTC') CODEC(ZSTD),
    tenant String,
    feature LowCardinality(String),
    user_id String,
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    unestimated_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    estimated_cost_usd Decimal(38, 12),
    error_calls UInt64 CODEC(T64, LZ4),
    cancelled_calls UInt64 CODEC(T64, LZ4),
    untagged_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    billed_cache_read_tokens Int64 CODEC(T64, LZ4),
    billed_cache_write_tokens Int64 CODEC(T64, LZ4),
    billed_output_tokens Int64 CODEC(T64, LZ4),
    billed_reasoning_tokens Int64 CODEC(T64, LZ4),
    estimated_input_tokens Int64 CODEC(T64, LZ4),
    estimated_output_tokens Int64 CODEC(T64, LZ4),
    refused_calls UInt64 CODEC(T64, LZ4),
    event_count UInt64 CODEC(T64, LZ4),
    categories LowCardinality(String)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(day)
ORDER BY (is_row, day, tenant, user_id, feature)
SETTINGS auto_statistics_types = '';

CREATE OR REPLACE VIEW user_hours_live AS
SELECT hour, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    countIf(m.missing_usage_calls AND m.estimated_cost_usd = 0) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.error_calls) AS error_calls,
    sum(m.cancelled_calls) AS cancelled_calls,
    sum(m.untagged_calls) AS untagged_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.billed_input_tokens) AS billed_input_tokens,
    sum(m.billed_cache_read_tokens) AS billed_cache_read_tokens,
    sum(m.billed_cache_write_tokens) AS billed_cache_write_tokens,
    sum(m.billed_output_tokens) AS billed_output_tokens,
    sum(m.billed_reasoning_tokens) AS billed_reasoning_tokens,
    sum(m.estimated_input_tokens) AS estimated_input_tokens,
    sum(m.estimated_output_tokens) AS estimated_output_tokens,
    sum(m.refused_calls) AS refused_calls,
    count() AS event_count,
    arrayStringConcat(arraySort(groupUniqArray(category)), char(255)) AS categories
FROM usage_measures AS m
GROUP BY hour, tenant, feature, user_id;

CREATE OR REPLACE VIEW usage_user_hours AS
WITH (SELECT groupArray((hour, latest)) FROM user_hours_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM user_hours_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM user_hours_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));

DROP VIEW IF EXISTS user_hours_merged;

CREATE OR REPLACE VIEW user_days_live AS
SELECT toStartOfDay(hour) AS day, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.error_calls) AS error_calls,
    sum(m.cancelled_calls) AS cancelled_calls,
    sum(m.untagged_calls) AS untagged_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.billed_input_tokens) AS billed_input_tokens,
    sum(m.billed_cache_read_tokens) AS billed_cache_read_tokens,
    sum(m.billed_cache_write_tokens) AS billed_cache_write_tokens,
    sum(m.billed_output_tokens) AS billed_output_tokens,
    sum(m.billed_reasoning_tokens) AS billed_reasoning_tokens,
    sum(m.estimated_input_tokens) AS estimated_input_tokens,
    sum(m.estimated_output_tokens) AS estimated_output_tokens,
    sum(m.refused_calls) AS refused_calls,
    sum(m.event_count) AS event_count,
    arrayStringConcat(
        arraySort(arrayDistinct(splitByChar(char(255), arrayStringConcat(groupUniqArray(m.categories), char(255))))),
        char(255)) AS categories
FROM usage_user_hours AS m
GROUP BY day, tenant, feature, user_id;

CREATE OR REPLACE VIEW usage_user_days AS
WITH (SELECT groupArray((day, latest)) FROM user_days_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM user_days_sealed
WHERE is_row = true AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM user_days_live
WHERE day IN (SELECT day FROM day_counters WHERE day NOT IN (SELECT arrayJoin(valid_seals).1));

CREATE OR REPLACE VIEW user_spend AS
WITH (SELECT groupArray((day, latest)) FROM user_days_seals) AS day_seals,
    (SELECT groupArray((hour, latest)) FROM user_hours_seals) AS hour_seals,
    (SELECT groupArray((minute, latest, toStartOfHour(minute))) FROM user_minutes_seals) AS minute_seals
SELECT day, tenant, feature, user_id, calls, unpriced_calls, missing_usage_calls, partial_usage_calls,
    unestimated_calls, billed_cost_usd, estimated_cost_usd
FROM user_days_sealed
WHERE is_row = true AND user_id != ''
    AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(day_seals) AS valid))
UNION ALL
SELECT toStartOfDay(hour), tenant, feature, user_id, calls, unpriced_calls, missing_usage_calls, partial_usage_calls,
    unestimated_calls, billed_cost_usd, estimated_cost_usd
FROM user_hours_sealed
WHERE is_row = true AND user_id != '' AND (hour, seal) IN (
    SELECT valid.1, valid.2 FROM (SELECT arrayJoin(hour_seals) AS valid)
    WHERE NOT has(day_seals.1, toStartOfDay(valid.1)))
UNION ALL
SELECT toStartOfDay(hour), * EXCEPT (is_row, seal, hour, minute) FROM user_minutes_sealed
WHERE is_row = true AND (hour, minute, seal) IN (
    SELECT valid.3, valid.1, valid.2 FROM (SELECT arrayJoin(minute_seals) AS valid)
    WHERE NOT has(day_seals.1, toStartOfDay(valid.1)) AND NOT has(hour_seals.1, valid.3))
UNION ALL
SELECT toStartOfDay(ts), tenant, feature, user_id, calls, unpriced_calls, missing_usage_calls, partial_usage_calls,
    missing_usage_calls AND estimated_cost_usd = 0 AS unestimated_calls, billed_cost_usd, estimated_cost_usd
FROM usage_measures
WHERE user_id != '' AND (
    hour IN (
        SELECT hour FROM hour_bumps
        WHERE NOT has(day_seals.1, toStartOfDay(hour)) AND hour NOT IN (SELECT arrayJoin(hour_seals).1) AND NOT has(minute_seals.3, hour))
    OR toStartOfMinute(ts) IN (
        SELECT start + arrayJoin(range(0, 3600, 60)) AS minute FROM (SELECT arrayJoin(arrayDistinct(minute_seals.3)) AS start)
        WHERE NOT has(day_seals.1, toStartOfDay(start)) AND NOT has(hour_seals.1, start) AND NOT has(minute_seals.1, minute)));
