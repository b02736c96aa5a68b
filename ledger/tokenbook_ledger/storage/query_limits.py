"""The limits of one query that a request starts, and the error that names an exceeded limit."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.disk import MIN_FREE_BYTES

MAX_TIMEOUT_SECONDS = 86_400
MIN_MEMORY_MIB = 64
_MIB = 2**20
_NARROW_QUERY = "Narrow the period, add a filter or group by fewer fields"
_NARROW_RESULT = "Select fewer rows or columns, or use `tokenbook export`"
_QUERY_MEMORY_MESSAGE = re.compile(r"Query memory limit exceeded|Memory limit \(for query\)")


class QueryLimitExceeded(UserError):
    """A query was stopped, or not started, because of one of its `QueryLimits`."""


@dataclass(frozen=True)
class QueryLimits:
    """The console reads each field from the variable `TOKENBOOK_QUERY_<FIELD>`."""

    memory_mib: int = 2048
    timeout_seconds: int = 60
    result_mib: int = 256
    result_rows: int = 1_000_000
    """Applies only to free-form SQL."""
    concurrency: int = 4

    def fit_to_memory(self, engine_memory_bytes: int) -> Self:
        """Lower `memory_mib` until the concurrent queries use at most half of `engine_memory_bytes`.

        `result_mib` is lowered too, because the engine does not count a formatted result as the query's memory.
        """
        memory_mib = max(MIN_MEMORY_MIB, min(self.memory_mib, engine_memory_bytes // _MIB // (2 * self.concurrency)))
        return replace(self, memory_mib=memory_mib, result_mib=min(self.result_mib, memory_mib // 8))

    def build_settings(self) -> dict[str, Any]:
        """A large aggregation or sort spills to disk, and leaves space there for ingestion."""
        memory_bytes = self.memory_mib * _MIB
        return {
            "max_memory_usage": memory_bytes,
            "max_execution_time": self.timeout_seconds,
            "max_result_rows": self.result_rows,
            "max_result_bytes": self.result_mib * _MIB,
            "max_bytes_before_external_group_by": memory_bytes // 4,
            "max_bytes_before_external_sort": memory_bytes // 4,
            "max_temporary_data_on_disk_size_for_query": 4 * memory_bytes,
            "min_free_disk_space_for_temporary_data": 16 * MIN_FREE_BYTES,
        }

    def describe_exceeded_limit(self, error: Exception) -> str | None:
        """Return the limit that caused the ClickHouse `error` and a hint, or None for any other cause."""
        name, message = getattr(error, "name", None), str(error)
        memory_limit = f"the memory limit of {self.memory_mib:,} MiB"
        if name == "TIMEOUT_EXCEEDED":
            return _describe_limit(f"the time limit of {self.timeout_seconds:,} s", _NARROW_QUERY, "TIMEOUT_SECONDS")
        if name == "MEMORY_LIMIT_EXCEEDED" and _QUERY_MEMORY_MESSAGE.search(message):
            return _describe_limit(memory_limit, _NARROW_QUERY, "MEMORY_MIB")
        if name in ("TOO_MANY_ROWS_OR_BYTES", "NOT_ENOUGH_SPACE") and "temporary" in message:
            limit = f"{memory_limit}, and the disk space for its temporary files"
            return _describe_limit(limit, _NARROW_QUERY, "MEMORY_MIB")
        if name == "TOO_MANY_ROWS_OR_BYTES" and "result exceeded, max bytes" in message:
            return _describe_limit(f"the result size limit of {self.result_mib:,} MiB", _NARROW_RESULT, "RESULT_MIB")
        if name == "TOO_MANY_ROWS_OR_BYTES" and "result exceeded, max rows" in message:
            return _describe_limit(f"the result limit of {self.result_rows:,} rows", _NARROW_RESULT, "RESULT_ROWS")
        return None


def _describe_limit(limit: str, hint: str, variable_suffix: str) -> str:
    variable = f"TOKENBOOK_QUERY_{variable_suffix}"
    return f"The query exceeded {limit}. {hint}. To raise the limit, start the console with a higher {variable}."
