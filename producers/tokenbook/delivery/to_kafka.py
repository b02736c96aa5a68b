"""Sends records with an idempotent Kafka producer, created on the shipper's thread for the first batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import confluent_kafka.admin  # noqa: F401  (otherwise `list_topics` imports it, which races with a fork)
from confluent_kafka import KafkaError, KafkaException, Producer

from tokenbook.delivery import forking
from tokenbook.delivery.frames import Record
from tokenbook.delivery.sink import SendResult
from tokenbook.settings import Settings, build_producer_config

POLL_SECONDS = 0.1
METADATA_TIMEOUT_SECONDS = 0.4
METADATA_POLL_SECONDS = 0.02
METADATA_POLL_COUNT = 10

# Every other error, including a missing topic or permission, is retried until an operator fixes it.
_REJECTION_ERRORS = frozenset({"MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE", "INVALID_RECORD", "INVALID_MSG_SIZE"})


class KafkaSink:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._producer: Any = None
        self._delivery_errors: list[tuple[Any, Record]] = []
        self._all_brokers_down = False
        self._last_error = ""

    def send(self, records: list[Record], on_wait: Callable[[str | None], None]) -> SendResult:
        try:
            just_connected = self._producer is None and self._connect_producer()
        except KafkaException as error:
            return SendResult(records, [], error.args[0].str())
        self._delivery_errors = []
        produce, topic = self._producer.produce, self._settings.topic
        for key, value in records:
            try:
                produce(topic, value, key)
            except BufferError:
                self._delivery_errors.append((KafkaError(KafkaError._QUEUE_FULL), (key, value)))
            except KafkaException as error:
                self._delivery_errors.append((error.args[0], (key, value)))
        # A new producer requests its id when metadata arrives, or otherwise only after 0.5 s.
        for _ in range(METADATA_POLL_COUNT if just_connected else 0):
            if not self._producer.flush(METADATA_POLL_SECONDS) or not self._probe_broker():
                break
        while self._producer.flush(POLL_SECONDS):
            self._all_brokers_down = self._all_brokers_down and not self._probe_broker()
            on_wait(self._last_error if self._all_brokers_down else None)
        if not self._delivery_errors:
            self._all_brokers_down, self._last_error = False, ""
            return SendResult([], [])
        failed = [record for error, record in self._delivery_errors if error.name() not in _REJECTION_ERRORS]
        rejected = [record for error, record in self._delivery_errors if error.name() in _REJECTION_ERRORS]
        if failed:
            self.close()  # replacing the producer clears fatal errors and stale metadata
        reason = self._last_error if self._all_brokers_down else self._delivery_errors[0][0].str()
        return SendResult(failed, rejected, reason)

    def on_idle(self) -> None:
        if self._producer is not None:
            try:
                self._producer.poll(0)
            except KafkaException:
                self.close()

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with suppress(KafkaException):
                producer.purge()
                producer.flush(0)

    def _connect_producer(self) -> bool:
        # Silence librdkafka: the sender logs the cause of a failure once a minute instead.
        connection: dict[str, Any] = {"log_level": 0, **self._settings.kafka}
        callbacks = {"delivery.report.only.error": True, "on_delivery": self._on_delivery, "error_cb": self._on_error}
        if token_provider := connection.get("oauth_cb"):
            with forking.fork_lock:
                token_provider.load_signer()
            token_provider(None)  # outside the lock, so that slow credentials do not delay a fork
        with forking.fork_lock:
            self._producer = Producer({**build_producer_config(connection), **callbacks})
            return self._probe_broker()

    def _probe_broker(self) -> bool:
        try:
            self._producer.list_topics(self._settings.topic, timeout=METADATA_TIMEOUT_SECONDS)
        except KafkaException:
            return False
        return True

    def _on_delivery(self, error: Any, message: Any) -> None:
        if error is not None:
            self._delivery_errors.append((error, (message.key() or b"", message.value() or b"")))

    def _on_error(self, error: Any) -> None:
        if error.name() == "_ALL_BROKERS_DOWN":
            self._all_brokers_down, self._last_error = True, self._last_error or error.str()
        else:
            self._last_error = error.str()
