"""Keeps the price updates of a process's last preview, so that its confirmation need not price the events again.

The updates of a window are used only while the timeline and the write counters of the window's hours are unchanged.
"""

import logging
import tempfile
import threading
import weakref
from datetime import datetime
from functools import cached_property
from typing import IO

from tokenbook_ledger.pricing.timeline import Timeline
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import ScanWindow

log = logging.getLogger("tokenbook.rates")

MAX_BYTES = 512 * 2**20
"""The size limit of the temporary file. The windows beyond it are priced again."""
_EXPIRY_SECONDS = 3600
_COUNTERS_SQL = """
SELECT hour, counter FROM hour_counters
WHERE hour >= toStartOfHour({start:DateTime64(6, 'UTC')}) AND hour < {end:DateTime64(6, 'UTC')}
"""


class PreviewedUpdates:
    """The results of `encode_price_updates` for the first windows of the last entry of `timeline`."""

    def __init__(self, db: Database, timeline: Timeline) -> None:
        """Create it before the first window is read."""
        self._timeline = timeline
        self._counters = self._query_counters(db)
        self._ranges: dict[ScanWindow, tuple[int, int]] = {}
        self._byte_count, self._is_full = 0, False
        self._lock = threading.Lock()

    def add_window(self, window: ScanWindow, updates: bytes) -> None:
        """Call in time order."""
        self._is_full |= self._byte_count + len(updates) > MAX_BYTES
        if self._is_full:
            return
        try:
            self._file.write(updates)
            self._file.flush()
        except OSError as error:
            log.warning("Could not write a preview's prices to a temporary file: %s", error)
            self._is_full = True
        else:
            self._ranges[window] = self._byte_count, len(updates)
            self._byte_count += len(updates)

    def list_valid_windows(self, db: Database, timeline: Timeline, start: datetime) -> list[ScanWindow]:
        """Return the windows that cover the events from `start` until the first hour written since the preview.

        Call it after the last entry of `timeline` is appended: the worker then prices any later write by that entry.
        """
        *previous_entries, entry = timeline.entries
        *expected_entries, expected = self._timeline.entries
        is_same_change = (entry.kind, entry.card, start) == (expected.kind, expected.card, expected.start)
        if previous_entries != expected_entries or not is_same_change:
            return []
        changed_hours = (hour for hour, _ in self._query_counters(db) ^ self._counters)
        valid_until = min([entry.end, *changed_hours])
        return [window for window in self._ranges if window.period.end <= valid_until]

    def read_updates(self, window: ScanWindow) -> bytes:
        """Thread-safe."""
        offset, size = self._ranges[window]
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)
        return file

    def _query_counters(self, db: Database) -> set[tuple[datetime, int]]:
        entry = self._timeline.entries[-1]
        rows = db.query_rows(_COUNTERS_SQL, {"start": entry.start, "end": entry.end})
        return {(row["hour"], row["counter"]) for row in rows}


_lock = threading.Lock()
_last_preview: tuple[PreviewedUpdates, threading.Timer] | None = None


def store_previewed_updates(updates: PreviewedUpdates) -> None:
    """Replace the stored updates. They are deleted after `_EXPIRY_SECONDS`."""
    timer = threading.Timer(_EXPIRY_SECONDS, pop_previewed_updates)
    timer.daemon = True
    timer.start()
    _replace_last_preview((updates, timer))


def pop_previewed_updates() -> PreviewedUpdates | None:
    return _replace_last_preview(None)


def _replace_last_preview(preview: tuple[PreviewedUpdates, threading.Timer] | None) -> PreviewedUpdates | None:
    global _last_preview
    with _lock:
        previous, _last_preview = _last_preview, preview
    if previous is None:
        return None
    updates, timer = previous
    timer.cancel()
    return updates
