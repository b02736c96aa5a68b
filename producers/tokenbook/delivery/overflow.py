"""Events that could not be journaled: buffered in memory up to `MAX_BUFFER_BYTES`, then counted as dropped."""

from _thread import RLock

from tokenbook import attribution, faults
from tokenbook.delivery import frames
from tokenbook.delivery.event_identity import generate_id
from tokenbook.delivery.forking import acquire_with_timeout
from tokenbook.delivery.frames import Record
from tokenbook.delivery.writer import JournalWriter

MAX_BUFFER_BYTES = 16 << 20


class _OverflowBatch:
    def __init__(self, ts: str, reason: str) -> None:
        self.since = self.until = ts
        self.reason = reason
        self.service = attribution.get_current_labels().get("service")
        self.notice_id = generate_id()
        self.records: list[Record] = []
        self.size_bytes = 0
        self.dropped_count = 0

    def build_drop_notice(self, count: int) -> bytes:
        return frames.encode_drop_frame(self.notice_id, self.since, self.until, count, self.reason, self.service)


class OverflowBuffer:
    """Keeps drop notices for its events in the journal's lock file, for an adopter to send if this process dies."""

    def __init__(self, writer: JournalWriter) -> None:
        self.dropped_count = 0
        self._writer = writer
        self._open_batch: _OverflowBatch | None = None
        self._in_flight_batch: _OverflowBatch | None = None
        self._lock = RLock()

    def add_frame(self, frame: bytes, ts: object) -> None:
        ts = frames.coerce_timestamp(ts)
        with acquire_with_timeout(self._lock):
            if not self._open_batch:
                new_batch = _OverflowBatch(ts, self._writer.drop_reason)
                self._open_batch = self._open_batch or new_batch  # a finalizer may have re-entered and set it
            batch = self._open_batch
            batch.since, batch.until = min(batch.since, ts), max(batch.until, ts)
            in_flight_bytes = self._in_flight_batch.size_bytes if self._in_flight_batch else 0
            fits = in_flight_bytes + batch.size_bytes + len(frame) <= MAX_BUFFER_BYTES
            if fits:
                batch.records.append(frames.parse_frame(frame))
                batch.size_bytes += len(frame)
            else:
                batch.dropped_count += 1
                self.dropped_count += 1
            self._save_drop_notices()
        if not fits:
            message = "dropping events (%s); %d so far, which the ledger will show"
            faults.log_warning("drops", message, batch.reason, self.dropped_count)

    def take_batch(self) -> list[Record]:
        """Return the records to send. Returns the same records until `acknowledge_batch` is called."""
        if not self._in_flight_batch and self._open_batch:
            with self._lock:
                self._in_flight_batch, self._open_batch = self._open_batch, None
        if not (batch := self._in_flight_batch):
            return []
        if not batch.dropped_count:
            return batch.records
        return [*batch.records, frames.parse_frame(batch.build_drop_notice(batch.dropped_count))]

    def acknowledge_batch(self) -> None:
        with self._lock:
            self._in_flight_batch = None
            self._save_drop_notices()

    def count_buffered_records(self) -> int:
        return sum(len(batch.records) for batch in (self._in_flight_batch, self._open_batch) if batch)

    def _save_drop_notices(self) -> None:
        if journal := self._writer.journal:
            batches = filter(None, (self._in_flight_batch, self._open_batch))
            notices = (batch.build_drop_notice(len(batch.records) + batch.dropped_count) for batch in batches)
            journal.save_drop_notices(b"".join(notices))
