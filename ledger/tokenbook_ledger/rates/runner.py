"""Finishes pending revisions for a caller that does not wait for them."""

import logging
import threading

from tokenbook_ledger.rates.repricing import apply_pending_revisions
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import ScanProgress

log = logging.getLogger("tokenbook.rates")


class RevisionRunner:
    """Its state describes only this process. `load_pending_revisions` tells whether a revision is finished."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._lock = threading.Lock()
        self.progress: ScanProgress | None = None
        self.has_failed = False
        """The last run raised an exception."""

    @property
    def is_running(self) -> bool:
        return self._lock.locked()

    def run_pending_revisions(self) -> None:
        """Block until they are finished. A failure is logged and sets `has_failed`, and a later call resumes."""
        with self._lock:
            self.has_failed = False
            try:
                for progress in apply_pending_revisions(self._db):
                    self.progress = progress
            except Exception as error:
                log.warning("A re-pricing stopped before it finished: %s", error)
                self.has_failed = True
            finally:
                self.progress = None
