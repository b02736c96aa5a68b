from pathlib import Path

from tokenbook_ledger.storage.database import Database
from tokenbook_stream.tasks import alerts, bill_pulls, corrections
from tokenbook_stream.tasks.periodic import PeriodicTask


def build_default_tasks(db: Database, rules: Path | None) -> list[PeriodicTask]:
    """Return the tasks for alerts, bills and corrections. Raise `UserError` if the rules file is invalid."""
    return [
        *alerts.create_alert_tasks(db, rules),
        *bill_pulls.build_bill_pull_tasks(db),
        corrections.build_correction_task(db),
    ]
