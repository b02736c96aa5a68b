"""The peak memory of a real `tokenbook worker`, which must not grow with the backlog. Needs Linux and Java.

Usage: python -m benchmarks.worker_memory
"""

import re
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from uuid import uuid4

from benchmarks.workload import generate_records, populate_topic
from tests.chaos.processes import ServiceProcess
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.kafka import fetch_committed_offsets
from tests.support.processes import wait_until
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage.database import Database

SMALL_EVENT_COUNT, LARGE_EVENT_COUNT = 100_000, 1_000_000
OUTAGE_SECONDS = 30
ALLOWED_GROWTH = 1.25
_CATCH_UP_TIMEOUT_SECONDS = 600


def read_peak_memory_mb(pid: int) -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match
    return int(match[1]) // 1024


def measure_peak_memory(
    broker: ApacheKafka, clickhouse: ClickHouseServer, topic: str, event_count: int, *, outage: bool
) -> int:
    """Consume `topic` into a new ledger. With `outage`, ClickHouse stops before the worker's first fetch."""
    name = f"memory_{uuid4().hex}"
    url = f"{clickhouse.url}/{name}"
    variables = {"KAFKA": broker.servers, "TOPIC": topic, "CLICKHOUSE": url, "GROUP": name}
    environment = {f"TOKENBOOK_{suffix}": value for suffix, value in variables.items()}
    worker = ServiceProcess(clickhouse.directory / f"{name}.log", environment, "worker")
    with closing(Database.from_url(url)) as db:
        prepare_ledger(db)
        if outage:
            broker.stop()
        with worker:
            if outage:
                wait_until(lambda: worker.get_health_status() == "waiting for Kafka")
                clickhouse.kill()
                broker.start()
                wait_until(lambda: worker.get_health_status() == "waiting for ClickHouse")
                time.sleep(OUTAGE_SECONDS)
                peak = read_peak_memory_mb(worker.pid)
                print(f"{event_count:>9,} events waiting, ClickHouse down for {OUTAGE_SECONDS} s: {peak} MB")
                clickhouse.start()

            def is_caught_up() -> bool:
                time.sleep(1)
                return (
                    worker.get_health_status() == "ok"
                    and sum(fetch_committed_offsets(broker.servers, topic, name).values()) == event_count
                )

            wait_until(is_caught_up, _CATCH_UP_TIMEOUT_SECONDS)
            peak = read_peak_memory_mb(worker.pid)
        assert db.query_value("SELECT sum(calls) FROM usage_hourly") == event_count
    print(f"{event_count:>9,} events stored{' after that' if outage else ''}: {peak} MB", flush=True)
    return peak


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        ApacheKafka(Path(directory, "kafka")) as broker,
        ClickHouseServer(Path(directory, "clickhouse")) as clickhouse,
    ):
        for event_count in (SMALL_EVENT_COUNT, LARGE_EVENT_COUNT):
            populate_topic(broker.servers, f"usage-{event_count}", generate_records(event_count))
        measure = partial(measure_peak_memory, broker, clickhouse)
        small_peak_mb = measure(f"usage-{SMALL_EVENT_COUNT}", SMALL_EVENT_COUNT, outage=False)
        large_peak_mb = max(
            measure(f"usage-{LARGE_EVENT_COUNT}", LARGE_EVENT_COUNT, outage=outage) for outage in (False, True)
        )
    print(f"Ten times the events took {large_peak_mb / small_peak_mb:.2f} times the memory.")
    if large_peak_mb > small_peak_mb * ALLOWED_GROWTH:
        sys.exit(f"That is more than {ALLOWED_GROWTH}, so memory grows with the backlog.")


if __name__ == "__main__":
    main()
