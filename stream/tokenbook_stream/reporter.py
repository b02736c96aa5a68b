"""Stores the worker's problems in the ledger, so that every console can name the failing hop."""

import threading
from contextlib import AbstractContextManager, suppress
from datetime import timedelta

from tokenbook_ledger.health.worker_reports import WorkerReport, save_worker_report
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.threads import run_in_background
from tokenbook_stream.health import Health

_CHECK_INTERVAL_SECONDS = 2.0
_REPEAT_INTERVAL = timedelta(seconds=8)
_SHUTDOWN_TIMEOUT_SECONDS = 3.0


class HealthReporter:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._saved: WorkerReport | None = None

    def save_if_due(self, report: WorkerReport) -> None:
        """Store a change at once, and repeat a lasting problem. After an error, the next call tries again."""
        if saved := self._saved:
            is_repeat_due = report.has_problem and report.at - saved.at >= _REPEAT_INTERVAL
            is_due = is_repeat_due or report._replace(at=saved.at) != saved
        else:
            is_due = report.has_problem or report.is_stopped
        if is_due:
            with suppress(*DATABASE_ERRORS):  # the worker's other writes log the outage
                save_worker_report(self._db, report)
                self._saved = report


def report_health_in_background(db: Database, health: Health) -> AbstractContextManager[None]:
    """Use a thread, which also runs before the Faust app has started and while its event loop is blocked."""
    reporter = HealthReporter(db)

    def report_until_stopped(stop: threading.Event) -> None:
        while not stop.wait(_CHECK_INTERVAL_SECONDS):
            reporter.save_if_due(health.build_report())
        reporter.save_if_due(health.build_report()._replace(is_stopped=True))

    return run_in_background(report_until_stopped, "tokenbook-reporter", _SHUTDOWN_TIMEOUT_SECONDS)
