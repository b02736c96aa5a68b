"""Creates the server's Kafka clients from the settings that producers take."""

from collections.abc import Callable, Mapping
from typing import Any

from confluent_kafka import Consumer, KafkaException

from tokenbook_ledger.errors import UserError

type KafkaSettings = Mapping[str, Any]

REQUEST_TIMEOUT_SECONDS = 5
# Kafka limits a response by its compressed size, and librdkafka decompresses all of it. A larger batch is still sent.
_FETCH_BYTES = 2**20
_PRODUCER_SIZE_LIMITS = ("message.max.bytes", "receive.message.max.bytes")


def create_client[Client](client_type: Callable[[dict[str, Any]], Client], settings: KafkaSettings) -> Client:
    """Raise `UserError` if librdkafka rejects a setting, and `KafkaException` if no OAuth token can be made."""
    if get_token := settings.get("oauth_cb"):
        get_token(None)  # the constructor would hide its error
    try:
        return client_type({"client.id": "tokenbook-worker", "log_level": 0, **settings})
    except KafkaException as error:
        raise UserError(f"A TOKENBOOK_KAFKA_* setting cannot be used: {error.args[0].str()}") from None


def create_consumer(settings: KafkaSettings) -> Consumer:
    """librdkafka requires `message.max.bytes` <= `fetch.max.bytes` < `receive.message.max.bytes`.

    The outer two may be set for producers, so they are dropped unless the middle one is set with them.
    """
    if "fetch.max.bytes" not in settings:
        settings = {name: value for name, value in settings.items() if name not in _PRODUCER_SIZE_LIMITS}
        settings = {**settings, "fetch.max.bytes": _FETCH_BYTES}
    return create_client(Consumer, settings)
