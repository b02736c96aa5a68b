"""A lower bound for any consumer: it inserts records unchanged, with no validation, pricing or aggregation.

Usage: python -m benchmarks.passthrough_consumer SERVERS TOPIC RECORD_COUNT DIRECTORY
"""

import sys
import uuid
from contextlib import closing
from pathlib import Path

from confluent_kafka import Consumer

from benchmarks.stopwatch import Stopwatch
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations

BATCH_SIZE = 50_000
SKIP_UNREADABLE_ROWS = {"input_format_allow_errors_ratio": 1}


def main(servers: str, topic: str, record_count: int, directory: Path) -> None:
    config = {
        "bootstrap.servers": servers,
        "group.id": f"passthrough-{uuid.uuid4().hex}",
        "auto.offset.reset": "earliest",
        "enable.auto.commit": False,
        "fetch.queue.backoff.ms": 10,
    }
    stopwatch = Stopwatch()
    with closing(Database.from_directory(directory)) as db, closing(Consumer(config)) as consumer:
        apply_migrations(db)
        consumer.subscribe([topic])
        with db.acquire_client() as client:
            messages = consumer.consume(1)
            stopwatch.start()
            consumed_count = 0
            while consumed_count < record_count:
                messages += consumer.consume(min(BATCH_SIZE, record_count - consumed_count) - len(messages))
                rows = b"\n".join([message.value() or b"" for message in messages])
                client.raw_insert("usage_raw", None, rows, SKIP_UNREADABLE_ROWS, fmt="JSONEachRow")
                consumer.commit()
                consumed_count += len(messages)
                messages = []
        stopwatch.print_report(consumed_count)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
