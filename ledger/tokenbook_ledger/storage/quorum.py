"""Retries the two errors that sequential consistency causes during normal operation of a ReplicatedMergeTree."""

from collections.abc import Callable

from clickhouse_connect.driver.exceptions import DatabaseError
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

_QUORUM_ERROR_CODES = (
    286,  # UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE: another insert into the table is waiting for its quorum
    289,  # REPLICA_IS_NOT_IN_QUORUM: this replica has not fetched the last confirmed insert
)
RETRY_TIMEOUT_SECONDS = 30.0


def retry_quorum_errors[T](execute: Callable[[], T]) -> T:
    """Call `execute` until it raises neither error, for at most `RETRY_TIMEOUT_SECONDS`.

    A rejected insert has written nothing to the partition at which it failed, but may have written other partitions.
    So an insert must be idempotent, or write to one partition.
    """
    try:
        return execute()  # almost every statement succeeds, and need not pay for `Retrying`
    except DatabaseError as error:
        if not _is_quorum_error(error):
            raise
    stop, backoff = stop_after_delay(RETRY_TIMEOUT_SECONDS), wait_random_exponential(multiplier=0.02, max=0.5)
    return Retrying(retry=retry_if_exception(_is_quorum_error), wait=backoff, stop=stop, reraise=True)(execute)


def _is_quorum_error(error: BaseException) -> bool:
    return isinstance(error, DatabaseError) and error.code in _QUORUM_ERROR_CODES
