"""Computes the spend under each budget, for alerts, reports and enforcement.

A spending frame has a row for each budget and scope. Its columns are the fields of `BudgetState`, and `thresholds`.
In it, an omitted scope key is ''.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.definitions import DEFINITION_SCHEMA, SCOPE_SCHEMA, UNIQUE_COLUMNS, ScopeFilter
from tokenbook_ledger.budgets.precedence import assign_budgets
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_ledger.budgets.sums import INCOMPLETE_COUNTS, SUM_SCHEMA, SumQuery
from tokenbook_ledger.frames import MONEY, TIME
from tokenbook_ledger.periods import DAY, get_period_bounds
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.retention import load_retention_cutoff
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD

_MAX_FILTER_VALUES = 20_000  # sending more values takes longer than loading the budgets that they would exclude
_BOUNDS_SCHEMA = frozendict(period=pl.String(), billing_day=pl.UInt8(), starts_at=TIME, resets_at=TIME)

type SumSource = Callable[[Database, SumQuery, datetime], Iterator[pl.DataFrame]]
"""Yields the rows of `SumQuery.iter_frames`, given the current time."""


class CallScope(NamedTuple):
    tenant: str | None = None
    feature: str | None = None
    user_id: str | None = None


def query_call_budgets(
    db: Database, budgets: BudgetSet, calls: Sequence[CallScope], now: datetime
) -> list[list[BudgetState]]:
    """Return the budgets that apply to each of `calls`, including those without spend."""
    states: list[list[BudgetState]] = [[] for _ in calls]
    for keys in budgets.key_sets:
        call_scopes = [CallScope(**{key: getattr(call, key) for key in keys}) for call in calls]
        rows = [[value or "" for value in scope] for scope in set(call_scopes) if sum(map(bool, scope)) == len(keys)]
        calculator = _Calculator(db, budgets, keys, now)
        assigned = calculator.assign_budgets(pl.DataFrame(rows, dict(SCOPE_SCHEMA), orient="row"))
        if assigned.is_empty():
            continue
        query = calculator.build_sum_query({key: assigned[key].unique().to_list() for key in keys})
        sums = pl.concat(query.iter_frames(db))
        states_by_scope: dict[CallScope, list[BudgetState]] = {}
        for state in to_states(calculator.add_spend(assigned, sums).sort("name")):
            states_by_scope.setdefault(CallScope(state.tenant, state.feature, state.user_id), []).append(state)
        for call_states, scope in zip(states, call_scopes, strict=True):
            call_states += states_by_scope.get(scope, ())
    return states


def query_spending(
    db: Database, budgets: BudgetSet, now: datetime, min_used: float = 0, scope_filter: ScopeFilter = frozendict()
) -> pl.DataFrame:
    """Return the scopes that have calls in their period and have used at least the share `min_used` of their limit."""
    frames = (frame.filter(pl.col("used") >= min_used) for frame in iter_spending(db, budgets, now, scope_filter))
    return pl.concat([build_unused_spending(budgets.file_definitions.clear(), now), *frames])


def iter_spending(
    db: Database,
    budgets: BudgetSet,
    now: datetime,
    scope_filter: ScopeFilter = frozendict(),
    sum_source: SumSource | None = None,
) -> Iterator[pl.DataFrame]:
    """Yield the scopes that have calls, in frames of bounded size. Spend is counted up to the end of `now`'s day."""
    for keys in budgets.key_sets:
        if scope_filter.keys() <= set(keys):
            calculator = _Calculator(db, budgets, keys, now)
            query = calculator.build_sum_query(scope_filter)
            for sums in sum_source(db, query, now) if sum_source else query.iter_frames(db):
                if not sums.is_empty():
                    assigned = calculator.assign_budgets(sums.select(SCOPE_KEYS).unique())
                    yield calculator.add_spend(assigned, sums).filter("has_calls")


def build_unused_spending(definitions: pl.DataFrame, now: datetime) -> pl.DataFrame:
    """Return a spending frame in which each of `definitions` has no calls."""
    zeros = (pl.lit(0, dtype).alias(name) for name, dtype in SUM_SCHEMA.items())
    return _add_totals(_add_bounds(definitions, now).with_columns(zeros).with_columns(has_calls=False))


def to_states(spending: pl.DataFrame) -> list[BudgetState]:
    rows = spending.with_columns(pl.col(SCOPE_KEYS).replace("", None)).select(list(BudgetState.model_fields))
    return [BudgetState(**row) for row in rows.iter_rows(named=True)]


class _Calculator:
    """Handles the budgets that set exactly `keys`. They share one query."""

    def __init__(self, db: Database, budgets: BudgetSet, keys: tuple[str, ...], now: datetime) -> None:
        self._db, self._budgets, self._keys, self._now = db, budgets, keys, now
        self._layouts = [layout for layout in budgets.layouts if layout.keys == keys]
        self._starts = sorted({get_period_bounds(item.period, now, item.billing_day)[0] for item in self._layouts})

    def build_sum_query(self, scope_filter: ScopeFilter) -> SumQuery:
        end = get_period_bounds("day", self._now)[0] + DAY
        return SumQuery(self._keys, self._starts, end, scope_filter)

    def assign_budgets(self, scopes: pl.DataFrame) -> pl.DataFrame:
        scope_filter = {key: [""] for key in SCOPE_KEYS if key not in self._keys}
        for key in self._keys:
            if all(key in layout.wildcard_keys for layout in self._layouts):
                scope_filter[key] = [WILDCARD]
            elif len(values := scopes[key].unique()) <= _MAX_FILTER_VALUES:
                scope_filter[key] = [WILDCARD, *values]
        return assign_budgets(scopes, self._budgets.load_definitions(self._db, scope_filter), self._layouts)

    def add_spend(self, assigned: pl.DataFrame, sums: pl.DataFrame) -> pl.DataFrame:
        # A budget that was stored after `BudgetSet` was loaded can have a start that the query did not cover.
        rows = _add_bounds(assigned, self._now).filter(pl.col("starts_at").is_in(pl.Series(self._starts).implode()))
        interval_start = pl.lit(pl.Series(self._starts, dtype=TIME)).gather(pl.col("start_index"))
        totals = (
            rows.lazy()
            .select(*UNIQUE_COLUMNS, "starts_at")
            .join(sums.with_columns(interval_start=interval_start).lazy(), SCOPE_KEYS)
            .filter(pl.col("interval_start") >= pl.col("starts_at"))
            .group_by(UNIQUE_COLUMNS)
            .agg(pl.col(list(SUM_SCHEMA)).sum())
        )
        rows = rows.lazy().join(totals, UNIQUE_COLUMNS, "left").collect()
        spending = _add_totals(
            rows.with_columns(
                *(pl.col(name).fill_null(0).cast(dtype) for name, dtype in SUM_SCHEMA.items()),
                has_calls=pl.col("billed_cost_usd").is_not_null(),
            )
        )
        if "user_id" not in self._keys:
            return spending
        may_have_expired = pl.col("starts_at") < load_retention_cutoff(self._db)
        return spending.with_columns(pl.col("spent_is_partial") | may_have_expired)


def _add_bounds(definitions: pl.DataFrame, now: datetime) -> pl.DataFrame:
    cycles = definitions.select("period", "billing_day").unique().rows()
    rows = [(period, day, *get_period_bounds(period, now, day)) for period, day in cycles]
    bounds = pl.DataFrame(rows, dict(_BOUNDS_SCHEMA), orient="row")
    return definitions.select(*DEFINITION_SCHEMA, "source").join(bounds, ["period", "billing_day"])


def _add_totals(rows: pl.DataFrame) -> pl.DataFrame:
    assumed = (pl.col("unpriced_call_usd") * (pl.col("unpriced_calls") + pl.col("unestimated_calls"))).cast(MONEY)
    zero = pl.lit(Decimal(0), MONEY)
    estimates = pl.when("count_estimates").then(pl.col("estimated_cost_usd") + assumed).otherwise(zero)
    spent, limit = (pl.col("billed_cost_usd") + estimates).cast(MONEY), pl.col("limit_usd")
    return rows.with_columns(
        assumed_cost_usd=assumed,
        spent_usd=spent,
        spent_is_partial=pl.sum_horizontal(INCOMPLETE_COUNTS) > 0,
        used=spent.cast(pl.Float64) / limit.cast(pl.Float64),
        exceeded=spent >= limit,
    )
