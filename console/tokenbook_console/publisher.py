"""The console's Kafka producer for the usage topic."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer

from tokenbook.settings import build_producer_config
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_stream.kafka.clients import KafkaSettings, create_client

_TIMEOUT_S = 10


class _EventKey(msgspec.Struct):
    event_id: str


_decode_key = msgspec.json.Decoder(_EventKey).decode


class Publisher:
    """Thread-safe. Connects on first use."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self.kafka = kafka
        self.topic = topic
        self._producer: Producer | None = None
        self._lock = threading.Lock()
        self._security_error = ""

    def publish(self, records: Sequence[bytes]) -> None:
        """Block until Kafka acknowledges all `records`. After `Unavailable`, some may be stored: resend them all."""
        producer = self._ensure_producer()
        results: list[KafkaError | None] = []
        deadline = time.monotonic() + 2 * _TIMEOUT_S
        try:
            for record in records:
                key = _extract_key(record)
                producer.produce(self.topic, record, key, on_delivery=lambda error, _: results.append(error))
            while len(results) < len(records) and time.monotonic() < deadline:
                producer.poll(0.02)
        except BufferError as error:
            raise Unavailable("Too many events are waiting for Kafka. Send these again shortly.") from error
        except (KafkaException, SystemError) as error:  # a producer is unusable after a fatal error
            self._producer = None
            raise Unavailable(f"Kafka did not accept the events: {error}. Send them again.") from error
        failure = next((result.str() for result in results if result), None)
        if failure or len(results) < len(records):
            self._producer = None  # discards stale metadata, in case the topic was recreated
            cause = self._security_error or failure or "timed out"
            raise Unavailable(f"Kafka did not acknowledge the events: {cause}. Send them again.")
        self._security_error = ""

    def _on_client_error(self, error: KafkaError) -> None:
        """Only this callback reports invalid credentials; the delivery reports show a timeout."""
        if error.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL):
            self._security_error = "it refused the console's TLS or SASL settings"

    def _ensure_producer(self) -> Producer:
        with self._lock:
            if self._producer is None:
                overrides = {"message.timeout.ms": _TIMEOUT_S * 1000, "queue.buffering.max.messages": 500_000}
                config = build_producer_config({**self.kafka, **overrides, "error_cb": self._on_client_error})
                try:
                    self._producer = create_client(Producer, config)
                except KafkaException as error:
                    raise Unavailable(f"Cannot connect to Kafka: {error.args[0].str()}.") from error
                except UserError as error:
                    raise Unavailable(str(error)) from error
            return self._producer

    def close(self) -> None:
        self._producer = None


def _extract_key(record: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _decode_key(record).event_id[:64]
    return None
