"""Periodic tasks that pull the bill of each provider whose admin key is set."""

import logging
import time
from collections.abc import Callable

from tokenbook_ledger.billing.bills.pulls import importer
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateFilter
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.errors import get_permanent_cause
from tokenbook_stream.tasks.periodic import PeriodicTask

log = logging.getLogger("tokenbook.bills")

PULL_INTERVAL_SECONDS = 6 * 3600
RETRY_DELAY_SECONDS = 30 * 60
_CHECK_INTERVAL_SECONDS = 60  # a task's first run is one interval after the start


def build_bill_pull_tasks(db: Database) -> list[PeriodicTask]:
    return [
        PeriodicTask(f"pulling the {provider} bill", _CHECK_INTERVAL_SECONDS, _build_pull_callback(db, provider))
        for provider in importer.list_configured_providers()
    ]


def _build_pull_callback(db: Database, provider: str) -> Callable[[], None]:
    next_pull_time = time.monotonic()
    permanent_error: Exception | None = None

    def pull_if_due() -> None:
        """Log a provider's error. Re-raise a permanent error until the next pull, so the health check reports it."""
        nonlocal next_pull_time, permanent_error
        if time.monotonic() < next_pull_time:
            if permanent_error:
                raise permanent_error
            return
        next_pull_time, permanent_error = time.monotonic() + RETRY_DELAY_SECONDS, None
        try:
            importer.pull_bill(db, provider, "schedule", DateFilter())
        except UserError as error:
            log.warning("The %s bill was not pulled: %s", provider, error)
        except Exception as error:
            permanent_error = error if get_permanent_cause(error) else None
            raise
        else:
            next_pull_time = time.monotonic() + PULL_INTERVAL_SECONDS

    return pull_if_due
