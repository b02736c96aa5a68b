-- Stored budgets and their audit log. They share a table, so that one block changes both or neither.
-- A row with `audit_revision` 0 is the current budget of its scope and period, or a tombstone if `is_removed`.
-- Any other row is a change, and is never replaced. An empty scope column means that the budget omits that key.
-- Each write also adds a row with only its revision, so that an erasure cannot lower the highest revision.
CREATE TABLE IF NOT EXISTS budget_records
(
    audit_revision UInt64 CODEC(ZSTD),
    tenant String CODEC(ZSTD),
    feature String CODEC(ZSTD),
    user_id String CODEC(ZSTD),
    period LowCardinality(String),
    revision UInt64 CODEC(ZSTD),
    name String CODEC(ZSTD),
    billing_day UInt8,
    limit_usd Decimal(38, 12) CODEC(ZSTD),
    count_estimates Bool,
    unpriced_call_usd Decimal(38, 12) CODEC(ZSTD),
    thresholds Array(UInt16) CODEC(ZSTD),
    channels Array(LowCardinality(String)),
    is_removed Bool,
    body String CODEC(ZSTD),
    previous_body String CODEC(ZSTD),
    actor LowCardinality(String),
    at DateTime64(3, 'UTC') DEFAULT now64(3) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(revision)
ORDER BY (audit_revision, tenant, feature, user_id, period)
-- Small granules keep a lookup by scope cheap.
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, auto_statistics_types = '', index_granularity = 1024;

CREATE OR REPLACE VIEW stored_budgets AS
SELECT * EXCEPT (audit_revision, is_removed, previous_body) FROM budget_records FINAL
WHERE audit_revision = 0 AND NOT is_removed;

CREATE OR REPLACE VIEW budget_changes AS
SELECT audit_revision AS revision, at, actor, name, tenant, feature, user_id, period, previous_body, body
FROM budget_records FINAL WHERE audit_revision > 0 AND name != '';

-- The spend of each tenant and feature, by minute, hour and day. With many tenants, `usage_minutes` and `usage_hourly`
-- have nearly as many rows as events, and they do not count the calls that have neither usage nor an estimate.
CREATE TABLE IF NOT EXISTS scope_minutes_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    minute DateTime('UTC') CODEC(ZSTD),
    tenant String,
    feature LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    unestimated_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    estimated_cost_usd Decimal(38, 12),
    sealed_on Date MATERIALIZED toDate(now(), 'UTC')
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY sealed_on
ORDER BY (is_row, hour, minute, tenant, feature)
TTL sealed_on + INTERVAL 2 DAY
SETTINGS ttl_only_drop_parts = 1, merge_selector_base = 10, auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW scope_minutes_live AS
SELECT hour, toStartOfMinute(ts) AS minute, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    countIf(m.missing_usage_calls AND m.estimated_cost_usd = 0) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_measures AS m
GROUP BY hour, minute, tenant, feature;

CREATE OR REPLACE VIEW scope_minutes_seals AS
SELECT minute, max(seal) AS latest FROM scope_minutes_sealed WHERE is_row = false GROUP BY minute
HAVING (minute, bitShiftRight(latest, 32)) IN (
    SELECT minute, counter FROM minute_counters WHERE hour IN (SELECT hour FROM scope_minutes_sealed WHERE is_row = false));

CREATE OR REPLACE VIEW usage_scope_minutes AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM scope_minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM scope_minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT * FROM scope_minutes_live
WHERE minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1);

CREATE TABLE IF NOT EXISTS scope_hours_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    tenant String,
    feature LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    unestimated_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    estimated_cost_usd Decimal(38, 12)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, tenant, feature)
SETTINGS auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW scope_hours_live AS
SELECT hour, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM scope_minutes_live AS m
GROUP BY hour, tenant, feature;

-- Hours are sealed from `usage_hourly`, which also has the hours whose raw rows expired before this migration. The
-- other views get those hours only from their seals, so `migrate` seals the recent ones, and hours precede days.
CREATE OR REPLACE VIEW scope_hours_merged AS
SELECT hour, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM (
    SELECT hour, tenant, feature, calls, unpriced_calls, missing_usage_calls, partial_usage_calls,
        0 AS unestimated_calls, billed_cost_usd, estimated_cost_usd
    FROM hourly_ungrouped
    UNION ALL
    SELECT hour, tenant, feature, 0, 0, 0, 0, unestimated_calls, 0, 0 FROM usage_scope_minutes) AS m
GROUP BY hour, tenant, feature;

CREATE OR REPLACE VIEW scope_hours_seals AS
SELECT hour, max(seal) AS latest FROM scope_hours_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_scope_hours AS
WITH (SELECT groupArray((hour, latest)) FROM scope_hours_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM scope_hours_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT hour, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_scope_minutes AS m
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1))
GROUP BY hour, tenant, feature;

CREATE TABLE IF NOT EXISTS scope_days_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    day DateTime('UTC') CODEC(ZSTD),
    tenant String,
    feature LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    unestimated_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    estimated_cost_usd Decimal(38, 12)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(day)
ORDER BY (is_row, day, tenant, feature)
SETTINGS auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW scope_days_live AS
SELECT toStartOfDay(hour) AS day, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_scope_hours AS m
GROUP BY day, tenant, feature;

CREATE OR REPLACE VIEW scope_days_seals AS
SELECT day, max(seal) AS latest FROM scope_days_sealed WHERE is_row = false GROUP BY day
HAVING (day, bitShiftRight(latest, 32)) IN (SELECT day, counter FROM day_counters);

-- Budgets poll this view, and aggregate it once by their own keys. A day can have many rows for one scope. The view
-- reads each table directly, because each level of views adds planning time.
CREATE OR REPLACE VIEW scope_spend AS
WITH (SELECT groupArray((day, latest)) FROM scope_days_seals) AS day_seals,
    (SELECT groupArray((hour, latest)) FROM scope_hours_seals) AS hour_seals,
    (SELECT groupArray((minute, latest, toStartOfHour(minute))) FROM scope_minutes_seals) AS minute_seals
SELECT * EXCEPT (is_row, seal) FROM scope_days_sealed
WHERE is_row = true AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(day_seals) AS valid))
UNION ALL
SELECT toStartOfDay(hour), * EXCEPT (is_row, seal, hour) FROM scope_hours_sealed
WHERE is_row = true AND (hour, seal) IN (
    SELECT valid.1, valid.2 FROM (SELECT arrayJoin(hour_seals) AS valid)
    WHERE NOT has(day_seals.1, toStartOfDay(valid.1)))
UNION ALL
SELECT toStartOfDay(hour), * EXCEPT (is_row, seal, hour, minute) FROM scope_minutes_sealed
WHERE is_row = true AND (hour, minute, seal) IN (
    SELECT valid.3, valid.1, valid.2 FROM (SELECT arrayJoin(minute_seals) AS valid)
    WHERE NOT has(day_seals.1, toStartOfDay(valid.1)) AND NOT has(hour_seals.1, valid.3))
UNION ALL
SELECT toStartOfDay(ts), tenant, feature, calls, unpriced_calls, missing_usage_calls, partial_usage_calls,
    missing_usage_calls AND estimated_cost_usd = 0 AS unestimated_calls, billed_cost_usd, estimated_cost_usd
FROM usage_measures
WHERE (
    hour IN (
        SELECT hour FROM hour_bumps
        WHERE NOT has(day_seals.1, toStartOfDay(hour)) AND hour NOT IN (SELECT arrayJoin(hour_seals).1) AND NOT has(minute_seals.3, hour))
    OR toStartOfMinute(ts) IN (
        SELECT start + arrayJoin(range(0, 3600, 60)) AS minute FROM (SELECT arrayJoin(arrayDistinct(minute_seals.3)) AS start)
        WHERE NOT has(day_seals.1, toStartOfDay(start)) AND NOT has(hour_seals.1, start) AND NOT has(minute_seals.1, minute)));

CREATE OR REPLACE VIEW usage_scope_days AS
SELECT day, tenant, feature,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM scope_spend AS m
GROUP BY day, tenant, feature;

-- The same for each user. These tables hold identifiers, so they expire with the raw events, and an erasure deletes
-- their seals. They are sealed only while a budget sets `user_id`.
CREATE TABLE IF NOT EXISTS user_minutes_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    minute DateTime('UTC') CODEC(ZSTD),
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
    sealed_on Date MATERIALIZED toDate(now(), 'UTC')
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY sealed_on
ORDER BY (is_row, hour, minute, tenant, user_id, feature)
TTL sealed_on + INTERVAL 2 DAY
SETTINGS ttl_only_drop_parts = 1, merge_selector_base = 10, auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW user_minutes_live AS
SELECT hour, toStartOfMinute(ts) AS minute, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    countIf(m.missing_usage_calls AND m.estimated_cost_usd = 0) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_measures AS m
WHERE user_id != ''
GROUP BY hour, minute, tenant, feature, user_id;

CREATE OR REPLACE VIEW user_minutes_seals AS
SELECT minute, max(seal) AS latest FROM user_minutes_sealed WHERE is_row = false GROUP BY minute
HAVING (minute, bitShiftRight(latest, 32)) IN (
    SELECT minute, counter FROM minute_counters WHERE hour IN (SELECT hour FROM user_minutes_sealed WHERE is_row = false));

CREATE OR REPLACE VIEW usage_user_minutes AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM user_minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM user_minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT * FROM user_minutes_live
WHERE minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1);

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
    estimated_cost_usd Decimal(38, 12)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
ORDER BY (is_row, hour, tenant, user_id, feature)
SETTINGS auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW user_hours_live AS
SELECT hour, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM user_minutes_live AS m
GROUP BY hour, tenant, feature, user_id;

CREATE OR REPLACE VIEW user_hours_merged AS
SELECT hour, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_user_minutes AS m
GROUP BY hour, tenant, feature, user_id;

CREATE OR REPLACE VIEW user_hours_seals AS
SELECT hour, max(seal) AS latest FROM user_hours_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_user_hours AS
WITH (SELECT groupArray((hour, latest)) FROM user_hours_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM user_hours_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM user_hours_merged
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));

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
    estimated_cost_usd Decimal(38, 12)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(day)
ORDER BY (is_row, day, tenant, user_id, feature)
SETTINGS auto_statistics_types = '', index_granularity = 2048;

CREATE OR REPLACE VIEW user_days_live AS
SELECT toStartOfDay(hour) AS day, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM usage_user_hours AS m
GROUP BY day, tenant, feature, user_id;

CREATE OR REPLACE VIEW user_days_seals AS
SELECT day, max(seal) AS latest FROM user_days_sealed WHERE is_row = false GROUP BY day
HAVING (day, bitShiftRight(latest, 32)) IN (SELECT day, counter FROM day_counters);

-- Budgets poll this view, and aggregate it once by their own keys. A day can have many rows for one scope. The view
-- reads each table directly, because each level of views adds planning time.
CREATE OR REPLACE VIEW user_spend AS
WITH (SELECT groupArray((day, latest)) FROM user_days_seals) AS day_seals,
    (SELECT groupArray((hour, latest)) FROM user_hours_seals) AS hour_seals,
    (SELECT groupArray((minute, latest, toStartOfHour(minute))) FROM user_minutes_seals) AS minute_seals
SELECT * EXCEPT (is_row, seal) FROM user_days_sealed
WHERE is_row = true AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(day_seals) AS valid))
UNION ALL
SELECT toStartOfDay(hour), * EXCEPT (is_row, seal, hour) FROM user_hours_sealed
WHERE is_row = true AND (hour, seal) IN (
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

CREATE OR REPLACE VIEW usage_user_days AS
SELECT day, tenant, feature, user_id,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.unestimated_calls) AS unestimated_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd,
    sum(m.estimated_cost_usd) AS estimated_cost_usd
FROM user_spend AS m
GROUP BY day, tenant, feature, user_id;
