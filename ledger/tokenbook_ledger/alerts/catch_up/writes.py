"""Finds the minutes that received new usage. The write counters also count replays, so it compares volumes."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenbook_ledger.alerts.catch_up.progress import DAY_MS, HourVolume, Interval, Progress
from tokenbook_ledger.alerts.cells import CellQuery, from_epoch_ms, to_epoch_ms
from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS, round_down, round_up
from tokenbook_ledger.storage.database import Database

TRACKED_MS = 31 * DAY_MS
"""A write to an older hour is not detected."""
_MAX_EXPIRED_HOURS = 24  # in one pass; a re-pricing writes to hundreds, and they must not delay the recent ones
_VOLUME_COLUMNS = ("calls", "refused_calls", "billed_tokens")
_COUNTERS_SQL = "SELECT hour, counter FROM hour_counters WHERE hour >= {start:DateTime('UTC')} ORDER BY hour DESC"
_WRITE_COUNT_SQL = """
SELECT sum(counter) FROM minute_counters
WHERE hour >= {start:DateTime('UTC')} - INTERVAL 1 DAY AND minute < {start:DateTime('UTC')}
"""


class HourChange(NamedTuple):
    hour_ms: int
    volume: HourVolume
    written: list[Interval]
    """The minutes whose volume changed, or the whole hour if its minutes are no longer stored."""


def count_earlier_writes(db: Database, start_ms: int) -> int:
    """Return the sum of the write counters of the minutes that started in the day before `start_ms`."""
    return int(db.query_value(_WRITE_COUNT_SQL, {"start": from_epoch_ms(round_up(start_ms, MINUTE_MS))}))


def iter_hour_changes(db: Database, progress: Progress, oldest_ms: int) -> Iterator[HourChange]:
    """Yield each hour whose write counter differs from that in `progress`, newest first. Each costs one query."""
    start_ms = round_down(max(progress.started_ms, oldest_ms - TRACKED_MS), HOUR_MS)
    expired_count = 0
    for row in db.query_rows(_COUNTERS_SQL, {"start": from_epoch_ms(start_ms)}):
        hour_ms = to_epoch_ms(row["hour"])
        previous = progress.hours.get(hour_ms) or HourVolume()
        if row["counter"] == previous.counter:
            continue
        expired_count += hour_ms + HOUR_MS <= oldest_ms
        if expired_count > _MAX_EXPIRED_HOURS:
            return
        minutes = _query_minute_volumes(db, hour_ms)
        if previous.minutes:
            starts = (hour_ms + index * MINUTE_MS for index in range(60) if minutes[index] != previous.minutes[index])
            written = [(start, start + MINUTE_MS - 1) for start in starts]
        else:
            written = [(hour_ms, hour_ms + HOUR_MS - 1)] if sum(minutes) != previous.total else []
        yield HourChange(hour_ms, HourVolume(counter=row["counter"], total=sum(minutes), minutes=minutes), written)


def apply_hour_changes(progress: Progress, changes: list[HourChange], oldest_ms: int) -> None:
    hours = progress.hours | {change.hour_ms: change.volume for change in changes}
    progress.hours = {
        hour_ms: volume if hour_ms + HOUR_MS > oldest_ms else volume.model_copy(update={"minutes": []})
        for hour_ms, volume in hours.items()
        if hour_ms + HOUR_MS > oldest_ms - TRACKED_MS
    }


def _query_minute_volumes(db: Database, hour_ms: int) -> list[int]:
    starts_ms = range(hour_ms, hour_ms + HOUR_MS + 1, MINUTE_MS)
    cells = CellQuery((), _VOLUME_COLUMNS, starts_ms).fetch_cells(db)
    volumes = [0] * 60
    for bucket_ms, *counts in cells.select("bucket_ms", *_VOLUME_COLUMNS).iter_rows():
        volumes[(bucket_ms - hour_ms) // MINUTE_MS] += sum(counts)
    return volumes
