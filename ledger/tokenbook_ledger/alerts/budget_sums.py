"""Supplies the sums of budget rounds from cached cells, so that a round does not read the hour's minutes again."""

from collections.abc import Iterator
from datetime import datetime

import polars as pl

from tokenbook_ledger.alerts.cell_cache import CellCache
from tokenbook_ledger.alerts.cell_sources import SCOPE_DAYS, SCOPE_HOURS, SCOPE_MINUTES
from tokenbook_ledger.alerts.cells import CellQuery, to_epoch_ms
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.budgets.sums import SUM_SCHEMA, SumQuery
from tokenbook_ledger.storage.database import Database

MAX_CACHED_SCOPES = 40_000  # a scope has a cell in each of about 25 segments, within `MAX_CACHED_CELLS`
_SOURCES = (SCOPE_DAYS, SCOPE_HOURS, SCOPE_MINUTES)


class BudgetSumCache:
    """Cells are not sharded, so a set of keys is cached only after a round has shown that it has few scopes."""

    def __init__(self, slices: SliceCache) -> None:
        self._slices = slices
        self._caches: dict[tuple[str, ...], CellCache] = {}

    def iter_frames(self, db: Database, query: SumQuery, now: datetime) -> Iterator[pl.DataFrame]:
        """Yield the same rows as `query.iter_frames`. `query` must have no filter."""
        keys, row_count = tuple(query.keys), 0
        cache = self._caches.pop(keys, None)
        for frame in [_fetch_sums(db, cache, query, now)] if cache else query.iter_frames(db):
            row_count += frame.height
            yield frame
        if row_count <= MAX_CACHED_SCOPES and SCOPE_DAYS.fields.issuperset(keys):
            self._caches[keys] = cache or CellCache(self._slices)


def _fetch_sums(db: Database, cache: CellCache, query: SumQuery, now: datetime) -> pl.DataFrame:
    starts_ms = [to_epoch_ms(start) for start in query.starts]
    cell_query = CellQuery(query.keys, SUM_SCHEMA, [*starts_ms, to_epoch_ms(query.end)], sources=_SOURCES)
    (cells,) = cache.fetch_cells(db, [cell_query], to_epoch_ms(now))
    start_index = pl.lit(pl.Series(starts_ms)).search_sorted(pl.col("bucket_ms"), side="right") - 1
    sums = cells.group_by(*query.keys, start_index=start_index).agg(pl.col(list(SUM_SCHEMA)).sum())
    return query.convert_rows(sums.filter(pl.lit(True), *(pl.col(key) != "" for key in query.keys)))
