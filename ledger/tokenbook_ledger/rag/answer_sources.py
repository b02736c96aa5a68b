"""Selects the rows from which answers are assembled: raw events, sealed parts of traces, and sealed totals.

Each source has the same columns, and a row for each line item. See the migration `0029_rag_rollups.sql`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.rag.answer_plan import PARTS, TOTALS, AnswerPlan, add_trace_margin, plan_answers
from tokenbook_ledger.rag.sources import list_filter_fields
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.answer_links import build_affected_hours_sql
from tokenbook_ledger.storage.sources import build_seal_condition

COUNT_COLUMNS = (
    *("calls", "billed_input_tokens"),
    *("unpriced_calls", "missing_usage_calls", "partial_usage_calls", "approximate_calls"),
)
TOTAL_COLUMNS = ("answers", "judged_answers", "correct_answers", "judged_cost")
"""Zero except in sealed totals."""
RETRIEVAL_TAGS = ("k", "chunk_size", "rerank_depth")
_SEALED_LABELS = frozendict(  # in the order of `label_delays`
    {name: name for name in ("workflow", "index_version", "prompt_version")}
    | {f"tags.{name}": name for name in RETRIEVAL_TAGS}
)


class AnswerSource(NamedTuple):
    rows_sql: str
    """Label N is in `label_N`, and `label_us_N` is the time of the last event that has it."""
    outcome_condition: str
    """Selects at least the outcomes that the rows need."""
    with_clause: str = ""
    """Must precede the `SELECT` that has both."""


def build_source(
    binder: QueryBinder, query: UsageQuery, labels: Sequence[str], *, is_exact: bool = True
) -> AnswerSource:
    """Read raw events alone if the rollups lack one of `labels` or a filter, or would save little.

    The caller must use `retry_stale_reads`.

    Without `is_exact`, the rows still have each event once, but a trace that has just been continued may count as two
    answers, and a new outcome may be missing. That saves a search of every sealed trace.
    """
    events_sql = _build_events_sql(binder, query, labels)
    has_fields = list_filter_fields(query) <= {"tenant"} and set(labels) <= _SEALED_LABELS.keys()
    if has_fields and (plan := plan_answers(binder.db, query.period)):
        plan = plan if is_exact else plan._replace(unlinked_hours=[], unlinked_outcome_hours=[])
        return _build_sealed_source(binder, query, labels, plan, events_sql)
    # An outcome has no tenant column. The join with the tenant's traces restricts it.
    return AnswerSource(events_sql, _build_trace_id_condition(QueryBinder(binder.db, params=binder.params), query))


def _build_events_sql(binder: QueryBinder, query: UsageQuery, labels: Sequence[str]) -> str:
    window = add_trace_margin(query.period)
    label_columns = (
        f"toString({binder.resolve_dimension(name)}) AS label_{index}, toUnixTimestamp64Micro(ts) AS label_us_{index}"
        for index, name in enumerate(labels)
    )
    return f"""
        SELECT unit, unit_kind, only_embeds, item, billed_cost_usd AS cost, [cityHash64(step)] AS steps,
            {", ".join(f"toInt64({name}) AS row_{name}" for name in COUNT_COLUMNS)}, ts AS row_start, ts AS row_end,
            toUInt8(unit_kind = 'corpus' AND trace_id != '' AND bitTest(item, 0)) AS has_foreign_gap,
            {", ".join(label_columns)}, toUInt8({binder.build_filter_condition(query.filters)}) AS matches_filters,
            {", ".join(f"0 AS row_{name}" for name in TOTAL_COLUMNS)}
        FROM answer_events
        WHERE {_build_time_condition(binder, "ts", window)} AND {_build_trace_id_condition(binder, query)}
            AND (unit_kind = 'trace' OR {_build_time_condition(binder, "ts", query.period)} AND matches_filters)"""


def _build_sealed_source(
    binder: QueryBinder, query: UsageQuery, labels: Sequence[str], plan: AnswerPlan, events_sql: str
) -> AnswerSource:
    """The statement itself finds the totals that are out of date, in the snapshot of the raw events that it reads."""

    def bind_hours(hours: Iterable[int]) -> str:
        return binder.bind_value(sorted(hours), "Array(UInt32)")

    matches_filters, is_visible = (binder.build_filter_condition(filters) for filters in (query.filters, {}))
    in_period = _build_time_condition(binder, "hour", query.period.align_inward(HOUR))
    open_hours = bind_hours(plan.part_seals.keys() - plan.total_seals.keys())
    if plan.unlinked_hours or plan.unlinked_outcome_hours:
        unlinked_hours = map(bind_hours, (plan.unlinked_hours, plan.unlinked_outcome_hours))
        affected_sql = build_affected_hours_sql(f"{in_period} AND {is_visible}", *unlinked_hours)
        open_hours = f"(SELECT arrayConcat(groupArray(affected_hour), {open_hours}) FROM ({affected_sql}))"
    is_open = "hour IN (SELECT arrayJoin(open_hours))"
    is_total = f"{build_seal_condition(TOTALS, plan.total_seals, binder.bind_value)} AND NOT {is_open} AND {is_visible}"
    is_part = build_seal_condition(PARTS, plan.part_seals, binder.bind_value)
    total_condition = "scope IN ('all', 'shared')"
    part_conditions = [f"{is_open} AND (unit_kind = 'trace' OR {in_period} AND {matches_filters}) AND {is_visible}"]
    if query.filters or query.tenant is not None:
        # Only a tenant with many parts in an hour has totals of its own.
        is_own_total = f"scope = 'tenant' AND {matches_filters}"
        has_totals = f"(hour, tenant) IN (SELECT hour, tenant FROM {TOTALS.table} WHERE {is_total} AND {is_own_total})"
        total_condition = f"({is_own_total} OR scope = 'shared' AND (NOT ({matches_filters}) OR {has_totals}))"
        part_conditions.append(f"{matches_filters} AND {is_visible} AND NOT {is_open} AND NOT {has_totals}")

    totals = f"{TOTALS.table} WHERE {is_total} AND {total_condition}"
    selects = [_build_sealed_sql(totals, labels, matches_filters, {name: name for name in TOTAL_COLUMNS})]
    unit_selects = [f"SELECT unit FROM {TOTALS.table} WHERE is_row = true AND scope = 'shared' AND {in_period}"]
    for condition in part_conditions:
        parts = f"{PARTS.table} WHERE {is_part} AND {condition}"
        selects.append(_build_sealed_sql(parts, labels, matches_filters, dict.fromkeys(TOTAL_COLUMNS, "0")))
        unit_selects.append(f"SELECT unit FROM {PARTS.table} WHERE is_row = true AND {condition}")
    if plan.raw_hours:
        is_raw = f"toStartOfHour(ts) IN {bind_hours(plan.raw_hours)}"
        selects.append(f"{events_sql} AND {is_raw}")
        unit_selects.append(f"SELECT cityHash64(trace_id) FROM usage_raw WHERE {is_raw} AND {is_visible}")
    outcome_condition = f"cityHash64(trace_id) IN ({' UNION ALL '.join(unit_selects)})"
    return AnswerSource(" UNION ALL ".join(selects), outcome_condition, f"WITH {open_hours} AS open_hours")


def _build_sealed_sql(source: str, labels: Sequence[str], matches_filters: str, totals: Mapping[str, str]) -> str:
    """The first item of a row carries its counts."""
    label_columns = (
        f"toString({_SEALED_LABELS[name]}) AS label_{index},"
        f" toUnixTimestamp64Micro(first_ts) + label_delays[{[*_SEALED_LABELS].index(name) + 1}] AS label_us_{index}"
        for index, name in enumerate(labels)
    )
    return f"""
        SELECT unit, unit_kind, only_embeds, item, cost, steps,
            {", ".join(f"toInt64({name}) * (item_number = 1) AS row_{name}" for name in COUNT_COLUMNS)},
            first_ts AS row_start, greatest(first_ts, last_ts) AS row_end, has_foreign_gap,
            {", ".join(label_columns)}, toUInt8({matches_filters}) AS matches_filters,
            {", ".join(f"{value} * (item_number = 1) AS row_{name}" for name, value in totals.items())}
        FROM (SELECT * FROM {source})
        ARRAY JOIN items AS item, item_costs AS cost, arrayEnumerate(items) AS item_number"""


def _build_time_condition(binder: QueryBinder, column: str, period: Period) -> str:
    return f"({binder.build_period_condition(column, period.start, period.end)})"


def _build_trace_id_condition(binder: QueryBinder, query: UsageQuery) -> str:
    """Only the `trace_id` filter may apply before grouping: any other could drop some of an answer's events."""
    return binder.build_filter_condition({name: values for name, values in query.filters.items() if name == "trace_id"})
