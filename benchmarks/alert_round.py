"""The CPU time of one round of the default rules and a `*` budget, by the number of events in the current hour.

Each ledger has a day of lighter traffic, a bill for the day before, and an hour at full rate with one looping run.
The last minute arrives in batches, and is sealed on the worker's schedule. The ledgers take turns after each batch.
The clock is simulated, every rule is due in every round, and the times include ClickHouse's threads.

- round: of a running evaluator, one batch after the previous round of its rules, and 12 s after that of its budget.
- after the peak: the same, in the next minute, when every ledger receives 100 events a second. The hour is not sealed.
- first round: of a new evaluator, which has no cached cells.
- budget cache: the second round of a new evaluator, which loads the budget's cells.
- opening alerts: a first round that also opens all alerts at once, and ranks their drivers.
- seals a minute: of all minute rollups, with the merges that they cause.

Usage: python -m benchmarks.alert_round [--events N]...
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from benchmarks.generated_events import insert_events
from benchmarks.large_ledger import wait_for_merges
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.query_groups import QueryGroup
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.alerts.store import load_evaluation_status
from tokenbook_ledger.billing.bills.claims import ALL_HOURS
from tokenbook_ledger.ingestion.labels import DIMENSIONS, MetricLabels
from tokenbook_ledger.periods import DAY, HOUR
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_slices
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.rollups import Grain, list_rollups
from tokenbook_ledger.storage.seal import seal_periods

SECOND, MINUTE = timedelta(seconds=1), timedelta(minutes=1)
CURRENT_HOUR = datetime(2026, 12, 2, 12, tzinfo=UTC)
LAST_MINUTE = CURRENT_HOUR + 59 * MINUTE
HISTORY_EVENTS_PER_SECOND = 10
AFTER_PEAK_EVENTS_PER_SECOND = 100
BATCH_SECONDS = 2
SEAL_SECONDS = (4, 24, 44)
ROUND_SECONDS = range(6, 60, 12)
COLUMNS: tuple[tuple[str, str, Callable[[list[float]], float]], ...] = (
    ("round", "round", mean),
    ("worst round", "round", max),
    *((name, name, mean) for name in ("after the peak", "first round", "budget cache", "opening alerts")),
    ("seals a minute", "seals a minute", sum),
)
DEFAULT_RULES = Path(__file__).parents[1] / "deploy/rules.toml"
BUDGET = '\n[[budget]]\nname = "tenant-monthly"\ntenant = "*"\nperiod = "month"\nlimit_usd = 500\n'
_LOOPING_RUN_SQL = """
INSERT INTO usage_raw (event_id, ts, provider, model, status, usage_state, tenant, trace_id, billed_cost_usd)
SELECT generateUUIDv4(), {start:DateTime64(6)} + toIntervalSecond(10 * number), 'openai', 'gpt-5', 'ok', 'complete',
    'tenant-1', 'looping-run', '0.05'
FROM numbers(6)
"""


class SimulatedWorker:
    def __init__(self, db: Database, rules_path: Path) -> None:
        self.now = CURRENT_HOUR - DAY - HOUR
        self._db = db
        self._rules_path = rules_path
        self._labels = MetricLabels(db)
        self._sealed_counters: dict[tuple[Grain, datetime], int] = {}

    def store_events(self, until: datetime, events_per_second: float) -> None:
        """Store the calls that end before `until`, and advance the clock to it."""
        insert_events(self._db, self.now, until, events_per_second)
        # The generator caps the latency of a call at 15 seconds.
        params = {"start": self.now - 15 * SECOND}
        sql = f"SELECT DISTINCT {', '.join(DIMENSIONS)}, toStartOfSecond(ts) AS ts FROM usage_raw AS e"
        written = self._db.query_frame(f"{sql} WHERE e.ts >= {{start:DateTime64(6)}}", params)
        self._labels.register_values(written)
        invalidate_slices(self._db, written["ts"])
        self.now = until
        progress = {"topic": "usage", "partition": 0, "through": until, "latest": (until, 0)}
        self._db.insert_rows("worker_progress", [progress])

    def seal_finished_periods(self, grain: Grain) -> None:
        is_finished = f"{grain} < dateTrunc('{grain}', {{now:DateTime}})"
        sql = f"SELECT {grain} AS start, counter FROM {grain}_counters WHERE {is_finished}"
        counters = {row["start"]: row["counter"] for row in self._db.query_rows(sql, {"now": self.now})}
        stale = {
            start: count for start, count in counters.items() if self._sealed_counters.get((grain, start)) != count
        }
        seal_periods(self._db, stale, [rollup for rollup in list_rollups(grain) if not rollup.is_for_user_budgets])
        self._sealed_counters |= {(grain, start): count for start, count in stale.items()}

    def create_evaluator(self) -> Evaluator:
        return Evaluator(self._db, RulesFile(self._rules_path), lambda: self.now)


def measure_cpu_seconds(db: Database, operation: Callable[[], None]) -> float:
    """Exclude the merges of earlier inserts, and include those that `operation` causes."""
    wait_for_merges(db)
    started_at = time.process_time()
    operation()
    wait_for_merges(db)
    return time.process_time() - started_at


def run_round(db: Database, evaluator: Evaluator, is_budget_due: bool = True) -> float:
    """Return the CPU seconds of a round in which every rule is due."""
    if is_budget_due:
        evaluator._budgets.reset_schedule()
    with patch.object(QueryGroup, "is_due", return_value=True):
        return measure_cpu_seconds(db, evaluator.run_round)


def populate_ledger(db: Database, worker: SimulatedWorker, events_per_second: float) -> None:
    day = {"bill": "bill", "provider": "openai", "feed": "cost", "day": (CURRENT_HOUR - DAY).date()}
    db.insert_rows("bill_import_lines", [day | {"charge": "usage", "cost_usd": Decimal(100)}])
    db.insert_rows("bill_claims", [day | {"kind": "usage", "hours": ALL_HOURS}])
    worker.store_events(CURRENT_HOUR, HISTORY_EVENTS_PER_SECOND)
    while worker.now < LAST_MINUTE:
        db.insert_select(_LOOPING_RUN_SQL, {"start": worker.now})
        worker.store_events(worker.now + MINUTE, events_per_second)
    for grain in ("minute", "hour", "day"):
        worker.seal_finished_periods(grain)


def iter_measurements(db: Database, worker: SimulatedWorker, event_count: int) -> Iterator[dict[str, float]]:
    """Yield the CPU seconds of each step, by the name of its column."""
    apply_migrations(db)
    populate_ledger(db, worker, event_count / 3600)
    yield {}
    evaluator = worker.create_evaluator()
    yield {"opening alerts": run_round(db, evaluator), "budget cache": run_round(db, evaluator)}
    for second in range(BATCH_SECONDS, 120, BATCH_SECONDS):
        is_peak = second <= 60
        rate = event_count / 3600 if is_peak else AFTER_PEAK_EVENTS_PER_SECOND
        worker.store_events(LAST_MINUTE + second * SECOND, rate)
        if second % 60 in SEAL_SECONDS:
            seconds = measure_cpu_seconds(db, lambda: worker.seal_finished_periods("minute"))
            yield {"seals a minute": seconds} if is_peak else {}
        if (second + BATCH_SECONDS) % 60 in ROUND_SECONDS:
            run_round(db, evaluator, is_budget_due=False)
        if second % 60 in ROUND_SECONDS:
            yield {"round" if is_peak else "after the peak": run_round(db, evaluator)}
            if is_peak:
                yield {"first round": run_round(db, worker.create_evaluator())}
    if problems := load_evaluation_status(db).problems:
        raise RuntimeError(f"The rounds are incomplete: {problems}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, action="append", help="Events in the hour. May be repeated.")
    event_counts = parser.parse_args().events or [360_000, 3_600_000, 18_000_000]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        rules_path = Path(directory, "rules.toml")
        rules_path.write_text(DEFAULT_RULES.read_text() + BUDGET)
        ledgers = []
        for event_count in event_counts:
            db = Database.from_directory(Path(directory, "ledger"), f"events_{event_count}")
            stack.callback(db.close)
            ledgers.append(iter_measurements(db, SimulatedWorker(db, rules_path), event_count))
        steps = list(zip(*ledgers, strict=True))
    print(f"CPU seconds; means of {len(ROUND_SECONDS)} rounds across one minute")
    print(f"{'events':>12}", *(f"{header:>15}" for header, *_ in COLUMNS))
    rows = [
        [aggregate([step[name] for step in ledger_steps if name in step]) for _, name, aggregate in COLUMNS]
        for ledger_steps in zip(*steps, strict=True)
    ]
    for event_count, values in zip(event_counts, rows, strict=True):
        print(f"{event_count:>12,}", *(f"{value:>15.2f}" for value in values))
    print(f"{'last / first':>12}", *(f"{last / first:>15.2f}" for first, last in zip(rows[0], rows[-1], strict=True)))


if __name__ == "__main__":
    main()
