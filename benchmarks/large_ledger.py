"""Generates a month of RAG answers and agent runs inside ClickHouse. The worker has its own benchmarks.

Two thirds of the events belong to answers. An answer is an embedding, a search and a generation. Tenants follow Zipf's
law, and each has 32 users. One answer in ten is sampled, and one in ten has an outcome.

The other third belongs to runs. Half of the runs have one call, most others up to 12, and one in a thousand loops for
up to 400. Calls are 8 seconds apart, so some runs span two hours.

Usage: python -m benchmarks.large_ledger DIRECTORY [--events N]
"""

import argparse
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import workload
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.ingestion.labels import MetricLabels
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_hours
from tokenbook_ledger.storage.metric_labels import DIMENSIONS
from tokenbook_ledger.storage.sealer import seal_finished_periods

DAY_COUNT = 30
MEAN_CALLS_PER_RUN = 4.2
_ANSWER_MODELS = [(provider, model) for provider, model, weight in workload.CHAT_MODELS if weight >= 1 / 6]

_INSERT_ANSWERS_SQL = """
INSERT INTO usage_raw (event_id, ts, provider, model, status, usage_state, operation, category, step, tenant, user_id,
    feature, workflow, service, prompt_version, trace_id, request_id, tags, latency_ms, billed_input_tokens,
    billed_output_tokens, billed_cost_usd, price_basis, estimated_system_tokens, estimated_chunk_tokens,
    estimated_question_tokens, prompt_profile, rate_card, pricing_revision)
WITH intDiv(number, 3) + {first_answer:UInt64} AS answer, number % 3 + 1 AS nth, cityHash64(answer) AS draw,
    4 + 4 * (draw % 3) AS k, toUInt32(pow({tenants:UInt32}, cityHash64(answer, 1) / pow(2, 64))) AS rank,
    nth = 3 AND answer % 10 = 0 AS sampled, (rank + draw % 4) % 8 AS feature_index,
    {models:Array(Tuple(String, String))}[(2 * feature_index + draw % 5 % 2) % {model_count:UInt8} + 1] AS generator,
    [40, 0, 1560 + 450 * k][nth] AS input, if(nth = 3, 100 + draw % 700, 0) AS output
SELECT generateUUIDv4(),
    {start:DateTime64(6, 'UTC')} + toIntervalMicrosecond(toInt64(number / {answers:UInt64} / 3 * 864e8)),
    ['openai', 'pinecone', generator.1][nth], ['text-embedding-3-small', '', generator.2][nth],
    if(cityHash64(answer, nth) % 50 = 0, 'error', 'ok'), 'complete', ['embeddings', '', 'chat'][nth],
    ['model', 'vector_search', 'model'][nth], ['embed', 'search', 'generate'][nth], concat('tenant-', rank),
    concat('u', rank, '-', intDiv(draw, 1000) % 32), concat('feature-', feature_index), concat('flow-', draw % 4), 'api',
    concat('v', draw % 2), hex(draw), hex(sipHash64(answer, nth)), if(nth = 3, map('k', toString(k)), map()),
    draw % 3000, input, output, toDecimal128(20 + 2 * input + 10 * output, 12) / 1000000, 'list',
    if(sampled, 1500, NULL), if(sampled, 450 * k, NULL), if(sampled, 60, NULL),
    if(sampled, concat('{"weight":10,"counted":', input, ',"kinds":"csq","sizes":[', 450 * k, ',1500,60],"hashes":"',
        leftPad(hex(draw), 10, '0'), '0000000000', leftPad(hex(answer), 10, '0'), '"}'), ''), {card:String}, 1
FROM numbers(3 * {answers:UInt64})
"""  # noqa: E501
_INSERT_OUTCOMES_SQL = """
INSERT INTO outcome_notices
WITH number + {first_answer:UInt64} AS answer
SELECT generateUUIDv4(), {start:DateTime64(6, 'UTC')} + toIntervalSecond(intDiv(number * 86400, {answers:UInt64}) + 30),
    hex(cityHash64(answer)), answer % 50 > 0
FROM numbers({answers:UInt64}) WHERE answer % 10 = 0
"""
_INSERT_RUNS_SQL = """
INSERT INTO usage_raw (event_id, ts, provider, model, category, status, usage_state, price_basis, tenant, workflow,
    prompt_version, trace_id, tags, billed_input_tokens, billed_output_tokens, billed_cost_usd, rate_card, pricing_revision)
WITH number + {first_run:UInt64} AS run, intDiv(run, 4) AS session, cityHash64(run) AS random,
    multiIf(random % 1000 = 0, 20 + intDiv(random, 1000) % 381, random % 2, 1, 2 + intDiv(random, 1000) % 11) AS calls,
    concat('agent-', toString(session % 20)) AS root, concat('tool-', toString(turn % 8)) AS tool,
    500 + 300 * turn + cityHash64(run, turn) % 4000 AS input_tokens, 20 + cityHash64(turn, run) % 600 AS output_tokens
SELECT generateUUIDv4(),
    {start:DateTime64(6, 'UTC')} + toIntervalMicrosecond(intDiv(number * 86400000000, {runs:UInt64}) + turn * 8000000) AS ts,
    'openai', 'gpt-4o', 'model', 'ok', 'complete', 'list', concat('tenant-', toString(cityHash64(session) % 1000)),
    concat('workflow-', toString(session % 10)), concat('v', toString(intDiv(random, 7) % 5)), lower(hex(sipHash128(run))),
    mapFilter((key, value) -> value != '', map(
        'agent', multiIf(calls = 1, '', turn % 3 = 2, 'reader', root),
        'tool', if(turn % 3 = 2, tool, ''),
        'call_path', multiIf(calls = 1, '', turn % 3 = 2, concat(root, '/tool:', tool, '/reader'), root),
        'session_id', if(session % 2, lower(hex(sipHash128(session, 1))), ''))),
    input_tokens, output_tokens, toDecimal128(input_tokens * 25 + output_tokens * 100, 12) / 10000000, {card:String}, 1
FROM numbers({runs:UInt64}) ARRAY JOIN range(calls) AS turn
WHERE ts < now()
"""  # noqa: E501


def populate_ledger(db: Database, event_count: int) -> None:
    """Store about `event_count` events in the 30 days before now, and seal every finished period."""
    prepare_ledger(db)
    now, card_id = datetime.now(UTC), load_timeline(db).current.id
    answer_count = round(event_count * 2 / 3 / 3 / DAY_COUNT)
    run_count = round(event_count / 3 / MEAN_CALLS_PER_RUN / DAY_COUNT)
    for day in range(DAY_COUNT):
        params = {
            "start": now - DAY * (DAY_COUNT - day),
            "answers": answer_count,
            "first_answer": day * answer_count,
            "runs": run_count,
            "first_run": day * run_count,
            "card": card_id,
            "tenants": workload.TENANT_COUNT,
            "models": _ANSWER_MODELS,
            "model_count": len(_ANSWER_MODELS),
        }
        for statement in (_INSERT_ANSWERS_SQL, _INSERT_OUTCOMES_SQL, _INSERT_RUNS_SQL):
            db.insert_select(statement, params)
    invalidate_hours(
        db, [row["hour"] for row in db.query_rows("SELECT DISTINCT toStartOfHour(ts) AS hour FROM usage_raw")]
    )
    MetricLabels(db).register_values(db.query_frame(f"SELECT DISTINCT {', '.join(DIMENSIONS)} FROM usage_raw"))
    seal_finished_periods(db, "hour", "day")
    wait_for_merges(db)


def wait_for_merges(db: Database) -> None:
    while db.query_value("SELECT count() FROM system.merges"):
        time.sleep(0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--events", type=int, default=100_000_000)
    options = parser.parse_args()
    with closing(Database.from_directory(options.directory)) as db:
        populate_ledger(db, options.events)
        print(f"{db.query_value('SELECT count() FROM usage_raw'):,} events in {options.directory}")


if __name__ == "__main__":
    main()
