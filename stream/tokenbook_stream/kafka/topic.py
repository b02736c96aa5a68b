"""Creates the usage topic, and reads its metadata, offsets and settings."""

import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

import confluent_kafka
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, Message, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from tokenbook_ledger.diagnostics.results import TopicStatus
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.topic import TopicDescription
from tokenbook_stream.kafka.clients import REQUEST_TIMEOUT_SECONDS, KafkaSettings, create_client, create_consumer

PARTITION_COUNT = 6
REPLICA_COUNT = 3
RETENTION_MS = 30 * 24 * 3600 * 1000  # the longest outage of all workers that loses no record
_PERMANENT_CREATION_ERRORS = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REQUEST,
    KafkaError._UNSUPPORTED_FEATURE,
)


class TopicAdmin:
    """Thread-safe. Every method blocks, and raises `KafkaException` if a request fails or the topic does not exist."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self.topic = topic
        self._kafka = {**kafka, "allow.auto.create.topics": False}
        self._connection_errors: deque[KafkaError] = deque(maxlen=1)
        self._client: AdminClient | None = None
        self._is_client_stale = False

    def reset_connection(self) -> None:
        """Use a new client, without cached metadata, from the next request on."""
        self._is_client_stale = True

    def create_if_missing(self) -> None:
        """Raise `UserError` if the topic is missing and the broker refuses to create it."""
        cluster = self._get_metadata(allow_missing=True)
        if cluster.topics[self.topic].error is None:
            return
        if _has_admin_api(cluster):
            self._create_topic(REPLICA_COUNT if len(cluster.brokers) >= REPLICA_COUNT else -1)
        else:
            creator = create_client(AdminClient, self._kafka | {"allow.auto.create.topics": True})
            creator.list_topics(self.topic, REQUEST_TIMEOUT_SECONDS)

    def has_topic(self) -> bool:
        return self._get_metadata(allow_missing=True).topics[self.topic].error is None

    def describe_topic(self) -> TopicDescription:
        cluster = self._get_metadata()
        if not _has_admin_api(cluster):
            return TopicDescription(str(cluster.cluster_id), len(cluster.topics[self.topic].partitions))
        client = self._get_client()
        futures = client.describe_topics(TopicCollection([self.topic]), request_timeout=REQUEST_TIMEOUT_SECONDS)
        description = futures[self.topic].result()
        return TopicDescription(str(description.topic_id), len(description.partitions))

    def get_settings(self) -> TopicStatus:
        cluster = self._get_metadata()
        partitions = cluster.topics[self.topic].partitions.values()
        config = {}
        if _has_admin_api(cluster):
            resource = ConfigResource("topic", self.topic)
            with suppress(KafkaException):
                client = self._get_client()
                entries = client.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)
                config = {name: entry.value for name, entry in entries[resource].result().items()}
        return TopicStatus(
            partition_count=len(partitions),
            replica_count=min(len(partition.replicas) for partition in partitions),
            broker_count=len(cluster.brokers),
            retention_ms=int(config["retention.ms"]) if config.get("retention.ms") else None,
            retention_bytes=int(config["retention.bytes"]) if config.get("retention.bytes") else None,
            cleanup_policy=config.get("cleanup.policy"),
        )

    def get_start_offsets(self, partitions: Iterable[int]) -> dict[int, int]:
        return self._list_offsets(dict.fromkeys(partitions, OffsetSpec.earliest()))

    def get_end_offsets(self, partitions: Iterable[int]) -> dict[int, int]:
        return self._list_offsets(dict.fromkeys(partitions, OffsetSpec.latest()))

    def get_offsets_at(self, timestamps: Mapping[int, datetime]) -> dict[int, int]:
        """Return each partition's first offset with a record at or after its timestamp, or else its end offset."""
        end_offsets = self.get_end_offsets(timestamps)
        milliseconds = {partition: int(timestamp.timestamp() * 1000) for partition, timestamp in timestamps.items()}
        specs = {partition: OffsetSpec.for_timestamp(value) for partition, value in milliseconds.items()}
        return end_offsets | {index: offset for index, offset in self._list_offsets(specs).items() if offset >= 0}

    def get_committed_offsets(self, group: str) -> dict[int, int]:
        request = [confluent_kafka.ConsumerGroupTopicPartitions(group)]
        client = self._get_client()
        futures = client.list_consumer_group_offsets(request, request_timeout=REQUEST_TIMEOUT_SECONDS)
        commits = [commit for commit in futures[group].result().topic_partitions if commit.topic == self.topic]
        return {commit.partition: commit.offset for commit in commits if commit.offset >= 0}

    def read_first_records(self, group: str, offsets: Mapping[int, int]) -> dict[int, Message]:
        """Return each partition's first record at or after its offset, if there is one. Does not join `group`."""
        records: dict[int, Message] = {}
        if not offsets:
            return records
        settings = {"group.id": group, "enable.auto.commit": False, "enable.partition.eof": True}
        settings |= {"auto.offset.reset": "earliest", "max.partition.fetch.bytes": 1024, "fetch.wait.max.ms": 10}
        with closing(create_consumer(self._kafka | settings)) as consumer:
            pending = set(offsets)
            consumer.assign([TopicPartition(self.topic, partition, offset) for partition, offset in offsets.items()])
            deadline = time.monotonic() + 2 * REQUEST_TIMEOUT_SECONDS
            while pending:
                if (message := consumer.poll(max(deadline - time.monotonic(), 0))) is None:
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT, f"partitions {pending} returned no record"))
                if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if (partition := message.partition()) in pending:
                    pending.remove(partition)
                    consumer.pause([TopicPartition(self.topic, partition)])
                    if not error:
                        records[partition] = message
        return records

    def _get_client(self) -> AdminClient:
        """Keep the result until its futures are done: a concurrent `reset_connection` drops the other reference."""
        connection_errors = self._connection_errors

        def on_error(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                connection_errors.append(error)

        if self._client is None or self._is_client_stale:
            self._client = create_client(AdminClient, self._kafka | {"error_cb": on_error})
            self._is_client_stale = False
        return self._client

    def _get_metadata(self, *, allow_missing: bool = False) -> ClusterMetadata:
        client = self._get_client()
        client.poll(0)  # runs the error callback, and refreshes an OAuth token
        self._connection_errors.clear()
        try:
            cluster = client.list_topics(self.topic, REQUEST_TIMEOUT_SECONDS)
        except KafkaException as error:
            # The request reports only a timeout. The callback has the cause, such as a wrong password.
            client.poll(0)
            raise KafkaException(*tuple(self._connection_errors) or error.args) from None
        if (topic_error := cluster.topics[self.topic].error) is None:
            return cluster
        if topic_error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(topic_error)
        if not allow_missing:
            reason = f"the topic {self.topic} does not exist. Create it, or restart a worker, which creates it"
            raise KafkaException(KafkaError(topic_error.code(), reason))
        return cluster

    def _create_topic(self, replica_count: int) -> None:
        topic = NewTopic(self.topic, PARTITION_COUNT, replica_count, config={"retention.ms": str(RETENTION_MS)})
        client = self._get_client()
        try:
            client.create_topics([topic], request_timeout=2 * REQUEST_TIMEOUT_SECONDS)[self.topic].result()
        except KafkaException as exception:
            error = exception.args[0]
            if error.code() in _PERMANENT_CREATION_ERRORS:
                raise UserError(
                    f"Kafka refused to create the topic {self.topic}: {error.str().rstrip('.')}. Create it yourself,"
                    f" with {PARTITION_COUNT} partitions and retention.ms={RETENTION_MS}."
                ) from None
            if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise

    def _list_offsets(self, specs: Mapping[int, Any]) -> dict[int, int]:
        if not specs:
            return {}
        client = self._get_client()
        futures = client.list_offsets(
            {TopicPartition(self.topic, partition): spec for partition, spec in specs.items()},
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            request_timeout=REQUEST_TIMEOUT_SECONDS,
        )
        try:
            return {key.partition: future.result().offset for key, future in futures.items()}
        except KafkaException:
            self.reset_connection()  # the client may have cached the leaders of a deleted topic
            raise


def _has_admin_api(cluster: ClusterMetadata) -> bool:
    """librdkafka's mock broker has no controller, and creates a topic when a client requests its metadata."""
    return not str(cluster.cluster_id).startswith("mockCluster")
