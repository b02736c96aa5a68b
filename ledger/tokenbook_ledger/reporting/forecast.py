"""Compares a period with the previous one, and forecasts the month's spend."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import override

from tokenbook_ledger.formatting import format_timespan
from tokenbook_ledger.periods import DAY, Period, get_period_bounds
from tokenbook_ledger.reporting.certainty import Certainty
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS
from tokenbook_ledger.reporting.results import MonthForecast, PeriodComparison, UsageRow
from tokenbook_ledger.reporting.usage import UsageQuery, compare_usage, query_usage
from tokenbook_ledger.storage.database import Database

_WEEK = timedelta(weeks=1)
_MAX_CHANGED_ROWS = 7


class _MonthPeriod(Period):
    """A month or its first days. It shifts to the same part of the previous month, whose length may differ."""

    @override
    def shift_back(self, shift: timedelta) -> Period:
        is_whole_month = self.end == get_period_bounds("month", self.start)[1]
        return Period(self.start - shift, self.start if is_whole_month else min(self.end - shift, self.start))


def query_first_hour(db: Database) -> datetime | None:
    """Return the earliest hour that has events, or None if the ledger is empty."""
    rows = db.query_rows("SELECT hour FROM hour_counters ORDER BY hour LIMIT 1")
    return rows[0]["hour"] if rows else None


def compare_periods(db: Database, query: UsageQuery, end: datetime, first_hour: datetime) -> PeriodComparison | None:
    """Return None if every previous period starts before `first_hour`: missing history would look like growth."""
    if query.filters.keys() & TIME_DIMENSIONS:  # the filter would exclude the previous period
        return None
    for period, shift, current_label, previous_label in _iter_candidates(query.period.start, end):
        if period.start - shift >= first_hour:
            report = compare_usage(db, replace(query, period=period, limit=_MAX_CHANGED_ROWS, is_cost_only=True), shift)
            rows = list(filter(_has_changed, report.rows))
            is_whole_period = period.start == query.period.start
            labels, periods = (current_label, previous_label), (period, period.shift_back(shift))
            return PeriodComparison(query.group_by, rows, report.total, *labels, is_whole_period, *periods)
    return None


def find_previous_period(start: datetime, end: datetime) -> tuple[Period, timedelta]:
    """Return the period, and the shift to the previous month or to the preceding period of equal length."""
    return next(_iter_candidates(start, end))[:2]


def _has_changed(row: UsageRow) -> bool:
    """The billed cost of a group whose calls are all unpriced is zero in both periods."""
    return bool(row.change_usd) or (row.change_certainty is Certainty.UNKNOWN and row.calls != row.previous_calls)


def _iter_candidates(start: datetime, end: datetime) -> Iterator[tuple[Period, timedelta, str, str]]:
    """Yield (period, shift, label, previous label), best first: the month, the period, its last week, its last day."""
    month_start, month_end = get_period_bounds("month", start)
    if start == month_start and start + DAY < end <= month_end:
        previous_start = get_period_bounds("month", start - DAY)[0]
        current_label, previous_label = f"{start:%B}", f"{previous_start:%B}"
        if end != month_end:
            current_label, previous_label = f"this part of {current_label}", f"the same part of {previous_label}"
        yield _MonthPeriod(start, end), start - previous_start, current_label, previous_label
    for duration in (end - start, _WEEK, DAY):
        if timedelta() < duration <= end - start:
            timespan = format_timespan(duration)
            current_label = "this period" if duration == end - start else f"the period's last {timespan}"
            yield Period(end - duration, end), duration, current_label, f"the {timespan} before"


def forecast_month(db: Database, query: UsageQuery, now: datetime, first_hour: datetime) -> MonthForecast:
    """Add the rest of the month, at the last week's spend rate, to the month-to-date spend."""
    start, end = get_period_bounds("month", now)
    query = replace(query, group_by=(), limit=None, is_cost_only=True)
    period = Period(start, now)
    month_to_date = query_usage(db, replace(query, period=period)).total
    lookback, expected_usd, is_partial = min(now - first_hour, _WEEK), None, month_to_date.cost_is_partial
    if lookback >= DAY:
        recent = query_usage(db, replace(query, period=Period(now - lookback, now))).total
        projected_usd = recent.billed_cost_usd * Decimal((end - now) / lookback)
        expected_usd = round(month_to_date.billed_cost_usd + projected_usd, 6)
        is_partial |= recent.cost_is_partial
    return MonthForecast(f"{start:%B}", month_to_date, lookback, expected_usd, is_partial, period)
