"""Generates priced events inside ClickHouse, with the distributions of `workload`, which is too slow for millions."""

from datetime import datetime
from itertools import accumulate

from benchmarks.workload import CHAT_MODELS, EMBEDDING_MODELS, TENANT_COUNT
from tokenbook_ledger.storage.database import Database

_MEAN_CALLS_PER_TRACE = 2.25
_INSERT_SQL = """
INSERT INTO usage_raw (event_id, ts, provider, model, category, status, usage_state, price_basis, latency_ms, tenant,
    feature, prompt_version, step, trace_id, user_id, service, billed_input_tokens, billed_output_tokens,
    billed_cost_usd, estimated_cost_usd)
WITH cityHash64(number, {start:DateTime64(6, 'UTC')}) AS trace,
    (salt -> (cityHash64(trace, turn, salt) % 1000000 + 0.5) / 1000000) AS draw,
    toUInt32(pow({tenant_count:UInt32}, intDiv(trace, 16) % 1000000 / 1000000)) AS tenant_rank,
    [['embed', 'generate'], ['embed', 'rerank', 'generate'], ['generate'], ['plan', 'generate', 'check']] AS sequences,
    trace % 4 + 1 AS sequence_index,
    sequences[sequence_index][turn] AS step_name,
    step_name = 'embed' AS is_embedding,
    if(is_embedding, {chat_count:UInt8} + 1 + trace % 4, {model_indexes:Array(UInt8)}[toUInt32(draw(1) * 1000) + 1])
        AS model_index,
    multiIf(draw(2) < 0.02, 'error', draw(2) < 0.03 AND NOT is_embedding, 'cancelled', 'ok') AS outcome,
    least(-1500 * log(draw(3)), 15000) AS latency,
    toInt64(if(is_embedding, 130, least(exp(7.8 + 1.4 * sqrt(-2 * log(draw(4))) * cos(2 * pi() * draw(5))), 900000)))
        AS input_tokens,
    toInt64(if(is_embedding, 0, -400 * log(draw(6)))) AS output_tokens,
    toDecimal128((input_tokens + 4 * output_tokens) * [5, 25, 40, 125, 300][model_index % 5 + 1], 12) / 100000000 AS cost,
    (tenant_rank + intDiv(trace, 4) % 4) % 8 AS feature_index
SELECT generateUUIDv4(),
    {start:DateTime64(6, 'UTC')} + toIntervalMicrosecond(toInt64(number * {trace_interval_us:Float64} - latency * 1000)),
    {providers:Array(String)}[model_index], {models:Array(String)}[model_index], 'model', outcome,
    if(outcome = 'ok', 'complete', 'missing'), if(outcome = 'error', 'no_charge', 'list'), latency,
    concat('tenant-', toString(tenant_rank)), concat('feature-', toString(feature_index)),
    concat('v', toString(feature_index)), step_name, lower(hex(trace)),
    concat('u', toString(tenant_rank), '-', toString(intDiv(trace, 7) % 32)), 'api',
    if(outcome = 'ok', input_tokens, NULL), if(outcome = 'ok', output_tokens, NULL),
    if(outcome = 'ok', cost, NULL), if(outcome = 'cancelled', cost, NULL)
FROM numbers({trace_count:UInt64}) ARRAY JOIN range(1, [2, 3, 1, 3][sequence_index] + 1) AS turn
"""  # noqa: E501


def insert_events(db: Database, start: datetime, end: datetime, events_per_second: float) -> None:
    """Insert the calls that end between `start` and `end`. The caller must increment the write counters."""
    seconds = (end - start).total_seconds()
    trace_count = round(seconds * events_per_second / _MEAN_CALLS_PER_TRACE)
    models = [*CHAT_MODELS, *EMBEDDING_MODELS]
    weights = list(accumulate(weight for *_, weight in CHAT_MODELS))
    params = {
        "start": start,
        "trace_count": trace_count,
        "trace_interval_us": seconds * 1e6 / trace_count,
        "tenant_count": TENANT_COUNT,
        "chat_count": len(CHAT_MODELS),
        "providers": [provider for provider, *_ in models],
        "models": [model for _, model, *_ in models],
        "model_indexes": [1 + sum(weight < weights[-1] * draw / 1000 for weight in weights) for draw in range(1000)],
    }
    db.insert_select(_INSERT_SQL, params)
