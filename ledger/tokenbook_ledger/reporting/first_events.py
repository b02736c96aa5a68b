"""Finds the newest or the oldest events of a query without reading its whole period.

With FINAL, ClickHouse deduplicates the whole period before it applies a limit. Without it, the scan stops early.
"""

from collections.abc import Callable

from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database

_ROWS_PER_EVENT = (1, 4, 32)
"""The guesses of the stored rows for each event. A replay or a re-pricing adds rows until a merge removes them."""
_MAX_CANDIDATE_ROWS = 50_000


def query_first_in_time[T](
    db: Database,
    query: UsageQuery,
    query_events: Callable[[QueryBinder, str], list[T]],
    limit: int,
    offset: int = 0,
    *,
    is_descending: bool,
) -> list[T]:
    """`query_events` must return the first `limit` events after `offset` that match `query` and its condition."""
    for factor in _ROWS_PER_EVENT:
        if (row_count := factor * (offset + limit)) > _MAX_CANDIDATE_ROWS:
            break
        times_us, binder = _query_first_times(db, query, row_count, is_descending), QueryBinder(db, query.tenant)
        times = f"SELECT fromUnixTimestamp64Micro(arrayJoin({binder.bind_value(times_us, 'Array(Int64)')}), 'UTC')"
        events = query_events(binder, f"ts IN ({times})") if times_us else []
        if len(events) == limit or len(times_us) < row_count:
            return events
    return query_events(QueryBinder(db, query.tenant), "true")


def _query_first_times(db: Database, query: UsageQuery, row_count: int, is_descending: bool) -> list[int]:
    """Return the times of the first matching rows, in Unix microseconds. Some of the rows may be outdated."""
    binder = QueryBinder(db, query.tenant)
    in_period = binder.build_period_condition("ts", query.period.start, query.period.end)
    rows = db.query_rows(
        "WITH toStartOfHour(ts) AS hour SELECT toUnixTimestamp64Micro(ts) AS time_us FROM usage_raw"
        f" WHERE {in_period} AND {binder.build_filter_condition(query.filters)}"
        f" ORDER BY ts {'DESC' if is_descending else 'ASC'} LIMIT {row_count}",
        binder.params,
        QUERY_LIMITS,
    )
    return [row["time_us"] for row in rows]
