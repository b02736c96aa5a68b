"""Reads batches of records as a member of a consumer group, from offsets that the caller supplies."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import cast

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_stream.kafka.clients import KafkaSettings, create_consumer
from tokenbook_stream.kafka.errors import raise_if_refused
from tokenbook_stream.kafka.pacing import BatchPacer

MAX_BATCH_BYTES = 36 * 2**20
_RECORD_OVERHEAD_BYTES = 100  # bounds a batch of very small records
_MAX_CATCH_UP_SECONDS = 1.0
_MIN_POLL_SECONDS = 0.01
_RECORDS_PER_POLL = 500
_DEFAULT_SETTINGS = {
    "check.crcs": True,
    "fetch.queue.backoff.ms": 20,
    "fetch.wait.max.ms": 200,
    "heartbeat.interval.ms": 1000,
    # A response of 1 MiB then has room for each of six partitions, so a backlog is read in time order. Otherwise one
    # partition runs hours ahead, and the others then invalidate the seals of those hours.
    "max.partition.fetch.bytes": 160 * 1024,
    "queued.max.messages.kbytes": 16 * 1024,
    "reconnect.backoff.max.ms": 2000,
    "session.timeout.ms": 15_000,
    "socket.keepalive.enable": True,
    "topic.metadata.refresh.interval.ms": 5000,  # the delay until added partitions are assigned
}
# These override the user's settings, because the ledger's offsets depend on them.
_REQUIRED_SETTINGS = {
    "allow.auto.create.topics": False,
    "auto.offset.reset": "error",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "group.protocol": "classic",
    "isolation.level": "read_uncommitted",
    "partition.assignment.strategy": "range,roundrobin",
}
_OFFSET_ERRORS = (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION, KafkaError.OFFSET_OUT_OF_RANGE)


class BatchReader:
    """Not thread-safe. After each assignment it fetches nothing until `seek_offsets` gives the offsets."""

    def __init__(self, kafka: KafkaSettings, group: str, on_error: Callable[[KafkaError], None]) -> None:
        self._settings = {**_DEFAULT_SETTINGS, **kafka, **_REQUIRED_SETTINGS, "group.id": group, "error_cb": on_error}
        self._consumer = create_consumer(self._settings)
        self._on_error = on_error
        self._topic = ""
        self._positions: dict[int, int] = {}
        self._rebalanced = False
        self.pacer = BatchPacer()
        self.assignment: frozenset[int] | None = None
        """None while this reader is not a member of the group."""
        self.needs_seek = False

    def subscribe_topic(self, topic: str) -> None:
        self._topic = topic
        self._consumer.subscribe([topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def reset_connection(self) -> None:
        """Rejoin the group with a new client.

        librdkafka keeps each partition's leader epoch, and ignores metadata with a lower one. After a topic is
        recreated or a broker is restored, the old client would never fetch again.
        """
        replaced, self._consumer = self._consumer, create_consumer(self._settings)
        replaced.close()
        self._on_revoke(replaced, [])
        self.subscribe_topic(self._topic)

    def seek_offsets(self, offsets: Mapping[int, int]) -> None:
        """Discard prefetched records, and fetch only these partitions, from these offsets."""
        self._consumer.assign([TopicPartition(self._topic, *position) for position in offsets.items()])
        self._positions, self.needs_seek = dict(offsets), False

    def pause_partitions(self) -> None:
        """Fetch nothing until the next `seek_offsets`."""
        self.seek_offsets({})
        self.needs_seek = True

    def read_batch(self) -> list[Fetch]:
        """Return at most one `Fetch` for each partition, within two seconds. A rebalance discards the batch."""
        fetches: dict[int, Fetch] = {}
        size_bytes = 0
        self._rebalanced = False
        max_message_count, next_batch_at = 1, self.pacer.next_batch_at
        messages = self._consumer.consume(max_message_count, self.pacer.poll_timeout_seconds)
        catch_up_deadline = time.monotonic() + _MAX_CATCH_UP_SECONDS
        while not self._rebalanced:
            size_bytes += self._add_messages(fetches, messages)
            now = time.monotonic()
            if not fetches or size_bytes >= MAX_BATCH_BYTES or now >= catch_up_deadline:
                break
            is_queue_drained = len(messages) < max_message_count
            if now >= next_batch_at and is_queue_drained and not self._is_behind(fetches):
                break
            max_message_count = _RECORDS_PER_POLL
            messages = self._consumer.consume(max_message_count, max(next_batch_at - now, _MIN_POLL_SECONDS))
        if self._rebalanced or not fetches:
            return []
        self.pacer.record_batch(sum(len(fetch.values) for fetch in fetches.values()))
        return list(fetches.values())

    def commit_offsets(self, offsets: Mapping[int, int]) -> None:
        """Commit without waiting. Only lag monitors read the group's offsets, so a failure is ignored."""
        owned = [TopicPartition(self._topic, *commit) for commit in offsets.items() if commit[0] in self._positions]
        if owned:
            with suppress(KafkaException):
                self._consumer.commit(offsets=owned, asynchronous=True)

    def close(self) -> None:
        """Leave the group. Can block for the session timeout if the broker is unreachable."""
        self._consumer.close()

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.pause_partitions()
        self.assignment = frozenset(partition.partition for partition in partitions)
        self._rebalanced = True

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.assignment, self._positions = None, {}
        self._rebalanced, self.needs_seek = True, False

    def _is_behind(self, fetches: Mapping[int, Fetch]) -> bool:
        """Whether the broker's last responses showed more records than one poll returns."""
        lag = 0
        for partition in fetches:
            _, end_offset = self._consumer.get_watermark_offsets(TopicPartition(self._topic, partition), cached=True)
            lag += max(end_offset - self._positions[partition], 0)
        return lag > _RECORDS_PER_POLL

    def _add_messages(self, fetches: dict[int, Fetch], messages: list[Message]) -> int:
        """Append the records to `fetches`, and return their size. The loops over records all run in C."""
        errors = list(filter(Message.error, messages))
        if errors:
            messages = [message for message in messages if message.error() is None]
        size_bytes = _RECORD_OVERHEAD_BYTES * len(messages)
        for partition, group in groupby(messages, Message.partition):
            records = list(group)
            fetch = self._advance_position(fetches, cast(int, partition), cast(int, records[-1].offset()) + 1)
            fetch.offsets += cast("Iterable[int]", map(Message.offset, records))
            fetch.values += map(Message.value, records)
            size_bytes += sum(map(len, records))
        for message in errors:
            self._handle_error(fetches, message)
        return size_bytes

    def _advance_position(self, fetches: dict[int, Fetch], partition: int, end: int) -> Fetch:
        fetch = fetches.setdefault(partition, Fetch(self._topic, partition, [], [], end))
        fetch.end = self._positions[partition] = end
        return fetch

    def _handle_error(self, fetches: dict[int, Fetch], message: Message) -> None:
        error = cast(KafkaError, message.error())
        if error.code() == KafkaError._PARTITION_EOF:
            # Transaction markers take up offsets, and are not delivered as records.
            partition, end = cast(int, message.partition()), cast(int, message.offset())
            if end > self._positions.get(partition, end) and not self.needs_seek:
                self._advance_position(fetches, partition, end)
        elif error.code() in _OFFSET_ERRORS:
            self.needs_seek = self.assignment is not None
        else:
            raise_if_refused(error)
            self._on_error(error)
