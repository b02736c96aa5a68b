"""Separates ClickHouse outages from errors that need an operator."""

import re

from clickhouse_connect.driver.exceptions import OperationalError
from urllib3.exceptions import HTTPError

from tokenbook_ledger.storage.disk import FULL_DISK_CAUSE, is_disk_full_error

# Overload, restarts and replication. An error that is not listed here counts as permanent.
_TRANSIENT_ERRORS = frozenset(
    {
        "ABORTED",
        "ALL_CONNECTION_TRIES_FAILED",
        "CANNOT_READ_ALL_DATA",
        "CANNOT_SCHEDULE_TASK",
        "DEADLOCK_AVOIDED",
        "KEEPER_EXCEPTION",
        "MEMORY_LIMIT_EXCEEDED",
        "NETWORK_ERROR",
        "NO_ZOOKEEPER",
        "QUERY_WAS_CANCELLED",
        "REPLICA_IS_NOT_IN_QUORUM",
        "SERVER_OVERLOADED",
        "SOCKET_TIMEOUT",
        "TABLE_IS_READ_ONLY",
        "TIMEOUT_EXCEEDED",
        "TOO_FEW_LIVE_REPLICAS",
        "TOO_MANY_PARTS",
        "TOO_MANY_SIMULTANEOUS_QUERIES",
        "UNEXPECTED_END_OF_FILE",
        "UNKNOWN_STATUS_OF_INSERT",
        "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE",
    }
)
_PROXY_STATUS = re.compile(r"received HTTP status (\d+)")
_TRANSIENT_STATUSES = frozenset({"408", "429", "500", "502", "503", "504"})


def get_permanent_cause(error: BaseException) -> str | None:
    """Return the name of an error that a retry will not fix, or None for a ClickHouse outage.

    The name contains no query, row or address, so an unauthenticated endpoint may show it.
    """
    if is_disk_full_error(error):
        return FULL_DISK_CAUSE
    if code := getattr(error, "code", None):
        name = getattr(error, "name", None) or "without a name"
        return None if name in _TRANSIENT_ERRORS else f"ClickHouse error {name} (code {code})"
    if status := _PROXY_STATUS.search(str(error)):
        return None if status[1] in _TRANSIENT_STATUSES else f"HTTP status {status[1]} from the ClickHouse address"
    return None if isinstance(error, OperationalError | HTTPError) else type(error).__name__
