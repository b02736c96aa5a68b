"""Keeps the cells of unchanged minutes between rounds, so that a round scans only the minutes that were written.

Each query's buckets are split into segments. A segment's version is the sum of its minutes' write counters. As with a
seal, the counters are read before the cells, so the cells of a version include every write that it counts.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import polars as pl

from tokenbook_ledger.alerts.cell_sources import METRICS
from tokenbook_ledger.alerts.cells import CellQuery, slice_cells
from tokenbook_ledger.alerts.minute_counters import load_counter_sums
from tokenbook_ledger.alerts.slice_cache import Segment, SliceCache
from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS, SLICE_MS, round_down, round_up
from tokenbook_ledger.storage.database import Database

MAX_CACHED_CELLS = 1_000_000
_RECENT_MS = 10 * MINUTE_MS  # long calls are stored late, so each of these minutes is a segment of its own
_SEAL_DELAY_MS = 25_000  # from the end of a minute until its seal typically includes its late events
_MAX_ROLLUP_SPANS = 200  # each span adds a condition to the query


class CellCache:
    """Holds at most `MAX_CACHED_CELLS` between calls. Every call must pass the same queries, except for their times."""

    def __init__(self, slices: SliceCache) -> None:
        self._cells: list[dict[Segment, pl.DataFrame]] = []
        self._slices = slices

    def fetch_cells(self, db: Database, queries: Sequence[CellQuery], now_ms: int) -> list[pl.DataFrame]:
        """Return the cells of each query, in buckets that may be finer than its own.

        The queries must have a rollup, different `fields`, and the same last boundary.
        """
        queries = [replace(query, boundaries_ms=_split_buckets(query, now_ms)) for query in queries]
        segment_lists = _load_segments(db, queries)
        previous_cells = self._cells or [{} for _ in queries]
        # A minute that was written since the last call, or that has just ended, has no seal to read.
        unsealed_ms = _RECENT_MS if self._cells else _SEAL_DELAY_MS
        raw_start_ms = round_down(now_ms - unsealed_ms, MINUTE_MS)
        cells, raw_segment_lists = [], []
        for query, segments, previous in zip(queries, segment_lists, previous_cells, strict=True):
            missing = [segment for segment in segments if segment not in previous]
            raw_segments = [segment for segment in missing if _needs_raw_scan(segment, raw_start_ms)]
            fetched = _fetch_from_rollups(db, query, sorted(set(missing) - set(raw_segments)))
            cells.append({segment: previous[segment] for segment in segments if segment in previous} | fetched)
            raw_segment_lists.append(raw_segments)
        if any(raw_segment_lists):
            span_lists = [[segment.span for segment in segments] for segments in raw_segment_lists]
            scanned = self._slices.fetch_cells(db, queries, span_lists)
            for query_cells, segments, frames in zip(cells, raw_segment_lists, scanned, strict=True):
                query_cells |= {segment: frames[segment.span] for segment in segments}
            self._slices.evict_slices(now_ms - _RECENT_MS - MINUTE_MS)
        cell_count = sum(frame.height for query_cells in cells for frame in query_cells.values())
        self._cells = cells if cell_count <= MAX_CACHED_CELLS else []
        return [_join_segments(query, query_cells) for query, query_cells in zip(queries, cells, strict=True)]


def _split_buckets(query: CellQuery, now_ms: int) -> list[int]:
    """Return the boundaries of the segments. Most segments stay the same while the windows slide."""
    start_ms, end_ms = query.boundaries_ms[0], query.boundaries_ms[-1]
    recent_start_ms = round_down(now_ms - _RECENT_MS, MINUTE_MS)
    times_ms = {*query.boundaries_ms, *range(recent_start_ms, now_ms + MINUTE_MS, MINUTE_MS)}
    # A minute that is no longer recent extends the last of these segments, which is then read again.
    times_ms.update(range(round_down(recent_start_ms, HOUR_MS), recent_start_ms, _RECENT_MS))
    for unit_ms in (MINUTE_MS, HOUR_MS):
        times_ms |= {round_time(time_ms, unit_ms) for time_ms in times_ms for round_time in (round_down, round_up)}
    for time_ms in query.boundaries_ms[:-1]:  # a window starts in this minute, and moves through its slices
        times_ms.update(range(round_down(time_ms, MINUTE_MS), round_up(time_ms, MINUTE_MS), SLICE_MS))
    if METRICS in query.rollups:  # a minute has few cells, so keep those of each hour that a boundary moves through
        hours_ms = {round_down(time_ms, HOUR_MS) for time_ms in (*query.boundaries_ms, recent_start_ms)}
        times_ms.update(*(range(hour_ms, hour_ms + HOUR_MS, MINUTE_MS) for hour_ms in hours_ms))
    return sorted(time_ms for time_ms in times_ms if start_ms <= time_ms <= end_ms)


def _load_segments(db: Database, queries: Sequence[CellQuery]) -> list[list[Segment]]:
    """Return the segments of each query, without those that have never been written."""
    starts_ms = sorted({round_down(time_ms, MINUTE_MS) for query in queries for time_ms in query.boundaries_ms})
    end_ms = round_up(queries[0].boundaries_ms[-1], MINUTE_MS)
    versions = load_counter_sums(db, sorted({*starts_ms, end_ms}))
    running_sums = [0, *accumulate(versions.get(start_ms, 0) for start_ms in starts_ms)]

    def iter_segments(query: CellQuery) -> Iterator[Segment]:
        for start_ms, end_ms in pairwise(query.boundaries_ms):
            first_index = bisect_left(starts_ms, round_down(start_ms, MINUTE_MS))
            if version := running_sums[bisect_left(starts_ms, end_ms)] - running_sums[first_index]:
                yield Segment(start_ms, end_ms, version)

    return [list(iter_segments(query)) for query in queries]


def _needs_raw_scan(segment: Segment, raw_start_ms: int) -> bool:
    return segment.end_ms - segment.start_ms < MINUTE_MS or segment.start_ms >= raw_start_ms


def _fetch_from_rollups(db: Database, query: CellQuery, segments: Sequence[Segment]) -> dict[Segment, pl.DataFrame]:
    if not segments:
        return {}
    spans = [segment.span for segment in segments]
    if len(spans) > _MAX_ROLLUP_SPANS:
        spans = [span for span in pairwise(query.boundaries_ms) if spans[0] <= span <= spans[-1]]
    cells = query.fetch_spans(db, spans)
    return {segment: slice_cells(cells, *segment.span) for segment in segments}


def _join_segments(query: CellQuery, cells: Mapping[Segment, pl.DataFrame]) -> pl.DataFrame:
    frames = [cells[segment] for segment in sorted(cells)]
    return pl.concat(frames, rechunk=True) if frames else query.build_empty_cells()
