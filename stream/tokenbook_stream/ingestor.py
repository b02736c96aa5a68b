"""Positions the consumer at the ledger's offsets, then stores each batch and the offsets that follow it."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from confluent_kafka import KafkaException
from faust.types import TP
from tenacity import Retrying, retry_if_exception_type, wait_exponential

from tokenbook_ledger.ingestion.checkpoints import CheckpointResolver, advance_checkpoint
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.offsets import Checkpoint, save_checkpoints
from tokenbook_ledger.storage.progress import ProgressRecorder
from tokenbook_stream.health import Health
from tokenbook_stream.kafka.errors import report_kafka_error
from tokenbook_stream.kafka.topic import TopicAdmin
from tokenbook_stream.kafka.transport import Batch, BatchConsumer

log = logging.getLogger("tokenbook.worker")

RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 5.0


class _WorkerStopped(Exception):
    """Ends the retries of a batch without another attempt."""


@dataclass
class Assignment:
    """The state of a worker's partitions, from one seek to the next."""

    topic_id: str
    checkpoints: dict[int, Checkpoint]
    """As stored in the ledger. The dictionary is replaced, never mutated, so another thread may read it."""
    progress: ProgressRecorder
    replay_ends: dict[int, int] = field(default_factory=dict)
    """For each partition, the `replay_end` of its fetches."""
    stall_timers: dict[int, tuple[int, float]] = field(default_factory=dict)
    """For each partition, its offset and the monotonic time at which it last advanced or had no unread record."""

    @property
    def offsets(self) -> dict[int, int]:
        return {partition: checkpoint.next_offset for partition, checkpoint in self.checkpoints.items()}


@dataclass
class Ingestor:
    db: Database
    admin: TopicAdmin
    resolver: CheckpointResolver
    consumer: BatchConsumer
    health: Health
    stop: threading.Event

    def __post_init__(self) -> None:
        self.assignment: Assignment | None = None
        self.store_lock = asyncio.Lock()
        """Held while a batch is being stored or retried."""
        self._pipeline = Pipeline(self.db)
        self._store_thread = ThreadPoolExecutor(1)  # allocators keep freed memory for each thread that has stored
        self._verified_restore_marker: int | None = None
        self._log_ids: dict[int, tuple[str, int]] = {}
        """For each partition, the topic id and generation under which the current Kafka client has read it."""

    def close(self) -> None:
        self.stop.set()  # ends the retries of a cancelled `store_batch`
        self._store_thread.shutdown()

    async def resume_partitions(self, partitions: set[int]) -> None:
        """Seek to the ledger's offsets. After a failure, the consumer announces the assignment again."""
        self.assignment = None
        try:
            description = await asyncio.to_thread(self.admin.describe_topic)
            checkpoints = await asyncio.to_thread(self.resolver.resolve_checkpoints, description, partitions)
            replay_ends = await asyncio.to_thread(self.resolver.load_replay_ends, checkpoints.values())
        except KafkaException as error:
            report_kafka_error(self.health, error.args[0])
        except DATABASE_ERRORS as error:
            self.health.report_error("loading offsets", error)
        else:
            self.health.report_success("loading offsets", "Kafka")
            recorder = ProgressRecorder(self.db, self.admin.topic)
            await self._start_reading(Assignment(description.topic_id, checkpoints, recorder, replay_ends))
            return
        await asyncio.sleep(RETRY_SECONDS)

    async def store_batch(self, batch: Batch) -> None:
        """Retry until the batch is stored or the worker stops."""
        backoff = wait_exponential(RETRY_SECONDS, _MAX_RETRY_SECONDS)
        retry = Retrying(retry=retry_if_exception_type(DATABASE_ERRORS), wait=backoff, sleep=self._wait_unless_stopped)
        async with self.store_lock:
            assignment = self.assignment
            assert assignment, "the consumer reads only after a seek"
            with suppress(_WorkerStopped):
                future = self._store_thread.submit(retry, self._write_batch, assignment, batch.fetches)
                await asyncio.wrap_future(future)
                self.health.report_success("storing events", "ClickHouse")
                self.consumer.schedule_commit(assignment.offsets)
                batch.stored.set()

    def verify_checkpoints(self, assignment: Assignment) -> bool:
        """Return whether the ledger still has this worker's checkpoints. If it was restored, request a seek. Blocks."""
        restore_marker = self.db.get_write_marker([])  # only this process can restore an embedded ledger
        is_unchanged = self.db.embedded and restore_marker == self._verified_restore_marker
        if is_unchanged or self.resolver.are_stored(assignment.checkpoints.values()):
            self._verified_restore_marker = restore_marker
            return True
        log.warning("The ledger's offsets went back, as after a restore. Reading again from them.")
        self._pipeline = Pipeline(self.db)
        self.consumer.request_seek()
        return False

    def reset_connection(self) -> None:
        """Replace the Kafka clients, which discards their cached metadata."""
        self._log_ids = {}
        self.admin.reset_connection()
        self.consumer.request_reconnect()

    async def _start_reading(self, assignment: Assignment) -> None:
        log_ids = {partition: (row.topic_id, row.generation) for partition, row in assignment.checkpoints.items()}
        if any(self._log_ids.setdefault(partition, log_id) != log_id for partition, log_id in log_ids.items()):
            self.reset_connection()
            return
        positions = {TP(self.admin.topic, partition): offset for partition, offset in assignment.offsets.items()}
        await self.consumer.seek_wait(positions)
        self.assignment, self.health.is_ready = assignment, True

    def _wait_unless_stopped(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise _WorkerStopped

    def _write_batch(self, assignment: Assignment, fetches: Sequence[Fetch]) -> None:
        for fetch in fetches:
            fetch.replay_end = assignment.replay_ends.get(fetch.partition, 0)
        try:
            self._pipeline.store_fetches(fetches)
            if self.verify_checkpoints(assignment):
                self._save_offsets(assignment, fetches)
        except DATABASE_ERRORS as error:
            self.health.report_error("storing events", error)
            self.health.record_heartbeat()
            self._pipeline = Pipeline(self.db)  # ClickHouse may return restored, with other rate cards
            raise

    def _save_offsets(self, assignment: Assignment, fetches: Sequence[Fetch]) -> None:
        advanced = [advance_checkpoint(assignment.checkpoints[fetch.partition], fetch) for fetch in fetches]
        save_checkpoints(self.db, advanced)
        assignment.checkpoints = assignment.checkpoints | {checkpoint.partition: checkpoint for checkpoint in advanced}
