"""Loads the stored rows at given timestamps, with the rows that they supersede or that supersede them."""

from datetime import datetime, timedelta

import polars as pl

from tokenbook_ledger.frames import TIME
from tokenbook_ledger.ingestion.corrections.rows import restore_labels
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import STORED_COLUMNS_SQL, STORED_SCHEMA, invalidate_minutes
from tokenbook_ledger.storage.parameters import build_integer_set_sql, pack_integers

_LINK_SCHEMA = frozendict(
    superseded=pl.UInt8(),
    is_resend=pl.Boolean(),
    superseded_by_id=pl.String(),
    superseded_by_ts=TIME,
    match_rule=pl.String(),
)
_SCHEMA = pl.Schema({**STORED_SCHEMA, **_LINK_SCHEMA})
NEXT_MERGE_VERSION = (pl.col("merge_version").cast(pl.Int32) + 1).clip(0, 255).cast(pl.UInt8)
_MAX_LINK_DEPTH = 8
_MARGIN = timedelta(minutes=1)

_SELECT_SQL = f"SELECT {STORED_COLUMNS_SQL}, {', '.join(_LINK_SCHEMA)} FROM usage_raw"
_TIMES_SQL = build_integer_set_sql("times", "Int64")
_SUPERSEDED_FILTER_SQL = f"""PREWHERE superseded
WHERE toStartOfMinute(ts) IN {{nearby_minutes:Array(DateTime('UTC'))}}
    AND (toUnixTimestamp64Micro(ts) IN {_TIMES_SQL} OR toUnixTimestamp64Micro(superseded_by_ts) IN {_TIMES_SQL})"""
# FINAL omits superseded rows, so they are read separately. It also decides between two rows of equal version.
_ROWS_SQL = f"""
{_SELECT_SQL} FINAL
WHERE toStartOfMinute(ts) IN {{minutes:Array(DateTime('UTC'))}} AND toUnixTimestamp64Micro(ts) IN {_TIMES_SQL}
UNION ALL
({_SELECT_SQL} {_SUPERSEDED_FILTER_SQL} ORDER BY version DESC LIMIT 1 BY ts, event_id)
"""


def load_linked_rows(db: Database, timestamps: pl.Series, other_minutes: list[datetime]) -> pl.DataFrame:
    """Return the highest version of each row, with its labels as they were before any retag.

    Superseded rows are searched near `timestamps` and in `other_minutes`.
    """
    frames, loaded = [], timestamps.clear()
    for _ in range(_MAX_LINK_DEPTH):
        rows = db.query_frame(_ROWS_SQL, _build_params(timestamps, other_minutes))
        frames.append(rows := restore_labels(rows.rename({"id": "event_id"}).cast(_SCHEMA)))
        loaded = pl.concat([loaded, timestamps])
        linked = rows.filter(pl.col("superseded_by_id") != "")
        timestamps = pl.concat([linked["ts"], linked["superseded_by_ts"]]).unique()
        if (timestamps := timestamps.filter(~timestamps.is_in(loaded.implode()))).is_empty():
            break
    # A visible row outranks a superseded copy with less complete usage.
    return pl.concat(frames).sort("superseded").unique(["ts", "event_id"], keep="first", maintain_order=True)


def count_superseded_rows(db: Database, timestamps: pl.Series, other_minutes: list[datetime]) -> int:
    """Count the superseded rows that are at `timestamps`, or whose link leads there."""
    sql = f"SELECT uniqExact(ts, event_id) FROM usage_raw {_SUPERSEDED_FILTER_SQL}"
    return int(db.query_value(sql, _build_params(timestamps, other_minutes)))


def invalidate_rewritten_hours(db: Database, rows: pl.DataFrame) -> pl.Series:
    """An earlier attempt may have failed between its insert and its invalidation. Return the rewritten rows' `ts`."""
    timestamps = rows.filter(pl.col("merge_version") > 0)["ts"]
    invalidate_minutes(db, timestamps)
    return timestamps


def _build_params(timestamps: pl.Series, other_minutes: list[datetime]) -> dict[str, object]:
    minutes = timestamps.dt.truncate("1m").unique().to_list()
    nearby_minutes = {minute + offset * _MARGIN for minute in minutes for offset in (-1, 0, 1)}.union(other_minutes)
    times = pack_integers(timestamps.to_physical())
    return {"minutes": minutes, "nearby_minutes": sorted(nearby_minutes), "times": times}
