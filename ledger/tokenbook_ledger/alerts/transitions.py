"""Decides when an alert fires, escalates and resolves. It uses no I/O and no clock, so a backtest can share it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal

from tokenbook_ledger.alerts import messages
from tokenbook_ledger.alerts.alert import Alert, compute_alert_id
from tokenbook_ledger.alerts.conditions import AlertCondition, Candidates, GroupValue, Level, select_candidates
from tokenbook_ledger.alerts.measures.measurement import Measurement
from tokenbook_ledger.alerts.selections import build_selection, drop_oversized
from tokenbook_ledger.corrections.history import ERASED_VALUE
from tokenbook_ledger.digests import compute_digest
from tokenbook_schemas.rules import EVENT_MEASURES

MAX_NEW_ALERTS = 20
NEW_ALERT_WINDOW = timedelta(hours=1)
MAX_ACTIVE_ALERTS = frozendict(rule=20, budget=1000)
MAX_LAG = timedelta(seconds=30)  # with more lag, a low value may only mean that events are not stored yet

type _Timers = dict[tuple[str, int | None], datetime]
"""Start times by `alert_id` and the rank of a breached level. The rank is None while no level is breached."""


@dataclass
class RuleState:
    """The alerts of one rule or budget."""

    active: dict[str, Alert] = field(default_factory=dict)
    firing_times: list[datetime] = field(default_factory=list)

    def apply_change(self, change: Alert) -> None:
        """Replace the attributes instead of mutating them, because another thread may be iterating over them."""
        active = self.active | {change.alert_id: change}
        if change.state == "resolved":
            del active[change.alert_id]
        self.active = active
        if change.is_new:
            self.firing_times = [*self.firing_times[-MAX_NEW_ALERTS:], change.at]


class AlertStateMachine:
    """Only the timers are held in memory. Losing them restarts `hold` and `resolve_after`, but repeats no change."""

    def __init__(self, ledger_id: str) -> None:
        self._ledger_id = ledger_id
        self._timers: dict[str, _Timers] = {}

    def compute_changes(
        self, measurement: Measurement, state: RuleState, now: datetime, data_through: datetime | None
    ) -> list[Alert]:
        """`data_through` must have been read before `measurement` was taken."""
        condition, values = measurement
        current = {key: alert for key, alert in state.active.items() if alert.identity == condition.identity}
        reason = "the period ended, or the budget changed" if condition.kind == "budget" else "the rule changed"
        changes = [resolve_alert(alert, now, reason) for key, alert in state.active.items() if key not in current]
        # An erasure replaces a label, after which the alert belongs to no group.
        for key, alert in list(current.items()):
            is_erased = alert.labels.get("user_id") == ERASED_VALUE
            if is_erased and key != compute_alert_id(self._ledger_id, condition.name, condition.identity, alert.labels):
                changes.append(resolve_alert(current.pop(key), now, "the user was erased"))
        firing_labels = [alert.labels for alert in current.values() if not alert.more_groups]
        candidates = select_candidates(condition, values, firing_labels)
        timers = self._timers.pop(condition.name, {})
        if current or candidates.top_breaching:
            data_through = data_through if condition.measure in EVENT_MEASURES else now
            step = _EvaluationStep(self._ledger_id, condition, now, data_through, current, state.firing_times, timers)
            changes += step.iter_changes(candidates)
            self._timers[condition.name] = step.timers
        return changes


def resolve_alert(alert: Alert, now: datetime, reason: str, value: Decimal | None = None) -> Alert:
    summary = f"{messages.format_subject(alert.rule, alert.labels)}: {reason}"
    update = {"state": "resolved", "at": now, "summary": summary, "value": value}
    update |= {"drivers": None, "silence_id": "", "suppressed_channels": (), "is_repeat": False, "note": ""}
    update["previous_severity"] = alert.previous_severity if alert.silence_id else None
    return alert.model_copy(update=update | {"incident_keys": alert.get_incident_keys()})


def build_alert(
    alert_id: str, condition: AlertCondition, group: GroupValue, level: Level, previous: Alert | None, now: datetime
) -> Alert:
    """Return the change that fires an alert, or that escalates `previous`."""
    breach = messages.format_breach(condition, level, group.value or Decimal(0))
    incident_key = compute_digest(alert_id, level.rank, now.isoformat())
    return Alert(
        alert_id=alert_id,
        state="escalated" if previous else "firing",
        kind=condition.kind,
        rule=condition.name,
        labels=dict(group.labels),
        severity=level.severity,
        measure=condition.measure,
        value=group.value,
        threshold=level.threshold,
        window=condition.window,
        summary=f"{messages.format_subject(condition.name, group.labels)}: {breach}",
        description=condition.definition.description,
        selection=drop_oversized(build_selection(condition.definition, group.labels, now)),
        started_at=previous.started_at if previous else now,
        at=now,
        identity=condition.identity,
        rank=level.rank,
        previous_severity=previous.notified_severity if previous else None,
        notified_channels=previous.notified_channels if previous else (),
        incident_keys=(*(previous.get_incident_keys() if previous else ()), incident_key),
    )


def mark_overflow(change: Alert, group_count: int) -> None:
    """Turn the alert of the worst group into the one that reports all groups beyond the limits."""
    change.labels, change.more_groups = {}, group_count
    change.summary = f"{change.rule}: {group_count:,} more groups are past a threshold. The worst is {change.summary}"


def count_free_slots(
    condition: AlertCondition, firing_times: Sequence[datetime], active_count: int, now: datetime
) -> int:
    """Return how many more alerts the limits allow. It may be negative."""
    recent_count = sum(now - fired_at < NEW_ALERT_WINDOW for fired_at in firing_times)
    return min(MAX_NEW_ALERTS - recent_count, MAX_ACTIVE_ALERTS[condition.kind] - active_count)


def is_outlier(condition: AlertCondition, value: Decimal | None, highest_value: Decimal | int) -> bool:
    """An outlier bypasses the limits, so that many small breaches cannot suppress a large one."""
    return not condition.is_below and 0 < 2 * highest_value < (value or 0)


@dataclass
class _EvaluationStep:
    ledger_id: str
    condition: AlertCondition
    now: datetime
    data_through: datetime | None
    active: Mapping[str, Alert]
    firing_times: Sequence[datetime]
    previous_timers: _Timers
    timers: _Timers = field(default_factory=dict)

    @property
    def is_lagging(self) -> bool:
        return self.data_through is None or self.now - self.data_through > MAX_LAG

    def iter_changes(self, candidates: Candidates) -> Iterator[Alert]:
        if self.is_lagging and self.condition.is_below:
            return
        for group in candidates.firing:
            alert = self.active[self._compute_alert_id(group.labels)]
            if not self.condition.get_breached_levels(group.value):
                if self._can_resolve(alert):
                    yield self._build_recovery(alert, group)
            elif group.has_min_volume and (level := self._find_held_level(group)) and level.rank > alert.rank:
                yield self._build_alert(group, level, alert)
        yield from self._iter_new_alerts(candidates)

    def _iter_new_alerts(self, candidates: Candidates) -> Iterator[Alert]:
        free_slots = 1
        if self.condition.has_multiple_groups:
            free_slots = count_free_slots(self.condition, self.firing_times, len(candidates.firing), self.now)
        values = [*(group.value for group in candidates.firing), *(alert.value for alert in self.active.values())]
        highest_value = max((value or 0 for value in values), default=0)
        overflow_count, overflow_groups = candidates.breaching_count, []
        for group in candidates.top_breaching:
            if level := self._find_held_level(group):
                if free_slots > 0 or is_outlier(self.condition, group.value, highest_value):
                    free_slots -= 1
                    overflow_count -= 1
                    highest_value = max(highest_value, group.value or 0)
                    yield self._build_alert(group, level, None)
                else:
                    overflow_groups.append((group, level))
        yield from self._iter_overflow_changes(overflow_groups, overflow_count)

    def _iter_overflow_changes(self, groups: list[tuple[GroupValue, Level]], count: int) -> Iterator[Alert]:
        """Update the single alert that reports the `count` breaching groups without an alert of their own."""
        alert = self.active.get(alert_id := self._compute_alert_id(None))
        if groups:
            group, level = max(groups, key=lambda item: item[1].rank)
            if not alert or level.rank > alert.rank:
                change = build_alert(alert_id, self.condition, group, level, alert, self.now)
                mark_overflow(change, count)
                yield change
        elif alert and not count and self._can_resolve(alert):
            yield resolve_alert(alert, self.now, "no more groups are past a threshold without an alert of their own")

    def _compute_alert_id(self, labels: Mapping[str, str] | None) -> str:
        return compute_alert_id(self.ledger_id, self.condition.name, self.condition.identity, labels)

    def _get_or_start_timer(self, alert_id: str, rank: int | None) -> datetime:
        """Return the timer's start. A timer that is not read in a step is reset."""
        return self.timers.setdefault((alert_id, rank), self.previous_timers.get((alert_id, rank), self.now))

    def _find_held_level(self, group: GroupValue) -> Level | None:
        """Return the highest level that `group` has breached for the condition's `hold`."""
        alert_id, held_level = self._compute_alert_id(group.labels), None
        for level in self.condition.get_breached_levels(group.value):
            if self.now - self._get_or_start_timer(alert_id, level.rank) >= self.condition.hold:
                held_level = level
        return held_level

    def _can_resolve(self, alert: Alert) -> bool:
        """`resolve_after` is measured up to `data_through`, because later events may not be stored yet."""
        if self.condition.resolve_after is None or self.data_through is None or self.is_lagging:
            return False
        return self.data_through - self._get_or_start_timer(alert.alert_id, None) >= self.condition.resolve_after

    def _build_recovery(self, alert: Alert, group: GroupValue) -> Alert:
        change = resolve_alert(alert, self.now, messages.format_recovery(self.condition, group.value), group.value)
        if group.value is not None:
            change.selection = drop_oversized(build_selection(self.condition.definition, group.labels, self.now))
        return change

    def _build_alert(self, group: GroupValue, level: Level, previous: Alert | None) -> Alert:
        return build_alert(self._compute_alert_id(group.labels), self.condition, group, level, previous, self.now)
