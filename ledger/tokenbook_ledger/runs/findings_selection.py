"""Selects the runs of a period that are examined for findings."""

from dataclasses import replace
from datetime import timedelta
from itertools import chain, zip_longest
from math import inf
from typing import NamedTuple

from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.runs.findings_calls import MAX_CALLS_PER_RUN
from tokenbook_ledger.runs.findings_loops import MIN_RUN_CALLS
from tokenbook_ledger.runs.listing import query_runs
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.storage.database import Database

MAX_RUNS = 1000
MAX_CALLS = 50_000
MAX_SCANNED_EVENTS = 2_000_000
"""The calls of a run are read together with all other events of that time. This limits their estimated number."""
MIN_RUNS = 10
"""So many runs are examined even beyond `MAX_SCANNED_EVENTS`."""
_MAX_RUNS_WITH_SCAN_LIMIT = 100  # more would rarely fit, and each adds to the time of the query of runs
_MAX_UNPRICED_RUNS = 100
_GRANULE_EVENTS = 32_768  # the `index_granularity` of `usage_raw`


class SelectedRuns(NamedTuple):
    periods: dict[str, Period]
    """The time range of each run, by trace id."""
    eligible_count: int


def select_runs(db: Database, query: UsageQuery) -> SelectedRuns:
    """Select the costliest runs. Cost cannot rank an unpriced loop, so the longest runs of unknown cost are added."""
    granule_seconds = _estimate_granule_seconds(db, query.period)
    limit = MAX_RUNS if granule_seconds == inf else _MAX_RUNS_WITH_SCAN_LIMIT
    run_query = RunQuery(replace(query, limit=limit), min_calls=MIN_RUN_CALLS)
    report = query_runs(db, run_query)
    rows = report.rows
    if len(rows) < report.row_count and (report.total.unpriced_calls or report.total.missing_usage_calls):
        longest = query_runs(db, replace(run_query, sort="calls")).rows
        unpriced = [row for row in longest if 2 * (row.unpriced_calls + row.missing_usage_calls) > row.calls]
        alternating = chain.from_iterable(zip_longest(rows, unpriced[:_MAX_UNPRICED_RUNS]))
        rows = [row for row in alternating if row]
    periods: dict[str, Period] = {}
    call_count, granules = 0, set[int]()
    for trace_id, row in {row.trace_id: row for row in rows if row.trace_id}.items():
        call_count += min(row.calls, MAX_CALLS_PER_RUN)
        first, last = (int(time.timestamp() // granule_seconds) for time in (row.started_at, row.ended_at))
        granules.update(range(first, last + 1)[: row.calls])  # the index skips a granule without a call
        is_scan_too_large = len(granules) * _GRANULE_EVENTS > MAX_SCANNED_EVENTS and len(periods) >= MIN_RUNS
        if is_scan_too_large or call_count > MAX_CALLS or len(periods) == MAX_RUNS:
            break
        periods[trace_id] = Period(row.started_at, row.ended_at + timedelta(seconds=1))
    return SelectedRuns(periods, report.row_count)


def _estimate_granule_seconds(db: Database, period: Period) -> float:
    """Return the mean time that a granule spans in the written hours of `period`, or infinity for few events."""
    binder = QueryBinder(db)
    has_event, has_hour = (binder.build_period_condition(column, period.start, period.end) for column in ("ts", "hour"))
    sql = f"""SELECT (SELECT count() FROM usage_raw WHERE {has_event}) AS event_count,
        (SELECT uniqExact(hour) + 1 FROM hour_bumps WHERE {has_hour}) AS hour_count"""
    (row,) = db.query_rows(sql, binder.params, QUERY_LIMITS)
    if row["event_count"] <= MAX_SCANNED_EVENTS:
        return inf
    return float(HOUR.total_seconds() * row["hour_count"] * _GRANULE_EVENTS / row["event_count"])
