"""Queries cells: sums of events by fields and time bucket. Rules on the same fields share one query."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import polars as pl

from tokenbook_ledger.alerts.cell_sources import (
    HOURS,
    MAX_SHORT_SPAN_MS,
    METRICS,
    MINUTES,
    RUN_MINUTES,
    SCOPE_MINUTES,
    CellSource,
    Span,
    assign_spans,
    build_query_settings,
    split_into_spans,
)
from tokenbook_ledger.alerts.run_candidates import RunCandidateCache, find_candidate_runs
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import QUERY_LIMITS, get_sum_dtype
from tokenbook_ledger.storage.metric_labels import OVERFLOW_LABEL
from tokenbook_schemas.rules import TAG_PREFIX

type FieldFilters = Mapping[str, Collection[str]]

_MAX_PUSHDOWN_BYTES = 20_000  # query parameters are sent in the URL


def to_epoch_ms(timestamp: datetime) -> int:
    return int(timestamp.timestamp() * 1000)


def from_epoch_ms(epoch_ms: int) -> datetime:
    return datetime.fromtimestamp(epoch_ms / 1000, UTC)


def to_ms(duration: timedelta | None) -> int:
    return int(duration.total_seconds()) * 1000 if duration else 0


@dataclass(frozen=True)
class CellQuery:
    fields: Sequence[str]
    columns: Collection[str]
    boundaries_ms: Sequence[int]
    """Ascending, from the start of the first bucket to the end of the last. Only a `range` may be long."""
    pushdown_filters: FieldFilters = field(default_factory=dict)
    """The query may omit rows with other values. The caller must still apply `filter_cells`."""
    latency_column: str | None = None
    """A column of milliseconds to also group by, as `rounded_ms`, truncated to three significant digits."""
    run_thresholds: Mapping[str, Decimal] = field(default_factory=dict)
    """If set, select only the runs whose sum of one of these columns, over all buckets, exceeds its threshold."""
    sources: Sequence[CellSource] = ()
    """If set, the rollups to read, in the order of preference."""

    @property
    def rollups(self) -> list[CellSource]:
        """The rollups that have the query's fields and columns, in the order of preference."""
        if self.latency_column or self.sources:
            return list(self.sources)
        hours = [HOURS] if self._span_ms > MAX_SHORT_SPAN_MS else []
        candidates = [RUN_MINUTES] if self.run_thresholds else [METRICS, *hours, SCOPE_MINUTES, MINUTES]
        fields = {*self.fields, *self.pushdown_filters}
        return [rollup for rollup in candidates if rollup.can_supply(fields, self.columns)]

    @property
    def _span_ms(self) -> int:
        return self.boundaries_ms[-1] - self.boundaries_ms[0]

    def fetch_cells(self, db: Database, run_cache: RunCandidateCache | None = None) -> pl.DataFrame:
        """Return the cells in the order of `bucket_ms`, which is the start of each cell's bucket."""
        spans = split_into_spans(self.boundaries_ms)
        return self._fetch_runs(db, spans, run_cache) if self.run_thresholds else self.fetch_spans(db, spans)

    def fetch_spans(self, db: Database, spans: Sequence[Span]) -> pl.DataFrame:
        """Return only the cells of the buckets in `spans`."""
        cells = self._query_cells(db, spans, self.rollups)
        # `usage_metrics` merges the values past its limit into one label, which may hide a group or a filter's value.
        if METRICS in self.rollups and any(OVERFLOW_LABEL in cells[name] for name in self.fields):
            return self._query_cells(db, spans, [rollup for rollup in self.rollups if rollup is not METRICS])
        return cells

    def build_empty_cells(self) -> pl.DataFrame:
        keys = {"bucket_ms": pl.Int64()} | dict.fromkeys(self.fields, pl.String())
        latency = {"rounded_ms": pl.Int64()} if self.latency_column else {}
        return pl.DataFrame(schema=keys | latency | {name: get_sum_dtype(name) for name in sorted(self.columns)})

    def _fetch_runs(self, db: Database, spans: Sequence[Span], cache: RunCandidateCache | None) -> pl.DataFrame:
        find_runs = cache.find_runs if cache else find_candidate_runs
        trace_ids = find_runs(db, self.run_thresholds, self.boundaries_ms[0], self.boundaries_ms[-1])
        if not trace_ids:
            return self.build_empty_cells()
        cells = self._query_cells(db, spans, self.rollups, {"trace_id": trace_ids})
        breaches = (pl.col(name).sum().over("trace_id") > threshold for name, threshold in self.run_thresholds.items())
        return cells.filter(pl.any_horizontal(breaches))

    def _query_cells(
        self, db: Database, spans: Sequence[Span], rollups: Sequence[CellSource], filters: FieldFilters = frozendict()
    ) -> pl.DataFrame:
        params: dict[str, Any] = {}
        keys = {f"k{index}": _build_field_sql(name, params) for index, name in enumerate(self.fields)}
        conditions = _build_filter_conditions(filters, params)
        pushdown = self.pushdown_filters
        if sum(len(value.encode()) + 4 for values in pushdown.values() for value in values) < _MAX_PUSHDOWN_BYTES:
            overflow = [OVERFLOW_LABEL] if METRICS in rollups else []
            conditions += _build_filter_conditions({name: [*pushdown[name], *overflow] for name in pushdown}, params)
        if self.latency_column:
            latency = f"toUInt64(assumeNotNull({self.latency_column}))"
            unit = f"intExp10(greatest(toInt8(length(toString({latency}))) - 3, 0))"
            keys["rounded_ms"] = f"toInt64(intDiv({latency}, {unit}) * {unit})"
            conditions.append(f"{self.latency_column} IS NOT NULL AND m.calls")
        key_list = [f"{sql} AS {key}" for key, sql in keys.items()]
        selects = [
            f"SELECT {build_bucket_sql(source, self.boundaries_ms)} AS bucket_ms,"
            f" {', '.join([*key_list, *source.build_sums_sql(self.columns)])} FROM {source.view} AS m"
            f" WHERE {' AND '.join([source.build_time_condition(source_spans), *conditions])}"
            f" GROUP BY {', '.join(['bucket_ms', *keys])}"
            for source, source_spans in assign_spans(spans, self.boundaries_ms, rollups).items()
        ]
        settings = build_query_settings(self._span_ms) if rollups else QUERY_LIMITS
        rows = db.query_frame(" UNION ALL ".join(selects), params, settings)
        return self.convert_rows(rows.rename({f"k{index}": name for index, name in enumerate(self.fields)}))

    def convert_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the cells of a query result that has `bucket_ms`, the fields, and the sums of `build_sums_sql`."""
        return rows.select(
            pl.col(f"sum_{name}" if name in self.columns else name).cast(dtype).alias(name)
            for name, dtype in self.build_empty_cells().schema.items()
        ).sort("bucket_ms")


def build_bucket_sql(source: CellSource, boundaries_ms: Sequence[int]) -> str:
    if isinstance(boundaries_ms, range):
        start, step = boundaries_ms.start, boundaries_ms.step
        return f"{start} + intDiv({source.time_sql} - {start}, {step}) * {step}"
    return f"roundDown({source.time_sql}, CAST({list(boundaries_ms)} AS Array(Int64)))"


def _build_filter_conditions(filters: FieldFilters, params: dict[str, Any]) -> list[str]:
    conditions = []
    for name, values in filters.items():
        params[key := f"filter{len(params)}"] = sorted(values)
        conditions.append(f"{_build_field_sql(name, params)} IN {{{key}:Array(String)}}")
    return conditions


def _build_field_sql(name: str, params: dict[str, Any]) -> str:
    """`name` is safe in SQL because `Rule` validated it. A tag's key is added to `params`."""
    if not name.startswith(TAG_PREFIX):
        return name
    params[key := f"tag{len(params)}"] = name.removeprefix(TAG_PREFIX)
    return f"tags[{{{key}:String}}]"


def slice_cells(cells: pl.DataFrame, start_ms: int, end_ms: int) -> pl.DataFrame:
    start_index, end_index = cells["bucket_ms"].search_sorted(pl.Series([start_ms, end_ms]), side="left")
    return cells.slice(start_index, end_index - start_index)


def filter_cells(cells: pl.DataFrame, where: FieldFilters, unless: FieldFilters) -> pl.DataFrame:
    """Return the rows that match every field of `where` and no field of `unless`."""
    predicates = [pl.col(name).is_in(list(values)) for name, values in where.items()]
    predicates += [~pl.col(name).is_in(list(values)) for name, values in unless.items()]
    return cells.filter(predicates) if predicates and not cells.is_empty() else cells


def merge_filters(filters: Sequence[FieldFilters]) -> dict[str, set[str]]:
    """Return the union of the values of each field that all `filters` have."""
    shared_fields = set(filters[0]).intersection(*filters)
    return {name: {value for where in filters for value in where[name]} for name in shared_fields}
