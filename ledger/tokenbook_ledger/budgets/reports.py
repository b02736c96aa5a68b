"""Lists the budgets and their spend, one page at a time."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import polars as pl

from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.definitions import HAS_WILDCARD, load_stored_definitions
from tokenbook_ledger.budgets.precedence import assign_budgets
from tokenbook_ledger.budgets.results import BudgetDefinition, BudgetDefinitions, BudgetReport, BudgetSource
from tokenbook_ledger.budgets.utilization import build_unused_spending, iter_spending, to_states
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_ledger.storage.retention import load_retention_cutoff
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD, Budget, BudgetPeriod

_SEARCH_COLUMNS = ("name", *SCOPE_KEYS)
_SPEND_COLUMNS = ("used", "billed_cost_usd")
_HAS_WILDCARD_SQL = f"('{WILDCARD}' IN ({', '.join(SCOPE_KEYS)}))"
_MAX_PERIOD_LENGTH = timedelta(days=31)
_MAX_LISTED_CONFLICTS = 5


@dataclass(frozen=True)
class BudgetFilter:
    name: str | None = None
    tenant: str | None = None
    feature: str | None = None
    user_id: str | None = None
    period: BudgetPeriod | None = None
    search: str | None = None
    """A case-insensitive substring of the name or of a scope value."""
    source: BudgetSource | None = None

    @property
    def exact_values(self) -> dict[str, str]:
        return {name: value for name in (*_SEARCH_COLUMNS, "period") if (value := getattr(self, name)) is not None}

    def build_sql(self) -> tuple[str, dict[str, Any]]:
        """Return a condition on the stored budgets, and its parameters."""
        conditions = [f"{name} = {{{name}:String}}" for name in self.exact_values]
        if self.search:
            matches = (f"positionCaseInsensitiveUTF8({name}, {{search:String}}) > 0" for name in _SEARCH_COLUMNS)
            conditions.append(f"({' OR '.join(matches)})")
        conditions.append("false" if self.source == "file" else "true")
        return " AND ".join(conditions), {**self.exact_values, "search": self.search or ""}

    def filter_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        conditions = [pl.col(name) == value for name, value in self.exact_values.items()]
        if self.search:
            lowercase = pl.col(_SEARCH_COLUMNS).str.to_lowercase()
            conditions.append(pl.any_horizontal(lowercase.str.contains(self.search.lower(), literal=True)))
        if self.source:
            conditions.append(pl.col("source") == self.source)
        return frame.filter(True, *conditions)


@dataclass(frozen=True)
class BudgetOrder:
    column: str
    """`name` or `limit_usd`, and in a report of spend also `used` or `billed_cost_usd`. Ties are sorted by name."""
    is_descending: bool = False

    @property
    def definition_sql(self) -> str:
        """The same order for budgets without spend."""
        column = {"name": "name", "limit_usd": "limit_usd"}.get(self.column)
        return f"{column} {'DESC' if self.is_descending else 'ASC'}, name" if column else "name"

    def select_top_rows(self, frame: pl.DataFrame, limit: int) -> pl.DataFrame:
        keys = ["exceeded", "used"] if self.column == "used" else [self.column]
        columns = list(dict.fromkeys([*keys, "name", *SCOPE_KEYS]))
        descending = [self.is_descending and name in keys for name in columns]
        return frame.lazy().sort(columns, descending=descending, maintain_order=True).head(limit).collect()


_BY_UTILIZATION, _BY_NAME = BudgetOrder("used", is_descending=True), BudgetOrder("name")


def query_budget_report(
    db: Database,
    budgets: BudgetSet,
    budget_filter: BudgetFilter,
    limit: int,
    offset: int = 0,
    order: BudgetOrder = _BY_UTILIZATION,
) -> BudgetReport:
    """Return a row for each budget and scope that has calls, and for each other budget without a wildcard."""
    query_gaps = partial(query_ingestion_gaps, db, tenant=budget_filter.tenant)
    recent_period = Period(datetime.now(UTC) - _MAX_PERIOD_LENGTH)
    earlier_gaps = query_gaps(recent_period)
    rows, row_count = _query_top_rows(db, budgets, budget_filter, order, offset + limit)
    page = rows.slice(offset, limit)
    # The reasons of the longest period include those of the others.
    bounds = page.select("starts_at", "resets_at").group_by("starts_at").max().sort("starts_at").rows()
    reasons: list[str] = []
    for start, end in bounds:
        gaps = query_gaps(Period(start, end))
        if not gaps.reasons:
            break
        reasons = reasons or gaps.reasons
        is_affected = pl.Series([gaps.has_gaps_for_tenant(tenant or None) for tenant in page["tenant"]])
        page = page.with_columns(pl.col("spent_is_partial") | (pl.col("starts_at") == start) & is_affected)
    # The periods are known only after the sums, and a gap that has closed since then may have affected any row.
    if earlier_gaps.reasons and query_gaps(recent_period).reasons != earlier_gaps.reasons:
        page, reasons = page.with_columns(spent_is_partial=True), reasons or earlier_gaps.reasons
    user_starts = page.filter(pl.col("user_id") != "")["starts_at"]
    if len(user_starts) and (user_starts < (cutoff := load_retention_cutoff(db))).any():
        reasons.append(f"the spend of users before {cutoff:%Y-%m-%d %H:%M} UTC expires with the raw events")
        page = page.with_columns(
            pl.col("spent_is_partial") | (pl.col("user_id") != "") & (pl.col("starts_at") < cutoff)
        )
    return BudgetReport(
        rows=to_states(page),
        row_count=row_count,
        truncated=row_count > offset + limit,
        partial_reasons=reasons,
        problems=list_problems(budgets) if budget_filter.tenant is None else [],
        data_through=earlier_gaps.data_through,
    )


def query_definitions(
    db: Database,
    budgets: BudgetSet,
    budget_filter: BudgetFilter,
    limit: int,
    offset: int = 0,
    order: BudgetOrder = _BY_NAME,
) -> BudgetDefinitions:
    """Return the budgets as they were written. A filter on a scope key does not match a wildcard."""
    end, (condition, params) = offset + limit, budget_filter.build_sql()
    suffix = f"ORDER BY {order.definition_sql} LIMIT {end}"
    stored = load_stored_definitions(db, condition, params, extra_columns=["body"], suffix=suffix)
    in_file = budget_filter.filter_frame(budgets.file_definitions)
    row_count = in_file.height + (stored.height if stored.height < end else _count_stored(db, condition, params))
    rows = order.select_top_rows(pl.concat([in_file, stored], how="diagonal"), end)
    page = [
        BudgetDefinition(budget=Budget.model_validate_json(body), source="stored", problem=budgets.conflicts.get(name))
        if body
        else BudgetDefinition(budget=budgets.file_budgets[name], source="file", problem=None)
        for name, body in rows.slice(offset, limit).select("name", "body").iter_rows()
    ]
    problems = list_problems(budgets) if budget_filter.tenant is None else []
    return BudgetDefinitions(rows=page, row_count=row_count, truncated=row_count > end, problems=problems)


def list_problems(budgets: BudgetSet) -> list[str]:
    """Describe the stored budgets that do not apply, and the channels that they name but the rules file lacks."""
    conflicts = sorted(budgets.conflicts.items())
    problems = [
        f"The stored budget {name!r} does not apply, because {cause.partition(': ')[2]}. Remove one of the two."
        for name, cause in conflicts[:_MAX_LISTED_CONFLICTS]
    ]
    if (other_count := len(conflicts) - _MAX_LISTED_CONFLICTS) > 0:
        problems.append(f"The rules file also conflicts with {format_count(other_count, 'other stored budget')}.")
    unknown_names = budgets.stored_channel_names - {channel.name for channel in budgets.rules.channel}
    return problems + [
        f"A stored budget names the channel {name!r}, which is not in the rules file. Its alerts go to all channels."
        for name in sorted(unknown_names)
    ]


def _query_top_rows(
    db: Database, budgets: BudgetSet, budget_filter: BudgetFilter, order: BudgetOrder, limit: int
) -> tuple[pl.DataFrame, int]:
    """Return the first `limit` rows of the report, and the number of all rows."""
    now = datetime.now(UTC)
    scope_filter = {key: [value] for key, value in budget_filter.exact_values.items() if key in SCOPE_KEYS}
    parts, names = [], pl.Series("name", [], pl.String)
    for frame in map(budget_filter.filter_frame, iter_spending(db, budgets, now, scope_filter)):
        parts.append(order.select_top_rows(frame, limit))
        names.append(frame["name"])
    # Unless the rows with spend sort first, each of them may displace a budget without spend.
    has_spend_first = order.is_descending and order.column in _SPEND_COLUMNS
    named, named_count = _load_named_definitions(
        db, budgets, budget_filter, order, limit + len(names) * (not has_spend_first)
    )
    inherited = _load_tenant_budgets(db, budgets, budget_filter)
    has_no_spend = ~pl.col("name").is_in(names.implode())
    unused = pl.concat([named, inherited]).unique("name").filter(has_no_spend)
    wildcard_names = _load_wildcard_names(db, budgets).implode()
    wildcard_row_count = pl.concat([names, unused["name"]]).is_in(wildcard_names).sum()
    rows = order.select_top_rows(pl.concat([*parts, build_unused_spending(unused, now)]), limit)
    return rows, named_count + int(wildcard_row_count)


def _load_named_definitions(
    db: Database, budgets: BudgetSet, budget_filter: BudgetFilter, order: BudgetOrder, limit: int
) -> tuple[pl.DataFrame, int]:
    """Return at least the first `limit` budgets without a wildcard, and their number."""
    condition, params = budget_filter.build_sql()
    condition += f" AND NOT {_HAS_WILDCARD_SQL} AND name NOT IN {{conflicts:Array(String)}}"
    params |= {"conflicts": list(budgets.conflicts)}
    stored = load_stored_definitions(db, condition, params, suffix=f"ORDER BY {order.definition_sql} LIMIT {limit}")
    in_file = budget_filter.filter_frame(budgets.file_definitions).filter(~HAS_WILDCARD)
    stored_count = stored.height if stored.height < limit else _count_stored(db, condition, params)
    return pl.concat([in_file, budgets.drop_conflicts(stored)]), in_file.height + stored_count


def _load_tenant_budgets(db: Database, budgets: BudgetSet, budget_filter: BudgetFilter) -> pl.DataFrame:
    """Return the budgets of the filter's tenant as a whole, so that one with `*` is listed before its first call."""
    layouts = [layout for layout in budgets.layouts if layout.keys == ("tenant",)]
    if not (layouts and budget_filter.tenant) or budget_filter.tenant == WILDCARD:
        return budgets.file_definitions.clear()
    scope = {"tenant": [budget_filter.tenant], "feature": [""], "user_id": [""]}
    definitions = budgets.load_definitions(db, scope | {"tenant": [budget_filter.tenant, WILDCARD]})
    return budget_filter.filter_frame(assign_budgets(pl.DataFrame(scope), definitions, layouts))


def _load_wildcard_names(db: Database, budgets: BudgetSet) -> pl.Series:
    names = budgets.file_definitions.filter(HAS_WILDCARD)["name"]
    if budgets.stored_count and any(layout.wildcard_keys for layout in budgets.layouts):
        stored = db.query_frame(f"SELECT name FROM stored_budgets WHERE {_HAS_WILDCARD_SQL}")["name"].cast(pl.String)
        return pl.concat([names, stored.filter(~stored.is_in(list(budgets.conflicts)))])
    return names


def _count_stored(db: Database, condition: str, params: Params) -> int:
    return int(db.query_value(f"SELECT count() FROM stored_budgets WHERE {condition}", params))
