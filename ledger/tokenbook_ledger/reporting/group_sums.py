"""Sums the measures of each group and of all groups in one statement, so that they agree during inserts."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.filters import COST_GAP_MEASURES
from tokenbook_ledger.storage.sources import SPLIT_CATEGORIES_SQL

type Sums = dict[str, Any]
"""Each measure's sum under the key `PREFIXsum_NAME`, and a group's values under `key_INDEX`."""

QUERY_LIMITS = frozendict(max_execution_time=60)
PERIOD_PREFIXES = ("", "previous_")
"""For a report's period, and for the previous period of a comparison."""
COST_MEASURES = ("calls", "billed_cost_usd", "estimated_cost_usd", *COST_GAP_MEASURES.values())
_EXPECTED_CATEGORY_COUNT = 50


class PeriodMeasures(NamedTuple):
    period: Period
    names: Sequence[str]


class GroupPage(NamedTuple):
    sort_expressions: Sequence[str]
    """They precede the descending cost and the keys."""
    offset: int
    limit: int


class GroupSums(NamedTuple):
    total: Sums
    groups: list[Sums]
    categories: list[str]
    """Those of the first period, sorted."""


def list_key_names(key_count: int) -> list[str]:
    return [f"key_{index}" for index in range(key_count)]


def query_group_sums(
    binder: QueryBinder,
    key_expressions: Sequence[str],
    condition: str,
    periods: Sequence[PeriodMeasures],
    page: GroupPage,
) -> GroupSums:
    """The total is added up from a subtotal for each category. A list of each group's categories would be far slower.

    Without `key_expressions`, the total is the only group, if any event matches.
    """
    keys = list_key_names(len(key_expressions))
    sql = _build_groups_sql(binder, dict(zip(keys, key_expressions, strict=True)), condition, periods)
    for max_subtotal_count in (_EXPECTED_CATEGORY_COUNT, None):
        page_sql = _build_page_sql(sql, keys, page, max_subtotal_count) if keys else sql
        rows = binder.db.query_rows(page_sql, binder.params, QUERY_LIMITS)
        subtotals = [row for row in rows if row["is_subtotal"]]
        if len(subtotals) <= _EXPECTED_CATEGORY_COUNT:
            break
    total = {
        (column := f"{prefix}sum_{name}"): sum(
            (row[column] for row in subtotals), Decimal(0) if name.endswith("_usd") else 0
        )
        for prefix, (_, names) in zip(PERIOD_PREFIXES, periods, strict=False)
        for name in names
    }
    categories = sorted({name for row in subtotals if row["is_in_first_period"] for name in row["category_list"]})
    return GroupSums(total, rows[len(subtotals) :][: page.limit] if keys else [total] if subtotals else [], categories)


def _build_groups_sql(
    binder: QueryBinder, keys: dict[str, str], condition: str, periods: Sequence[PeriodMeasures]
) -> str:
    measures = periods[0].names  # they include those of the previous period
    columns = ", ".join([*(f"{expression} AS {key}" for key, expression in keys.items()), "category", *measures])
    selects = [
        binder.build_union_sql(f"{side} AS side, {columns}", period, condition)
        for side, (period, _) in enumerate(periods)
    ]
    outputs = [*keys, f"{SPLIT_CATEGORIES_SQL} AS category_list", f"{'grouping(key_0)' if keys else 1} AS is_subtotal"]
    if len(periods) == 1:
        outputs += ["true AS is_in_first_period", *(f"sum({name}) AS sum_{name}" for name in measures)]
    else:
        outputs.append("min(side) = 0 AS is_in_first_period")
        for side, (prefix, (_, names)) in enumerate(zip(PERIOD_PREFIXES, periods, strict=True)):
            outputs += [f"sumIf({name}, side = {side}) AS {prefix}sum_{name}" for name in names]
    grouping = f"GROUPING SETS (({', '.join(keys)}), (category))" if keys else "category"
    return f"SELECT {', '.join(outputs)} FROM ({' UNION ALL '.join(selects)}) GROUP BY {grouping}"


def _build_page_sql(groups_sql: str, keys: Sequence[str], page: GroupPage, max_subtotal_count: int | None) -> str:
    """Select the subtotals, and then the groups from `page.offset`. `max_subtotal_count` avoids a full sort."""
    order_by = ", ".join(["is_subtotal DESC", *page.sort_expressions, "sum_billed_cost_usd DESC", *keys])
    end = page.offset + page.limit
    if max_subtotal_count is not None:
        groups_sql += f" ORDER BY {order_by} LIMIT {max_subtotal_count + end}"
        if not page.offset:  # the window function would add a fifth to the planning time
            return groups_sql
    return (
        f"SELECT * FROM ({groups_sql}) QUALIFY is_subtotal"
        f" OR row_number() OVER (PARTITION BY is_subtotal ORDER BY {order_by}) BETWEEN {page.offset + 1} AND {end}"
        f" ORDER BY {order_by}"
    )
