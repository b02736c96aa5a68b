"""Appends the difference between `usage_events` and the feed, for the minutes whose write counters have changed.

The steps of a batch are safe to interrupt, and to run in several processes:

1. Read the next batch number, then the write counters, then the events. A later write leaves its counter changed.
2. Insert the entries under a random batch id. They are invisible.
3. Commit the number. This fails if another batch was committed after step 1, so each batch extends the one before it.
4. Store the counters. Without them, the next batch compares the same minutes and finds no difference.
"""

import threading
from collections.abc import Mapping
from datetime import datetime, timedelta
from itertools import accumulate, pairwise, takewhile

from tokenbook_ledger.feed.batches import BATCHES_OF_HOURS_SQL, BatchKey, commit_batch
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.results import EventFields
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.limits import AGENT_LABELS

MAX_BATCH_HOURS = 100
MAX_COMPARED_ROWS = 50_000
"""The size of a batch, unless its only minute is larger. Such a minute is compared in several statements."""

_COLUMNS = tuple(name for name in EventFields.model_fields if name not in AGENT_LABELS)
_COLUMNS_SQL = ", ".join(_COLUMNS)
_NORMALIZED_COLUMNS_SQL = ", ".join(
    f"mapSort({name})" if name in ("tags", "billed_units") else name for name in _COLUMNS
)
_IN_MINUTES_SQL = "toStartOfMinute(ts) IN {minutes:Array(DateTime('UTC'))}"
_IN_SLICE_SQL = f"{_IN_MINUTES_SQL} AND ts >= {{start:DateTime64(6, 'UTC')}} AND ts < {{end:DateTime64(6, 'UTC')}}"
# An event's stored row and its last entry cancel out if they are equal.
_INSERT_ENTRIES_SQL = f"""
INSERT INTO feed_entries (number, batch_id, sign, is_erased, {_COLUMNS_SQL})
SELECT {{number:UInt64}}, {{batch_id:String}}, sum(change) AS net_change, was_erased, {_NORMALIZED_COLUMNS_SQL}
FROM (
    SELECT 1 AS change, false AS was_erased, {_COLUMNS_SQL} FROM usage_raw FINAL WHERE {_IN_SLICE_SQL}
    UNION ALL
    SELECT -1, is_erased, {_COLUMNS_SQL}
    FROM (
        SELECT * FROM feed_entries WHERE (number, batch_id) IN ({BATCHES_OF_HOURS_SQL}) AND {_IN_SLICE_SQL}
        ORDER BY number DESC, sign DESC LIMIT 1 BY ts, event_id)
    WHERE sign = 1)
GROUP BY was_erased, {_NORMALIZED_COLUMNS_SQL} HAVING net_change != 0
"""
_CHANGED_HOURS_SQL = f"""
SELECT hour, sum(bumps) AS counter FROM hour_bumps
WHERE hour >= toStartOfHour({{start:DateTime64(6, 'UTC')}}) AND hour < {{end:DateTime64(6, 'UTC')}}
GROUP BY hour HAVING (hour, counter) NOT IN (SELECT start, counter FROM feed_counters WHERE grain = 'hour')
ORDER BY hour LIMIT {MAX_BATCH_HOURS + 1}
"""
_CHANGED_MINUTES_SQL = """
SELECT minute, counter FROM minute_counters
WHERE hour IN {hours:Array(DateTime('UTC'))} AND (minute, counter) NOT IN (
    SELECT start, counter FROM feed_counters
    WHERE grain = 'minute' AND toStartOfHour(start) IN {hours:Array(DateTime('UTC'))})
ORDER BY minute
"""
_ROW_COUNTS_SQL = (
    f"SELECT toStartOfMinute(ts) AS minute, count() AS row_count FROM usage_raw WHERE {_IN_MINUTES_SQL} GROUP BY minute"
)
_publishing_lock = threading.Lock()
"""Saves work only: of two concurrent batches, one would fail to commit."""


def find_changed_hours(db: Database, period: Period) -> dict[datetime, int]:
    """Return the write counters of the earliest hours that overlap `period` and may have unpublished changes."""
    rows = db.query_rows(_CHANGED_HOURS_SQL, {"start": period.start, "end": period.end})
    return {row["hour"]: row["counter"] for row in rows}


def publish_batch(db: Database, period: Period) -> bool:
    """Publish the earliest changed minutes of `period`, whose rows must not have expired. Return whether any remain."""
    with _publishing_lock:
        key = BatchKey.create_next(db)
        if not (hour_counters := find_changed_hours(db, period)):
            return False
        hours = list(hour_counters)[:MAX_BATCH_HOURS]
        rows = db.query_rows(_CHANGED_MINUTES_SQL, {"hours": hours})
        minute_counters = {row["minute"]: row["counter"] for row in rows}
        minutes = _insert_entries(db, key, list(minute_counters)) if rows else []
        if not commit_batch(db, key):
            return True
        unfinished_hours = {minute.replace(minute=0) for minute in minute_counters.keys() - minutes}
        finished_hours = {hour: hour_counters[hour] for hour in hours if hour not in unfinished_hours}
        _store_counters(db, finished_hours, {minute: minute_counters[minute] for minute in minutes})
        return len(finished_hours) < len(hour_counters)


def _insert_entries(db: Database, key: BatchKey, changed_minutes: list[datetime]) -> list[datetime]:
    """Compare as many of the sorted `changed_minutes` as fit in a batch, and return them."""
    counts = {row["minute"]: row["row_count"] for row in db.query_rows(_ROW_COUNTS_SQL, {"minutes": changed_minutes})}
    totals = accumulate(counts.get(minute, 0) for minute in changed_minutes)
    minutes = changed_minutes[: max(1, len(list(takewhile(lambda total: total <= MAX_COMPARED_ROWS, totals))))]
    params = key._asdict() | {"minutes": minutes, "hours": sorted({minute.replace(minute=0) for minute in minutes})}
    duration = minutes[-1] + timedelta(minutes=1) - minutes[0]
    slice_count = 1 + counts.get(minutes[0], 0) // (MAX_COMPARED_ROWS + 1)
    for start, end in pairwise(minutes[0] + duration * index / slice_count for index in range(slice_count + 1)):
        db.insert_select(_INSERT_ENTRIES_SQL, params | {"start": start, "end": end})
    return minutes


def _store_counters(db: Database, hours: Mapping[datetime, int], minutes: Mapping[datetime, int]) -> None:
    rows = [
        {"grain": grain, "start": start, "counter": counter}
        for grain, counters in (("hour", hours), ("minute", minutes))
        for start, counter in counters.items()
    ]
    db.insert_rows("feed_counters", rows)
