"""Records `data_through`, and detects a replaced topic, a stalled partition or a stuck rebalance."""

import asyncio
import time
from datetime import UTC, datetime

from confluent_kafka import KafkaException

from tokenbook_ledger.health.worker_reports import AUTHENTICATION_OPERATION
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_stream.ingestor import Assignment, Ingestor
from tokenbook_stream.kafka.errors import report_kafka_error

STALL_TIMEOUT_SECONDS = 30.0
_MAX_REBALANCE_SECONDS = 60.0
_MAX_POLL_INTERVAL_SECONDS = 5.0
_IDLE_INTERVAL_SECONDS = 9.0


class ProgressMonitor:
    def __init__(self, ingestor: Ingestor, group: str) -> None:
        self._ingestor = ingestor
        self._group = group
        self._consumer = ingestor.consumer
        self._health = ingestor.health
        self._last_assigned_at = time.monotonic()
        self._recorded_at = 0.0

    async def record_progress(self) -> None:
        """While no record arrives, skip the calls within `_IDLE_INTERVAL_SECONDS` of a successful one."""
        if self._consumer.is_idle and time.monotonic() - self._recorded_at < _IDLE_INTERVAL_SECONDS:
            return
        now, assignment = datetime.now(UTC), self._ingestor.assignment
        offsets = assignment.offsets if assignment else {}  # read before the end offsets, so never above them
        try:
            end_offsets, topic_id = await asyncio.to_thread(self._read_topic_state)
        except KafkaException as error:
            report_kafka_error(self._health, error.args[0])
            if assignment:
                assignment.stall_timers.clear()
            return
        self._health.report_success(AUTHENTICATION_OPERATION)
        if assignment is None or assignment is not self._ingestor.assignment:
            if not self._consumer.assignment() and time.monotonic() - self._last_assigned_at > _MAX_REBALANCE_SECONDS:
                self._health.report_outage("Kafka", f"the group {self._group} has not completed its rebalance")
            return
        self._last_assigned_at = time.monotonic()
        if topic_id != assignment.topic_id or any(offsets[index] > end_offsets.get(index, -1) for index in offsets):
            self._ingestor.reset_connection()
            return
        self._check_stalls(assignment, end_offsets)
        self._consumer.schedule_commit(offsets)  # repeats a commit that failed
        try:
            if await asyncio.to_thread(self._ingestor.verify_checkpoints, assignment):
                await asyncio.to_thread(assignment.progress.record_offsets, now, offsets, end_offsets)
        except DATABASE_ERRORS as error:
            self._health.report_error("recording progress", error)
            return
        self._recorded_at = time.monotonic()
        self._health.report_success("recording progress")
        # While a batch is being retried, its result decides whether ClickHouse is available.
        if not self._ingestor.store_lock.locked():
            self._health.report_success("ClickHouse")

    def _read_topic_state(self) -> tuple[dict[int, int], str]:
        """Return all end offsets, and the topic id. The id is read last, so it shows a replacement in between."""
        admin = self._ingestor.admin
        end_offsets = admin.get_end_offsets(range(admin.describe_topic().partition_count))
        return end_offsets, admin.describe_topic().topic_id

    def _check_stalls(self, assignment: Assignment, end_offsets: dict[int, int]) -> None:
        """Reconnect if a partition has had unread records and an unchanged offset for `STALL_TIMEOUT_SECONDS`."""
        now, timers = time.monotonic(), assignment.stall_timers
        if now - self._consumer.polled_at > _MAX_POLL_INTERVAL_SECONDS:
            timers.clear()  # the consumer is waiting for a batch to be stored
        for partition, offset in assignment.offsets.items():
            last_offset, _ = timers.get(partition, (None, now))
            if offset != last_offset or offset >= end_offsets[partition]:
                timers[partition] = (offset, now)
        if stalled := [partition for partition, (_, since) in timers.items() if now - since > STALL_TIMEOUT_SECONDS]:
            self._health.report_outage("Kafka", f"partitions {stalled} have unread records but return none")
            self._ingestor.reset_connection()
        else:
            self._health.report_success("Kafka")
