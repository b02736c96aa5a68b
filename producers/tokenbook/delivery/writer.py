"""Appends to the journal from the calling threads: one `write` per frame, and no lock unless a segment is full."""

import errno
import time
from _thread import RLock
from collections import deque

from tokenbook import faults
from tokenbook.delivery import directories
from tokenbook.delivery.forking import acquire_with_timeout
from tokenbook.delivery.journal import Appender, Journal
from tokenbook.settings import Settings

SEGMENT_BYTES = 4 << 20
RETRY_SECONDS = 1.0


class JournalWriter:
    def __init__(self, settings: Settings) -> None:
        self.journal: Journal | None = None
        """Created at the first write, so a process that never calls a model leaves no file."""
        self.new_journals: deque[Journal] = deque()
        """Journals for which the shipper has no reader yet."""
        self.drop_reason = "journal_unwritable"
        self._settings = settings
        self._segment_bytes = min(SEGMENT_BYTES, settings.journal_max_bytes // 4)
        self._file: Appender | None = None
        self._remaining_bytes = 0
        self._retry_at = 0.0
        self._rotating = False
        self._lock = RLock()

    def append_frame(self, frame: bytes) -> bool:
        """Return False if the frame could not be written."""
        while (self._remaining_bytes > 0 and self._file is not None) or self._rotate_segment():
            try:
                # No local variable for the file: a traceback that references it would keep the segment open.
                if self._file.write(frame) == len(frame):  # type: ignore[union-attr]
                    self._remaining_bytes -= len(frame)
                    return True
                self._handle_write_error(OSError(errno.ENOSPC, "the disk is full"))
            except AttributeError:
                continue  # another thread has just sealed the segment
            except OSError as error:
                self._handle_write_error(error)
            break
        return False

    def close_journal(self) -> None:
        """Close the journal, so that the shipper removes it once it is sent. A later write creates a new one."""
        with acquire_with_timeout(self._lock):
            journal, self.journal, self._file = self.journal, None, None
            if journal:
                journal.closed = True

    def _rotate_segment(self) -> bool:
        if time.monotonic() < self._retry_at:
            return False
        try:
            with acquire_with_timeout(self._lock):
                if self._remaining_bytes > 0 and self._file is not None:
                    return True
                if self._rotating:  # re-entered from a finalizer or signal handler
                    return False
                try:
                    self._rotating = True
                    self._open_segment()
                finally:
                    self._rotating = False
        except OSError as error:
            self._handle_write_error(error)
            return False
        return True

    def _open_segment(self) -> None:
        if self.journal and self.journal.is_deleted():
            self.close_journal()
        if not self.journal:
            self.journal = self._create_journal()
            self.new_journals.append(self.journal)
        directories.check_disk_quota(self.journal.directory, self._segment_bytes, self._settings.journal_max_bytes)
        self._file = self.journal.add_segment()
        self._remaining_bytes = self._segment_bytes

    def _create_journal(self) -> Journal:
        errors = []
        for directory in directories.list_candidate_directories(self._settings):
            try:
                directories.prepare_directory(directory, self._settings.destination)
                return Journal.create(directory)
            except OSError as error:
                errors.append(error)
        raise errors[0]

    def _handle_write_error(self, error: OSError) -> None:
        self._file = None  # seals the segment, so the shipper can delete it and free disk space
        self._retry_at = time.monotonic() + RETRY_SECONDS
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        self.drop_reason = "journal_full" if is_full else "journal_unwritable"
        cause = str(error) or "timed out waiting for its lock"
        faults.log_warning("journal", "cannot write the journal, so events wait in memory: %s", cause)
