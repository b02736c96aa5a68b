"""The views that cells are summed from, and the time spans that each view supplies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS, round_down, round_up
from tokenbook_ledger.budgets.sums import SUM_SCHEMA
from tokenbook_ledger.storage.measures import HOURLY_FIELDS, MEASURES, QUERY_LIMITS, SINGLE_THREAD
from tokenbook_schemas.segments import SEGMENTS

type Span = tuple[int, int]
"""A half-open range of epoch milliseconds."""

MAX_SHORT_SPAN_MS = 3 * HOUR_MS
_MAX_SINGLE_THREAD_SPAN_MS = 48 * HOUR_MS
_SEGMENT_SQL = frozendict({f"estimated_{name}_tokens": f"ifNull(m.estimated_{name}_tokens, 0)" for name in SEGMENTS})
_ROLLUP_SQL = frozendict(
    {name: f"m.{name}" for name in MEASURES},
    billed_tokens="m.billed_input_tokens + m.billed_output_tokens",
    uncached_input_tokens="m.billed_input_tokens - m.billed_cache_read_tokens",
    estimated_total_cost_usd="m.billed_cost_usd + m.estimated_cost_usd",
)
_STATUS_SQL = frozendict(
    cancelled_cost_usd="if(status = 'cancelled', m.billed_cost_usd, 0)",
    estimated_cancelled_cost_usd="if(status = 'cancelled', m.billed_cost_usd + m.estimated_cost_usd, 0)",
)
COLUMN_SQL: Mapping[str, str] = frozendict(
    _ROLLUP_SQL | _STATUS_SQL | _SEGMENT_SQL,
    unestimated_calls="m.missing_usage_calls AND m.estimated_cost_usd = 0",
    sampled_tokens=" + ".join(_SEGMENT_SQL.values()),
    sampled_calls=f"m.calls AND {' + '.join(_SEGMENT_SQL.values())} > 0",
    latency_ms_sum="if(m.calls, toInt64(ifNull(latency_ms, 0)), 0)",
    ttft_ms_sum="if(m.calls, toInt64(ifNull(ttft_ms, 0)), 0)",
)
"""The expression of each column of a cell, over a view with the alias `m`."""


@dataclass(frozen=True)
class CellSource:
    view: str
    time_column: str
    unit_ms: int
    fields: frozenset[str] = frozenset()
    columns: frozenset[str] = frozenset()

    @property
    def time_sql(self) -> str:
        """The time of a row in epoch milliseconds."""
        return "toUnixTimestamp64Milli(ts)" if self is EVENTS else f"toInt64({self.time_column}) * 1000"

    def can_supply(self, fields: Collection[str], columns: Collection[str]) -> bool:
        return self.fields.issuperset(fields) and self.columns.issuperset(columns)

    def build_sums_sql(self, columns: Collection[str]) -> list[str]:
        stored_sql = {} if self is EVENTS else {"unestimated_calls": "m.unestimated_calls"}
        return [f"sum({stored_sql.get(name, COLUMN_SQL[name])}) AS sum_{name}" for name in sorted(columns)]

    def build_time_condition(self, spans: Iterable[Span]) -> str:
        conditions = []
        for start_ms, end_ms in merge_spans(spans):
            if self is EVENTS:
                start, end = (f"fromUnixTimestamp64Milli({time_ms})" for time_ms in (start_ms, end_ms))
            else:
                start, end = (f"toDateTime({time_ms // 1000})" for time_ms in (start_ms, end_ms))
            condition = f"{self.time_column} >= {start} AND {self.time_column} < {end}"
            if self.unit_ms == MINUTE_MS:  # `hour` precedes `minute` in the primary key
                condition += f" AND hour >= toDateTime({round_down(start_ms, HOUR_MS) // 1000}) AND hour < {end}"
            conditions.append(condition)
        return f"({' OR '.join(conditions)})"


EVENTS = CellSource("usage_measures", "ts", 1)
HOURS = CellSource("hourly_ungrouped", "hour", HOUR_MS, frozenset(HOURLY_FIELDS), frozenset(_ROLLUP_SQL))
MINUTES = CellSource("usage_minutes", "minute", MINUTE_MS, HOURS.fields, HOURS.columns)
SCOPE_MINUTES = CellSource(
    "usage_scope_minutes",
    "minute",
    MINUTE_MS,
    frozenset({"tenant", "feature"}),
    frozenset({"calls", *SUM_SCHEMA}),
)
SCOPE_HOURS = replace(SCOPE_MINUTES, view="usage_scope_hours", time_column="hour", unit_ms=HOUR_MS)
SCOPE_DAYS = replace(SCOPE_MINUTES, view="scope_spend", time_column="day", unit_ms=24 * HOUR_MS)
METRICS = CellSource(
    "usage_metrics",
    "minute",
    MINUTE_MS,
    frozenset({"service", "feature", "category", "provider", "model", "status"}),
    frozenset(_ROLLUP_SQL | _STATUS_SQL),
)
RUN_MINUTES = CellSource(
    "usage_run_minutes", "minute", MINUTE_MS, frozenset({"trace_id"}), frozenset({"calls", "billed_cost_usd"})
)


def build_query_settings(span_ms: int) -> Mapping[str, int]:
    """Return the settings of a query of rollups. Over a short span, more threads cost more than they save."""
    return QUERY_LIMITS | SINGLE_THREAD if span_ms <= _MAX_SINGLE_THREAD_SPAN_MS else QUERY_LIMITS


def assign_spans(
    spans: Sequence[Span], boundaries_ms: Sequence[int], rollups: Iterable[CellSource]
) -> dict[CellSource, list[Span]]:
    """Give each hour or minute of `spans` to the first of `rollups` that has it within one bucket.

    `EVENTS` gets the remainder. Unless `boundaries_ms` is a `range`, each span must lie within one bucket.
    """
    assigned = {}
    for rollup in rollups:
        unit_ms = rollup.unit_ms
        if isinstance(boundaries_ms, range) and (boundaries_ms.start % unit_ms or boundaries_ms.step % unit_ms):
            continue
        inner_spans, remaining_spans = [], []
        for start_ms, end_ms in spans:
            inner_start_ms = min(round_up(start_ms, unit_ms), end_ms)
            inner_end_ms = max(round_down(end_ms, unit_ms), inner_start_ms)
            inner_spans.append((inner_start_ms, inner_end_ms))
            remaining_spans += [(start_ms, inner_start_ms), (inner_end_ms, end_ms)]
        assigned[rollup], spans = merge_spans(inner_spans), remaining_spans
    assigned[EVENTS] = merge_spans(spans)
    return {source: source_spans for source, source_spans in assigned.items() if source_spans}


def split_into_spans(boundaries_ms: Sequence[int]) -> list[Span]:
    """Return one span for each bucket, or one for all the buckets of a `range`."""
    if isinstance(boundaries_ms, range):
        return [(boundaries_ms[0], boundaries_ms[-1])]
    return list(pairwise(boundaries_ms))


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the union of `spans` as ascending spans that are neither empty nor adjacent."""
    merged: list[Span] = []
    for start_ms, end_ms in sorted(spans):
        if merged and start_ms <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end_ms))
        elif start_ms < end_ms:
            merged.append((start_ms, end_ms))
    return merged
