"""Reads the windows of a scan as Arrow tables, and processes several windows at the same time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl
import pyarrow as pa

from tokenbook_ledger.storage.database import Database, Params
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.scan import ScanProgress, ScanWindow, iter_progress
from tokenbook_ledger.storage.settings import PAGE_SETTINGS, is_setting_locked

_THREAD_COUNT = 2
"""Each thread of a scan holds one window in memory, and one query slot while it reads."""


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, at most `_THREAD_COUNT` items ahead. Closing it waits for the running items."""
    pool, pending = ThreadPoolExecutor(_THREAD_COUNT, "tokenbook-scan"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_windows[R](
    function: Callable[[ScanWindow], R], windows: Sequence[ScanWindow]
) -> Iterator[tuple[R, ScanProgress]]:
    """Like `map_in_threads`, with the progress after each window."""
    return zip(map_in_threads(function, windows), iter_progress(windows), strict=True)


def query_page(db: Database, sql: str, params: Params = None, **tuning: object) -> pa.Table:
    """`sql` must return a bounded number of rows. A LowCardinality column may be returned as a dictionary array.

    `tuning` has settings that change only the speed. Those that the user's profile locks are omitted.
    """
    tuning |= SINGLE_THREAD | {
        "output_format_arrow_low_cardinality_as_dictionary": 1,
        "output_format_arrow_compression_method": "none" if db.embedded else "lz4_frame",
    }
    with db.acquire_client() as client:
        settings = {name: value for name, value in tuning.items() if not is_setting_locked(client, name)}
    return pa.ipc.open_stream(db.query_arrow_stream(sql, params, PAGE_SETTINGS | settings)).read_all()


def convert_to_frame(table: pa.Table) -> pl.DataFrame:
    """A dictionary array becomes a string column. polars would add its values to a global dictionary."""
    return pl.DataFrame(map(_convert_to_series, table.column_names, table.columns, strict=True))


def _convert_to_series(name: str, column: pa.ChunkedArray) -> pl.Series:
    if not pa.types.is_dictionary(column.type):
        return pl.Series(name, column)
    array = column.combine_chunks()
    return pl.Series(name, array.dictionary).gather(pl.Series(array.indices))
