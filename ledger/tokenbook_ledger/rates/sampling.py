"""Selects the raw events that a rates page reads, so that its cost is bounded on a ledger of any size."""

from datetime import timedelta
from typing import Any, NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import Filters, QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads

MAX_SCANNED_CALLS = 1_000_000
MAX_SAMPLED_HOURS = 200
_HOUR = timedelta(hours=1)


class EventSample(NamedTuple):
    windows: list[Period]
    is_complete: bool
    """Whether `windows` cover the whole period."""

    def build_condition(self, binder: QueryBinder) -> str:
        ranges = [binder.build_period_condition("ts", window.start, window.end) for window in self.windows]
        return f"({' OR '.join(ranges) or 'false'})"


def plan_event_sample(db: Database, period: Period, filters: Filters, measure: str) -> EventSample:
    """If `period` has over `MAX_SCANNED_CALLS`, select the last and the first hour of each model and account.

    Only the hours that match `filters` and have a positive `measure` are candidates. Last hours have priority.
    """
    rows = _query_hourly_totals(db, period, {}, "hour, sum(calls) AS call_count", "GROUP BY hour")
    call_counts = {row["hour"]: row["call_count"] for row in rows}
    if sum(call_counts.values()) <= MAX_SCANNED_CALLS:
        return EventSample([period], is_complete=True)
    grouping = f"WHERE {measure} > 0 GROUP BY provider, model, account ORDER BY last_hour DESC"
    rows = _query_hourly_totals(db, period, filters, "max(hour) AS last_hour, min(hour) AS first_hour", grouping)
    hours = list(dict.fromkeys(row[name] for name in ("last_hour", "first_hour") for row in rows))
    windows, remaining_count = [], MAX_SCANNED_CALLS
    for hour in hours[:MAX_SAMPLED_HOURS]:
        if remaining_count <= 0:
            break
        start, end = max(hour, period.start), min(hour + _HOUR, period.end)
        call_count = call_counts.get(hour) or 1
        windows.append(Period(start, start + (end - start) * min(1, remaining_count / call_count)))
        remaining_count -= call_count
    return EventSample(windows, is_complete=False)


@retry_stale_reads
def _query_hourly_totals(
    db: Database, period: Period, filters: Filters, outputs: str, grouping: str
) -> list[dict[str, Any]]:
    binder = QueryBinder(db, fields={"hour", "provider", "model", "account"})
    clauses = binder.build_from_clauses(period, binder.build_filter_condition(filters))
    selects = (f"SELECT hour, provider, model, account, calls, unpriced_calls {clause}" for clause in clauses)
    return db.query_rows(
        f"SELECT {outputs} FROM ({' UNION ALL '.join(selects)}) {grouping}", binder.params, QUERY_LIMITS
    )
