"""Evaluates the past windows of rules on events, at fixed steps and in chunks of bounded size."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence

import polars as pl

from tokenbook_ledger.alerts.catch_up.breaches import Breach, BreachCollector
from tokenbook_ledger.alerts.catch_up.progress import Progress, clip_intervals
from tokenbook_ledger.alerts.cells import filter_cells, to_ms
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures import events
from tokenbook_ledger.alerts.windows import MINUTE_MS, get_window_start, round_up
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import RUN_MEASURES, Rule

MAX_CHUNK_STEPS = 60
_STEP_SIZES_MS = tuple(seconds * 1000 for seconds in (1, 2, 5, 10, 15, 30, 60, 300, 900, 3600))


def choose_step_ms(rule: Rule) -> int:
    """A step is at most a fifth of the window. It exceeds a minute only if it is at most a sixtieth."""
    window_ms = to_ms(rule.window)
    limit_ms = max(min(window_ms // 5, MINUTE_MS), window_ms // 60)
    return max((size for size in _STEP_SIZES_MS if size <= limit_ms), default=_STEP_SIZES_MS[0])


def group_rules(rules: Sequence[Rule]) -> list[list[Rule]]:
    """Return the groups that share their queries, shortest `lookback` first."""
    groups = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.lookback):
        latency_column = events.MEASURES[rule.measure].latency_column
        groups[rule.window, rule.baseline, rule.fields, latency_column, rule.measure in RUN_MEASURES].append(rule)
    return list(groups.values())


def find_breaches(
    db: Database, rules: Sequence[Rule], progress: Progress, chunk_steps: int
) -> Generator[None, None, list[Breach]]:
    """Return the breaches in the pending windows of a group from `group_rules`. Yield after each chunk."""
    step_ms, window_ms = choose_step_ms(rules[0]), to_ms(rules[0].window)
    conditions = [AlertCondition.from_rule(rule) for rule in rules]
    collectors = [BreachCollector(condition, window_ms, step_ms) for condition in conditions]
    needs_empty_windows = any(condition.is_below for condition in conditions)
    for ends_ms in _iter_chunks(rules, progress, step_ms, chunk_steps):
        if not (needs_empty_windows or progress.has_usage(get_window_start(ends_ms[0], window_ms), ends_ms[-1])):
            continue
        cells = events.build_cell_query(rules, ends_ms).fetch_cells(db)
        ledger_start_ms = events.load_ledger_start_ms(db, rules)
        for rule, collector in zip(rules, collectors, strict=True):
            is_after_start = pl.col("end_ms") >= progress.entries[rule.name].since_ms
            for values in _iter_values(rule, filter_cells(cells, rule.where, rule.unless), ends_ms, ledger_start_ms):
                collector.add_windows(values.filter(is_after_start))
        yield
    breaches = (breach for collector in collectors for breach in collector.build_breaches())
    return [item for item in breaches if clip_intervals(progress.entries[item.condition.name].pending, *item.interval)]


def _iter_chunks(rules: Sequence[Rule], progress: Progress, step_ms: int, chunk_steps: int) -> Iterator[range]:
    """Yield the window ends. They include the neighbours of the pending windows, which `hold` may need."""
    margin_ms = round_up(max(to_ms(rule.hold) for rule in rules), step_ms)
    pending = (interval for rule in rules for interval in progress.entries[rule.name].pending)
    intervals = ((start - margin_ms, end + margin_ms) for start, end in pending)
    since_ms = min(progress.entries[rule.name].since_ms for rule in rules)
    for start, end in clip_intervals(intervals, since_ms, progress.planned_through_ms):
        ends_ms = range(round_up(start, step_ms), end + 1, step_ms)
        yield from (ends_ms[index : index + chunk_steps] for index in range(0, len(ends_ms), chunk_steps))


def _iter_values(rule: Rule, cells: pl.DataFrame, ends_ms: range, ledger_start_ms: int) -> Iterator[pl.DataFrame]:
    """A window without cells has a value only for a sum without `group_by`, where it can breach `below`."""
    empty_ends_ms = set(ends_ms)
    for values in events.iter_window_values(rule, cells, ends_ms, ledger_start_ms):
        empty_ends_ms -= set(values["end_ms"].unique())
        yield values
    if rule.below and empty_ends_ms:
        values = events.compute_rule_values(rule, cells.clear(), ends_ms[-1], ledger_start_ms)
        if not values.is_empty():
            yield values.join(pl.DataFrame({"end_ms": sorted(empty_ends_ms)}), how="cross")
