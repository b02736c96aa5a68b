"""The SQL that ranks runs or sessions, and computes their percentiles."""

from decimal import Decimal
from typing import NamedTuple

from tokenbook_ledger.runs.constants import PERCENTILES, RUN_LABELS
from tokenbook_ledger.runs.listing_scope import RunScope
from tokenbook_ledger.runs.listing_sources import (
    HOUR_COLUMNS,
    build_merge_sql,
    build_minimum_condition,
    build_rounding_sql,
    build_runs_sql,
    build_scalars_sql,
    build_totals_sql,
)
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.storage.parameters import build_integer_set_sql

MAX_INT64_COST = Decimal(2**63 - 1).scaleb(-12)
# The bits of a non-negative float sort like its value.
_RANKS = frozendict(
    cost="reinterpretAsUInt64(toFloat64(run_cost))",
    calls="run_calls",
    start="toUInt64(toUnixTimestamp64Micro(r.started_at))",
)
_HISTOGRAM_KEYS = ("histogram_cost", "run_calls")


class _PercentilesSql(NamedTuple):
    columns: str
    """For each combination of labels and `group_keys`."""
    group_keys: tuple[str, ...]
    costs: str
    """Like `calls`, it aggregates `columns` into an array of `PERCENTILES`."""
    calls: str


def build_statistics_sql(scope: RunScope, max_groups: int, *, int64_costs: bool) -> str:
    """Select the total, whose `label` is empty, and the groups of each label. The total has the rows' `sort_keys`.

    `int64_costs` is much faster, but its percentiles are valid only if `max_cost_usd` is at most `MAX_INT64_COST`.
    """
    query, labels, key_count = scope.query, ", ".join(RUN_LABELS), int(scope.query.offset + scope.query.limit)
    is_listed = build_minimum_condition(scope)
    percentiles = _build_percentiles_sql(is_summarized=bool(scope.summarized_days), int64_costs=int64_costs)
    combinations = f"""
        SELECT {labels}, {percentiles.columns}, sum(weight) AS count, {build_totals_sql("r")},
            countIf({_build_crossing_condition(scope)}) AS crossing_count,
            sumIf(listed_count, {is_listed}) AS row_count,
            groupArraySortedIf({key_count})({_build_sort_key(query)}, key != 0 AND {is_listed}) AS sort_keys,
            max(run_cost) AS max_cost_usd
        FROM ({build_runs_sql(scope)}) AS r WHERE {scope.has_labels}
        GROUP BY {", ".join([*RUN_LABELS, *percentiles.group_keys])} HAVING count > 0"""
    groups = ", ".join(["('', '')", *(f"('{label}', toString({label}))" for label in RUN_LABELS)])
    to_usd = "toDecimal128(cost, 12) / 1000000000000" if int64_costs else "cost"
    return f"""
        {build_scalars_sql(scope)}
        SELECT grp.1 AS label, grp.2 AS value, count() OVER (PARTITION BY label) AS group_count, sum(c.count) AS count,
            {build_totals_sql("c")}, sum(c.crossing_count) AS crossing_count, sum(c.row_count) AS row_count,
            max(c.max_cost_usd) AS max_cost_usd,
            groupArraySortedArrayIf({key_count})(c.sort_keys, label = '') AS sort_keys,
            arrayMap(cost -> {to_usd}, {percentiles.costs}) AS cost_percentiles, {percentiles.calls} AS call_percentiles
        FROM ({combinations}) AS c ARRAY JOIN [{groups}] AS grp
        GROUP BY label, value ORDER BY label, billed_cost_usd DESC, value LIMIT {max_groups} BY label"""


def _build_percentiles_sql(*, is_summarized: bool, int64_costs: bool) -> _PercentilesSql:
    cost = f"if(key = 0, run_cost, {build_rounding_sql('run_cost')})" if is_summarized else "run_cost"
    cost = f"reinterpretAsInt64({cost})" if int64_costs else cost
    levels = ", ".join(str(percent / 100) for percent in PERCENTILES)
    if is_summarized:  # a histogram, since a quantile function takes no negative weight
        costs, calls = (f"quantilesExactWeighted({levels})({name}, toUInt64(c.count))" for name in _HISTOGRAM_KEYS)
        return _PercentilesSql(f"{cost} AS histogram_cost, run_calls", _HISTOGRAM_KEYS, costs, calls)
    # `quantilesExact` takes the index floor(level * n). On negated values, that gives the nearest-rank percentile.
    cost_levels = ", ".join(str((100 - percent) / 100) for percent in PERCENTILES)
    return _PercentilesSql(
        f"quantilesExactState({cost_levels})(-{cost}) AS cost_state,"
        f" quantilesExactWeightedState({levels})(run_calls, 1) AS calls_state",
        (),
        f"arrayMap(negated -> -negated, quantilesExactMerge({cost_levels})(cost_state))",
        f"quantilesExactWeightedMerge({levels})(calls_state)",
    )


def build_rows_sql(scope: RunScope) -> str:
    """Select the runs whose keys are in the parameter `keys`."""
    unit = scope.query.unit
    identity = (
        "any(h.trace_id) AS trace_id, uniqExactIf(h.tenant, h.tenant != '') AS tenant_count"
        if unit == "run"
        else "uniqExactIf(run_key, run_key != 0) AS run_count"
    )
    rows = scope.build_hours_sql(HOUR_COLUMNS, scope.seals.written_days)
    return f"""
        SELECT *, {_build_crossing_condition(scope)} AS crosses_period FROM (
            SELECT key, {identity}, {build_merge_sql([*RUN_LABELS, "tenant", "session_id"])}
            FROM ({rows}) AS h WHERE key IN {build_integer_set_sql("keys", "UInt64")} GROUP BY key
        ) AS r"""


def _build_sort_key(query: RunQuery) -> str:
    """The low 64 bits of a sort key are the run's key."""
    rank = _RANKS[query.sort] if query.is_ascending else f"bitNot({_RANKS[query.sort]})"
    return f"bitShiftLeft(toUInt128({rank}), 64) + key"


def _build_crossing_condition(scope: RunScope) -> str:
    start, end = scope.period_bounds
    return f"(r.started_at < {start} OR r.ended_at >= {end})"
