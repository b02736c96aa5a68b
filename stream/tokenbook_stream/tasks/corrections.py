"""The periodic task that finishes interrupted retags and erasures."""

from tokenbook_ledger.corrections.completion import CorrectionResumer
from tokenbook_ledger.storage.database import Database
from tokenbook_stream.tasks.periodic import PeriodicTask

_INTERVAL_SECONDS = 15


def build_correction_task(db: Database) -> PeriodicTask:
    return PeriodicTask("finishing corrections", _INTERVAL_SECONDS, CorrectionResumer(db).run_round)
