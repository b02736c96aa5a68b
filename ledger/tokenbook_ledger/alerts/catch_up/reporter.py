"""Stores late alerts, and resolves them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from datetime import datetime

from tokenbook_ledger.alerts import builtin, messages, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.catch_up import history
from tokenbook_ledger.alerts.catch_up.breaches import Breach
from tokenbook_ledger.alerts.catch_up.late_alerts import LateAlertSelector, build_late_breach
from tokenbook_ledger.alerts.catch_up.progress import MAX_AGE, Interval, Progress
from tokenbook_ledger.alerts.cells import from_epoch_ms
from tokenbook_ledger.alerts.channels import assign_channels
from tokenbook_ledger.alerts.drivers import add_drivers
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.measures.measurement import MEASUREMENT_ERRORS
from tokenbook_ledger.alerts.transitions import resolve_alert
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.durations import format_duration

log = logging.getLogger("tokenbook.alerts")


class LateAlertReporter:
    """Each generator yields between its queries. It decides again if another writer has stored a change meanwhile."""

    def __init__(self, db: Database, evaluator: Evaluator, clock: Callable[[], datetime]) -> None:
        self._db = db
        self._evaluator = evaluator
        self._clock = clock

    def report_breaches(
        self, breaches: Sequence[Breach], progress: Progress, ongoing_after_ms: int | None
    ) -> Generator[None, None, dict[str, list[Interval]]]:
        """Return `LateAlertSelector.deferred` by rule name."""
        breaches_by_name = defaultdict(list)
        for breach in breaches:
            breaches_by_name[breach.condition.name].append(breach)
        prepared: dict[str, Alert] = {}
        deferred: dict[str, list[Interval]] = {}
        while breaches:
            revision, now = store.load_revision(self._db), self._clock()
            past_alerts = history.load_past_alerts(self._db, breaches_by_name, now - 2 * MAX_AGE)
            selected: list[tuple[Breach, Alert]] = []
            for name, rule_breaches in breaches_by_name.items():
                selector = LateAlertSelector(
                    self._evaluator.ledger_id, now, past_alerts[name], progress.late_intervals, ongoing_after_ms
                )
                selected += selector.iter_alerts(rule_breaches)
                deferred[name] = selector.deferred
            # Driver queries are slow, so the selection is repeated after them.
            if unprepared := [(breach, alert) for breach, alert in selected if alert.alert_id not in prepared]:
                yield from self._add_drivers(unprepared)
                prepared |= {alert.alert_id: alert for _, alert in unprepared}
                continue
            for breach, alert in selected:
                alert.drivers = prepared[alert.alert_id].drivers
                assign_channels(alert, self._evaluator.rules.channel, breach.condition.definition.channels)
            if self._commit_changes([alert for _, alert in selected], revision):
                break
            yield
        return deferred

    def update_open_alerts(self, gap: Interval | None, expired_writes: Interval | None) -> Generator[None]:
        """Resolve the late alerts that are due, and report the windows and events that are older than `MAX_AGE`."""
        while True:
            revision, now = store.load_revision(self._db), self._clock()
            open_alerts = [alert for alert in store.load_active_alerts(self._db) if alert.late] if revision else []
            expired = history.find_expired_alerts(self._db, open_alerts, now)
            reason = f"the late alert has been open for {format_duration(history.LATE_ALERT_DURATION)}"
            changes = [resolve_alert(alert, now, reason) for alert in expired]
            open_names = {alert.rule for alert in open_alerts if alert not in expired}
            if gap and builtin.MISSED_WINDOWS_NAME not in open_names:
                changes.append(self._build_notice(builtin.MISSED_WINDOWS_NAME, gap, now))
            for change in changes:
                assign_channels(change, self._evaluator.rules.channel)
            if expired_writes:  # it has no channels, because an import of old events must not page
                changes.append(self._build_notice(builtin.OLD_EVENTS_NAME, expired_writes, now))
            if self._commit_changes(changes, revision):
                return
            yield

    def _build_notice(self, name: str, interval: Interval, now: datetime) -> Alert:
        late = build_late_breach(interval, interval)
        return builtin.build_unevaluated_alert(self._evaluator.ledger_id, name, late, MAX_AGE, now)

    def _add_drivers(self, selected: Sequence[tuple[Breach, Alert]]) -> Generator[None]:
        alerts_by_end = defaultdict(list)
        for breach, alert in selected:
            alerts_by_end[breach.window[1]].append((breach.condition, alert))
        for end_ms, alerts in alerts_by_end.items():
            try:
                add_drivers(self._db, alerts, from_epoch_ms(end_ms))
            except MEASUREMENT_ERRORS as error:
                log.warning("A driver query failed, so some late alerts are sent without drivers: %s", error)
            yield

    def _commit_changes(self, changes: list[Alert], revision: int) -> bool:
        if changes and not store.commit_changes(self._db, changes, revision):
            return False
        for change in changes:
            log.info("%s", messages.format_headline(change))
        return True
