-- Calls whose prompt was split into segments. Each stands for `weight` calls, so weigh every sum by it.
CREATE OR REPLACE VIEW prompt_samples AS
SELECT *, toStartOfHour(ts) AS hour,
    clamp(ifNotFinite(toFloat64OrZero(trim(simpleJSONExtractRaw(prompt_profile, 'weight'))), 1), 1, 1e9) AS weight
FROM usage_events
WHERE coalesce(estimated_question_tokens, estimated_system_tokens, estimated_tools_tokens, estimated_history_tokens,
    estimated_chunk_tokens) IS NOT NULL;

-- Every version of the user's TOML file of expected steps and cache rules. The latest is in force.
CREATE TABLE IF NOT EXISTS rag_settings
(text String, actor String, applied_at DateTime64(9, 'UTC') DEFAULT now64(9))
ENGINE = MergeTree
ORDER BY applied_at
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
