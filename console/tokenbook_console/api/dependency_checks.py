"""A console's own checks of Kafka and ClickHouse. A hung server delays a request by a bounded time only."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import UTC, datetime, timedelta

from confluent_kafka import KafkaException

from tokenbook_console.publisher import Publisher
from tokenbook_ledger.diagnostics.status import ping_database
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.health.evidence import STALE_AFTER, KafkaCheck
from tokenbook_ledger.storage.database import Database
from tokenbook_stream.kafka.clients import REQUEST_TIMEOUT_SECONDS
from tokenbook_stream.kafka.topic import TopicAdmin

PING_TIMEOUT_SECONDS = 5
_RECHECK_TIMEOUT_SECONDS = 1
_KAFKA_CACHE_TTL = timedelta(seconds=2)
_CONNECTION_DETAILS = re.compile(r"^\S+/bootstrap: | \(after \d+ms in state .*")


class _SingleFlight[T]:
    """Runs one call at a time, on a daemon thread. Concurrent callers share its result."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._future: Future[T] | None = None

    def submit_call(self, function: Callable[[], T]) -> Future[T]:
        def run_call(future: Future[T]) -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            if self._future is None or self._future.done():
                self._future = Future()
                threading.Thread(target=run_call, args=(self._future,), name="tokenbook-check", daemon=True).start()
            return self._future


class DependencyChecks:
    """Thread-safe. Nothing runs between requests."""

    def __init__(self) -> None:
        self._ping = _SingleFlight[None]()
        self._kafka_request = _SingleFlight[KafkaCheck]()
        self._last_kafka_check = (datetime.min.replace(tzinfo=UTC), KafkaCheck(""))

    def ping_clickhouse(self, db: Database) -> None:
        """Raise one of `DATABASE_ERRORS`, or `TimeoutError` after `PING_TIMEOUT_SECONDS`."""
        self._ping.submit_call(lambda: ping_database(db)).result(PING_TIMEOUT_SECONDS)

    def check_kafka(self, publisher: Publisher) -> KafkaCheck:
        """During an outage, return the previous failure instead of waiting for another timeout."""
        checked_at, previous = self._last_kafka_check
        if (age := datetime.now(UTC) - checked_at) < _KAFKA_CACHE_TTL:
            return previous
        failing_since = previous.failing_since if age < STALE_AFTER else None
        future = self._kafka_request.submit_call(lambda: self._request_metadata(publisher, failing_since))
        if wait([future], _RECHECK_TIMEOUT_SECONDS if failing_since else REQUEST_TIMEOUT_SECONDS + 1).done:
            return future.result()
        return previous if failing_since else KafkaCheck(publisher.kafka["bootstrap.servers"], is_pending=True)

    def _request_metadata(self, publisher: Publisher, failing_since: datetime | None) -> KafkaCheck:
        """Use a new client, which has no cached metadata and no idle connection."""
        servers, failing_since = publisher.kafka["bootstrap.servers"], failing_since or datetime.now(UTC)
        try:
            check = KafkaCheck(servers, is_topic_missing=not TopicAdmin(publisher.kafka, publisher.topic).has_topic())
        except (KafkaException, UserError) as error:
            cause = error.args[0].str() if isinstance(error, KafkaException) else str(error)
            check = KafkaCheck(servers, _CONNECTION_DETAILS.sub("", cause).rstrip("."), failing_since)
        self._last_kafka_check = (datetime.now(UTC), check)
        return check
