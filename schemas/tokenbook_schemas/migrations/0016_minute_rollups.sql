-- A refused event records a call that was never sent, so it adds only to `refused_calls`. The view reads `usage_raw`,
-- not `usage_events`, because each level of views adds planning time to every query of a rollup.
CREATE OR REPLACE VIEW usage_measures AS
SELECT
    * EXCEPT (job_linked, superseded, had_prompt_profile, is_resend, merge_version, observer, superseded_by_id,
        superseded_by_ts, match_rule, billed_input_tokens, billed_cache_read_tokens, billed_cache_write_tokens,
        billed_output_tokens, billed_reasoning_tokens, billed_cost_usd, estimated_input_tokens, estimated_output_tokens,
        estimated_cost_usd),
    tags['agent'] AS agent, tags['tool'] AS tool, tags['session_id'] AS session_id, tags['call_path'] AS call_path,
    toStartOfHour(ts) AS hour,
    part = 0 AND status != 'refused' AS calls,
    part = 0 AND status = 'error' AS error_calls,
    part = 0 AND status = 'cancelled' AS cancelled_calls,
    part = 0 AND tenant = '' AND status != 'refused' AS untagged_calls,
    CAST(position(price_basis, 'unpriced') > 0 AND status != 'refused', 'UInt8') AS unpriced_calls,
    position(price_basis, ':') > 0 AND position(price_basis, 'unpriced') = 0 AND e.billed_cost_usd IS NOT NULL
        AND status != 'refused' AS approximate_calls,
    usage_state = 'missing' AND e.billed_cost_usd IS NULL AND NOT startsWith(price_basis, 'no_charge')
        AND status != 'refused' AS missing_usage_calls,
    CAST(usage_state = 'partial' AND status != 'refused', 'UInt8') AS partial_usage_calls,
    ifNull(e.billed_input_tokens, 0) AS billed_input_tokens,
    ifNull(e.billed_cache_read_tokens, 0) AS billed_cache_read_tokens,
    ifNull(e.billed_cache_write_tokens, 0) AS billed_cache_write_tokens,
    ifNull(e.billed_output_tokens, 0) AS billed_output_tokens,
    ifNull(e.billed_reasoning_tokens, 0) AS billed_reasoning_tokens,
    ifNull(e.billed_cost_usd, 0) AS billed_cost_usd,
    ifNull(e.estimated_input_tokens, 0) AS estimated_input_tokens,
    ifNull(e.estimated_output_tokens, 0) AS estimated_output_tokens,
    ifNull(e.estimated_cost_usd, 0) AS estimated_cost_usd,
    part = 0 AND status = 'refused' AS refused_calls
FROM usage_raw AS e FINAL;

ALTER TABLE hourly_sealed ADD COLUMN IF NOT EXISTS refused_calls UInt64 CODEC(T64, LZ4);

ALTER TABLE daily_sealed ADD COLUMN IF NOT EXISTS refused_calls UInt64 CODEC(T64, LZ4);

ALTER TABLE metrics_sealed ADD COLUMN IF NOT EXISTS refused_calls UInt64 CODEC(T64, LZ4);

-- A merge of `hour_bumps` sums only `bumps`, and nested columns whose name ends in `Map`. `minuteMap` counts the writes
-- to each minute of the hour, 0 to 59, and under the key 60 the `bumps` that list their minutes. Any other bump, such
-- as a row with only `hour` and `bumps`, applies to all 60 minutes.
ALTER TABLE hour_bumps ADD COLUMN IF NOT EXISTS minuteMap Nested(key UInt8, bumps UInt64);

-- Filter by `hour`, the table's key.
CREATE OR REPLACE VIEW minute_counters AS
SELECT hour, hour + 60 * minute_index AS minute, whole_bumps + bumps_by_key[minute_index] AS counter, last_bump
FROM (
    SELECT hour, sumMap(mapFromArrays(minuteMap.key, minuteMap.bumps)) AS bumps_by_key,
        toUInt64(sum(bumps) - bumps_by_key[60]) AS whole_bumps, max(bumped_at) AS last_bump
    FROM hour_bumps GROUP BY hour)
ARRAY JOIN if(whole_bumps > 0, range(60), arrayFilter(key -> key < 60, mapKeys(bumps_by_key))) AS minute_index;

-- A minute is sealed like an hour. Its seals only save time, so they expire. A seal's header and rows are always in
-- one part, and the TTL drops whole parts, so a reader sees all of a seal or none of it.
CREATE TABLE IF NOT EXISTS minutes_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    minute DateTime('UTC') CODEC(ZSTD),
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
    estimated_cost_usd Decimal(38, 12) CODEC(ZSTD),
    refused_calls UInt64 CODEC(T64, LZ4),
    sealed_on Date MATERIALIZED toDate(now(), 'UTC')
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY sealed_on
PRIMARY KEY (is_row, hour, minute)
ORDER BY (is_row, hour, minute, tenant, feature, step, category, provider, account, model)
TTL sealed_on + INTERVAL 3 DAY
SETTINGS ttl_only_drop_parts = 1, auto_statistics_types = '', merge_selector_base = 10;

CREATE OR REPLACE VIEW minutes_live AS
SELECT hour, toStartOfMinute(ts) AS minute, tenant, feature, step, category, provider, account, model,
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
FROM usage_measures AS m
GROUP BY hour, minute, tenant, feature, step, category, provider, account, model;

CREATE OR REPLACE VIEW minutes_seals AS
SELECT minute, max(seal) AS latest FROM minutes_sealed WHERE is_row = false GROUP BY minute
HAVING (minute, bitShiftRight(latest, 32)) IN (
    SELECT minute, counter FROM minute_counters WHERE hour IN (SELECT hour FROM minutes_sealed WHERE is_row = false));

-- `seals` has the valid seals, and their first and last minute. The primary index cannot use NOT IN, so the live
-- branch selects the minutes before, after and between them.
CREATE OR REPLACE VIEW usage_minutes AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT * FROM minutes_live
WHERE minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1);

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
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.refused_calls) AS refused_calls
FROM usage_measures AS m
GROUP BY hour, tenant, feature, step, category, provider, account, model;

-- An hour without a valid seal is merged from its valid minute seals, and from the raw rows of its other minutes.
-- Reading `usage_minutes` instead would add to the planning time.
CREATE OR REPLACE VIEW usage_hourly AS
WITH (SELECT groupArray((hour, latest)) FROM hourly_seals) AS hour_seals,
    (SELECT groupArray((minute, latest)) FROM minutes_seals) AS minute_seals
SELECT * EXCEPT (is_row, seal) FROM hourly_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(hour_seals) AS valid))
UNION ALL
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
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.refused_calls) AS refused_calls
FROM (
    SELECT * EXCEPT (is_row, seal, minute) FROM minutes_sealed
    WHERE is_row = true AND (hour, minute, seal) IN (
        SELECT toStartOfHour(valid.1) AS start, valid.1, valid.2 FROM (SELECT arrayJoin(minute_seals) AS valid)
        WHERE start NOT IN (SELECT arrayJoin(hour_seals).1))
    UNION ALL
    SELECT hour, tenant, feature, step, category, provider, account, model, calls, error_calls, cancelled_calls,
        untagged_calls, unpriced_calls, approximate_calls, missing_usage_calls, partial_usage_calls,
        billed_input_tokens, billed_cache_read_tokens, billed_cache_write_tokens, billed_output_tokens,
        billed_reasoning_tokens, billed_cost_usd, estimated_input_tokens, estimated_output_tokens,
        estimated_cost_usd, refused_calls
    FROM usage_measures
    WHERE toStartOfMinute(ts) IN (
        SELECT hour + arrayJoin(range(0, 3600, 60)) AS start FROM hour_bumps
        WHERE hour NOT IN (SELECT arrayJoin(hour_seals).1) AND start NOT IN (SELECT arrayJoin(minute_seals).1))) AS m
GROUP BY hour, tenant, feature, step, category, provider, account, model;

-- The rows that `usage_hourly` groups. A query with a GROUP BY of its own gets the same sums from them, and skips
-- the grouping by all seven fields, which takes most of the time in a busy hour.
CREATE OR REPLACE VIEW hourly_ungrouped AS
WITH (SELECT groupArray((hour, latest)) FROM hourly_seals) AS hour_seals,
    (SELECT groupArray((minute, latest)) FROM minutes_seals) AS minute_seals
SELECT * EXCEPT (is_row, seal) FROM hourly_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(hour_seals) AS valid))
UNION ALL
SELECT * EXCEPT (is_row, seal, minute) FROM minutes_sealed
WHERE is_row = true AND (hour, minute, seal) IN (
    SELECT toStartOfHour(valid.1) AS start, valid.1, valid.2 FROM (SELECT arrayJoin(minute_seals) AS valid)
    WHERE start NOT IN (SELECT arrayJoin(hour_seals).1))
UNION ALL
SELECT hour, tenant, feature, step, category, provider, account, model, calls, error_calls, cancelled_calls,
    untagged_calls, unpriced_calls, approximate_calls, missing_usage_calls, partial_usage_calls,
    billed_input_tokens, billed_cache_read_tokens, billed_cache_write_tokens, billed_output_tokens,
    billed_reasoning_tokens, billed_cost_usd, estimated_input_tokens, estimated_output_tokens,
    estimated_cost_usd, refused_calls
FROM usage_measures
WHERE toStartOfMinute(ts) IN (
    SELECT hour + arrayJoin(range(0, 3600, 60)) AS start FROM hour_bumps
    WHERE hour NOT IN (SELECT arrayJoin(hour_seals).1) AND start NOT IN (SELECT arrayJoin(minute_seals).1));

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
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.refused_calls) AS refused_calls
FROM hourly_ungrouped AS m
GROUP BY day, tenant, feature, category;

-- The live branch repeats `daily_live`, to save a level of views.
CREATE OR REPLACE VIEW usage_daily AS
WITH (SELECT groupArray((day, latest)) FROM daily_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM daily_sealed
WHERE is_row = true AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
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
    sum(m.estimated_cost_usd) AS estimated_cost_usd,
    sum(m.refused_calls) AS refused_calls
FROM hourly_ungrouped AS m
WHERE day IN (SELECT toStartOfDay(hour) AS written FROM hour_bumps WHERE written NOT IN (SELECT arrayJoin(valid_seals).1))
GROUP BY day, tenant, feature, category;

-- Once a dimension is full, a row here replaces its named values from the hour `since` until its next row. Earlier
-- hours keep their names, so their seals stay valid. The dimension `pair` lists the JSON arrays of provider and model
-- that `/metrics` names.
CREATE TABLE IF NOT EXISTS metric_label_sets
(
    dimension LowCardinality(String),
    since DateTime('UTC'),
    labels Array(String) CODEC(ZSTD),
    chosen_at DateTime64(9, 'UTC') DEFAULT now64(9)
)
ENGINE = ReplacingMergeTree(chosen_at)
ORDER BY (dimension, since)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS metric_minutes_sealed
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
    latency_ms_sum UInt64 CODEC(T64, LZ4),
    refused_calls UInt64 CODEC(T64, LZ4),
    sealed_on Date MATERIALIZED toDate(now(), 'UTC')
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY sealed_on
PRIMARY KEY (is_row, hour, minute)
ORDER BY (is_row, hour, minute, service, feature, category, provider, model, status)
TTL sealed_on + INTERVAL 3 DAY
SETTINGS ttl_only_drop_parts = 1, auto_statistics_types = '', merge_selector_base = 10;

-- A key is the hash of a named value, XOR the `since` of its set. The offers in `metric_labels` have a `since` of 0.
CREATE OR REPLACE VIEW metric_label_keys AS
SELECT cityHash64(dimension, value) AS key FROM metric_labels
UNION ALL
SELECT bitXor(cityHash64(dimension, arrayJoin(labels)), toUInt32(since)) FROM metric_label_sets FINAL;

CREATE OR REPLACE VIEW metrics_live AS
WITH (SELECT groupUniqArrayMap(map(dimension, toUInt32(since))) FROM metric_label_sets) AS set_starts
SELECT hour, toStartOfMinute(ts) AS minute,
    if(bitXor(cityHash64('service', m.service), roundDown(toUInt32(hour), arrayPushFront(set_starts['service'], 0)))
        IN metric_label_keys, m.service, 'other') AS service,
    if(bitXor(cityHash64('feature', m.feature), roundDown(toUInt32(hour), arrayPushFront(set_starts['feature'], 0)))
        IN metric_label_keys, m.feature, 'other') AS feature,
    if(bitXor(cityHash64('category', m.category), roundDown(toUInt32(hour), arrayPushFront(set_starts['category'], 0)))
        IN metric_label_keys, m.category, 'other') AS category,
    if(bitXor(cityHash64('provider', m.provider), roundDown(toUInt32(hour), arrayPushFront(set_starts['provider'], 0)))
        IN metric_label_keys, m.provider, 'other') AS provider,
    if(bitXor(cityHash64('model', m.model), roundDown(toUInt32(hour), arrayPushFront(set_starts['model'], 0)))
        IN metric_label_keys, m.model, 'other') AS model,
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
    sumIf(toUInt64(round(ifNull(latency_ms, 0))), m.calls) AS latency_ms_sum,
    sum(m.refused_calls) AS refused_calls
FROM usage_measures AS m
GROUP BY hour, minute, service, feature, category, provider, model, status;

CREATE OR REPLACE VIEW metric_minutes_seals AS
SELECT minute, max(seal) AS latest FROM metric_minutes_sealed WHERE is_row = false GROUP BY minute
HAVING (minute, bitShiftRight(latest, 32)) IN (
    SELECT minute, counter FROM minute_counters WHERE hour IN (SELECT hour FROM metric_minutes_sealed WHERE is_row = false));

CREATE OR REPLACE VIEW usage_metric_minutes AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM metric_minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM metric_minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT * FROM metrics_live
WHERE minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1);

CREATE OR REPLACE VIEW usage_metrics AS
WITH (SELECT groupArray((hour, latest)) FROM metrics_seals) AS hour_seals,
    (SELECT groupArray((minute, latest)) FROM metric_minutes_seals) AS minute_seals
SELECT * EXCEPT (is_row, seal) FROM metrics_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(hour_seals) AS valid))
UNION ALL
SELECT * EXCEPT (is_row, seal) FROM metric_minutes_sealed
WHERE is_row = true AND (hour, minute, seal) IN (
    SELECT toStartOfHour(valid.1) AS start, valid.1, valid.2 FROM (SELECT arrayJoin(minute_seals) AS valid)
    WHERE start NOT IN (SELECT arrayJoin(hour_seals).1))
UNION ALL
SELECT * FROM metrics_live
WHERE minute IN (
    SELECT hour + arrayJoin(range(0, 3600, 60)) AS start FROM hour_bumps
    WHERE hour NOT IN (SELECT arrayJoin(hour_seals).1) AND start NOT IN (SELECT arrayJoin(minute_seals).1));

-- A refused event creates no run.
CREATE OR REPLACE VIEW run_hours_live AS
WITH bitShiftLeft(toUInt64(toUnixTimestamp64Micro(ts) % 3600000000), 32) + toUInt32(cityHash64(event_id)) AS call_order
SELECT hour, tenant, trace_id, session_id,
    if(trace_id = '', 0, cityHash64(trace_id)) AS run_key,
    if(session_id = '', 0, cityHash64(tenant, session_id)) AS session_key,
    min(ts) AS started_at,
    max(ts) AS ended_at,
    toLowCardinality(argMinIf(m.agent, call_order, m.agent != '')) AS agent,
    toLowCardinality(argMinIf(m.workflow, call_order, m.workflow != '')) AS workflow,
    toLowCardinality(argMinIf(m.prompt_version, call_order, m.prompt_version != '')) AS prompt_version,
    sum(m.calls) AS calls,
    sum(m.unpriced_calls) AS unpriced_calls,
    sum(m.approximate_calls) AS approximate_calls,
    sum(m.missing_usage_calls) AS missing_usage_calls,
    sum(m.partial_usage_calls) AS partial_usage_calls,
    sum(m.billed_cost_usd) AS billed_cost_usd
FROM usage_measures AS m
WHERE (trace_id != '' OR session_id != '') AND status != 'refused'
GROUP BY hour, tenant, trace_id, session_id;
