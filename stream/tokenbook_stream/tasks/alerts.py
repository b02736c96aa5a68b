"""The alert tasks. Delivery is separate and never waits for ClickHouse, so that it can report an outage."""

import threading
from pathlib import Path

from tokenbook_ledger.alerts.builtin import OutageMonitor
from tokenbook_ledger.alerts.catch_up.runner import CatchUpRunner
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.storage.database import Database
from tokenbook_stream.tasks.alert_dispatcher import AlertDispatcher
from tokenbook_stream.tasks.periodic import PeriodicTask


def create_alert_tasks(db: Database, rules_path: Path | None) -> list[PeriodicTask]:
    """Raise `UserError` for an invalid file. Without `rules_path`, the tasks run the stored rules."""
    service = AlertService(db, RulesFile(rules_path) if rules_path else None)
    return [
        PeriodicTask("alert evaluation", 1.0, service.evaluate_alerts, "urgent"),
        PeriodicTask("background alert evaluation", 1.0, service.evaluate_in_background),
        PeriodicTask("alert delivery", 1.0, service.deliver_alerts),
        PeriodicTask("alert catch-up", 3.0, CatchUpRunner(db, service.evaluator).run_round),
    ]


class AlertService:
    def __init__(self, db: Database, rules_file: RulesFile | None) -> None:
        self.evaluator = Evaluator(db, rules_file)
        self.dispatcher = AlertDispatcher(db)
        self._outage_monitor = OutageMonitor()
        self._last_dispatched_state: object = None
        self._dispatch_lock = threading.Lock()

    def evaluate_alerts(self) -> None:
        if not self.evaluator.is_running:  # another leader may have left deliveries pending
            self._last_dispatched_state = None
        with self._outage_monitor.track_evaluation("urgent"):
            self.evaluator.run_urgent_round()
        self._dispatch_new_changes()

    def evaluate_in_background(self) -> None:
        with self._outage_monitor.track_evaluation("background"):
            self.evaluator.run_background_round()
        if self.evaluator.is_running:
            self._dispatch_new_changes()

    def deliver_alerts(self) -> None:
        if change := self._outage_monitor.poll_change(self.evaluator.ledger_id, self.evaluator.rules.channel):
            self.dispatcher.enqueue_unstored(change)
        self.dispatcher.dispatch_alerts()

    def _dispatch_new_changes(self) -> None:
        with self._dispatch_lock:
            channels = self.evaluator.rules.channel
            if (state := (self.evaluator.revision, channels)) != self._last_dispatched_state:
                self._last_dispatched_state = state
                self.dispatcher.set_channels(channels)
                self.dispatcher.dispatch_alerts()
