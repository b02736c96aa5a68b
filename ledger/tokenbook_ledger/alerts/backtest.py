"""Replays rules and budgets against the stored events. It stores nothing and sends nothing."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from math import gcd

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.cells import filter_cells, from_epoch_ms, to_epoch_ms, to_ms
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures import budgets, events
from tokenbook_ledger.alerts.measures.measurement import Measurement
from tokenbook_ledger.alerts.results import AlertBacktest
from tokenbook_ledger.alerts.transitions import AlertStateMachine, RuleState
from tokenbook_ledger.alerts.windows import compute_bucket_size, get_window_start, round_up
from tokenbook_ledger.budgets.catalog import load_budget_set
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.periods import DAY, HOUR, Period, get_period_bounds
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.durations import format_duration
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rules import EVENT_MEASURES, Budget, Rule, RuleSet

MAX_ENTRIES = 50
MAX_STEPS = 100_000
MAX_BUDGET_DAYS = 100
_TARGET_STEP_COUNT = 2500
_STEP_SIZES = tuple(timedelta(minutes=minutes) for minutes in (1, 5, 15, 60))


def run_backtest(db: Database, rules: RuleSet, name: str | None, period: Period) -> AlertBacktest:
    """Replay the rule or budget called `name`, or all of them. Only event measures have a stored history."""
    start, end = period.start, min(period.end, datetime.now(UTC))
    if start >= end:
        raise UserError("A backtest needs a period that starts in the past.")
    changes, steps, skipped = [], {}, []
    stored_budgets = load_budget_set(db, rules).load_by_name(db, [name]) if name else {}
    for entry in stored_budgets.values() or _select_entries(rules, name):
        if isinstance(entry, Budget):
            changes += _replay_budget(db, entry, rules, start, end)
            steps[entry.name] = format_duration(DAY)
        elif entry.measure in EVENT_MEASURES:
            changes += replay_rule(db, entry, start, end)
            steps[entry.name] = format_duration(_choose_step_size(entry, start, end))
        else:
            skipped.append(entry.name)
    results = [change.to_result() for change in sorted(changes, key=lambda change: change.at)]
    return AlertBacktest(start=start, end=end, changes=results, steps=steps, skipped=skipped)


def _select_entries(rules: RuleSet, name: str | None) -> list[Rule | Budget]:
    entries: list[Rule | Budget] = [*rules.rule, *rules.budget]
    if not entries:
        raise UserError("No rules are running. Pass a rules file.")
    selected = [entry for entry in entries if name in (None, entry.name)]
    if not selected:
        hint = format_choices_hint(name, tuple(entry.name for entry in entries[:MAX_ENTRIES]))
        raise NotFound(f"No rule or budget is named {name!r}. {hint}")
    if len(selected) > MAX_ENTRIES:
        raise UserError(f"A backtest covers at most {MAX_ENTRIES} rules and budgets. Select one by name.")
    return selected


def _choose_step_size(rule: Rule, start: datetime, end: datetime) -> timedelta:
    """A step is never longer than the rule's window, because a burst could then fall between two windows."""
    step = next((size for size in _STEP_SIZES if (end - start) // size <= _TARGET_STEP_COUNT), _STEP_SIZES[-1])
    step = min(step, rule.window or step)
    if (end - start) / step > MAX_STEPS:
        limit = format_duration(step * MAX_STEPS // HOUR * HOUR)
        raise UserError(f"With its window, a backtest of {rule.name!r} covers at most {limit}. Use a shorter period.")
    return step


def replay_rule(db: Database, rule: Rule, start: datetime, end: datetime) -> list[Alert]:
    step_ms = to_ms(_choose_step_size(rule, start, end))
    first_ms, last_ms = (round_up(to_epoch_ms(bound), step_ms) for bound in (start, end))
    all_ends_ms = range(first_ms, last_ms + 1, step_ms)
    bucket_size_ms = gcd(*(compute_bucket_size(all_ends_ms, to_ms(length)) for length in (rule.window, rule.lookback)))
    boundaries_ms = range(get_window_start(first_ms, to_ms(rule.lookback)), last_ms + 1, bucket_size_ms)
    query = replace(events.build_cell_query([rule], [last_ms]), boundaries_ms=boundaries_ms)
    cells = filter_cells(query.fetch_cells(db), rule.where, rule.unless)
    condition, ledger_start_ms = AlertCondition.from_rule(rule), events.load_ledger_start_ms(db, [rule])
    # The last step is rounded up and may be in the future, where the absence of events must not fire a `below` rule.
    includes_last_step = not condition.is_below or last_ms <= to_epoch_ms(end)
    ends_ms = range(first_ms, last_ms + includes_last_step, step_ms)
    replay, skipped_values = _Replay(), pl.DataFrame()
    empty_window_values = events.compute_rule_values(rule, cells.clear(), last_ms, ledger_start_ms)
    batches = events.iter_window_values(rule, cells, ends_ms, ledger_start_ms)
    values_by_end: dict[tuple[int, ...], pl.DataFrame] = {}
    batch_end_ms, breaching_ends = first_ms - 1, set()
    for end_ms in ends_ms:
        if end_ms > batch_end_ms and (batch := next(batches, None)) is not None:
            values_by_end = batch.partition_by("end_ms", as_dict=True)
            breaching_ends = set(condition.filter_breaching_groups(batch)["end_ms"])
            (batch_end_ms,) = max(values_by_end)
        # For speed, a step gets no values if no group breaches a level and no alert is active.
        is_empty = (end_ms,) not in values_by_end
        can_change = end_ms in breaching_ends or replay.state.active or (condition.is_below and is_empty)
        values = values_by_end.get((end_ms,), empty_window_values) if can_change else skipped_values
        replay.apply_measurement(Measurement(condition, values), from_epoch_ms(end_ms))
    return replay.changes


def _replay_budget(db: Database, budget: Budget, rules: RuleSet, start: datetime, end: datetime) -> list[Alert]:
    """Replay day by day from the start of the budget period that contains `start`. Changes are dated at midnight."""
    period_start = get_period_bounds(budget.period, start, budget.billing_day)[0]
    if (end - period_start).days > MAX_BUDGET_DAYS:
        raise UserError(f"A backtest of a budget covers at most {MAX_BUDGET_DAYS} days.")
    budget_set, replay, day = load_budget_set(db, rules), _Replay(), period_start
    while day < end:
        breaches = budgets.query_breaches(db, budget_set, day).filter(name=budget.name)
        replay.apply_measurement(budgets.build_measurement(AlertCondition.from_budget(budget, day), breaches), day)
        day += DAY
    for change in replay.changes:
        change.selection = change.selection and change.selection.replace_window(change.selection.start, change.at + DAY)
    first_day = get_period_bounds("day", start)[0]
    return [change for change in replay.changes if change.at >= first_day and change.state != "resolved"]


class _Replay:
    def __init__(self) -> None:
        self.state = RuleState()
        self.changes: list[Alert] = []
        self._state_machine = AlertStateMachine(ledger_id="")

    def apply_measurement(self, measurement: Measurement, now: datetime) -> None:
        for change in self._state_machine.compute_changes(measurement, self.state, now, data_through=now):
            self.state.apply_change(change)
            self.changes.append(change)
