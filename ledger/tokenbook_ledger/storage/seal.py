"""Stores the rollups of minutes, hours and days, so that the public views need not compute them on each read.

Sealing never changes a query's result: it may be skipped, interrupted, or run by two workers concurrently.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import batched

from clickhouse_connect.driver.binding import format_str

from tokenbook_ledger.periods import MIN_TIMESTAMP
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.rollups import Grain, Rollup

MIN_IDLE_SECONDS = 30
PERIODS_PER_PASS = 1000
_EVENTS_PER_INSERT = 1_000_000
_MAX_UNLIMITED_EVENTS = 50_000  # their seal fits in one block of a server with 1 GB
_MEMORY_BYTES_PER_EVENT = 1000  # five times the measured peak
_STARTS_PARAM = "{starts:Array(DateTime('UTC'))}"
_COLUMNS_SQL = (
    "SELECT table, name, type FROM system.columns WHERE database = currentDatabase()"
    " AND table IN {tables:Array(String)} AND default_kind != 'MATERIALIZED' AND position > 2 ORDER BY position"
)
# One block is one atomic part, so readers see all of a seal or none of it.
_SINGLE_BLOCK_SETTINGS = frozendict(
    max_insert_threads=1,
    max_insert_block_size=10**12,
    min_insert_block_size_rows=10**12,
    min_insert_block_size_bytes=10**15,
)


def find_cold_periods(
    db: Database,
    rollup: Rollup,
    min_idle_seconds: int = MIN_IDLE_SECONDS,
    start: datetime = MIN_TIMESTAMP,
    excluded: Sequence[datetime] = (),
) -> dict[datetime, int]:
    """Return the counter of each past period from `start` without a valid seal or a write in `min_idle_seconds`."""
    grain = rollup.grain
    rows = db.query_rows(
        f"SELECT {grain}, counter FROM {rollup.counters_view}"
        f" WHERE {grain} NOT IN (SELECT {grain} FROM {rollup.name}_seals) AND {grain} NOT IN {_STARTS_PARAM}"
        f" AND {grain} >= {{start:DateTime('UTC')}} AND {grain} < dateTrunc('{grain}', now())"
        f" AND last_bump <= now() - {{idle_seconds:UInt32}} ORDER BY {grain} LIMIT {PERIODS_PER_PASS}",
        {"idle_seconds": min_idle_seconds, "start": start, "starts": list(excluded)},
    )
    return {row[grain]: row["counter"] for row in rows}


def seal_periods(db: Database, counters: Mapping[datetime, int], rollups: Sequence[Rollup]) -> None:
    """`counters` must be read before this call: a seal may include writes beyond its counter, but may omit none."""
    for _ in iter_sealed_batches(db, counters, rollups):
        pass


def iter_sealed_batches(
    db: Database, counters: Mapping[datetime, int], rollups: Sequence[Rollup]
) -> Iterator[list[datetime]]:
    """Seal `rollups`, which have one grain, in batches of bounded size. Yield the periods of each stored batch."""
    if not counters or not rollups:
        return
    statements = _build_seal_statements(db, rollups)
    for starts, event_count in _iter_period_batches(db, list(counters), rollups[0].grain, is_for_seals=True):
        params = {"starts": starts, "seals": [counters[start] << 32 | secrets.randbits(32) for start in starts]}
        # For few events, merging the groups of several threads costs more time than the threads save.
        limits: dict[str, int] = dict(SINGLE_THREAD) if event_count <= _EVENTS_PER_INSERT else {}
        if event_count > _MAX_UNLIMITED_EVENTS:
            limits["max_memory_usage"] = _load_memory_limit(db)
        for statement in statements:
            db.insert_select(statement, params, {**_SINGLE_BLOCK_SETTINGS, **limits})
        yield starts


def iter_hour_batches(db: Database, hours: list[datetime]) -> Iterator[list[datetime]]:
    """Small hours share a batch, which saves query planning time. A large hour has its own, which bounds memory."""
    return (batch for batch, _ in _iter_period_batches(db, hours, "hour", is_for_seals=False))


def _load_memory_limit(db: Database) -> int:
    """Return a `max_memory_usage` under which a seal fails before ClickHouse would split it, or 0 for no limit.

    Whatever the settings, ClickHouse starts a new block at 0.9 / 8 of the server's memory limit.
    """
    return db.load_server_memory_bytes() // 10


def _build_seal_statements(db: Database, rollups: Sequence[Rollup]) -> list[str]:
    """Each statement inserts the rows of the periods in `starts`, and a header row for each period."""
    columns = db.query_rows(_COLUMNS_SQL, {"tables": [rollup.table for rollup in rollups]})
    statements = []
    for rollup in rollups:
        times = {"hour": "toStartOfHour(start)", rollup.grain: "start"}
        header = ", ".join(
            times.get(column["name"], f"defaultValueOfTypeName({format_str(column['type'])})")
            for column in columns
            if column["table"] == rollup.table
        )
        statements.append(
            f"INSERT INTO {rollup.table} SELECT true, {_build_seal_sql(rollup.grain)}, *"
            f" FROM {rollup.source_view or rollup.live_view} WHERE {rollup.grain} IN {_STARTS_PARAM}"
            f" UNION ALL SELECT false, {_build_seal_sql('start')}, {header}"
            f" FROM (SELECT arrayJoin({_STARTS_PARAM}) AS start)"
        )
    return statements


def _build_seal_sql(time_column: str) -> str:
    return f"{{seals:Array(UInt64)}}[indexOf({_STARTS_PARAM}, {time_column})]"


def _iter_period_batches(
    db: Database, starts: list[datetime], grain: Grain, *, is_for_seals: bool
) -> Iterator[tuple[list[datetime], int]]:
    """Yield `(starts, event_count)` within one partition: a partly written insert would duplicate rows on retry."""
    for chunk in batched(starts, PERIODS_PER_PASS, strict=False):
        rows = db.query_rows(
            f"SELECT toStartOf{grain.title()}(ts) AS start, count() AS event_count FROM usage_raw"
            f" WHERE start IN {_STARTS_PARAM} GROUP BY start",
            {"starts": list(chunk)},
        )
        event_counts = {row["start"]: row["event_count"] for row in rows}
        is_limited = is_for_seals and sum(event_counts.values()) > _MAX_UNLIMITED_EVENTS
        memory_limit = _load_memory_limit(db) if is_limited else 0
        max_event_count = min(memory_limit // _MEMORY_BYTES_PER_EVENT or _EVENTS_PER_INSERT, _EVENTS_PER_INSERT)
        batch: list[datetime] = []
        event_count = 0
        for start in chunk:
            is_full = event_count + event_counts.get(start, 0) > max_event_count
            if batch and (is_full or (start.year, start.month) != (batch[0].year, batch[0].month)):
                yield batch, event_count
                batch, event_count = [], 0
            batch.append(start)
            event_count += event_counts.get(start, 0)
        yield batch, event_count
