"""Splits a period of stored events into windows that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate
from typing import Any, NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_schemas.limits import AGENT_LABELS

MAX_ROWS = 50_000
NARROW_ROW_FACTOR = 1.5
"""A scan that reads only the pricing inputs, two windows at a time, can have this many times `MAX_ROWS`."""
EVENT_ALIASES_SQL = ", ".join(["toStartOfHour(ts) AS hour", *(f"tags['{name}'] AS {name}" for name in AGENT_LABELS)])
"""A `WITH` list that lets filters and dimensions read `usage_raw`, which takes less planning time than the views."""
_GRAINS = (timedelta(hours=1), timedelta(seconds=1))
_PERIOD_CONDITION = "ts >= {start:DateTime64(6, 'UTC')} AND ts < {end:DateTime64(6, 'UTC')}"


class ScanProgress(NamedTuple):
    """Counts of stored rows. They include duplicate rows that have not merged yet."""

    done: int
    total: int


@dataclass(frozen=True)
class ScanWindow:
    """The events of `period`, or one of `shard_count` shards of them if a single second exceeds the row limit."""

    period: Period
    row_count: int
    shard_index: int = 0
    shard_count: int = 1

    @property
    def where(self) -> str:
        if self.shard_count == 1:
            return _PERIOD_CONDITION
        return f"{_PERIOD_CONDITION} AND cityHash64(event_id) % {self.shard_count} = {self.shard_index}"

    @property
    def params(self) -> dict[str, Any]:
        return {"start": self.period.start, "end": self.period.end}

    @property
    def completed_through(self) -> datetime:
        """Every event before this timestamp is in this window or an earlier one."""
        return self.period.end if self.shard_index == self.shard_count - 1 else self.period.start


def plan_scan_windows(
    db: Database, period: Period, where: str = "true", params: Params = None, row_factor: float = 1
) -> list[ScanWindow]:
    """Return windows in time order, sized by the rows that match `where`. A period without such rows has none."""
    windows: list[ScanWindow] = []
    max_rows = int(row_factor * MAX_ROWS)
    for window in _split_period(db, period, where, dict(params or {}), max_rows, _GRAINS):
        last = windows[-1] if windows else None
        if last and last.shard_count == window.shard_count == 1 and last.row_count + window.row_count <= max_rows:
            windows[-1] = ScanWindow(Period(last.period.start, window.period.end), last.row_count + window.row_count)
        else:
            windows.append(window)
    return windows


def merge_windows(windows: Sequence[ScanWindow]) -> ScanWindow:
    """Return one window that contains `windows`, which are in time order."""
    return ScanWindow(Period(windows[0].period.start, windows[-1].period.end), sum(item.row_count for item in windows))


def iter_progress(windows: Sequence[ScanWindow]) -> Iterator[ScanProgress]:
    """Yield the progress after each of `windows`."""
    total_count = sum(window.row_count for window in windows)
    return (ScanProgress(done, total_count) for done in accumulate(window.row_count for window in windows))


def _split_period(
    db: Database, period: Period, where: str, params: dict[str, Any], max_rows: int, grains: tuple[timedelta, ...]
) -> Iterator[ScanWindow]:
    grain, finer_grains = grains[0], grains[1:]
    sql = (
        f"WITH {EVENT_ALIASES_SQL}"
        f" SELECT toStartOfInterval(ts, toIntervalSecond({int(grain.total_seconds())})) AS bucket, count() AS row_count"
        f" FROM usage_raw WHERE {_PERIOD_CONDITION} AND {where} GROUP BY bucket ORDER BY bucket"
    )
    for row in db.query_rows(sql, params | {"start": period.start, "end": period.end}):
        bucket = Period(max(row["bucket"], period.start), min(row["bucket"] + grain, period.end))
        row_count = row["row_count"]
        if row_count > max_rows and finer_grains:
            yield from _split_period(db, bucket, where, params, max_rows, finer_grains)
        else:
            shard_count = -(-row_count // max_rows)
            for index in range(shard_count):
                yield ScanWindow(bucket, (row_count + index) // shard_count, index, shard_count)
