"""Reads a whole ledger through `GET /v1/events?cursor=` over loopback HTTP, and measures the worker's check of copies.

CPU seconds are those of this process, which runs the client, the console and the embedded ClickHouse.

Usage: python -m benchmarks.event_feed [EVENT_COUNT]
"""

import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from decimal import Decimal
from itertools import batched
from pathlib import Path

import httpx2
import msgspec

from benchmarks import workload
from benchmarks.deduplication import BATCH_SIZE
from tokenbook_console.api.context import Services
from tokenbook_console.local.ports import LOOPBACK
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import serve_in_background
from tokenbook_ledger.access.tokens import TokenStore
from tokenbook_ledger.feed.pages import MAX_PAGE_SIZE
from tokenbook_ledger.ingestion.conflicts import remove_conflicting_copies
from tokenbook_ledger.ingestion.decode import decode_records
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations

TOKEN = "dummy-benchmark-token"
IDLE_POLL_COUNT = 20


class Entry(msgspec.Struct):
    billed_cost_usd: Decimal | None


class Page(msgspec.Struct):
    events: list[Entry]
    next_cursor: str
    has_more: bool


@contextmanager
def measure_step(name: str, count: int, unit: str = "events") -> Iterator[None]:
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    yield
    cpu_seconds, wall_seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    print(f"{name:26}{cpu_seconds:8.2f} CPU s{wall_seconds:8.2f} s{count / cpu_seconds:12,.0f} {unit} per CPU second")


def store_events(db: Database, event_count: int) -> None:
    """The events have no `fixed_ts`, so the worker checks all of them. That check is also timed separately."""
    records = workload.generate_records(event_count, span=timedelta(hours=6) * event_count / 1_000_000)
    values = (record.value.replace(b'"fixed_ts":true', b'"fixed_ts":false') for record in records)
    pipeline, check_seconds, store_seconds = Pipeline(db), 0.0, 0.0
    for batch in map(list, batched(values, BATCH_SIZE, strict=False)):
        decoded, started_at = decode_records(batch), time.process_time()
        remove_conflicting_copies(db, decoded)
        checked_at = time.process_time()
        pipeline.store_fetches([Fetch("bench", 0, list(range(len(batch))), batch, len(batch))])
        check_seconds += checked_at - started_at
        store_seconds += time.process_time() - checked_at
    print(f"{'Worker':26}{store_seconds:8.2f} CPU s, of which the check of copies takes {check_seconds:.2f}")


def read_feed(client: httpx2.Client, cursor: str = "start") -> tuple[str, Decimal]:
    """Return the last cursor and the sum of the entries' costs."""
    page, total = Page([], cursor, has_more=True), Decimal(0)
    while page.has_more:
        response = client.get("/v1/events", params={"cursor": page.next_cursor, "limit": MAX_PAGE_SIZE})
        page = msgspec.json.decode(response.raise_for_status().content, type=Page)
        total += sum(entry.billed_cost_usd or 0 for entry in page.events)
    return page.next_cursor, total


def run_benchmark(db: Database, client: httpx2.Client, event_count: int) -> None:
    store_events(db, event_count)
    expected_total = db.query_value("SELECT sum(billed_cost_usd) FROM usage_events")
    for name in ("First consumer", "Second consumer"):
        with measure_step(name, event_count):
            cursor, total = read_feed(client)
        assert total == expected_total, (total, expected_total)
    with measure_step("Polls without a change", IDLE_POLL_COUNT, "polls"):
        for _ in range(IDLE_POLL_COUNT):
            read_feed(client, cursor)
    for table in ("usage_raw", "feed_entries"):
        sql = "SELECT total_bytes FROM system.tables WHERE database = currentDatabase() AND name = {table:String}"
        print(f"{table:26}{db.query_value(sql, {'table': table}) / event_count:8.1f} bytes per event")


def main(event_count: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as directory, closing(Database.from_directory(Path(directory))) as db:
        apply_migrations(db)
        ensure_first_card(db)
        app = create_app(Services(db, Publisher({}, "unused"), TokenStore(db, TOKEN)))
        listener = socket.create_server((LOOPBACK, 0))
        url, headers = f"http://{LOOPBACK}:{listener.getsockname()[1]}", {"Authorization": f"Bearer {TOKEN}"}
        client = httpx2.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        with serve_in_background(app, listener), client:
            run_benchmark(db, client, event_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
