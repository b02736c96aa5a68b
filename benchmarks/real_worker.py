"""The product's worker, timed like the other consumers in `throughput`, until every hour is sealed.

Usage: python -m benchmarks.real_worker SERVERS TOPIC RECORD_COUNT DIRECTORY_OR_URL
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import override

from benchmarks.stopwatch import Stopwatch
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sealer import seal_finished_periods
from tokenbook_stream import ingestor
from tokenbook_stream.kafka.reader import BatchReader
from tokenbook_stream.worker import Worker


def main(servers: str, topic: str, record_count: int, location: str) -> None:
    stopwatch = Stopwatch()
    stored_count = 0
    seek = BatchReader.seek_offsets

    def start_stopwatch_and_seek(reader: BatchReader, offsets: Mapping[int, int]) -> None:
        if offsets:
            stopwatch.start()
        seek(reader, offsets)

    class CountingPipeline(Pipeline):
        @override
        def store_fetches(self, fetches: Sequence[Fetch]) -> None:
            nonlocal stored_count
            super().store_fetches(fetches)
            stored_count += sum(len(fetch.values) for fetch in fetches)
            if stored_count >= record_count:
                seal_finished_periods(db, "hour", "day")
                stopwatch.print_report(stored_count)
                worker.stop()

    BatchReader.seek_offsets = start_stopwatch_and_seek
    ingestor.Pipeline = CountingPipeline
    db = Database.from_url(location) if location.startswith("http") else Database.from_directory(Path(location))
    with closing(db):
        prepare_ledger(db)
        worker = Worker(db, {"bootstrap.servers": servers}, topic)
        worker.run()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
