"""Decides, for each hour, whether answers are read from sealed totals, from sealed parts or from raw events."""

from datetime import timedelta
from typing import NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.rag.sources import list_written_hours, load_seals_within
from tokenbook_ledger.storage import answer_links
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rollups import get_rollup
from tokenbook_ledger.storage.sources import MIN_SEALED_CALLS

# An answer belongs to the period in which it started. Its events are read up to this far outside the period.
TRACE_TIME_MARGIN = timedelta(hours=1)
PARTS, TOTALS = get_rollup("answer_parts"), get_rollup("answer_totals")
_MAX_UNLINKED_EVENTS = 10_000_000  # the keys of their traces are held in memory
_SEALED_CALLS_SQL = """SELECT sum(calls) FROM answer_totals_sealed
    WHERE is_row = true AND scope = 'all'
        AND hour >= {start:DateTime64(6, 'UTC')} AND hour < {end:DateTime64(6, 'UTC')}"""
_EVENT_COUNT_SQL = "SELECT count() FROM usage_raw WHERE toStartOfHour(ts) IN {hours:Array(UInt32)}"


class AnswerPlan(NamedTuple):
    """Hours are Unix seconds."""

    total_seals: dict[int, int]
    """Each of these hours also has sealed parts."""
    part_seals: dict[int, int]
    raw_hours: list[int]
    unlinked_hours: list[int]
    """Their events may continue a trace in `total_seals`."""
    unlinked_outcome_hours: list[int]


def add_trace_margin(period: Period) -> Period:
    return Period(period.start - TRACE_TIME_MARGIN, period.end + TRACE_TIME_MARGIN)


def plan_answers(db: Database, period: Period) -> AnswerPlan | None:
    """Return None if the rollups would save little. The caller must use `retry_stale_reads`."""
    # The sum includes outdated seals, which affects only the speed of a query.
    if db.query_value(_SEALED_CALLS_SQL, {"start": period.start, "end": period.end}) < MIN_SEALED_CALLS:
        return None
    # The links are read before the seals that they invalidate.
    linked_counters, window = answer_links.load_linked_counters(db), add_trace_margin(period)
    outcome_hours = answer_links.load_unlinked_outcome_hours(db)
    part_seals = load_seals_within(
        db, PARTS, Period(window.start, period.start), period, Period(period.end, window.end)
    )
    linked_hours = {hour for hour, seal in part_seals.items() if linked_counters.get(hour) == seal >> 32}
    total_seals = {hour: seal for hour, seal in load_seals_within(db, TOTALS, period).items() if hour in linked_hours}
    hours = list_written_hours(db, window)
    unlinked_hours = [hour for hour in hours if hour not in linked_hours]
    if not total_seals or db.query_value(_EVENT_COUNT_SQL, {"hours": unlinked_hours}) > _MAX_UNLINKED_EVENTS:
        return None
    raw_hours = [hour for hour in hours if hour not in part_seals]
    return AnswerPlan(total_seals, part_seals, raw_hours, unlinked_hours, outcome_hours)
