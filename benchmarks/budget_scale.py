"""Measures budgets at scale: `stored` has a million budgets, and `traffic` has one `*` budget and a busy hour.

It calls the functions behind the API on an embedded ledger, so CPU time and memory include ClickHouse's. Linux only.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generated_events import insert_events
from tokenbook_ledger.alerts.budget_evaluator import BudgetEvaluator
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.transitions import AlertStateMachine, RuleState
from tokenbook_ledger.budgets import input_formats, reports, store
from tokenbook_ledger.budgets.catalog import load_budget_set
from tokenbook_ledger.budgets.utilization import CallScope, query_call_budgets
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_hours, invalidate_minutes
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods
from tokenbook_schemas.rules import Budget, RuleSet

RULES = RuleSet()


def read_memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def print_cost(label: str, operation: Callable[[], object], repetitions: int = 3) -> None:
    """Print the lowest CPU time, and how far the resident memory rose above its level at the start."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_mib, cpu_seconds = read_memory_mib("VmRSS"), []
    for _ in range(repetitions):
        started_at = time.process_time()
        operation()
        cpu_seconds.append(time.process_time() - started_at)
    print(f"{label:<58}{min(cpu_seconds):8.3f} CPU s {read_memory_mib('VmHWM') - initial_mib:6.0f} MiB", flush=True)


def seal_minutes(db: Database, rollup_name: str, end: datetime) -> None:
    rollup = next(rollup for rollup in ROLLUPS if rollup.name == rollup_name)
    counters = {minute: counter for minute, counter in find_cold_periods(db, rollup, 0).items() if minute < end}
    seal_periods(db, counters, [rollup])


def measure_reads(db: Database, rules: RuleSet, now: datetime) -> None:
    evaluator, states = BudgetEvaluator(db, SliceCache()), dict[str, RuleState]()

    def run_round() -> None:
        evaluator.reset_schedule()
        for change in evaluator.compute_changes(rules, states, AlertStateMachine(""), now, write_count=0):
            states.setdefault(change.rule, RuleState()).apply_change(change)

    print_cost("first alert round", run_round, 1)
    print_cost(f"later alert round, {sum(len(state.active) for state in states.values())} alerts open", run_round)
    budgets = load_budget_set(db, rules)
    for count in (1, 300):
        calls = [CallScope(f"tenant-{1 + 31 * index}", None, f"u{1 + 31 * index}-1") for index in range(count)]
        print_cost(f"lookup of {count} scopes", partial(query_call_budgets, db, budgets, calls, now))


def measure_stored_budgets(db: Database, budget_count: int) -> None:
    def build_line(index: int, limit_usd: str) -> str:
        fields = {"name": f"plan-{index}", "tenant": f"tenant-{index}", "period": "month", "limit_usd": limit_usd}
        return json.dumps(fields | {"billing_day": 1 + index % 31})

    def put_budgets(indexes: range, limit_usd: str) -> None:
        for batch in batched(indexes, input_formats.MAX_BUDGETS_PER_REQUEST, strict=False):
            body = "\n".join(build_line(index, limit_usd) for index in batch).encode()
            store.save_budgets(db, RULES, input_formats.parse_request_body(body), "benchmark")

    print_cost(f"PUT of {budget_count:,} budgets", partial(put_budgets, range(budget_count), "0.5"), 1)
    print_cost("PUT of one changed budget", partial(put_budgets, range(7, 8), "900"), 1)
    now = datetime.now(UTC)
    today = now.replace(hour=0, minute=0, second=0, microsecond=0)
    days = [today - timedelta(days=count) for count in range(1, 32)]
    for day in days:
        insert_events(db, day + timedelta(minutes=1), day + timedelta(minutes=2), 500)
    invalidate_hours(db, days)
    for rollup in ROLLUPS:
        if rollup.name in ("hourly", "scope_hours", "daily", "scope_days"):
            seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])
    print(f"{db.query_value('SELECT uniqExact(tenant) FROM usage_scope_days'):,} tenants have spend in 31 days")
    print_cost("summary, after each change", partial(load_budget_set, db, RULES))
    budgets = load_budget_set(db, RULES)
    for label, budget_filter in (("page", reports.BudgetFilter()), ("search", reports.BudgetFilter(search="n-4242"))):
        print_cost(f"{label} of definitions", partial(reports.query_definitions, db, budgets, budget_filter, 100))
        print_cost(f"{label} of spend", partial(reports.query_budget_report, db, budgets, budget_filter, 100))
    print_cost("page of the audit log", partial(store.query_history, db, None, 100))
    measure_reads(db, RULES, now)


def measure_traffic(db: Database, event_count: int) -> None:
    """The hour's last half minute is not sealed, which is the mean under steady traffic."""
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=1)
    minutes = [hour + timedelta(minutes=index) for index in range(60)]
    now = minutes[-1] + timedelta(seconds=30)
    for minute in minutes:
        insert_events(db, minute, min(minute + timedelta(minutes=1), now), event_count / 3570)
    invalidate_minutes(db, minutes)
    seal_minutes(db, "minutes", minutes[-1])  # the drivers of a new alert read this rollup
    for name, scope in (("scope_minutes", {"tenant": "*"}), ("user_minutes", {"tenant": "*", "user_id": "*"})):
        print(f"{event_count:,} events, one budget for {scope}")
        print_cost(f"sealing 59 minutes of {name}", partial(seal_minutes, db, name, minutes[-1]), 1)
        budget = Budget.model_validate({"name": "each", "period": "month", "limit_usd": 100, **scope})
        measure_reads(db, RuleSet(budget=(budget,)), now)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", choices=["stored", "traffic"], help="Default: both.")
    parser.add_argument("--budgets", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=18_000_000)
    arguments = parser.parse_args()
    scenarios = {"stored": (measure_stored_budgets, arguments.budgets), "traffic": (measure_traffic, arguments.events)}
    for name, (measure_scenario, count) in scenarios.items():
        if arguments.scenario in (None, name):
            with TemporaryDirectory() as directory, closing(Database.from_directory(Path(directory))) as db:
                apply_migrations(db)
                measure_scenario(db, count)


if __name__ == "__main__":
    main()
