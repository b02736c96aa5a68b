-- The events of `tokenbook rag answers`. A `unit` is one trace, the corpus of one index version, or all untraced events.
-- An `item` is the hash of a line item's name, plus 2 for a model call and 1 for an event whose cost is partial.
CREATE OR REPLACE VIEW answer_events AS
WITH multiIf(category != 'model', cityHash64(category), operation = 'embeddings', cityHash64('embedding'),
        operation = 'rerank', cityHash64('rerank'), cityHash64('generation')) AS line,
    index_version != '' AND (step IN ('index', 'indexing', 'ingest') OR category = 'indexing'
        OR trace_id = '' AND only_embeds) AS is_corpus
SELECT *,
    CAST(line = cityHash64('embedding') OR step IN ('embed', 'embedding') OR position(model, 'embed') > 0, 'UInt8') AS only_embeds,
    if(is_corpus, cityHash64(index_version, 1), cityHash64(trace_id)) AS unit,
    CAST(multiIf(is_corpus, 2, trace_id = '', 3, 1), 'Enum8(\'trace\' = 1, \'corpus\' = 2, \'untraced\' = 3)') AS unit_kind,
    CAST(bitShiftLeft(line, 2) + 2 * (category = 'model') + (unpriced_calls OR missing_usage_calls OR partial_usage_calls), 'UInt64') AS item
FROM usage_measures
WHERE status != 'refused';

-- A part is the events of one unit and tenant in one hour. Nothing in it depends on outcomes or on the RAG settings.
-- `steps` has hashes, and `last_ts` is 0 for a trace. `label_delays` has the microseconds from `first_ts` to the last event with each of the six labels.
-- `has_foreign_gap` marks a traced event with a partial cost that belongs to a corpus or has another workflow.
CREATE TABLE IF NOT EXISTS answer_parts_sealed
(
    is_row Bool,
    seal UInt64,
    hour DateTime('UTC'),
    tenant String CODEC(ZSTD),
    unit UInt64 CODEC(NONE),
    unit_kind Enum8('trace' = 1, 'corpus' = 2, 'untraced' = 3),
    workflow LowCardinality(String),
    index_version LowCardinality(String),
    prompt_version LowCardinality(String),
    k LowCardinality(String),
    chunk_size LowCardinality(String),
    rerank_depth LowCardinality(String),
    only_embeds UInt8,
    steps Array(UInt64) CODEC(ZSTD),
    items Array(UInt64) CODEC(ZSTD),
    item_costs Array(Decimal(38, 12)) CODEC(ZSTD),
    label_delays Array(UInt32) CODEC(ZSTD),
    first_ts DateTime64(6, 'UTC') CODEC(T64, LZ4),
    last_ts DateTime64(6, 'UTC') CODEC(T64, LZ4),
    calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    has_foreign_gap UInt8,
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
-- A query reads either a few hours, or one tenant in every hour. Intervals of six hours keep both short.
PRIMARY KEY (is_row, toStartOfInterval(hour, toIntervalHour(6)), tenant)
ORDER BY (is_row, toStartOfInterval(hour, toIntervalHour(6)), tenant, hour, unit)
SETTINGS auto_statistics_types = '', index_granularity = 4096;

-- A label is that of the last event that has one. Its hash breaks ties in `ts`, so that each read gives one result.
CREATE OR REPLACE VIEW answer_parts_live AS
WITH bitShiftLeft(toUInt64(toUnixTimestamp64Micro(ts) % 3600000000), 32) AS position_in_hour,
    e.unit_kind = 'trace' AS is_trace, tags['k'] AS k_tag, tags['chunk_size'] AS size_tag, tags['rerank_depth'] AS depth_tag,
    groupArray(item) AS event_items, groupArray(e.billed_cost_usd) AS event_costs
SELECT hour, tenant, unit, any(e.unit_kind) AS unit_kind,
    toLowCardinality(argMaxIf(toString(e.workflow), position_in_hour + toUInt32(cityHash64(e.workflow)), is_trace AND e.workflow != '')) AS workflow,
    toLowCardinality(argMaxIf(toString(e.index_version), position_in_hour + toUInt32(cityHash64(e.index_version)), e.index_version != '')) AS index_version,
    toLowCardinality(argMaxIf(toString(e.prompt_version), position_in_hour + toUInt32(cityHash64(e.prompt_version)), is_trace AND e.prompt_version != '')) AS prompt_version,
    toLowCardinality(argMaxIf(k_tag, position_in_hour + toUInt32(cityHash64(k_tag)), is_trace AND k_tag != '')) AS k,
    toLowCardinality(argMaxIf(size_tag, position_in_hour + toUInt32(cityHash64(size_tag)), is_trace AND size_tag != '')) AS chunk_size,
    toLowCardinality(argMaxIf(depth_tag, position_in_hour + toUInt32(cityHash64(depth_tag)), is_trace AND depth_tag != '')) AS rerank_depth,
    min(e.only_embeds) AS only_embeds,
    arrayCompact(arraySort(groupArrayIf(cityHash64(step), is_trace AND step != ''))) AS steps,
    arrayCompact(arraySort(event_items)) AS items,
    arrayMap(key -> arraySum((cost, other) -> cost * (other = key), event_costs, event_items), items) AS item_costs,
    arrayMap(time -> toUInt32(greatest(toUnixTimestamp64Micro(time) - toUnixTimestamp64Micro(first_ts), 0)), [
        maxIf(ts, e.workflow != ''), maxIf(ts, e.index_version != ''), maxIf(ts, e.prompt_version != ''),
        maxIf(ts, k_tag != ''), maxIf(ts, size_tag != ''), maxIf(ts, depth_tag != '')]) AS label_delays,
    min(ts) AS first_ts,
    maxIf(ts, NOT is_trace) AS last_ts,
    sum(e.calls) AS calls,
    sum(e.billed_input_tokens) AS billed_input_tokens,
    sum(e.unpriced_calls) AS unpriced_calls,
    sum(e.missing_usage_calls) AS missing_usage_calls,
    sum(e.partial_usage_calls) AS partial_usage_calls,
    sum(e.approximate_calls) AS approximate_calls,
    toUInt8(arrayExists(key -> unit_kind = 'corpus' OR key != cityHash64(workflow), groupArrayIf(cityHash64(e.workflow), trace_id != '' AND bitTest(item, 0)))) AS has_foreign_gap,
    sum(e.billed_cost_usd) AS billed_cost_usd
FROM answer_events AS e
GROUP BY hour, tenant, unit;

CREATE OR REPLACE VIEW answer_parts_seals AS
SELECT hour, max(seal) AS latest FROM answer_parts_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_answer_parts AS
WITH (SELECT groupArray((hour, latest)) FROM answer_parts_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM answer_parts_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM answer_parts_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));

-- What the totals of an hour need to know about the other hours. `storage/answer_links.py` appends the rows.
--   `shared_trace`: a trace of the hour has a second part. `value` is the low 32 bits of its unit.
--   `new_outcome`: a trace of the hour has a new outcome.
--   `events_linked`, `outcomes_linked`: the rows above exist for the hour's events or outcomes, as of the version `value`.
CREATE TABLE IF NOT EXISTS answer_links
(
    kind Enum8('shared_trace' = 1, 'new_outcome' = 2, 'events_linked' = 3, 'outcomes_linked' = 4),
    hour DateTime('UTC'),
    value UInt64
)
ENGINE = MergeTree
ORDER BY (kind, hour)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, auto_statistics_types = '';

-- A link invalidates the totals of its hour, as a write does. An hour has no counter until its events are linked.
CREATE OR REPLACE VIEW answer_totals_counters AS
SELECT hour, writes.counter + links.link_count AS counter, last_bump
FROM hour_counters AS writes INNER JOIN (
    SELECT hour, countIf(kind IN ('shared_trace', 'new_outcome')) AS link_count,
        maxIf(value, kind = 'events_linked') AS linked_counter
    FROM answer_links GROUP BY hour
) AS links USING hour
WHERE writes.counter = links.linked_counter;

-- Sums the parts that are whole answers and have equal labels, steps and items, with their outcomes. `scope` is `all`
-- for the sums of all tenants, `tenant` for those of each tenant with many parts in the hour, and `shared` for a copy
-- of a part of a shared trace.
-- Outside `shared`, `unit` only identifies the row, and `last_ts` is the latest start of a trace.
CREATE TABLE IF NOT EXISTS answer_totals_sealed
(
    is_row Bool,
    seal UInt64,
    hour DateTime('UTC') CODEC(ZSTD),
    scope Enum8('all' = 1, 'shared' = 2, 'tenant' = 3),
    tenant LowCardinality(String),
    unit UInt64 CODEC(NONE),
    unit_kind Enum8('trace' = 1, 'corpus' = 2, 'untraced' = 3),
    workflow LowCardinality(String),
    index_version LowCardinality(String),
    prompt_version LowCardinality(String),
    k LowCardinality(String),
    chunk_size LowCardinality(String),
    rerank_depth LowCardinality(String),
    only_embeds UInt8,
    steps Array(UInt64),
    items Array(UInt64),
    item_costs Array(Decimal(38, 12)) CODEC(ZSTD),
    label_delays Array(UInt32),
    first_ts DateTime64(6, 'UTC') CODEC(T64, LZ4),
    last_ts DateTime64(6, 'UTC') CODEC(T64, LZ4),
    calls UInt64 CODEC(T64, LZ4),
    billed_input_tokens Int64 CODEC(T64, LZ4),
    unpriced_calls UInt64 CODEC(T64, LZ4),
    missing_usage_calls UInt64 CODEC(T64, LZ4),
    partial_usage_calls UInt64 CODEC(T64, LZ4),
    approximate_calls UInt64 CODEC(T64, LZ4),
    has_foreign_gap UInt8,
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD),
    answers UInt64 CODEC(T64, LZ4),
    judged_answers UInt64 CODEC(T64, LZ4),
    correct_answers UInt64 CODEC(T64, LZ4),
    judged_cost Decimal(38, 12) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
PRIMARY KEY (is_row, scope, tenant, hour)
ORDER BY (is_row, scope, tenant, hour, unit)
SETTINGS auto_statistics_types = '';

-- The parameter `hours` also limits the outcomes, which a condition outside the view could not.
CREATE OR REPLACE VIEW answer_totals_live AS
WITH parts AS (
    SELECT * FROM answer_parts_sealed
    WHERE is_row = true AND hour IN {hours:Array(DateTime('UTC'))} AND (hour, seal) IN (
        SELECT hour, max(seal) FROM answer_parts_sealed WHERE is_row = false AND hour IN {hours:Array(DateTime('UTC'))} GROUP BY hour))
SELECT hour,
    CAST(scope_number, 'Enum8(\'all\' = 1, \'shared\' = 2, \'tenant\' = 3)') AS scope,
    toLowCardinality(if(scope_number = 1, '', any(p.tenant))) AS tenant,
    if(scope_number = 2, any(p.unit), row_key) AS unit,
    any(p.unit_kind) AS unit_kind,
    toLowCardinality(any(p.workflow)) AS workflow,
    toLowCardinality(any(p.index_version)) AS index_version,
    toLowCardinality(any(p.prompt_version)) AS prompt_version,
    toLowCardinality(any(p.k)) AS k,
    toLowCardinality(any(p.chunk_size)) AS chunk_size,
    toLowCardinality(any(p.rerank_depth)) AS rerank_depth,
    any(p.only_embeds) AS only_embeds,
    any(p.steps) AS steps,
    any(p.items) AS items,
    sumForEach(p.item_costs) AS item_costs,
    anyIf(p.label_delays, is_shared) AS label_delays,
    min(p.first_ts) AS first_ts,
    max(greatest(p.first_ts, p.last_ts)) AS last_ts,
    sum(p.calls) AS calls,
    sum(p.billed_input_tokens) AS billed_input_tokens,
    sum(p.unpriced_calls) AS unpriced_calls,
    sum(p.missing_usage_calls) AS missing_usage_calls,
    sum(p.partial_usage_calls) AS partial_usage_calls,
    sum(p.approximate_calls) AS approximate_calls,
    max(p.has_foreign_gap) AS has_foreign_gap,
    sum(p.billed_cost_usd) AS billed_cost_usd,
    countIf(is_whole) AS answers,
    countIf(is_whole AND is_judged) AS judged_answers,
    countIf(is_whole AND is_correct) AS correct_answers,
    sumIf(p.billed_cost_usd, is_whole AND is_judged) AS judged_cost
FROM (
    SELECT *,
        unit_kind = 'trace' AND (hour, toUInt32(unit)) IN (
            SELECT hour, toUInt32(value) FROM answer_links
            WHERE kind = 'shared_trace' AND hour IN {hours:Array(DateTime('UTC'))}) AS is_shared,
        unit_kind = 'trace' AND NOT is_shared AS is_whole,
        (hour, tenant) IN (SELECT hour, tenant FROM parts GROUP BY hour, tenant HAVING count() >= 200) AS is_large_tenant,
        cityHash64(hour, unit * is_shared, unit_kind, workflow, index_version, prompt_version, k, chunk_size, rerank_depth,
            only_embeds, steps, items) AS shape
    FROM parts
) AS p
LEFT JOIN (
    SELECT cityHash64(trace_id) AS unit, true AS is_judged, argMax(correct, (ts, event_id)) AS is_correct
    FROM outcome_notices WHERE unit IN (SELECT unit FROM parts) GROUP BY unit
) AS outcomes ON p.unit = outcomes.unit
ARRAY JOIN multiIf(is_shared, [2], is_large_tenant, [1, 3], [1]) AS scope_number
GROUP BY hour, scope_number, cityHash64(shape, if(scope_number = 1, 0, cityHash64(p.tenant))) AS row_key;

CREATE OR REPLACE VIEW answer_totals_seals AS
SELECT hour, max(seal) AS latest FROM answer_totals_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM answer_totals_counters);

-- Unlike the other rollups, it omits the hours without a valid seal.
CREATE OR REPLACE VIEW usage_answer_totals AS
SELECT * EXCEPT (is_row, seal) FROM answer_totals_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT hour, latest FROM answer_totals_seals);

-- The sampled calls, with the columns that the reports of segments and advice read.
CREATE TABLE IF NOT EXISTS samples_sealed
(
    is_row Bool,
    seal UInt64,
    hour DateTime('UTC') CODEC(ZSTD),
    ts DateTime64(6, 'UTC') CODEC(T64, LZ4),
    event_key UInt64 CODEC(NONE),
    tenant LowCardinality(String),
    service LowCardinality(String),
    environment LowCardinality(String),
    feature LowCardinality(String),
    workflow LowCardinality(String),
    step LowCardinality(String),
    prompt_version LowCardinality(String),
    provider LowCardinality(String),
    model LowCardinality(String),
    requested_model LowCardinality(String),
    service_tier LowCardinality(String),
    speed LowCardinality(String),
    region LowCardinality(String),
    account LowCardinality(String),
    price_context LowCardinality(String),
    status LowCardinality(String),
    job_role LowCardinality(String),
    usage_state LowCardinality(String),
    usage_flag LowCardinality(String),
    error_type LowCardinality(String),
    part UInt16,
    http_status Nullable(UInt16),
    billed_input_tokens Nullable(Int64) CODEC(T64, LZ4),
    billed_cache_read_tokens Nullable(Int64) CODEC(T64, LZ4),
    billed_cache_write_tokens Nullable(Int64) CODEC(T64, LZ4),
    billed_output_tokens Nullable(Int64) CODEC(T64, LZ4),
    billed_reasoning_tokens Nullable(Int64) CODEC(T64, LZ4),
    billed_units Map(String, Float64),
    estimated_input_tokens Nullable(Int64),
    estimated_output_tokens Nullable(Int64),
    estimated_system_tokens Int64 CODEC(T64, LZ4),
    estimated_tools_tokens Int64 CODEC(T64, LZ4),
    estimated_history_tokens Int64 CODEC(T64, LZ4),
    estimated_chunk_tokens Int64 CODEC(T64, LZ4),
    estimated_question_tokens Int64 CODEC(T64, LZ4),
    estimated_framing_tokens Int64 CODEC(T64, LZ4),
    prompt_profile String CODEC(ZSTD),
    weight Float64,
    site UInt64,
    is_replayable UInt8,
    calls UInt8,
    billed_cost_usd Decimal(38, 12) CODEC(ZSTD)
)
ENGINE = ReplacingMergeTree(seal)
PARTITION BY toYYYYMM(hour)
PRIMARY KEY (is_row, toStartOfDay(hour), tenant)
ORDER BY (is_row, toStartOfDay(hour), tenant, hour, ts, event_key)
SETTINGS auto_statistics_types = '';

-- `site` identifies a call site, and `is_replayable` marks the calls that advice can be based on.
CREATE OR REPLACE VIEW sampled_calls AS
SELECT * REPLACE (
        ifNull(s.estimated_system_tokens, 0) AS estimated_system_tokens,
        ifNull(s.estimated_tools_tokens, 0) AS estimated_tools_tokens,
        ifNull(s.estimated_history_tokens, 0) AS estimated_history_tokens,
        ifNull(s.estimated_chunk_tokens, 0) AS estimated_chunk_tokens,
        ifNull(s.estimated_question_tokens, 0) AS estimated_question_tokens,
        ifNull(s.estimated_framing_tokens, 0) AS estimated_framing_tokens,
        ifNull(s.billed_cost_usd, 0) AS billed_cost_usd),
    CAST(cityHash64(service, feature, step, prompt_version, provider, model), 'UInt64') AS site,
    CAST(prompt_profile != '' AND ifNull(billed_input_tokens, 0) > 0 AND usage_state = 'complete', 'UInt8') AS is_replayable
FROM prompt_samples AS s;

CREATE OR REPLACE VIEW samples_live AS
SELECT hour, ts, cityHash64(event_id) AS event_key, toLowCardinality(s.tenant) AS tenant, service, environment, feature,
    workflow, step, prompt_version, provider, model, requested_model, service_tier, speed, region, account, price_context,
    status, job_role, usage_state, usage_flag, error_type, part, http_status, billed_input_tokens,
    billed_cache_read_tokens, billed_cache_write_tokens, billed_output_tokens, billed_reasoning_tokens, billed_units,
    estimated_input_tokens, estimated_output_tokens, estimated_system_tokens, estimated_tools_tokens,
    estimated_history_tokens, estimated_chunk_tokens, estimated_question_tokens, estimated_framing_tokens,
    prompt_profile, weight, site, is_replayable, toUInt8(1) AS calls, billed_cost_usd
FROM sampled_calls AS s;

CREATE OR REPLACE VIEW samples_seals AS
SELECT hour, max(seal) AS latest FROM samples_sealed WHERE is_row = false GROUP BY hour
HAVING (hour, bitShiftRight(latest, 32)) IN (SELECT hour, counter FROM hour_counters);

CREATE OR REPLACE VIEW usage_samples AS
WITH (SELECT groupArray((hour, latest)) FROM samples_seals) AS valid_seals
SELECT * EXCEPT (is_row, seal) FROM samples_sealed
WHERE is_row = true AND (hour, seal) IN (SELECT valid.1, valid.2 FROM (SELECT arrayJoin(valid_seals) AS valid))
UNION ALL
SELECT * FROM samples_live
WHERE hour IN (SELECT hour FROM hour_bumps WHERE hour NOT IN (SELECT arrayJoin(valid_seals).1));
