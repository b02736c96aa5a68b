"""Tells a polling loop whether tables may have changed, without a query."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from tokenbook_ledger.storage.database import Database

EMBEDDED_POLL_SECONDS = 60.0
"""Only this process can write to an embedded ledger, so a poll finds only what did not go through `Database`."""


class WriteMonitor:
    """Sees this process's writes at once. Other processes may write to a server, so it is due every `poll_seconds`."""

    def __init__(self, db: Database, tables: Sequence[str], poll_seconds: float) -> None:
        self._db = db
        self._tables = tables
        self._poll_seconds = max(poll_seconds, EMBEDDED_POLL_SECONDS) if db.embedded else poll_seconds
        self._write_marker = 0
        self._polled_at = -inf

    @property
    def is_due(self) -> bool:
        is_written = self._db.get_write_marker(self._tables) != self._write_marker
        return is_written or time.monotonic() - self._polled_at >= self._poll_seconds

    @contextmanager
    def track_poll(self) -> Iterator[None]:
        """Enclose the query. The monitor stays due if the query raises, or if a write completes during it."""
        write_marker, started_at = self._db.get_write_marker(self._tables), time.monotonic()
        yield
        self._write_marker, self._polled_at = write_marker, started_at
