"""Finds the few runs that may exceed a threshold, without summing each of the millions of runs in a window.

Give each of the window's minutes an equal allowance, so that the allowances total less than the threshold. A run can
exceed the threshold only if its excess, the sum of its amounts above the allowance, makes up the remainder. Only the
rows with an excess are read, and those of a minute are cached under its write counter.
"""

from collections.abc import Mapping, Sequence
from decimal import ROUND_DOWN, Decimal
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.alerts.cell_sources import RUN_MINUTES, Span, build_query_settings
from tokenbook_ledger.alerts.minute_counters import load_counter_sums
from tokenbook_ledger.alerts.windows import MINUTE_MS, round_down, round_up
from tokenbook_ledger.storage.database import Database

MAX_CACHED_ROWS = 500_000
# The part of a threshold that the allowances take. A larger part reads fewer rows, and admits more candidates. Any
# value below 1 gives the same alerts. Costs have a long tail, whereas most runs have a few calls.
_ALLOWANCE_SHARES = frozendict(billed_cost_usd=Decimal("0.5"), calls=Decimal("0.95"))
_FLOAT_TOLERANCE = 1e-9  # relative; an excess is a float, and its rounding must not hide a run
_MAX_STALE_MINUTES = 200  # each of them may add a condition to the query


class _Limit(NamedTuple):
    column: str
    allowance: Decimal
    remainder: Decimal

    @property
    def allowance_sql(self) -> str:
        return f"toDecimal128('{self.allowance:f}', 12)" if self.column.endswith("_usd") else f"{self.allowance:f}"

    @property
    def excess_sql(self) -> str:
        return f"greatest(toFloat64({self.column} - {self.allowance_sql}), 0)"

    @property
    def max_excess(self) -> float:
        return float(self.remainder) * (1 - _FLOAT_TOLERANCE)


def find_candidate_runs(db: Database, thresholds: Mapping[str, Decimal], start_ms: int, end_ms: int) -> list[str]:
    """Return a superset of the trace ids whose sum of a column over the span exceeds its entry of `thresholds`."""
    span = round_down(start_ms, MINUTE_MS), round_up(end_ms, MINUTE_MS)
    limits = _compute_limits(thresholds, span)
    having = " OR ".join(f"sum({limit.excess_sql}) > {limit.max_excess}" for limit in limits)
    sql = f"SELECT trace_id {_build_rows_sql(limits, [span])} GROUP BY trace_id HAVING {having}"
    return db.query_frame(sql, None, build_query_settings(end_ms - start_ms))["trace_id"].to_list()


class RunCandidateCache:
    """With low thresholds, most rows have an excess. Past `MAX_CACHED_ROWS`, the cache stops for good."""

    def __init__(self) -> None:
        self._limits: list[_Limit] = []
        self._minutes: dict[int, tuple[int, pl.DataFrame]] = {}
        """The write counter and the rows of each minute, by its start."""
        self._candidate_hashes = pl.Series(dtype=pl.UInt64)
        self._is_over_limit = False

    def find_runs(self, db: Database, thresholds: Mapping[str, Decimal], start_ms: int, end_ms: int) -> list[str]:
        """Return the same runs as `find_candidate_runs`."""
        span = round_down(start_ms, MINUTE_MS), round_up(end_ms, MINUTE_MS)
        limits = _compute_limits(thresholds, span)
        new_rows = [] if self._is_over_limit else self._refresh_minutes(db, limits, span)
        if self._is_over_limit:
            return find_candidate_runs(db, thresholds, start_ms, end_ms)
        if not self._minutes:
            return []
        # Only a new row can raise an excess. A collision of hashes only adds a candidate.
        hashes = pl.concat([self._candidate_hashes, *(rows["run_hash"] for rows in new_rows)])
        rows = pl.concat(rows for _, rows in self._minutes.values()).filter(pl.col("run_hash").is_in(hashes.implode()))
        rows = rows.filter(
            pl.any_horizontal(pl.sum(limit.column).over("run_hash") > limit.max_excess for limit in limits)
        )
        self._candidate_hashes = rows["run_hash"].unique()
        return rows["trace_id"].unique().to_list()

    def _refresh_minutes(self, db: Database, limits: list[_Limit], span: Span) -> list[pl.DataFrame]:
        """Return the rows that were read again."""
        counters = load_counter_sums(db, range(span[0], span[1] + 1, MINUTE_MS))
        cached = self._minutes if limits == self._limits else {}
        minutes = {start_ms: entry for start_ms, entry in cached.items() if counters.get(start_ms) == entry[0]}
        if stale := sorted(counters.keys() - minutes.keys()):
            spans = [(start_ms, start_ms + MINUTE_MS) for start_ms in stale]
            free_row_count = MAX_CACHED_ROWS - sum(rows.height for _, rows in minutes.values())
            rows = _query_rows(db, limits, spans if len(spans) <= _MAX_STALE_MINUTES else [span], free_row_count + 1)
            if rows.height > free_row_count:
                self._is_over_limit, self._minutes = True, {}
                return []
            parts = rows.partition_by("start_ms", as_dict=True)
            minutes |= {start_ms: (counters[start_ms], parts.get((start_ms,), rows.clear())) for start_ms in stale}
        self._limits, self._minutes = limits, minutes
        return [minutes[start_ms][1] for start_ms in stale]


def _compute_limits(thresholds: Mapping[str, Decimal], span: Span) -> list[_Limit]:
    minute_count, limits = (span[1] - span[0]) // MINUTE_MS, []
    for name, threshold in thresholds.items():
        precision = Decimal("1e-9" if name.endswith("_usd") else 1)
        allowance = (threshold * _ALLOWANCE_SHARES[name] / minute_count).quantize(precision, ROUND_DOWN)
        limits.append(_Limit(name, allowance, threshold - allowance * minute_count))
    return limits


def _build_rows_sql(limits: Sequence[_Limit], spans: Sequence[Span]) -> str:
    has_excess = " OR ".join(f"{limit.column} > {limit.allowance_sql}" for limit in limits)
    return f"FROM run_minute_bounds WHERE {RUN_MINUTES.build_time_condition(spans)} AND ({has_excess})"


def _query_rows(db: Database, limits: Sequence[_Limit], spans: Sequence[Span], max_row_count: int) -> pl.DataFrame:
    excesses = ", ".join(f"{limit.excess_sql} AS excess_{limit.column}" for limit in limits)
    rows = db.query_frame(
        f"SELECT {RUN_MINUTES.time_sql} AS start_ms, trace_id, cityHash64(trace_id) AS run_hash, {excesses}"
        f" {_build_rows_sql(limits, spans)} LIMIT {max_row_count}",
        None,
        build_query_settings(spans[-1][1] - spans[0][0]),
    )
    return rows.rename(lambda name: name.removeprefix("excess_"))
