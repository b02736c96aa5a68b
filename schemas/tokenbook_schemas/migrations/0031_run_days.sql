-- The seals of runs are now sorted by tenant, and indexed by key. The worker seals them again from the raw rows.
DROP TABLE IF EXISTS run_hours_sealed;

CREATE TABLE IF NOT EXISTS run_hours_sealed
(
    is_row Bool,
    seal UInt64,
    hour DateTime('UTC'),
    tenant String,
    trace_id String,
    session_id String,
    run_key UInt64 CODEC(NONE),
    session_key UInt64,
    started_at DateTime64(6, 'UTC') CODEC(T64, LZ4),
    ended_at DateTime64(6, 'UTC') CODEC(T64, LZ4),
    agent LowCardinality(String),
    workflow LowCardinality(String),
    prompt_version LowCardinality(String),
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    INDEX by_run run_key TYPE bloom_filter(0.001) GRANULARITY 4,
    INDEX by_session session_key TYPE bloom_filter(0.001) GRANULARITY 4
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
PRIMARY KEY (is_row, hour, tenant)
ORDER BY (is_row, hour, tenant, run_key, session_key)
SETTINGS auto_statistics_types = '', index_granularity = 2048, min_compress_block_size = 16384;

-- A segment is the calls of one run or session in one day. A row sums the segments that have equal labels, an equal
-- call count, and an equal cost in two significant digits. The `member_` arrays list them, in the order of their keys.
-- A row with `is_link` instead lists the day's keys that also occurred in another day or tenant when it was sealed, and
-- their hours. Of two days that share a key, the one that was sealed later has the link.
CREATE TABLE IF NOT EXISTS run_days_sealed
(
    is_row Bool,
    seal UInt64,
    day DateTime('UTC'),
    is_link Bool,
    unit LowCardinality(String),
    agent LowCardinality(String),
    workflow LowCardinality(String),
    prompt_version LowCardinality(String),
    rounded_cost_usd Decimal(38, 12),
    segment_calls UInt64 CODEC(T64, LZ4),
    segment_count UInt64 CODEC(T64, LZ4),
    calls UInt64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    started_at DateTime64(6, 'UTC') CODEC(T64, LZ4),
    ended_at DateTime64(6, 'UTC') CODEC(T64, LZ4),
    member_keys Array(UInt64) CODEC(NONE),
    member_costs Array(Decimal(38, 12)),
    member_starts Array(DateTime64(6, 'UTC')),
    linked_hours Array(DateTime('UTC'))
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(day)
PRIMARY KEY (is_row, is_link, unit, day, rounded_cost_usd)
ORDER BY (is_row, is_link, unit, day, rounded_cost_usd, segment_calls, agent, workflow, prompt_version)
SETTINGS auto_statistics_types = '', index_granularity = 1024;

-- `row_order` and the rounding must equal those in `runs/listing_sources.py`, which subtracts segments from these rows.
CREATE OR REPLACE VIEW run_days_live AS
SELECT day, false AS is_link, unit, agent, workflow, prompt_version,
    floor(s.billed_cost_usd, 14 - countDigits(s.billed_cost_usd)) AS rounded_cost_usd,
    s.calls AS segment_calls,
    count() AS segment_count,
    sum(s.calls) AS calls,
    sum(s.unpriced_calls) AS unpriced_calls,
    sum(s.approximate_calls) AS approximate_calls,
    sum(s.missing_usage_calls) AS missing_usage_calls,
    sum(s.partial_usage_calls) AS partial_usage_calls,
    sum(s.billed_cost_usd) AS billed_cost_usd,
    min(s.started_at) AS started_at,
    max(s.ended_at) AS ended_at,
    arraySort(groupArray(key)) AS member_keys,
    arraySort((cost, member_key) -> member_key, groupArray(s.billed_cost_usd), groupArray(key)) AS member_costs,
    arraySort((start, member_key) -> member_key, groupArray(s.started_at), groupArray(key)) AS member_starts,
    CAST([], 'Array(DateTime(\'UTC\'))') AS linked_hours
FROM (
    WITH toUInt64(toUnixTimestamp64Micro(h.started_at)) * 4096 + bitXor(run_key, session_key) % 4096 AS row_order
    SELECT toStartOfDay(hour) AS day, toLowCardinality(if(is_session, 'session', 'run')) AS unit,
        if(is_session, session_key, run_key) AS key,
        toLowCardinality(argMinIf(h.agent, row_order, h.agent != '')) AS agent,
        toLowCardinality(argMinIf(h.workflow, row_order, h.workflow != '')) AS workflow,
        toLowCardinality(argMinIf(h.prompt_version, row_order, h.prompt_version != '')) AS prompt_version,
        sum(h.calls) AS calls,
        sum(h.unpriced_calls) AS unpriced_calls,
        sum(h.approximate_calls) AS approximate_calls,
        sum(h.missing_usage_calls) AS missing_usage_calls,
        sum(h.partial_usage_calls) AS partial_usage_calls,
        sum(h.billed_cost_usd) AS billed_cost_usd,
        min(h.started_at) AS started_at,
        max(h.ended_at) AS ended_at
    FROM usage_run_hours AS h ARRAY JOIN range(toUInt8(run_key = 0), toUInt8(1 + (session_key != 0))) AS is_session
    GROUP BY day, is_session, key) AS s
GROUP BY day, unit, agent, workflow, prompt_version, rounded_cost_usd, segment_calls;

-- What a seal of the days in `starts` stores. The links depend on other days, so `run_days_live` omits them.
CREATE OR REPLACE VIEW run_days_linked AS
SELECT * FROM run_days_live
UNION ALL
SELECT arrayJoin(arrayDistinct(arrayMap(start -> toStartOfDay(start), hours))) AS day, true, unit, '', '', '',
    0, 0, 0, 0, 0, 0, 0, 0, 0, toDateTime64(0, 6, 'UTC'), toDateTime64(0, 6, 'UTC'), groupArray(key), [], [],
    groupUniqArrayArray(hours)
FROM (
    SELECT if(is_session, 'session', 'run') AS unit, key, groupArray(hour) AS hours
    FROM (
        SELECT false AS is_session, run_key AS key, hour, cityHash64(tenant) AS tenant_hash FROM usage_run_hours
        WHERE key IN (SELECT run_key FROM usage_run_hours
            WHERE run_key != 0 AND toStartOfDay(hour) IN {starts:Array(DateTime('UTC'))})
        UNION ALL
        SELECT true, session_key AS key, hour, 0 FROM usage_run_hours
        WHERE key IN (SELECT session_key FROM usage_run_hours
            WHERE session_key != 0 AND toStartOfDay(hour) IN {starts:Array(DateTime('UTC'))}))
    GROUP BY is_session, key
    HAVING toStartOfDay(min(hour)) != toStartOfDay(max(hour)) OR min(tenant_hash) != max(tenant_hash))
GROUP BY day, unit;

CREATE OR REPLACE VIEW run_days_seals AS
SELECT day, max(seal) AS latest FROM run_days_sealed WHERE is_row = false GROUP BY day
HAVING (day, bitShiftRight(latest, 32)) IN (SELECT day, counter FROM day_counters);

CREATE OR REPLACE VIEW usage_run_days AS
WITH (SELECT groupArray((day, latest)) FROM run_days_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM run_days_sealed
WHERE is_row = true AND is_link = false
    AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM run_days_live
WHERE day IN (SELECT toStartOfDay(hour) AS written FROM hour_bumps WHERE written NOT IN (SELECT arrayJoin(valid_seals).1));
