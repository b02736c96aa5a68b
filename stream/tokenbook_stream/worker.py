"""Starts and stops the Faust app."""

import asyncio
import gc
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from confluent_kafka import KafkaException

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.checkpoints import CheckpointResolver
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.offsets import get_default_group
from tokenbook_ledger.storage.sealer import TIMER_INTERVAL_SECONDS, Sealer
from tokenbook_stream.app import register_handlers
from tokenbook_stream.health import Health
from tokenbook_stream.ingestor import RETRY_SECONDS, Ingestor
from tokenbook_stream.kafka.clients import KafkaSettings
from tokenbook_stream.kafka.errors import is_authentication_error, report_consumer_error, report_kafka_error
from tokenbook_stream.kafka.reader import BatchReader
from tokenbook_stream.kafka.topic import TopicAdmin
from tokenbook_stream.kafka.transport import BatchApp
from tokenbook_stream.reporter import report_health_in_background
from tokenbook_stream.tasks.periodic import PeriodicTask, schedule_task

log = logging.getLogger("tokenbook.worker")

_HEARTBEAT_INTERVAL_SECONDS = 2.0
_LAST_BATCH_TIMEOUT_SECONDS = 10.0
_GC_THRESHOLD = 50_000  # at Python's default, the collector traverses each batch many times and frees nothing


class Worker:
    def __init__(
        self,
        db: Database,
        kafka: KafkaSettings,
        topic: str,
        group: str | None = None,
        *,
        tasks: Sequence[PeriodicTask] = (),
        stop: threading.Event | None = None,
        health: Health | None = None,
    ) -> None:
        self.health = health or Health()
        self._db = db
        self._kafka = kafka
        self._group = group or get_default_group(db)
        self._admin = TopicAdmin(kafka, topic)
        self._resolver = CheckpointResolver(db, self._admin, self._group, group or "")
        self._tasks = [
            PeriodicTask("sealing", TIMER_INTERVAL_SECONDS, Sealer(db).seal_due_periods, "low"),
            *tasks,
        ]
        self._stop = stop or threading.Event()
        self._failure: BaseException | None = None

    def run(self) -> None:
        """Block until `stop`, or raise the error that ended the worker."""
        with report_health_in_background(self._db, self.health):
            self._wait_for_topic()
            if not self._stop.is_set():
                gc.set_threshold(_GC_THRESHOLD)
                asyncio.run(self._run_app())
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Thread-safe."""
        self._stop.set()

    def _wait_for_topic(self) -> None:
        while not self._stop.is_set():
            self.health.record_heartbeat()
            try:
                self._admin.create_if_missing()
                return
            except KafkaException as exception:
                if is_authentication_error(error := exception.args[0]):
                    raise UserError(f"Cannot read the topic {self._admin.topic} from Kafka: {error.str()}") from None
                report_kafka_error(self.health, error)
                self._stop.wait(RETRY_SECONDS)

    async def _run_app(self) -> None:
        reader = BatchReader(self._kafka, self._group, partial(report_consumer_error, self.health))
        app = self._app = BatchApp(self._group, reader)
        ingestor = Ingestor(self._db, self._admin, self._resolver, app.batch_consumer, self.health, self._stop)
        with ExitStack() as task_threads, closing(ingestor), ThreadPoolExecutor(1, "tokenbook-stop") as stop_thread:
            register_handlers(app, ingestor, self._stop_with_error)
            for task in self._tasks:
                task_threads.enter_context(schedule_task(app, task, self.health))
            await app.start()
            last_poll_time = 0.0
            while not (self._stop.is_set() or app.crashed):
                if last_poll_time != (last_poll_time := app.batch_consumer.polled_at):
                    self.health.record_heartbeat()
                await asyncio.wrap_future(stop_thread.submit(self._stop.wait, _HEARTBEAT_INTERVAL_SECONDS))
            self._stop_with_error(app.crash_reason)
            try:
                await asyncio.wait_for(ingestor.store_lock.acquire(), _LAST_BATCH_TIMEOUT_SECONDS)
            except TimeoutError:
                log.warning("Stopping once ClickHouse responds or times out. It is safe to kill the worker.")
            await app.stop()

    def _stop_with_error(self, error: BaseException | None) -> None:
        """Stop the worker. `run` raises the first error."""
        self._failure = self._failure or error
        self._stop.set()
