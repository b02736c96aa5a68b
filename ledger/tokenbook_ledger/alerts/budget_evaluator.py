"""Evaluates the file's and the stored budgets. Only a budget that has an alert, or gets one, becomes an object."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.budget_limits import split_by_limits
from tokenbook_ledger.alerts.budget_sums import BudgetSumCache
from tokenbook_ledger.alerts.channels import assign_channels
from tokenbook_ledger.alerts.conditions import AlertCondition, Level, get_budget_severity
from tokenbook_ledger.alerts.drivers import add_drivers
from tokenbook_ledger.alerts.measures.budgets import build_measurement, query_breaches
from tokenbook_ledger.alerts.measures.measurement import MEASUREMENT_ERRORS, Measurement
from tokenbook_ledger.alerts.messages import format_subject
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.transitions import AlertStateMachine, RuleState, resolve_alert
from tokenbook_ledger.budgets.catalog import BudgetCatalog, BudgetSet
from tokenbook_ledger.budgets.reports import list_problems
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import RESERVED_PREFIX, SCOPE_KEYS, SEVERITIES, Budget, Rule, RuleSet

log = logging.getLogger("tokenbook.alerts")

PENDING_ALERT_NAME = f"{RESERVED_PREFIX}pending-budgets"
_PENDING_RULE = Rule.model_construct(
    name=PENDING_ALERT_NAME, measure="pending_budget_alerts", description="`tokenbook budgets status` lists them."
)
_POLL_INTERVAL_SECONDS = 5.0
_COOLDOWN_FACTOR = 40  # the pause after a round, as a multiple of its duration
_MIN_COOLDOWN_SECONDS = 20
_MAX_COOLDOWN_SECONDS = 60
_RETRY_INTERVAL = timedelta(minutes=2)  # while alerts are pending, or after an error


class BudgetEvaluator:
    """Spend changes only with a write or at midnight, so an idle ledger is not measured."""

    def __init__(self, db: Database, slices: SliceCache) -> None:
        self.problems: list[str] = []
        self._db = db
        self._catalog = BudgetCatalog(db, _POLL_INTERVAL_SECONDS)
        self._sums = BudgetSumCache(slices)
        self.reset_schedule()

    def reset_schedule(self) -> None:
        self._measured_inputs: tuple[object, ...] = ()
        self._cooldown_until: datetime | None = None
        self._retry_at: datetime | None = None

    def compute_changes(
        self,
        rules: RuleSet,
        states: Mapping[str, RuleState],
        machine: AlertStateMachine,
        now: datetime,
        write_count: int,
    ) -> list[Alert]:
        """Return the changes of all budget alerts, with channels and drivers, or none if no round is due."""
        if self._cooldown_until and now < self._cooldown_until:
            return []
        started_at, budgets = time.monotonic(), self._catalog.load_budgets(rules)
        inputs = (budgets, write_count if budgets.layouts else None, now.date())
        if inputs == self._measured_inputs and not (self._retry_at and now >= self._retry_at):
            return []
        problems = list_problems(budgets)
        budget_round = _Round(self._db, self._sums, budgets, states, machine, now)
        try:
            changes = budget_round.compute_changes()
        except MEASUREMENT_ERRORS as error:
            changes, budget_round.has_pending_alerts = [], True
            problems.append("The budgets could not be measured. The worker's log has the cause.")
            log.warning("The budgets could not be measured: %s", error)
        self._measured_inputs, self.problems = inputs, problems  # not before: an exception leaves the round due
        self._retry_at = now + _RETRY_INTERVAL if budget_round.has_pending_alerts else None
        cooldown_seconds = min((time.monotonic() - started_at) * _COOLDOWN_FACTOR, _MAX_COOLDOWN_SECONDS)
        self._cooldown_until = now + timedelta(seconds=max(cooldown_seconds, _MIN_COOLDOWN_SECONDS))
        return changes


@dataclass
class _Round:
    db: Database
    sums: BudgetSumCache
    budgets: BudgetSet
    states: Mapping[str, RuleState]
    machine: AlertStateMachine
    now: datetime
    has_pending_alerts: bool = False

    def compute_changes(self) -> list[Alert]:
        rules = self.budgets.rules
        # If a rule has taken a budget's name, the rule's evaluation resolves the budget's alerts.
        other_names = {PENDING_ALERT_NAME, *(rule.name for rule in rules.rule)}
        states = {name: state for name, state in self.states.items() if name not in other_names}
        alerts = [alert for state in states.values() for alert in state.active.values() if alert.kind == "budget"]
        conditions = self._build_conditions({alert.rule for alert in alerts})
        identities = {name: condition.identity for name, condition in conditions.items()}
        current = [alert for alert in alerts if alert.identity == identities.get(alert.rule)]
        breaches = query_breaches(self.db, self.budgets, self.now, current, self.sums.iter_frames)

        resolutions = list(_iter_resolutions(alerts, identities, breaches, self.now))
        resolved_ids = {alert.alert_id for alert in resolutions}
        remaining = {name: RuleState(firing_times=state.firing_times) for name, state in states.items()}
        for alert in current:
            if alert.alert_id not in resolved_ids:
                remaining[alert.rule].active[alert.alert_id] = alert

        is_limited = pl.col("alert_id").is_null() & (pl.col("source") == "stored")
        stored_states = {
            name: state
            for name, state in remaining.items()
            if name not in self.budgets.file_budgets and not name.startswith(RESERVED_PREFIX)
        }
        admitted, pending = split_by_limits(breaches.filter(is_limited), stored_states, self.now)
        escalations = self._compute_escalations(pl.concat([breaches.filter(~is_limited), admitted]), remaining)
        self.has_pending_alerts |= not pending.is_empty()
        others = [assign_channels(change, rules.channel) for change in (*resolutions, *self._report_pending(pending))]
        return others + escalations

    def _build_conditions(self, names: Collection[str]) -> dict[str, AlertCondition]:
        budgets = self.budgets.load_by_name(self.db, names)
        return {name: AlertCondition.from_budget(budget, self.now) for name, budget in budgets.items()}

    def _compute_escalations(self, breaches: pl.DataFrame, states: Mapping[str, RuleState]) -> list[Alert]:
        """Fire or escalate the alerts of the budgets that have a scope above the rank of its alert."""
        raised = breaches.filter(pl.col("rank") > pl.col("alert_rank").fill_null(0))
        rows_by_name = breaches.join(raised, "name", "semi").partition_by("name", as_dict=True)
        changes = []
        for name, condition in self._build_conditions([name for (name,) in rows_by_name]).items():
            measurement = build_measurement(condition, rows_by_name[(name,)])
            for change in self.machine.compute_changes(measurement, states.get(name, RuleState()), self.now, self.now):
                channel_names = self._select_channel_names(condition.definition)
                changes.append((condition, assign_channels(change, self.budgets.rules.channel, channel_names)))
        self.has_pending_alerts = raised.height > sum(not change.more_groups for _, change in changes)
        try:
            add_drivers(self.db, changes, self.now)
        except MEASUREMENT_ERRORS as error:
            log.warning("A driver query failed, so some budget alerts are sent without drivers: %s", error)
        return [change for _, change in changes]

    def _select_channel_names(self, budget: Rule | Budget) -> tuple[str, ...] | None:
        """Return None, which selects all channels, if the budget names a channel that is no longer running."""
        running_names = {channel.name for channel in self.budgets.rules.channel}
        return budget.channels if running_names.issuperset(budget.channels or ()) else None

    def _report_pending(self, pending: pl.DataFrame) -> list[Alert]:
        """Update the one alert that counts the breaches of stored budgets that have no alert of their own."""
        state = self.states.get(PENDING_ALERT_NAME, RuleState())
        if pending.is_empty():
            return [resolve_alert(alert, self.now, "no budget alert is pending") for alert in state.active.values()]
        worst = pending.top_k(1, by=["rank", "used"]).row(0, named=True)
        condition = build_pending_condition(worst["rank"])
        values = pl.DataFrame({"value": [pending.height], "has_min_volume": [True]})
        changes = self.machine.compute_changes(Measurement(condition, values), state, self.now, self.now)
        subject = format_subject(worst["name"], {key: worst[key] for key in SCOPE_KEYS if worst[key]})
        for change in changes:
            change.summary = (
                f"{pending.height:,} more scopes of stored budgets are past a threshold."
                f" The worst is {subject}, at {worst['used']:.0%}"
            )
        return changes


def build_pending_condition(worst_rank: int) -> AlertCondition:
    severity = get_budget_severity(worst_rank)
    levels = (Level(SEVERITIES.index(severity), severity, Decimal(1)),)
    return AlertCondition("budget", _PENDING_RULE, "pending", _PENDING_RULE.measure, None, (), levels)


def _iter_resolutions(
    alerts: list[Alert], identities: Mapping[str, str], breaches: pl.DataFrame, now: datetime
) -> Iterator[Alert]:
    measured_ids = set(breaches["alert_id"].drop_nulls())
    overflowing_names = set(breaches.filter(pl.col("alert_id").is_null())["name"].unique())
    for alert in alerts:
        if alert.rule not in identities:
            yield resolve_alert(alert, now, "the budget was removed")
        elif alert.identity != identities[alert.rule]:
            yield resolve_alert(alert, now, "the period ended, or the budget changed")
        elif alert.more_groups and alert.rule not in overflowing_names:
            yield resolve_alert(alert, now, "no more scopes are past a threshold without an alert of their own")
        elif alert.alert_id not in measured_ids and not alert.more_groups:
            yield resolve_alert(alert, now, "another budget applies now, or the calls no longer count")
