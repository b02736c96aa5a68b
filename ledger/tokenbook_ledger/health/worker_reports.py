"""What each worker says about itself. A worker without a problem stores no report: its progress shows that it runs."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from tokenbook_ledger.storage.database import Database

AUTHENTICATION_OPERATION = "authentication to Kafka"


class WorkerReport(NamedTuple):
    worker: str
    at: datetime
    outages: list[str]
    """The services that the worker waits for: `Kafka` or `ClickHouse`."""
    failures: Mapping[str, str]
    """The cause for each operation that needs an operator."""
    is_stuck: bool = False
    is_stopped: bool = False

    @property
    def has_problem(self) -> bool:
        return bool(self.outages or self.failures or self.is_stuck)


def save_worker_report(db: Database, report: WorkerReport) -> None:
    db.insert_rows("worker_reports", [report._asdict()])


def load_worker_reports(db: Database) -> list[WorkerReport]:
    columns = ", ".join(WorkerReport._fields)
    rows = db.query_rows(f"SELECT {columns} FROM worker_reports ORDER BY at DESC LIMIT 1 BY worker LIMIT 1000")
    return [WorkerReport(**row) for row in rows]
