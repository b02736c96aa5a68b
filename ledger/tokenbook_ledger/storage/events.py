"""Writes and reads priced events. Every write is idempotent."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

import polars as pl

from tokenbook_ledger.frames import PRICE_SCHEMA, SCHEMA, TIME, has_text
from tokenbook_ledger.storage.database import Database, Params

STORED_FIELDS = frozendict((name, dtype) for name, dtype in SCHEMA.items() if name != "fixed_ts")
INTERNAL_FIELDS = frozendict(
    job_linked=pl.Boolean(),
    merge_version=pl.UInt8(),
    observer=pl.String(),
    original_labels=pl.String(),
    retag_revisions=pl.List(pl.UInt32),
    is_erased=pl.Boolean(),
)
"""Not in `usage_events`. A rewrite of a row must keep them."""
STORED_SCHEMA = pl.Schema({**STORED_FIELDS, **PRICE_SCHEMA, **INTERNAL_FIELDS})
STORED_COLUMNS_SQL = ", ".join("toString(event_id) AS id" if name == "event_id" else name for name in STORED_SCHEMA)
SLICE_SECONDS = 5  # as in the view `slice_counters`
_SLICES_PER_MINUTE = 60 // SLICE_SECONDS
_PARTIAL_BUMP_KEY = 60  # in `hour_bumps.minuteMap`; it counts the bumps that list their minutes
_HIGH_CARDINALITY_COLUMNS = re.compile(r".*_id|tenant|from_span|raw_usage|prompt_profile|original_labels")
_MIN_DICTIONARY_ROWS = 2000  # for fewer rows, a dictionary costs more than it saves


def write_events(db: Database, priced: pl.DataFrame) -> None:
    """Insert the events, then invalidate their slices. Call again after a failure, or their rollups stay stale."""
    if priced.height:
        insert_events(db, priced)
        invalidate_slices(db, priced["ts"])


def insert_events(db: Database, priced: pl.DataFrame) -> None:
    """Insert the events without invalidating any seal."""
    if priced.height:
        columns = [column for column in priced if column.name != "fixed_ts" and not _is_blank(column)]
        if priced.height >= _MIN_DICTIONARY_ROWS:
            columns = list(map(_encode_as_dictionary, columns))
        db.insert("usage_raw", pl.DataFrame(columns))


def invalidate_slices(db: Database, timestamps: Iterable[datetime]) -> None:
    """Like `invalidate_minutes`, but keeps the cached sums of the slices that contain none of `timestamps`."""
    _insert_bumps(db, pl.Series(timestamps, dtype=TIME).dt.truncate(f"{SLICE_SECONDS}s").unique(), is_per_slice=True)


def invalidate_minutes(db: Database, timestamps: Iterable[datetime]) -> None:
    """Invalidate the seals of each minute, hour and day that contains one of `timestamps`, in one insert."""
    _insert_bumps(db, pl.Series(timestamps, dtype=TIME).dt.truncate("1m").unique(), is_per_slice=False)


def invalidate_hours(db: Database, hours: Iterable[datetime]) -> None:
    """Invalidate the seals of `hours` and all their minutes, so that the views read them from raw rows again."""
    db.insert("hour_bumps", pl.DataFrame({"hour": pl.Series(hours, dtype=TIME)}).with_columns(bumps=1))


def has_written_events(db: Database) -> bool:
    """Return whether a write has ever finished, even if its events have expired."""
    return bool(db.query_value("SELECT count() FROM hour_bumps"))


def read_events(db: Database, where: str, params: Params = None) -> pl.DataFrame:
    """Return the highest version of each event, in `STORED_SCHEMA`. `where` may end in ORDER BY and LIMIT."""
    sql = f"SELECT {STORED_COLUMNS_SQL} FROM usage_raw FINAL WHERE {where}"
    return db.query_frame(sql, params).rename({"id": "event_id"}).cast(STORED_SCHEMA)


def _insert_bumps(db: Database, starts: Iterable[datetime], is_per_slice: bool) -> None:
    slice_indexes = defaultdict(set)
    for start in starts:
        slice_indexes[start.replace(minute=0, second=0)].add((60 * start.minute + start.second) // SLICE_SECONDS)
    key_lists: dict[str, list[list[int]]] = {"minuteMap": [], "skipMap": []}
    for written in slice_indexes.values():
        minutes = sorted({index // _SLICES_PER_MINUTE for index in written})
        slices = (minute * _SLICES_PER_MINUTE + offset for minute in minutes for offset in range(_SLICES_PER_MINUTE))
        key_lists["minuteMap"].append([*minutes, _PARTIAL_BUMP_KEY])
        key_lists["skipMap"].append([index for index in slices if index not in written] if is_per_slice else [])
    columns = {"hour": pl.Series(list(slice_indexes), dtype=TIME), "bumps": pl.Series([1] * len(slice_indexes))}
    for name, lists in key_lists.items():
        columns[f"{name}.key"] = pl.Series(lists, dtype=pl.List(pl.UInt16))
        columns[f"{name}.bumps"] = pl.Series([[1] * len(keys) for keys in lists], dtype=pl.List(pl.UInt64))
    db.insert("hour_bumps", pl.DataFrame(columns))


def _encode_as_dictionary(column: pl.Series) -> pl.Series:
    """Saves ClickHouse from hashing each row. Each column has a new dictionary: polars' global one never shrinks."""
    if column.dtype != pl.String or _HIGH_CARDINALITY_COLUMNS.fullmatch(column.name):
        return column
    return column.cast(pl.Categorical(pl.Categories.random()))


def _is_blank(column: pl.Series) -> bool:
    """ClickHouse fills an omitted column with defaults much faster than it parses a blank one."""
    if column.name == "event_revision":
        return not column.max()
    return column.null_count() == len(column) or (column.dtype == pl.String and not has_text(column))
