"""Decides which breaches get a late alert. It uses no I/O.

A late alert has its own `alert_id` and is invisible to the evaluator, so it never suppresses a current alert.
"""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from tokenbook_ledger.alerts import messages
from tokenbook_ledger.alerts.alert import Alert, compute_alert_id
from tokenbook_ledger.alerts.catch_up.breaches import Breach
from tokenbook_ledger.alerts.catch_up.history import PastAlert
from tokenbook_ledger.alerts.catch_up.progress import Interval, compute_hull
from tokenbook_ledger.alerts.cells import from_epoch_ms, to_epoch_ms
from tokenbook_ledger.alerts.conditions import GroupValue
from tokenbook_ledger.alerts.results import LateBreach
from tokenbook_ledger.alerts.transitions import build_alert, count_free_slots, is_outlier, mark_overflow
from tokenbook_ledger.alerts.windows import MINUTE_MS

_MAX_MARGIN_MS = 5 * MINUTE_MS


@dataclass
class LateAlertSelector:
    """Handles the breaches of one rule or budget."""

    ledger_id: str
    now: datetime
    past_alerts: Sequence[PastAlert]
    late_intervals: MutableMapping[str, Interval]
    """`Progress.late_intervals`. It is updated when a late alert turns out to report a longer breach."""
    ongoing_after_ms: int | None
    """A breach that may continue after this time is left to the evaluator. None if the evaluator cannot see it."""
    deferred: list[Interval] = field(default_factory=list)
    """The intervals of those breaches. They have to be evaluated again."""
    _highest_value: Decimal = Decimal(0)

    def iter_alerts(self, breaches: Sequence[Breach]) -> Iterator[tuple[Breach, Alert]]:
        """Yield at most one alert for each group, worst first, and one for the groups beyond the limits."""
        condition = breaches[0].condition
        open_alerts = [past.change for past in self.past_alerts if not past.resolved_at]
        self._highest_value = max((alert.value or Decimal(0) for alert in open_alerts), default=Decimal(0))
        breaches_by_group = defaultdict(list)
        for breach in sorted(self._iter_unreported(breaches), key=_build_sort_key):
            breaches_by_group[tuple(breach.labels.values())].append(breach)
        firing_times = [past.change.started_at for past in self.past_alerts]
        free_slots, overflow = count_free_slots(condition, firing_times, len(open_alerts), self.now), []
        for group_breaches in breaches_by_group.values():
            worst = group_breaches[0]
            if free_slots > 0 or is_outlier(condition, worst.value, self._highest_value):
                free_slots -= 1
                self._highest_value = max(self._highest_value, worst.value)
                yield worst, self._build_alert(group_breaches, is_overflow=False)
            else:
                overflow += group_breaches
        if overflow and not self._extend_open_overflow(open_alerts, overflow):
            alert = self._build_alert(overflow, is_overflow=True)
            mark_overflow(alert, len({tuple(breach.labels.values()) for breach in overflow}))
            yield overflow[0], alert

    def _iter_unreported(self, breaches: Sequence[Breach]) -> Iterator[Breach]:
        alerts_by_group = defaultdict(list)
        for past in self.past_alerts:
            if past.change.identity == breaches[0].condition.identity:
                alerts_by_group[None if past.change.more_groups else frozendict(past.change.labels)].append(past)
        remaining = []
        for breach in breaches:
            if self._find_reporting_alert(breach, alerts_by_group.get(frozendict(breach.labels), ())):
                self._highest_value = max(self._highest_value, breach.value)
            else:
                remaining.append(breach)
        for breach in remaining:
            if overflow := self._find_reporting_alert(breach, alerts_by_group[None]):
                highest_value = max(self._highest_value, overflow.value or Decimal(0))
                if not is_outlier(breach.condition, breach.value, highest_value):
                    continue
            if self.ongoing_after_ms is not None and breach.level_end_ms + breach.step_ms > self.ongoing_after_ms:
                self.deferred.append(breach.interval)
            else:
                yield breach

    def _find_reporting_alert(self, breach: Breach, past_alerts: Sequence[PastAlert]) -> Alert | None:
        """Return an alert that reached the level of `breach` and overlaps it. The margin allows for the step."""
        margin_ms = max(min(breach.window[1] - breach.window[0], _MAX_MARGIN_MS), breach.step_ms)
        for alert, resolved_at in past_alerts:
            if alert.late:
                start_ms, end_ms = self._get_late_interval(alert, alert.late)
                end_ms += margin_ms
            else:
                start_ms, end_ms = to_epoch_ms(alert.started_at), to_epoch_ms(resolved_at or self.now)
            is_overlapping = start_ms - margin_ms <= breach.interval[1] and breach.interval[0] <= end_ms
            if is_overlapping and alert.rank >= breach.level.rank:
                self._extend_late_interval(alert, [breach])
                return alert
        return None

    def _extend_open_overflow(self, open_alerts: Sequence[Alert], breaches: Sequence[Breach]) -> bool:
        """Return whether an open late alert for the groups beyond the limits now also stands for `breaches`."""
        for alert in open_alerts:
            if alert.late and alert.more_groups and alert.rank >= breaches[0].level.rank:
                self._extend_late_interval(alert, breaches)
                return True
        return False

    def _get_late_interval(self, alert: Alert, late: LateBreach) -> Interval:
        return self.late_intervals.get(alert.alert_id) or (to_epoch_ms(late.breach_start), to_epoch_ms(late.breach_end))

    def _extend_late_interval(self, alert: Alert, breaches: Sequence[Breach]) -> None:
        if alert.late:
            intervals = [self._get_late_interval(alert, alert.late), *(breach.interval for breach in breaches)]
            self.late_intervals[alert.alert_id] = compute_hull(intervals)

    def _build_alert(self, breaches: Sequence[Breach], *, is_overflow: bool) -> Alert:
        """`breaches` starts with the worst one."""
        condition, labels, level, value, window, *_ = breaches[0]
        interval = compute_hull([breach.interval for breach in breaches])
        identity = f"{condition.identity},late,{level.rank},{interval}"
        alert_id = compute_alert_id(self.ledger_id, condition.name, identity, None if is_overflow else labels)
        alert = build_alert(alert_id, condition, GroupValue(labels, value), level, None, self.now)
        alert.late = build_late_breach(window, interval)
        alert.selection = alert.selection and alert.selection.replace_window(*map(from_epoch_ms, window))
        breach_text = messages.format_late_breach(condition, level, value, alert.late)
        alert.summary = f"{messages.format_subject(condition.name, labels)}: {breach_text}"
        return alert


def build_late_breach(window: Interval, interval: Interval) -> LateBreach:
    window_start, window_end, breach_start, breach_end = map(from_epoch_ms, (*window, *interval))
    return LateBreach(
        window_start=window_start, window_end=window_end, breach_start=breach_start, breach_end=breach_end
    )


def _build_sort_key(breach: Breach) -> tuple[object, ...]:
    value = breach.value if breach.condition.is_below else -breach.value
    return -breach.level.rank, value, breach.window, *breach.labels.values()
