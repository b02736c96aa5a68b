"""Writes new prices to stored events. Python sends only keys and prices, and ClickHouse copies the rest."""

import base64
import io
from collections.abc import Iterable, Mapping

import polars as pl

from tokenbook_ledger.frames import PRICE_SCHEMA
from tokenbook_ledger.pricing.timeline import TimelineEntry
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.scan import ScanWindow, merge_windows

UPDATE_COLUMNS = frozendict(
    key_time="toUnixTimestamp64Micro(ts)",
    key_high="toUInt64(bitShiftRight(toUInt128(event_id), 64))",
    key_low="toUInt64(toUInt128(event_id))",
    # The bits above `pricing_revision`. A copy with other usage has another rank, and its writer prices it.
    key_rank="bitShiftRight(version, 39)",
)
"""The SQL expressions of the columns that `encode_price_updates` needs, besides those of a comparison."""

_PARAMETER_CHARS = 100_000
_MIN_INSERT_BYTES = 1_200_000
"""About 45,000 updates. Smaller windows share an insert, since each part adds work for the merges."""
_STRUCTURE = (
    "key_time Int64, key_high UInt64, key_low UInt64, key_rank UInt64,"
    " new_billed_cost_usd Nullable(Decimal(38, 12)), new_estimated_cost_usd Nullable(Decimal(38, 12)),"
    " new_rate_card LowCardinality(String), new_price_basis LowCardinality(String), new_pricing_revision UInt32"
)
# A parameter needs no staging table, and so no grant and no replication.
_UPDATES_SQL = (
    "SELECT * FROM format(ArrowStream, '{structure}', base64Decode(arrayStringConcat({{{name}:Array(String)}})))"
)
_COPY_SQL = """
INSERT INTO usage_raw SELECT stored.* EXCEPT version REPLACE ({replacements})
FROM (SELECT *, version FROM usage_raw FINAL WHERE {where}) AS stored
SEMI LEFT JOIN ({updates}) AS updates ON {join_condition}
"""
_COPY_SETTINGS = SINGLE_THREAD | {
    "max_insert_threads": 1,
    "join_algorithm": "hash",
    "enable_join_runtime_filters": 0,
    "min_insert_block_size_bytes": 64 * 2**20,
}


def encode_price_updates(priced: pl.DataFrame, entry: TimelineEntry) -> bytes:
    """Return an Arrow stream of the rows of `priced` that `entry` rewrites. It is empty if there are none."""
    is_rewritten = pl.col("pricing_revision") >= entry.revision
    prices = (
        pl.col(name).cast(pl.Categorical(pl.Categories.random()) if dtype == pl.String else dtype).alias(f"new_{name}")
        for name, dtype in PRICE_SCHEMA.items()
    )
    updates = priced.lazy().filter(is_rewritten).select(*UPDATE_COLUMNS, *prices).collect()
    if updates.is_empty():
        return b""
    buffer = io.BytesIO()
    updates.rechunk().write_ipc_stream(buffer, compression="lz4", compat_level=pl.CompatLevel.oldest())
    return buffer.getvalue()


def write_price_updates(db: Database, condition: str, updates: Iterable[tuple[ScanWindow, bytes]]) -> None:
    """Copy each row in `updates` that still matches the SQL `condition`. The caller must invalidate the minutes."""
    batch: dict[ScanWindow, bytes] = {}
    for window, stream in updates:
        if stream:
            batch[window] = stream
        if sum(map(len, batch.values())) >= _MIN_INSERT_BYTES:
            _copy_rows(db, condition, batch)
            batch = {}
    if batch:
        _copy_rows(db, condition, batch)


def _copy_rows(db: Database, condition: str, batch: Mapping[ScanWindow, bytes]) -> None:
    window = merge_windows(list(batch))
    streams = {
        f"updates_{index}": _split_text(base64.b64encode(data).decode()) for index, data in enumerate(batch.values())
    }
    sql = _COPY_SQL.format(
        replacements=", ".join(f"new_{name} AS {name}" for name in PRICE_SCHEMA),
        where=f"{window.where} AND {condition}",
        updates=" UNION ALL ".join(_UPDATES_SQL.format(structure=_STRUCTURE, name=name) for name in streams),
        join_condition=" AND ".join(f"{sql} = {name}" for name, sql in UPDATE_COLUMNS.items()),
    )
    db.insert_select(sql, window.params | streams, _COPY_SETTINGS)


def _split_text(text: str) -> list[str]:
    return [text[start : start + _PARAMETER_CHARS] for start in range(0, len(text), _PARAMETER_CHARS)]
