-- The calls of each run and session in one hour, sealed like `hourly_sealed`. Unlike the other rollups it holds
-- identifiers, so it expires with the raw events, and an erasure deletes its seals. A key is 0 without its id.
CREATE TABLE IF NOT EXISTS run_hours_sealed
(
    is_row Bool,
    seal UInt64,
    hour DateTime('UTC'),
    tenant String CODEC(ZSTD),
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
    billed_cost_usd Decimal(38, 12)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
PRIMARY KEY (is_row, hour)
ORDER BY (is_row, hour, run_key, session_key, tenant)
SETTINGS auto_statistics_types = '';

-- A label is that of the first call that has one. `call_order` breaks ties in `ts`, so that each read gives one result.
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
WHERE trace_id != '' OR session_id != ''
GROUP BY hour, tenant, trace_id, session_id;

CREATE OR REPLACE VIEW run_hours_seals AS
SELECT hour, max(seal) AS latest FROM run_hours_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_run_hours AS
WITH (SELECT groupArray((hour, latest)) FROM run_hours_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM run_hours_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM run_hours_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));
