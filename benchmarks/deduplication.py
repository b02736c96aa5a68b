"""CPU time of the worker's pipeline, embedded ClickHouse included, for traffic with and without duplicate records.

Usage: python -m benchmarks.deduplication [CASE ...]
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import timedelta
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from benchmarks import workload
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations

BATCH_SIZE = 50_000
SPAN_COUNT = 20_000

type Event = dict[str, Any]


def generate_traffic(count: int, *, is_proxied: bool = False) -> Iterator[Event]:
    """The workload of `throughput`, with a response id on each chat call."""
    for record in workload.generate_records(count, span=timedelta(hours=6) * count / 1_000_000):
        event = msgspec.json.decode(record.value)
        if event["operation"] == "chat" and event["status"] != "error":
            event["response_id"] = f"chatcmpl-{uuid4().hex}"
        yield event
        if is_proxied:
            yield event | {"event_id": uuid4(), "service": "gateway", "tenant": None, "tags": {"via": "gateway"}}


def generate_equal_spans(*, has_events: bool = False, is_nested: bool = False, **fields: str) -> Iterator[Event]:
    """Spans of one trace that are equal in model, counts and time."""
    call = {"ts": workload.START_TIME, "provider": "openai", "model": "gpt-4o", "status": "ok", "trace_id": "a" * 32}
    call |= {"billed_input_tokens": 1000, "billed_output_tokens": 100, "latency_ms": 2000, "fixed_ts": True, **fields}
    for index in range(SPAN_COUNT):
        tags = {"otel.scope": "openai", "otel.parent_span_id": f"outer-{index}"}
        yield call | {"event_id": uuid4(), "from_span": f"inner-{index}", "tags": tags}
        if is_nested:
            yield call | {"event_id": uuid4(), "from_span": f"outer-{index}", "tags": {"otel.scope": "langchain"}}
        if has_events:
            yield call | {"event_id": uuid4()}


CASES: dict[str, Callable[[], Iterator[Event]]] = {
    "no-duplicates": partial(generate_traffic, 500_000),
    "all-proxied": partial(generate_traffic, 50_000, is_proxied=True),
    "spans": generate_equal_spans,
    "spans-and-events": partial(generate_equal_spans, has_events=True),
    "nested-spans": partial(generate_equal_spans, is_nested=True),
    "constant-id": partial(generate_equal_spans, has_events=True, response_id="chatcmpl-0123456789abcdef"),
}


def run_case(name: str, db: Database) -> None:
    apply_migrations(db)
    ensure_first_card(db)
    values: list[bytes | None] = [msgspec.json.encode(event) for event in CASES[name]()]
    pipeline, started_at = Pipeline(db), time.process_time()
    for batch in batched(values, BATCH_SIZE, strict=False):
        pipeline.store_fetches([Fetch("bench", 0, list(range(len(batch))), list(batch), len(batch))])
    cpu_seconds = time.process_time() - started_at
    call_count = db.query_value("SELECT count() FROM usage_events")
    print(f"{name:18}{len(values):>10,}{call_count:>10,}{cpu_seconds:>14.2f}{len(values) / cpu_seconds:>24,.0f}")


def main(names: list[str]) -> None:
    print(f"{'Case':18}{'records':>10}{'calls':>10}{'CPU seconds':>14}{'records per CPU second':>24}")
    with tempfile.TemporaryDirectory() as directory:
        for index, name in enumerate(names or CASES):
            with closing(Database.from_directory(Path(directory), f"case_{index}")) as db:
                run_case(name, db)


if __name__ == "__main__":
    main(sys.argv[1:])
