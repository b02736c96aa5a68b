"""The time of a retag and an erasure on a million events, and the worker's cost with thousands of erasures.

CPU seconds include the embedded ClickHouse.

Usage: python -m benchmarks.corrections
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from itertools import batched
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import workload
from benchmarks.generated_events import insert_events
from tokenbook_ledger.corrections import erase, requests, retag
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.rates.repricing import run_job
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_schemas.event import EARLIEST_TS, LATEST_TS

EVENT_COUNT = 1_000_000
ERASURE_COUNT = 5000
BATCH_SIZE, BATCH_COUNT = 20_000, 7


def open_ledger(directory: str, name: str) -> Database:
    apply_migrations(db := Database.from_directory(Path(directory), name))
    ensure_first_card(db)
    return db


@contextmanager
def print_duration(name: str) -> Iterator[None]:
    cpu_started_at, started_at = time.process_time(), time.perf_counter()
    yield
    print(f"{name:48}{time.process_time() - cpu_started_at:8.2f} CPU s{time.perf_counter() - started_at:8.2f} s")


def measure_commands(db: Database) -> None:
    insert_events(db, workload.START_TIME, workload.START_TIME + timedelta(days=1), EVENT_COUNT / 86_400)
    user = {"tenant": "tenant-1", "user_id": "u1-1"}
    with print_duration("erasure, with its preview"):
        erasure = erase.preview_erasure(db, requests.ErasureRequest(**user))
        confirmed = requests.ConfirmErasureRequest(**user, reason="Benchmark", revision=erasure.confirm.revision)
        run_job(erase.erase_user(db, confirmed, "benchmark"))
    print(f"  {erasure.events:,} events")
    for where, labels in (({"tenant": "tenant-1"}, {"tenant": "acme"}), ({"service": "api"}, {"account": "prod"})):
        with print_duration(f"preview of {labels}"):
            preview = run_job(retag.preview_retag(db, requests.RetagRequest(where=where, set=labels)))
        request = requests.ConfirmRetagRequest(where=where, set=labels, reason="Benchmark", **dict(preview.confirm))
        with print_duration(f"retag of {preview.total.events:,} events"):
            run_job(retag.retag_events(db, request, "benchmark"))


def insert_erasures(db: Database, users: list[tuple[str, str]], end: datetime) -> None:
    timeline = CorrectionTimeline(hash_key="benchmark")
    entries = (
        Correction(revision, "erase", EARLIEST_TS, end, {"tenant": tenant}, {"user_id": timeline.hash_identifier(user)})
        for revision, (tenant, user) in enumerate(users, 1)
    )
    db.insert_rows("corrections", [asdict(entry) | {"hash_key": timeline.hash_key} for entry in entries])


def measure_worker(directory: str) -> None:
    """The ledgers take each batch in turn, so that a change in the machine's load affects all of them."""
    values = [record.value for record in workload.generate_records(BATCH_SIZE * BATCH_COUNT, span=timedelta(hours=1))]
    events = map(msgspec.json.decode, values)
    users = list(
        dict.fromkeys((event.get("tenant") or "", event["user_id"]) for event in events if event.get("user_id"))
    )
    ends = {"no corrections": None, "new calls": workload.START_TIME, "replayed calls": LATEST_TS}
    pipelines = {}
    for index, (name, end) in enumerate(ends.items()):
        pipelines[name] = Pipeline(db := open_ledger(directory, f"worker_{index}"))
        if end:
            insert_erasures(db, users[:ERASURE_COUNT], end)
    durations: dict[str, list[float]] = {name: [] for name in ends}
    for batch in batched(values, BATCH_SIZE, strict=False):
        for name, pipeline in pipelines.items():
            started_at = time.process_time()
            pipeline.store_fetches([Fetch("bench", 0, list(range(len(batch))), list(batch), len(batch))])
            durations[name].append(time.process_time() - started_at)
    print(f"Median CPU time of a batch of {BATCH_SIZE:,} events, with {len(users[:ERASURE_COUNT]):,} erasures or none:")
    for name, seconds in durations.items():
        print(f"  {name:20}{median(seconds) * 1000:8.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, closing(open_ledger(directory, "commands")) as db:
        measure_worker(directory)
        measure_commands(db)


if __name__ == "__main__":
    main()
