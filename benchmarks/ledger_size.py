"""Disk usage per event, after a day of events has gone through the worker's pipeline and is sealed.

The default is the daily volume of a ledger with 100 million events a month.

Usage: python -m benchmarks.ledger_size [--events N] [--seed N]
"""

import argparse
import random
import tempfile
from contextlib import closing
from itertools import batched
from pathlib import Path

from benchmarks import workload
from benchmarks.large_ledger import DAY_COUNT, wait_for_merges
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sealer import seal_finished_periods

BATCH_SIZE = 100_000
SIZE_SQL = """
SELECT table, sum(bytes_on_disk) AS size FROM system.parts WHERE active GROUP BY table WITH ROLLUP
ORDER BY size DESC LIMIT 8"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000_000 // DAY_COUNT)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, closing(Database.from_directory(Path(directory))) as db:
        prepare_ledger(db)
        pipeline, records = Pipeline(db), workload.generate_records(options.events, seed=options.seed, span=DAY)
        for values in batched((record.value for record in records), BATCH_SIZE, strict=False):
            pipeline.store_fetches([Fetch("bench", 0, list(range(len(values))), list(values), len(values))])
        seal_finished_periods(db, "hour", "day")
        wait_for_merges(db)
        event_count = db.query_value("SELECT count() FROM usage_events")
        print(f"{event_count:,} events in one day, seed {options.seed}. Bytes on disk for each event:")
        for row in db.query_rows(SIZE_SQL):
            print(f"{row['table'] or 'all tables':25} {row['size'] / event_count:6.1f}")


if __name__ == "__main__":
    main()
