"""The delay from a finished call to its row in SQL, at a steady rate, through the journal and Apache Kafka.

A reader polls `usage_events`, so each delay includes up to one poll.

Usage: python -m benchmarks.visibility [--per-second 1000] [--seconds 30]
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import quantiles

import tokenbook
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.limits import DEFAULT_TOPIC
from tokenbook_stream.worker import Worker

WARM_UP_SECONDS = 3
POLL_SECONDS = 0.03
LOOK_BACK = timedelta(seconds=10)


def send_events(servers: str, journal: str, per_second: int, event_count: int) -> None:
    tokenbook.init(kafka=servers, journal=journal)
    started_at = time.monotonic()
    for index in range(event_count):
        time.sleep(max(started_at + index / per_second - time.monotonic(), 0))
        tokenbook.record(provider="pinecone", category="vector_search", cost_usd="0.00002")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-second", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    event_count = options.per_second * (options.seconds + WARM_UP_SECONDS)
    delays: dict[int, float] = {}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kafka = stack.enter_context(ApacheKafka(directory / "kafka"))
        db = stack.enter_context(closing(Database.from_directory(directory / "clickhouse")))
        prepare_ledger(db)
        worker = Worker(db, {"bootstrap.servers": kafka.servers}, DEFAULT_TOPIC)
        stack.enter_context(ThreadPoolExecutor(1)).submit(worker.run)
        stack.callback(worker.stop)
        while worker.health.state != "ok":
            time.sleep(0.1)
        arguments = (kafka.servers, str(directory / "journal"), options.per_second, event_count)
        sender = multiprocessing.get_context("spawn").Process(target=send_events, args=arguments)
        sender.start()
        deadline = time.monotonic() + options.seconds + 60
        while len(delays) < event_count:
            assert time.monotonic() < deadline, f"only {len(delays):,} of {event_count:,} events were seen in time"
            rows = db.query_frame(
                "SELECT cityHash64(event_id), toFloat64(ts) FROM usage_events WHERE ts > {since:DateTime64(6, 'UTC')}",
                {"since": datetime.now(UTC) - LOOK_BACK},
            )
            now = time.time()
            delays |= {event_hash: now - ts for event_hash, ts in rows.iter_rows() if event_hash not in delays}
            time.sleep(POLL_SECONDS)
        sender.join()
    percentiles = quantiles(list(delays.values())[options.per_second * WARM_UP_SECONDS :], n=100)
    median, p99 = percentiles[49], percentiles[98]
    print(f"Call to SQL at {options.per_second:,} events a second: median {median:.2f} s, p99 {p99:.2f} s")


if __name__ == "__main__":
    main()
