"""Sends each batch, retrying without a time limit until it is acknowledged."""

import time
from collections.abc import Callable

from tokenbook import faults
from tokenbook.delivery import forking, frames
from tokenbook.delivery.frames import Record
from tokenbook.delivery.sink import Sink
from tokenbook.settings import Settings

MAX_BATCH_BYTES = 4 << 20  # well under the API's limit of 16 MiB
INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5.0
SLOW_ACK_SECONDS = 10.0


class SendAborted(Exception):
    """The shipper was stopped while waiting for the destination."""


class BatchSender:
    def __init__(self, settings: Settings, sleep: Callable[[float], None]) -> None:
        self.sent_count = 0
        self.rejected_count = 0
        self.waiting_since: float | None = None
        self.failed_at = 0.0
        self.failure_reason = ""
        self.abort_requested = False
        self._settings = settings
        self._sleep = sleep
        self._sink: Sink | None = None

    def send_records(self, records: list[Record]) -> None:
        """Block until the destination has acknowledged each record, or a drop notice for each one that it rejects."""
        if not records:
            return
        if len(records) > 1 and sum([len(value) for _, value in records]) > MAX_BATCH_BYTES:
            self._send_halves(records)
            return
        sink = self._sink = self._sink or load_sink_class(self._settings)(self._settings)
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        started_at = time.monotonic()
        while records:
            self.waiting_since = started_at
            failed, rejected, reason = sink.send(records, self._on_wait)
            self.sent_count += len(records) - len(failed) - len(rejected)
            if rejected and len(records) > 1:
                self._send_halves(rejected)
            elif rejected and not self._drop_rejected_record(sink, rejected[0], reason):
                failed = rejected
            if records := failed:
                self._on_wait(reason)
                self._sleep(backoff_seconds)
                backoff_seconds = min(backoff_seconds * 2, MAX_BACKOFF_SECONDS)
        self.waiting_since, self.failure_reason = None, ""

    def on_idle(self) -> None:
        if self._sink:
            self._sink.on_idle()

    def close(self) -> None:
        sink, self._sink, self.waiting_since = self._sink, None, None
        if sink:
            sink.close()

    def _send_halves(self, records: list[Record]) -> None:
        self.send_records(records[: len(records) // 2])
        self.send_records(records[len(records) // 2 :])

    def _drop_rejected_record(self, sink: Sink, record: Record, reason: str) -> bool:
        """Drop `record` if the destination accepts a probe and then rejects it again. Returns False to retry later."""
        if not self._try_send_record(sink, frames.build_probe_record()):
            return False
        failed, rejected, _ = sink.send([record], self._on_wait)
        if not rejected:
            return not failed
        if not self._try_send_record(sink, frames.build_drop_record(record[1], "rejected")):
            return False
        self.rejected_count += 1
        faults.log_warning("rejection", "an event was rejected (%s); the ledger will show it as dropped", reason)
        return True

    def _try_send_record(self, sink: Sink, record: Record) -> bool:
        failed, rejected, _ = sink.send([record], self._on_wait)
        return not failed and not rejected

    def _on_wait(self, reason: str | None) -> None:
        if self.abort_requested:
            raise SendAborted
        now = time.monotonic()
        if reason is None and now - (self.waiting_since or now) > SLOW_ACK_SECONDS:
            reason = "no acknowledgement; check that the topic exists and that its brokers can be reached"
        if reason is not None:
            self.failure_reason = reason
            destination = self._settings.destination
            faults.log_warning("delivery", "cannot deliver to %s, and will keep trying: %s", destination, reason)
            self.failed_at = now


def load_sink_class(settings: Settings) -> Callable[[Settings], Sink]:
    """Import the client library under the fork lock. The import is too slow for `init` or a metered call."""
    with forking.fork_lock:
        if settings.url:
            from tokenbook.delivery.to_api import ApiSink

            return ApiSink
        from tokenbook.delivery.to_kafka import KafkaSink

        return KafkaSink
