"""The SQL that selects whole runs or sessions from their hourly rows, and from the summaries of days.

An hourly row whose key is not split is a whole run. A summary counts each segment, the calls of a run in one day, as a
run. The segments of the split keys are therefore subtracted from it, and their whole runs are added.
"""

from collections.abc import Sequence

from tokenbook_ledger.runs.constants import RUN_LABELS
from tokenbook_ledger.runs.listing_scope import RunScope
from tokenbook_ledger.runs.listing_splits import build_split_keys_sql

SUM_COLUMNS = (
    *("calls", "billed_cost_usd", "unpriced_calls", "approximate_calls", "missing_usage_calls"),
    "partial_usage_calls",
)
HOUR_COLUMNS = (
    *(*RUN_LABELS, *SUM_COLUMNS, "started_at", "ended_at"),
    *("hour", "tenant", "trace_id", "session_id", "run_key", "session_key"),
)
# By time, with ties broken by a hash. An integer is compared much faster than a tuple.
_ROW_ORDER = "toUInt64(toUnixTimestamp64Micro(h.started_at)) * 4096 + bitXor(h.run_key, h.session_key) % 4096"
_IS_SPLIT = "key IN (SELECT arrayJoin(split.1))"
# Each member of a summary with a lower value sorts before each member of a summary with a higher value.
_SUMMARY_RANKS = frozendict(cost="rounded_cost_usd", calls="segment_calls", start="day")
_WHOLE_RUN_EXPRESSIONS = frozendict(
    key="m.key", weight="1", cost="m.billed_cost_usd", calls="m.calls", listed_count="weight", started_at="m.started_at"
)


def build_scalars_sql(scope: RunScope) -> str:
    """Return the `WITH` clause that `build_runs_sql` needs. All of its branches then agree on the keys."""
    selected_keys = f"({scope.build_selected_keys_sql()}) AS selected_keys," if scope.needs_selected_keys else ""
    return f"WITH {selected_keys} ({build_split_keys_sql(scope)}) AS split"


def build_runs_sql(scope: RunScope) -> str:
    """Select rows that each add `weight` runs, with `run_cost` and `run_calls`.

    If those reach the minimums, the row also adds `listed_count` to the length of the list.
    A row with a `key` is one run. Its `weight` is 0 if a summary already counts it.
    """
    hourly_rows = scope.build_hours_sql(HOUR_COLUMNS, scope.scanned_days)
    unsplit = [f"{_build_select_sql()} FROM ({hourly_rows}) AS m WHERE {scope.is_match} AND {scope.is_selected}"]
    selects = [_build_split_runs_sql(scope)]
    if scope.summarized_days:
        summaries = f"{scope.build_days_clause(scope.summarized_days)} AND is_link = false AND {scope.has_labels}"
        unsplit.append(_build_members_sql(scope, summaries))
        select = _build_select_sql(key="0", weight="segment_count", cost="rounded_cost_usd", calls="segment_calls")
        selects.append(f"{select} {summaries}")
    return " UNION ALL ".join([f"SELECT * FROM ({' UNION ALL '.join(unsplit)}) WHERE NOT {_IS_SPLIT}", *selects])


def build_minimum_condition(scope: RunScope, cost: str = "run_cost", calls: str = "run_calls") -> str:
    return (
        f"{cost} >= {_bind_min_cost(scope)} AND {calls} >= {scope.binder.bind_value(scope.query.min_calls, 'UInt64')}"
    )


def build_rounding_sql(cost: str) -> str:
    """Round down to two significant digits, as `run_days_live` does."""
    return f"floor({cost}, 14 - countDigits({cost}))"


def build_merge_sql(labels: Sequence[str]) -> str:
    """Aggregate the rollup's rows, whose alias is `h`."""
    first_values = (f"toLowCardinality(argMinIf(h.{name}, {_ROW_ORDER}, h.{name} != '')) AS {name}" for name in labels)
    return ", ".join([*first_values, build_totals_sql("h")])


def build_totals_sql(alias: str) -> str:
    sums = ", ".join(f"sum({alias}.{name}) AS {name}" for name in SUM_COLUMNS)
    return f"{sums}, min({alias}.started_at) AS started_at, max({alias}.ended_at) AS ended_at"


def _build_split_runs_sql(scope: RunScope) -> str:
    """Select each split run, and its negated segment in each summarized day."""
    has_split_keys = (
        f"hour IN (SELECT arrayJoin(split.2)) OR {scope.build_days_condition(scope.seals.open_days)}"
        f" OR ({scope.build_days_condition(scope.scanned_days)} AND {scope.has_tenant})"
    )
    days = f"if({scope.build_days_condition(scope.summarized_days)}, [0, toUInt32(toStartOfDay(hour))], [0])"
    merged = f"""
        SELECT key, segment_day = 0 AS is_whole, {build_merge_sql(RUN_LABELS)} FROM (
            SELECT *, {scope.is_match} AS is_match, arrayJoin({days}) AS segment_day
            FROM ({scope.build_hours_sql(HOUR_COLUMNS, scope.seals.written_days)})
            WHERE ({has_split_keys}) AND {_IS_SPLIT} AND {scope.is_selected}) AS h
        GROUP BY key, segment_day HAVING max(is_match)"""
    cost = f"if(is_whole, m.billed_cost_usd, {build_rounding_sql('m.billed_cost_usd')})"
    select = _build_select_sql(key="m.key * is_whole", weight="if(is_whole, 1, -1)", cost=cost, factor="weight")
    return f"{select} FROM ({merged}) AS m"


def _build_members_sql(scope: RunScope, summaries: str) -> str:
    """Select the members that can be on the page, and those whose summary is partly below the minimum cost.

    The summaries up to `bound` have enough listed members to fill the page even if each split key is among them.
    """
    query, min_cost = scope.query, _bind_min_cost(scope)
    rank = _SUMMARY_RANKS[query.sort]
    last, order, is_within = ("max", "ASC", "<=") if query.is_ascending else ("min", "DESC", ">=")
    is_listed = build_minimum_condition(scope, "rounded_cost_usd", "segment_calls")
    bound = f"""
        SELECT {last}(rank) FROM (
            SELECT {rank} AS rank, sum(segment_count) AS member_count,
                sum(member_count) OVER (ORDER BY rank {order}) - member_count AS preceding_count
            {summaries} AND {is_listed} GROUP BY rank)
        WHERE preceding_count < {int(query.offset + query.limit)} + length(split.1)"""
    is_partly_listed = f"(rounded_cost_usd = {build_rounding_sql(min_cost)} AND rounded_cost_usd < {min_cost})"
    select = _build_select_sql(
        key="member_key",
        weight="0",
        cost="member_cost",
        calls="segment_calls",
        factor="0",
        listed_count=is_partly_listed,
        started_at="member_start",
    )
    is_expanded = f"{is_partly_listed} OR ({is_listed} AND {rank} {is_within} ({bound}))"
    return f"""{select} FROM (SELECT * {summaries} AND ({is_expanded})) AS m
        ARRAY JOIN member_keys AS member_key, member_costs AS member_cost, member_starts AS member_start"""


def _build_select_sql(**expressions: str) -> str:
    """Give the branches of the union equal columns and types. `expressions` replace those of one whole run in `m`."""
    sql = _WHOLE_RUN_EXPRESSIONS | expressions
    values = {name: f"m.{name}" if name == "billed_cost_usd" else f"toInt64(m.{name})" for name in SUM_COLUMNS}
    factor = f" * {sql['factor']}" if "factor" in sql else ""
    return f"""
        SELECT toUInt64({sql["key"]}) AS key, toInt64({sql["weight"]}) AS weight, {sql["cost"]} AS run_cost,
            {sql["calls"]} AS run_calls, toInt64({sql["listed_count"]}) AS listed_count, {", ".join(RUN_LABELS)},
            {", ".join(f"{value}{factor} AS {name}" for name, value in values.items())},
            {sql["started_at"]} AS started_at, ended_at"""


def _bind_min_cost(scope: RunScope) -> str:
    return scope.binder.bind_value(f"{scope.query.min_cost_usd:.12f}", "Decimal(38, 12)")
