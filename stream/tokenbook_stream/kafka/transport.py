"""A Faust transport on confluent-kafka that delivers each batch of records to the agent as one message.

Faust's work on a message costs far more than storing an event. Its acknowledgements are not used, because it also
acknowledges a message whose agent failed. The consumer implements only the part of Faust's consumer interface that an
app without tables, producers or acknowledgements calls, so Faust's minor version is pinned.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import faust
from confluent_kafka import KafkaException
from faust.app.base import BootStrategy
from faust.tables.manager import TableManager
from faust.transport import base
from faust.types import TP, ConsumerT, Message
from faust.types.transports import ConsumerCallback, PartitionsAssignedCallback, PartitionsRevokedCallback
from mode import Service

from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_stream.kafka.reader import BatchReader

_CLOSE_TIMEOUT_SECONDS = 5


@dataclass
class Batch:
    """The value of a Faust message. The consumer reads nothing more until the agent sets `stored`."""

    fetches: list[Fetch]
    stored: asyncio.Event = field(default_factory=asyncio.Event)


class BatchConsumer(Service):
    """Delivers batches and partition callbacks one at a time.

    Faust clears its queues in a rebalance, so it is notified of one only while no batch is in flight.
    A handler of `on_partitions_assigned` must call `seek_wait`. Until one does, the assignment is announced again.
    """

    def __init__(
        self,
        app: faust.App,
        reader: BatchReader,
        callback: ConsumerCallback,
        on_partitions_revoked: PartitionsRevokedCallback,
        on_partitions_assigned: PartitionsAssignedCallback,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._app = app
        self._reader = reader
        self._reader_thread = ThreadPoolExecutor(1, "tokenbook-consumer")
        self._deliver_message = callback
        self._notify_revoked = on_partitions_revoked
        self._notify_assigned = on_partitions_assigned
        self._consume_task: asyncio.Future[None] | None = None
        self._topic = ""
        self._assignment: set[TP] = set()
        self._uncommitted: dict[int, int] = {}
        self._seek_requested = self._reconnect_requested = False
        self.was_assigned_first_partition = False
        self.polled_at = time.monotonic()
        self.unacked: set[Message] = set()
        self._unacked_messages = self.unacked  # Faust's compiled stream iterator reads this private name

    async def subscribe(self, topics: Iterable[str]) -> None:
        (self._topic,) = topics
        await self._call_reader(self._reader.subscribe_topic, self._topic)
        self._consume_task = self.add_future(self._consume_batches())

    @property
    def is_idle(self) -> bool:
        return self._reader.pacer.is_idle

    def assignment(self) -> set[TP]:
        return self._assignment

    async def seek_wait(self, partitions: Mapping[TP, int]) -> None:
        self._uncommitted = {}
        await self._call_reader(
            self._reader.seek_offsets, {key.partition: offset for key, offset in partitions.items()}
        )

    def request_seek(self) -> None:
        """Announce the assignment again after the current batch."""
        self._seek_requested = True

    def request_reconnect(self) -> None:
        """Rejoin the group with a new client after the current batch."""
        self._reconnect_requested = True

    def schedule_commit(self, offsets: Mapping[int, int]) -> None:
        self._uncommitted |= offsets

    async def on_stop(self) -> None:
        def close_reader() -> None:
            self._reader_thread.shutdown()
            self._reader.commit_offsets(self._uncommitted)
            self._reader.close()

        if self._consume_task:
            self._consume_task.cancel()  # it must submit nothing to the reader thread after its shutdown
        # A daemon thread, so that an unreachable broker cannot keep the process alive.
        thread = threading.Thread(target=close_reader, name="tokenbook-consumer-close", daemon=True)
        thread.start()
        await asyncio.to_thread(thread.join, _CLOSE_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Faust calls this in place of a partition callback while it stops. `on_stop` closes the reader afterwards."""

    def stop_flow(self) -> None:
        """Nothing is read during a partition callback, so there is no flow to stop."""

    def pause_partitions(self, tps: Iterable[TP]) -> None:
        """See `stop_flow`."""

    def on_buffer_full(self, tp: TP) -> None:
        """One message at most is in flight, so Faust's buffer cannot fill."""

    def on_buffer_drop(self, tp: TP) -> None:
        """See `on_buffer_full`."""

    async def _consume_batches(self) -> None:
        while not self.should_stop:
            offsets, self._uncommitted = self._uncommitted, {}
            fetches = await self._call_reader(self._commit_and_read, offsets)
            self.polled_at = time.monotonic()
            if fetches:
                await self._deliver_batch(Batch(fetches))
            if self._reconnect_requested:
                await self._reset_connection()
            needs_seek = self._reader.needs_seek or self._seek_requested
            if needs_seek or (self._assignment and self._reader.assignment is None):
                await self._notify_assignment()

    async def _reset_connection(self) -> None:
        with suppress(KafkaException):  # no OAuth token can be made; the request stays pending
            await self._call_reader(self._reader.reset_connection)
            self._reconnect_requested = False

    def _commit_and_read(self, offsets: Mapping[int, int]) -> list[Fetch]:
        self._reader.commit_offsets(offsets)
        return self._reader.read_batch()

    async def _deliver_batch(self, batch: Batch) -> None:
        last = batch.fetches[-1]
        value = cast(bytes, batch)  # the raw serializer passes any object through
        message = Message(last.topic, last.partition, last.end - 1, time.time(), 0, None, None, value, None, 0, 0)
        message.generation_id = self._app.consumer_generation_id
        await self._deliver_message(message)
        await batch.stored.wait()
        batch.fetches.clear()  # Faust keeps a reference to the last message

    async def _notify_assignment(self) -> None:
        self._seek_requested = False
        if self._assignment:
            await self._notify_revoked(self._assignment)
            self._assignment = set()
        if (partitions := self._reader.assignment) is not None:
            await self._call_reader(self._reader.pause_partitions)
            self._assignment = {TP(self._topic, partition) for partition in partitions}
            self.was_assigned_first_partition = 0 in partitions
            await self._notify_assigned(self._assignment)

    async def _call_reader[*Args, Result](self, method: Callable[[*Args], Result], *args: *Args) -> Result:
        return await self.loop.run_in_executor(self._reader_thread, method, *args)


class BatchTransport(base.Transport):
    driver_version = "confluent-kafka"

    def __init__(self, app: faust.App, reader: BatchReader) -> None:
        super().__init__(app.conf.broker_consumer, app)
        self._reader = reader

    def create_consumer(self, callback: ConsumerCallback, **options: Any) -> ConsumerT:
        return cast(ConsumerT, BatchConsumer(cast(faust.App, self.app), self._reader, callback, **options))


class _NullTableManager(TableManager):
    """Without tables there is nothing to recover, so messages flow as soon as partitions are assigned."""

    async def wait_until_tables_registered(self) -> None:
        return

    async def on_rebalance(self, *_: Any, **__: Any) -> None:
        self.app.flow_control.resume()


class _ConsumerOnlyBootStrategy(BootStrategy):
    def server(self) -> list[Any]:
        return [self.app.consumer, self.app.agents, self.app.topics]


class BatchApp(faust.App):
    BootStrategy = _ConsumerOnlyBootStrategy

    def __init__(self, group: str, reader: BatchReader) -> None:
        super().__init__(
            group,
            loop=asyncio.get_running_loop(),
            TableManager=_NullTableManager,
            value_serializer="raw",
            topic_allow_declare=False,
            stream_wait_empty=False,
            web_enabled=False,
        )
        self.transport = BatchTransport(self, reader)

    @property
    def batch_consumer(self) -> BatchConsumer:
        return cast(BatchConsumer, self.consumer)

    def is_leader(self) -> bool:
        """Whether the last assignment had partition 0. A revocation keeps it, so alerts run during a Kafka outage."""
        return self.batch_consumer.was_assigned_first_partition

    async def on_first_start(self) -> None:
        """Faust would create directories for tables."""
