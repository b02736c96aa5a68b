-- The agent labels are stored in `tags`, so rows of earlier releases have them too, and an erasure clears them.
CREATE OR REPLACE VIEW usage_events AS
SELECT * EXCEPT (job_linked, superseded, had_prompt_profile, is_resend, merge_version, observer, superseded_by_id,
    superseded_by_ts, match_rule),
    tags['agent'] AS agent, tags['tool'] AS tool, tags['session_id'] AS session_id, tags['call_path'] AS call_path
FROM usage_raw FINAL;

-- A view keeps the columns that it had at its creation, so these two are created again, unchanged.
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

CREATE OR REPLACE VIEW prompt_samples AS
SELECT *, toStartOfHour(ts) AS hour,
    clamp(ifNotFinite(toFloat64OrZero(trim(simpleJSONExtractRaw(prompt_profile, 'weight'))), 1), 1, 1e9) AS weight
FROM usage_events
WHERE coalesce(estimated_question_tokens, estimated_system_tokens, estimated_tools_tokens, estimated_history_tokens,
    estimated_chunk_tokens) IS NOT NULL;
