"""Whether two workers share a backlog without contention, on one Apache Kafka topic and one ClickHouse over HTTP.

One worker, and then two, store the same records in a new ledger and seal it on their own schedule. The CPU time is that
of the workers and of ClickHouse, from the first seek until every hour and day is sealed.

Usage: python -m benchmarks.two_workers [--events N] [--seed N]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, override

import psutil

from benchmarks import workload
from tests.support.clickhouse_server import ClickHouseServer
from tokenbook_console.launch import configure_allocators
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_ledger.storage.offsets import load_checkpoints
from tokenbook_ledger.storage.rollups import list_rollups
from tokenbook_ledger.storage.seal import MIN_IDLE_SECONDS, find_cold_periods
from tokenbook_schemas.records import InvalidRecord, parse_record
from tokenbook_stream import ingestor
from tokenbook_stream.kafka.reader import BatchReader
from tokenbook_stream.kafka.topic import PARTITION_COUNT, TopicAdmin
from tokenbook_stream.worker import Worker

TOPIC = "bench"
TIMEOUT_SECONDS = 900
TOTALS_SQL = "SELECT sum(calls) AS calls, sum(billed_input_tokens) AS tokens, sum(billed_cost_usd) AS cost FROM {}"


def run_worker(servers: str, url: str, worker_count: int) -> None:
    """Run until the standard input is closed, then print a report."""
    report: dict[str, Any] = {"records": 0, "seals": []}
    start_cpu_seconds: list[float] = []
    seek = BatchReader.seek_offsets

    def seek_once_all_have_joined(reader: BatchReader, offsets: Mapping[int, int]) -> None:
        is_complete = len(offsets) == PARTITION_COUNT // worker_count
        if is_complete:
            start_cpu_seconds.append(time.process_time())
        seek(reader, offsets if is_complete else {})

    class CountingPipeline(Pipeline):
        @override
        def store_fetches(self, fetches: Sequence[Fetch]) -> None:
            super().store_fetches(fetches)
            report["records"] += sum(len(fetch.values) for fetch in fetches)

    class SealCountingDatabase(Database):
        def insert_select(self, sql: str, params: Params = None, settings: Params = None) -> None:
            super().insert_select(sql, params, settings)
            if params and "seals" in params:
                report["seals"] += [f"{sql.split()[2]} {start}" for start in params["starts"]]

    def report_and_stop() -> None:
        sys.stdin.read()
        print(json.dumps(report | {"cpu_seconds": time.process_time() - start_cpu_seconds[0]}), flush=True)
        worker.stop()

    BatchReader.seek_offsets, ingestor.Pipeline = seek_once_all_have_joined, CountingPipeline
    worker = Worker(SealCountingDatabase.from_url(url), {"bootstrap.servers": servers}, TOPIC)
    threading.Thread(target=report_and_stop, daemon=True).start()
    worker.run()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"the workers did not finish within {TIMEOUT_SECONDS} s"
        time.sleep(3)


def read_cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


def measure_workers(servers: str, directory: Path, worker_count: int, record_count: int) -> dict[str, Any]:
    """Print the figures, and return the ledger's totals."""
    with ExitStack() as stack:
        server = stack.enter_context(ClickHouseServer(directory))
        db = stack.enter_context(closing(Database.from_url(url := f"{server.url}/bench")))
        prepare_ledger(db)
        server_cpu_seconds = -read_cpu_seconds(server.pid)
        command = [sys.executable, "-m", "benchmarks.two_workers", "--worker", servers, url, str(worker_count)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(worker_count)]
        wait_until(lambda: sum(row.next_offset for row in load_checkpoints(db, TOPIC)) == record_count)
        storing_cpu_seconds = server_cpu_seconds + read_cpu_seconds(server.pid)
        time.sleep(MIN_IDLE_SECONDS)
        rollups = [*list_rollups("day"), *list_rollups("hour")]
        wait_until(lambda: not any(find_cold_periods(db, rollup, 0) for rollup in rollups))
        server_cpu_seconds += read_cpu_seconds(server.pid)
        for worker in workers:  # together, so that none takes over another's partitions
            worker.stdin.close()
        reports = [json.loads(worker.stdout.readline()) for worker in workers]
        (totals,) = db.query_rows(TOTALS_SQL.format("usage_measures"))
        assert db.query_rows(TOTALS_SQL.format("usage_daily")) == [totals], "the seals differ from the raw rows"

    cpu_seconds = server_cpu_seconds + sum(report["cpu_seconds"] for report in reports)
    print(f"{worker_count} worker(s): {record_count / cpu_seconds:,.0f} events per CPU second")
    print(f"  ClickHouse: {server_cpu_seconds:.1f} CPU s, of which {storing_cpu_seconds:.1f} until the last offset")
    for report in reports:
        share = f"{report['records']:,} records ({report['records'] / record_count:.1%})"
        print(f"  Worker: {report['cpu_seconds']:.1f} CPU s, {share}, {len(report['seals'])} seals")
    seals = [seal for report in reports for seal in report["seals"]]
    print(f"  Repeated seals: {len(seals) - len(set(seals))}. Totals: {totals}", flush=True)
    return totals


def compute_expected_totals(records: Sequence[workload.Record]) -> dict[str, int]:
    input_tokens = []
    for value in {record.value for record in records}:
        with suppress(InvalidRecord):
            input_tokens.append(parse_record(value).billed_input_tokens or 0)
    return {"calls": len(input_tokens), "tokens": sum(input_tokens)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        servers, url, worker_count = options.worker
        run_worker(servers, url, int(worker_count))
        return
    configure_allocators()
    records = list(workload.generate_records(options.events, seed=options.seed, duplicates=0.01, invalid=0.001))
    print(f"{options.events:,} events, seed {options.seed}")
    with tempfile.TemporaryDirectory() as directory, ApacheKafka(Path(directory, "kafka")) as kafka:
        admin = TopicAdmin({"bootstrap.servers": kafka.servers}, TOPIC)
        admin.create_if_missing()
        workload.populate_topic(kafka.servers, TOPIC, records)
        one, two = (measure_workers(kafka.servers, Path(directory, str(n)), n, options.events) for n in (1, 2))
    assert one == two, "the totals depend on the number of workers"
    assert one.items() >= compute_expected_totals(records).items(), "the totals differ from the records"
    print("Both ledgers have exactly the calls and input tokens of the valid records, and the same cost.")


if __name__ == "__main__":
    main()
