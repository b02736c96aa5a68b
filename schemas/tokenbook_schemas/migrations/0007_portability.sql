-- An erasure clears `prompt_profile`, but ClickHouse 26.3 and 26.7 refuse to update a column that `version` is computed
-- from. `version` keeps its value: it now reads a flag that is set at insertion.
ALTER TABLE usage_raw
    ADD COLUMN IF NOT EXISTS had_prompt_profile Bool DEFAULT prompt_profile != '' CODEC(ZSTD),
    MODIFY COLUMN version UInt64 MATERIALIZED
        bitShiftLeft(toUInt64(multiIf(superseded, 4, usage_state = 'complete', 3, usage_state = 'partial', 2, error_type != 'process_died')), 48)
        + bitShiftLeft(toUInt64(pricing_revision), 16) + 2 * job_linked + had_prompt_profile CODEC(ZSTD);

CREATE OR REPLACE VIEW usage_events AS
SELECT * EXCEPT (job_linked, superseded, had_prompt_profile) FROM usage_raw FINAL;

-- Removes the two LowCardinality(UInt8) columns, a type that ClickHouse before 26.9 rejects, from existing ledgers.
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

-- Under `select_sequential_consistency`, each read of a replicated table has its own quorum boundary, even within one
-- snapshot. If the two branches of a view disagreed on a seal, its period would count twice or not at all. A scalar
-- subquery is evaluated once per query, so both branches use the same `valid_seals`.
CREATE OR REPLACE VIEW usage_hourly AS
WITH (SELECT groupArray((hour, latest)) FROM hourly_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM hourly_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM hourly_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));

CREATE OR REPLACE VIEW usage_daily AS
WITH (SELECT groupArray((day, latest)) FROM daily_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM daily_sealed
WHERE is_row = true AND (day, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM daily_live
WHERE day IN (SELECT day FROM day_counters WHERE day NOT IN (SELECT arrayJoin(valid_seals).1));

CREATE OR REPLACE VIEW usage_metrics AS
WITH (SELECT groupArray((hour, latest)) FROM metrics_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM metrics_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM metrics_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));
