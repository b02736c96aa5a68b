"""Measures current traffic, whatever the report's period, because only future calls can become cheaper."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from math import ceil
from typing import NamedTuple

from tokenbook_ledger.periods import DAY, Period, to_utc_midnight
from tokenbook_ledger.rag.answer_sql import build_traffic_sql
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS, QueryBinder
from tokenbook_ledger.reporting.filters import parse_filter_key
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database

MONTH = timedelta(days=30)
_MIN_IDLE_LIMIT, _MAX_IDLE_LIMIT = DAY, 14 * DAY
_WEEK = 7 * DAY
# Shorter traffic counts as one day, so that a brief test run is not extrapolated to a very large monthly saving.
_MIN_EXTRAPOLATION_PERIOD = DAY
_LATEST_TS_SQL = """
WITH (SELECT max(hour) FROM hour_bumps WHERE hour <= now()) AS latest_hour
SELECT greatest(max(ts), assumeNotNull(latest_hour)) FROM usage_raw WHERE ts >= latest_hour AND ts <= now64(6)
"""


class DailyTraffic(NamedTuple):
    first_ts: datetime
    last_ts: datetime
    call_count: float


def estimate_monthly_count(days: Sequence[DailyTraffic], latest_ts: datetime) -> float:
    """Extrapolate the last week of `days`, which are in time order. `latest_ts` is the ledger's latest event.

    Return 0 if the traffic has stopped. The idle limit and the window grow with its longest interval, for weekly jobs.
    """
    interval = max((later.first_ts - earlier.last_ts for earlier, later in pairwise(days)), default=timedelta())
    if latest_ts - days[-1].last_ts > min(max(2 * interval, _MIN_IDLE_LIMIT), _MAX_IDLE_LIMIT):
        return 0
    week_count = max(ceil(4 * interval / _WEEK), 1)
    window_start = to_utc_midnight((latest_ts - week_count * _WEEK).date())
    duration = latest_ts - max(window_start, days[0].first_ts)
    call_count = sum(day.call_count for day in days if day.first_ts >= window_start)
    return call_count * (MONTH / max(duration, _MIN_EXTRAPOLATION_PERIOD))


class Activity:
    """The month before the ledger's latest event, with the filters of `query` that do not select a time."""

    def __init__(self, db: Database, query: UsageQuery) -> None:
        self._db = db
        self._latest_ts: datetime = db.query_value(_LATEST_TS_SQL)
        filters = {
            key: value for key, value in query.filters.items() if parse_filter_key(key)[0] not in TIME_DIMENSIONS
        }
        self.query = UsageQuery(filters=filters, period=Period(get_month_start(self._latest_ts)), tenant=query.tenant)

    def estimate_monthly_counts[K](self, days_by_key: Mapping[K, Iterable[DailyTraffic]]) -> dict[K, float]:
        """`days_by_key` is the traffic of `query`. Omit the keys whose traffic has stopped."""
        counts = {key: estimate_monthly_count(sorted(days), self._latest_ts) for key, days in days_by_key.items()}
        return {key: count for key, count in counts.items() if count}

    def query_monthly_answers(self) -> dict[tuple[str, str], float]:
        """Return the answers per month by workflow and k. The caller must use `retry_stale_reads`."""
        binder = QueryBinder(self._db, self.query.tenant)
        sql = f"""SELECT key, min(started_at) AS first_ts, max(last_started_at) AS last_ts,
                sum(answer_count) AS call_count
            FROM ({build_traffic_sql(binder, self.query)}) GROUP BY key, toDate(started_at)"""
        days_by_key: dict[tuple[str, str], list[DailyTraffic]] = {}
        for row in self._db.query_rows(sql, binder.params, QUERY_LIMITS):
            days_by_key.setdefault(row.pop("key"), []).append(DailyTraffic(**row))
        return self.estimate_monthly_counts(days_by_key)


def get_month_start(latest_ts: datetime) -> datetime:
    return to_utc_midnight(latest_ts.date()) - MONTH
