"""Classifies Kafka errors, and reports them to the worker's health."""

from confluent_kafka import KafkaError, KafkaException

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.health.worker_reports import AUTHENTICATION_OPERATION
from tokenbook_stream.health import Health

_ERROR_HINTS = {
    KafkaError.GROUP_AUTHORIZATION_FAILED: "Allow this user to read the group, or pass another --group.",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "Allow this user to read the topic.",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "Another program uses the group. Pass another --group.",
    KafkaError.INVALID_SESSION_TIMEOUT: "Set TOKENBOOK_KAFKA_SESSION_TIMEOUT_MS within the broker's limits.",
    KafkaError.TOPIC_EXCEPTION: "Pass another --topic.",
}


def raise_if_refused(error: KafkaError) -> None:
    """Raise `UserError` if `error` means that the broker will never serve this worker."""
    if hint := _ERROR_HINTS.get(error.code()):
        raise UserError(f"Kafka refused the worker: {error.str()}. {hint}")


def is_authentication_error(error: KafkaError) -> bool:
    return error.code() == KafkaError._AUTHENTICATION or "certificate verify failed" in error.str()


def report_kafka_error(health: Health, error: KafkaError) -> None:
    raise_if_refused(error)
    if is_authentication_error(error):
        health.report_failure(AUTHENTICATION_OPERATION, f"Kafka error {error.name()}", error.str())
    else:
        health.report_outage("Kafka", error.str())


def report_consumer_error(health: Health, error: KafkaError) -> None:
    """Ignore a lost connection: librdkafka reconnects, and the progress timer reports an unreachable broker."""
    if error.fatal():
        raise KafkaException(error)
    if is_authentication_error(error) or error.code() not in (KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN):
        report_kafka_error(health, error)
