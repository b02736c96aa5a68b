-- The calls and cost of each run in one minute, for the rules on runs. It is sealed like `minutes_sealed`. It holds
-- trace ids, so an erasure deletes its seals, and they expire within the two days by which raw rows outlive retention.
-- Most rows are small. The key keeps the others together, so that `by_size` can skip the small ones.
CREATE TABLE IF NOT EXISTS run_minutes_sealed
(
    is_row Bool,
    seal UInt64 CODEC(ZSTD),
    hour DateTime('UTC') CODEC(ZSTD),
    minute DateTime('UTC') CODEC(ZSTD),
    trace_id String,
    calls UInt64 CODEC(T64, LZ4),
    billed_cost_usd Decimal(38, 12),
    sealed_on Date MATERIALIZED toDate(now(), 'UTC'),
    INDEX by_size (calls, billed_cost_usd) TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY sealed_on
ORDER BY (is_row, hour, minute, calls > 3 OR billed_cost_usd > toDecimal128('0.08', 12), trace_id)
TTL sealed_on + INTERVAL 2 DAY
SETTINGS ttl_only_drop_parts = 1, auto_statistics_types = '', merge_selector_base = 10, index_granularity = 2048;

CREATE OR REPLACE VIEW run_minutes_live AS
SELECT hour, toStartOfMinute(ts) AS minute, trace_id, sum(m.calls) AS calls, sum(m.billed_cost_usd) AS billed_cost_usd
FROM usage_measures AS m
WHERE trace_id != '' AND status != 'refused'
GROUP BY hour, minute, trace_id;

CREATE OR REPLACE VIEW run_minutes_seals AS
SELECT minute, max(seal) AS latest FROM run_minutes_sealed WHERE is_row = false GROUP BY minute
HAVING (minute, bitShiftRight(latest, 32)) IN (
    SELECT minute, counter FROM minute_counters WHERE hour IN (SELECT hour FROM run_minutes_sealed WHERE is_row = false));

CREATE OR REPLACE VIEW usage_run_minutes AS
WITH (SELECT (groupArray((minute, latest)), toUInt32(min(minute)), toUInt32(max(minute))) FROM run_minutes_seals) AS seals
SELECT * EXCEPT (is_row, seal) FROM run_minutes_sealed
WHERE is_row = true AND (minute, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(seals.1) AS valid))
UNION ALL
SELECT * FROM run_minutes_live
WHERE minute < toDateTime(seals.2) OR minute > toDateTime(seals.3)
    OR minute IN (SELECT toDateTime(arrayJoin(range(seals.2, seals.3, 60)), 'UTC') EXCEPT SELECT arrayJoin(seals.1).1);
