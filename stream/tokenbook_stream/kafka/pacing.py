"""Chooses how long the reader collects records. A batch has a fixed cost of several ClickHouse statements."""

import time

from tokenbook_schemas.limits import SEND_INTERVAL_SECONDS

MIN_INTERVAL_SECONDS = 0.2
LIGHT_TRAFFIC_RECORDS_PER_SECOND = 250
IDLE_AFTER_SECONDS = 30.0
_BURST_SECONDS = 15.0
_TRANSIT_SECONDS = 0.08  # from a producer's send time until its records can be fetched
_IDLE_POLL_SECONDS = 1.0


class BatchPacer:
    """Batches are `MIN_INTERVAL_SECONDS` apart. Sustained traffic gets one after each send time of producers."""

    def __init__(self) -> None:
        self.next_batch_at = 0.0
        """On the monotonic clock."""
        self._last_batch_at = time.monotonic()
        self._bucket_full_at = 0.0

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self._last_batch_at > IDLE_AFTER_SECONDS

    @property
    def poll_timeout_seconds(self) -> float:
        """A record ends a poll at once, so this delays only a shutdown or a seek."""
        return _IDLE_POLL_SECONDS if self.is_idle else MIN_INTERVAL_SECONDS

    def record_batch(self, record_count: int) -> None:
        now = time.monotonic()
        self.next_batch_at = now + MIN_INTERVAL_SECONDS
        is_light = record_count < LIGHT_TRAFFIC_RECORDS_PER_SECOND * (now - self._last_batch_at)
        interval = SEND_INTERVAL_SECONDS if is_light else SEND_INTERVAL_SECONDS / 2  # as in a producer
        self._bucket_full_at = min(max(self._bucket_full_at, now), now + _BURST_SECONDS) + interval
        if self._bucket_full_at - _BURST_SECONDS > self.next_batch_at:
            self.next_batch_at = now + (_TRANSIT_SECONDS - time.time()) % interval
        self._last_batch_at = now
