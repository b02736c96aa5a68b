"""Reads an own or adopted journal for the shipper, with one chunk in memory at a time."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

from tokenbook import faults
from tokenbook.delivery import deferred, forking, frames
from tokenbook.delivery.frames import Record
from tokenbook.delivery.journal import Journal, Segment

CHUNK_BYTES = 1 << 20  # twice the largest valid record
MAX_IN_FLIGHT = 100_000

type SendRecords = Callable[[list[Record]], None]
"""Returns only once every record is acknowledged."""


class JournalReader:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.in_flight: dict[bytes, bytes] = {}
        self.finished = False
        self._acknowledged_cursor = (0, 0)
        self._resumed = not journal.adopted
        self._descriptor: int | None = None
        self._offset = 0

    def ship_segments(
        self, send: SendRecords, max_segments: int | None = None, overflow: Sequence[Record] = ()
    ) -> bool:
        """Return True once everything written before this call is sent. A closed journal is then removed."""
        journal = self.journal
        if not self._resumed:
            frames.scan_frames(journal.read_in_flight_markers(), self.in_flight)
            self._acknowledged_cursor = journal.read_cursor()
            self._resumed = True
        closed = journal.closed
        pending_count = len(journal.segments)
        for _ in range(min(pending_count, max_segments or pending_count)):
            if not self._ship_segment(journal.segments[0], send):
                break
            pending_count -= 1
        if [key for key, _ in overflow if self.in_flight.pop(key, None)]:
            journal.save_in_flight_markers(frames.encode_marker_frames(self.in_flight))
        if not closed:
            return pending_count <= 1  # the last segment stays open for writing
        if not pending_count:
            self._report_in_flight(len(self.in_flight), send)
            if journal.adopted:
                send(frames.scan_frames(journal.read_drop_notices(), {}).records)
            journal.remove()
            self.finished = True
        return self.finished

    def release(self) -> None:
        self._close_segment()
        self.journal.release_lock()

    def _ship_segment(self, segment: Segment, send: SendRecords) -> bool:
        """Send and delete `segment`. Returns False, without deleting it, if it is not sealed yet."""
        sealed = segment.appender() is None  # checked first: a write may occur between the last read and the sealing
        try:
            if self._descriptor is None:
                self._descriptor = forking.open_process_local(segment.path, os.O_RDONLY)
        except FileNotFoundError:
            if not sealed:
                return False
            faults.log_warning("deleted", "%s was deleted before it was shipped", segment.path)
            send([frames.build_drop_record(os.fsencode(segment.path[-64:]), "journal_deleted")])
        else:
            while self._ship_chunk(self._descriptor, segment.number, sealed, send):
                pass
            if not sealed:
                return False
        self.journal.save_in_flight_markers(frames.encode_marker_frames(self.in_flight))
        with suppress(FileNotFoundError):
            os.unlink(segment.path)
        self._close_segment()
        self.journal.segments.popleft()
        return True

    def _ship_chunk(self, descriptor: int, segment_number: int, sealed: bool, send: SendRecords) -> bool:
        """Send the next chunk. Returns False at the end of the file."""
        # The bytes that the previous owner shipped are read again only for their markers.
        cursor_segment, cursor_offset = self._acknowledged_cursor
        acknowledged_bytes = cursor_offset - self._offset if cursor_segment == segment_number else 0
        chunk_bytes = min(acknowledged_bytes, CHUNK_BYTES) if acknowledged_bytes > 0 else CHUNK_BYTES
        unread_bytes = max(os.fstat(descriptor).st_size - self._offset, 0)  # `pread` allocates the full requested size
        data = os.pread(descriptor, min(chunk_bytes, unread_bytes), self._offset)
        has_more = len(data) == chunk_bytes
        if has_more or not sealed:
            data = data[: data.rfind(b"\n") + 1 or (chunk_bytes if has_more else 0)]
        records, truncated_frames = frames.scan_frames(data, self.in_flight)
        if data and acknowledged_bytes <= 0:
            # This process detects its own short writes, and has already put those events in the overflow buffer.
            fragments = [frame for frame in truncated_frames if self.journal.adopted or len(frame) >= CHUNK_BYTES - 1]
            records = deferred.resolve_records(records)
            send(records + [frames.build_drop_record(fragment, "journal_damaged") for fragment in fragments])
            self.journal.save_cursor(segment_number, self._offset + len(data))
        self._offset += len(data)
        if len(self.in_flight) > MAX_IN_FLIGHT:  # an event that arrives later replaces its placeholder
            self._report_in_flight(len(self.in_flight) - MAX_IN_FLIGHT, send)
        return has_more

    def _report_in_flight(self, count: int, send: SendRecords) -> None:
        oldest = list(islice(self.in_flight.items(), count))
        send([frames.build_placeholder_record(key, marker) for key, marker in oldest])
        for key, _ in oldest:
            del self.in_flight[key]

    def _close_segment(self) -> None:
        descriptor, self._descriptor, self._offset = self._descriptor, None, 0
        if descriptor is not None:
            forking.close_process_local(descriptor)
