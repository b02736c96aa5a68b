"""Sums the raw events of recent minutes, and scans only the slices that were written since the previous round.

A write changes the version of a whole minute, but its calls are mostly in a few slices of that minute.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.alerts.cell_sources import EVENTS, Span, merge_spans
from tokenbook_ledger.alerts.cells import CellQuery, build_bucket_sql, slice_cells
from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS, SLICE_MS, round_down, round_up
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import QUERY_LIMITS, SINGLE_THREAD

type _Fields = tuple[str, ...]
type _Slices = dict[Span, tuple[int, pl.DataFrame]]
"""The version and the cells of each slice."""

MAX_SLICE_CELLS = 500_000
_MAX_SINGLE_THREAD_MS = 3 * MINUTE_MS  # for a short scan, more threads cost more than they save
_COUNTERS_SQL = (
    "SELECT toInt64(slice) * 1000 AS start_ms, counter FROM slice_counters WHERE hour IN {hours:Array(UInt32)}"
)


class Segment(NamedTuple):
    start_ms: int
    end_ms: int
    version: int

    @property
    def span(self) -> Span:
        return self.start_ms, self.end_ms


class SliceCache:
    """Thread-safe. Queries on the same fields share slices, so a budget reuses the scan of a rule on tenants."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # not held during a query
        self._columns: defaultdict[_Fields, set[str]] = defaultdict(set)
        self._slices: defaultdict[_Fields, _Slices] = defaultdict(dict)

    def fetch_cells(
        self, db: Database, queries: Sequence[CellQuery], span_lists: Sequence[Sequence[Span]]
    ) -> list[dict[Span, pl.DataFrame]]:
        """Return the cells of each query's spans. A span is one bucket. The queries must have different `fields`."""
        with self._lock:
            wide_queries = [self._add_shared_columns(query) for query in queries]
            slice_maps = [self._slices[tuple(query.fields)].copy() for query in queries]
        versions = _load_versions(db, [span for spans in span_lists for span in spans])
        part_maps = [{span: list(_iter_written_slices(span, versions)) for span in spans} for spans in span_lists]
        stale_lists = [
            [part for parts in parts_by_span.values() for part in parts if _is_stale(part, slices)]
            for parts_by_span, slices in zip(part_maps, slice_maps, strict=True)
        ]
        if stale_spans := [part.span for parts in stale_lists for part in parts]:
            scanned = _scan_events(db, wide_queries, stale_spans)
            for query, slices, parts, cells in zip(wide_queries, slice_maps, stale_lists, scanned, strict=True):
                new_slices = {part.span: (part.version, slice_cells(cells, *part.span)) for part in parts}
                slices |= new_slices
                self._store_slices(query, new_slices)
        return [
            {span: _merge_cells(query, span, [slices[part.span][1] for part in parts]) for span, parts in spans.items()}
            for query, spans, slices in zip(queries, part_maps, slice_maps, strict=True)
        ]

    def evict_slices(self, before_ms: int) -> None:
        """Also evict the slices that a window's boundary cut, and all slices if they exceed `MAX_SLICE_CELLS`."""
        with self._lock:
            for slices in self._slices.values():
                for start_ms, end_ms in list(slices):
                    if start_ms < before_ms or end_ms - start_ms < SLICE_MS:
                        del slices[start_ms, end_ms]
            cell_count = sum(cells.height for slices in self._slices.values() for _, cells in slices.values())
            if cell_count > MAX_SLICE_CELLS:
                self._slices.clear()

    def _store_slices(self, query: CellQuery, slices: _Slices) -> None:
        """Another thread may have added a column during the scan. A slice with an older version is scanned again."""
        with self._lock:
            if self._columns[tuple(query.fields)] == query.columns:
                self._slices[tuple(query.fields)] |= slices

    def _add_shared_columns(self, query: CellQuery) -> CellQuery:
        fields = tuple(query.fields)
        if not self._columns[fields].issuperset(query.columns):
            self._columns[fields].update(query.columns)
            self._slices[fields].clear()
        return replace(query, columns=frozenset(self._columns[fields]))


def _load_versions(db: Database, spans: Sequence[Span]) -> dict[int, int]:
    """Return the write counter of each slice, by its start. A span is within one hour."""
    hours = sorted({round_down(start_ms, HOUR_MS) // 1000 for start_ms, _ in spans})
    return dict(db.query_frame(_COUNTERS_SQL, {"hours": hours}, SINGLE_THREAD).iter_rows())


def _iter_written_slices(span: Span, versions: Mapping[int, int]) -> Iterator[Segment]:
    times_ms = sorted({*span, *range(round_up(span[0], SLICE_MS), span[1], SLICE_MS)})
    for start_ms, end_ms in pairwise(times_ms):
        if version := versions.get(round_down(start_ms, SLICE_MS)):
            yield Segment(start_ms, end_ms, version)


def _is_stale(part: Segment, slices: _Slices) -> bool:
    return part.span not in slices or slices[part.span][0] != part.version


def _merge_cells(query: CellQuery, span: Span, frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    empty_cells = query.build_empty_cells()
    cells = pl.concat(frames)[empty_cells.columns] if frames else empty_cells
    if len(frames) < 2:
        return cells
    sums = cells.rechunk().group_by(query.fields).agg(pl.sum(*query.columns)) if query.fields else cells.sum()
    return sums.with_columns(bucket_ms=pl.lit(span[0], pl.Int64))[empty_cells.columns]


def _scan_events(db: Database, queries: Sequence[CellQuery], spans: Sequence[Span]) -> list[pl.DataFrame]:
    """Return the cells of each query in `spans`, from one scan of the raw events."""
    fields = sorted({name for query in queries for name in query.fields})
    sums = EVENTS.build_sums_sql({name for query in queries for name in query.columns})
    bucket_sql = build_bucket_sql(EVENTS, sorted({time_ms for span in spans for time_ms in span}))
    grouping_sets = ", ".join(f"({', '.join(['bucket_ms', *query.fields])})" for query in queries)
    scanned_ms = sum(end_ms - start_ms for start_ms, end_ms in merge_spans(spans))
    rows = db.query_frame(
        f"SELECT {bucket_sql} AS bucket_ms, grouping({', '.join(['bucket_ms', *fields])}) AS omitted_fields,"
        f" {', '.join([*fields, *sums])} FROM {EVENTS.view} AS m WHERE {EVENTS.build_time_condition(spans)}"
        f" GROUP BY GROUPING SETS ({grouping_sets})",
        None,
        QUERY_LIMITS | (SINGLE_THREAD if scanned_ms <= _MAX_SINGLE_THREAD_MS else {}),
    )
    bits = {name: 1 << index for index, name in enumerate(reversed(fields))}
    masks = [sum(bit for name, bit in bits.items() if name not in query.fields) for query in queries]
    return [query.convert_rows(rows.filter(omitted_fields=mask)) for query, mask in zip(queries, masks, strict=True)]
