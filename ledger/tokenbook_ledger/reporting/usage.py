"""Queries spend, grouped and filtered by dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import MIN_TIMESTAMP, Period
from tokenbook_ledger.reporting import completeness
from tokenbook_ledger.reporting.certainty import compute_change
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS, Filters, QueryBinder
from tokenbook_ledger.reporting.group_order import GroupOrder
from tokenbook_ledger.reporting.group_sums import (
    COST_MEASURES,
    PERIOD_PREFIXES,
    GroupPage,
    PeriodMeasures,
    Sums,
    list_key_names,
    query_group_sums,
)
from tokenbook_ledger.reporting.group_sums import QUERY_LIMITS as QUERY_LIMITS
from tokenbook_ledger.reporting.results import UsageReport, UsageRow, UsageTotal
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import MEASURES
from tokenbook_ledger.storage.sources import has_hourly_totals, list_expiring_parts, retry_stale_reads

MAX_ROWS = 250_000
MAX_GROUP_BY_FIELDS = 12
_CHANGE_SORT_KEYS = [f"abs(sum_{name} - previous_sum_{name}) DESC" for name in ("billed_cost_usd", "calls")]


@dataclass(frozen=True)
class UsageQuery:
    group_by: Sequence[str] = ()
    filters: Filters = field(default_factory=dict)
    period: Period = field(default_factory=Period)
    limit: int | None = None
    """The maximum number of rows. The total still covers all rows."""
    tenant: str | None = None
    """Restricts the query to this tenant's rows, regardless of `filters`."""
    is_cost_only: bool = False
    """If true, a report sums only `COST_MEASURES`, which is faster. Reading another one raises `AttributeError`."""

    def get_group_names(self) -> list[str]:
        if len(names := list(dict.fromkeys(self.group_by))) > MAX_GROUP_BY_FIELDS:
            raise UserError(f"A query may group by at most {MAX_GROUP_BY_FIELDS} fields.")
        return names


def query_usage(db: Database, query: UsageQuery, order: GroupOrder | None = None) -> UsageReport:
    return _query_periods(db, query, [query.period], order)


def compare_usage(db: Database, query: UsageQuery, shift: timedelta, order: GroupOrder | None = None) -> UsageReport:
    """Add each row's cost in the period that is `shift` earlier. The default order is by descending absolute change."""
    check_comparable(query)
    return _query_periods(db, query, [query.period, query.period.shift_back(shift)], order)


def check_comparable(query: UsageQuery) -> None:
    if query.period.start == MIN_TIMESTAMP:
        raise UserError("A comparison needs a period: set `since` or `from`.")
    if set(query.group_by) & set(TIME_DIMENSIONS):
        raise UserError("A comparison cannot be grouped by time.")
    if query.filters.keys() & TIME_DIMENSIONS:
        raise UserError("A comparison cannot be filtered by time. Use `from` and `to` instead of that filter.")


@retry_stale_reads
def _query_periods(db: Database, query: UsageQuery, periods: list[Period], order: GroupOrder | None) -> UsageReport:
    """`periods` has the query's period and, in a comparison, the previous period.

    The gaps are read before the seals and the sums, so that the sums include every record before `data_through`.
    """
    names = query.get_group_names()
    UsageRow.check_dimensions(names)
    binder = QueryBinder(db, query.tenant)
    key_expressions = list(map(binder.resolve_dimension, names))
    condition = binder.build_filter_condition(query.filters)
    gaps = [_query_gaps_with_retention(binder, period, query.filters) for period in periods]
    limit = min(query.limit or MAX_ROWS, MAX_ROWS)
    sort_expressions = _list_sort_expressions(names, order, is_comparison=len(periods) > 1)
    page = GroupPage(sort_expressions, order.offset if order else 0, limit + 1)  # one more row detects truncation
    measures = [COST_MEASURES if query.is_cost_only else MEASURES, COST_MEASURES]
    period_measures = [PeriodMeasures(*pair) for pair in zip(periods, measures, strict=False)]
    total, groups, categories = query_group_sums(binder, key_expressions, condition, period_measures, page)
    if len(groups) > MAX_ROWS and limit != query.limit:
        raise UserError(f"Over {MAX_ROWS:,} rows match. Group by fewer fields, narrow the period or set a limit.")
    labels = ({name: group[f"key_{index}"] for index, name in enumerate(names)} for group in groups[:limit])
    rows = (
        keys | _compute_measures(group, gaps, keys.get("tenant")) for keys, group in zip(labels, groups, strict=False)
    )
    reasons = {
        f"{prefix}partial_reasons": completeness.list_partial_reasons(_extract_sums(total, prefix), period_gaps)
        for prefix, period_gaps in zip(PERIOD_PREFIXES, gaps, strict=False)
    }
    losses = {name: getattr(gaps[0], name) for name in ("dead_letters", "dropped_events", "lost_records")}
    return UsageReport(
        rows=[_build_row(UsageRow, values) for values in rows],
        total=_build_row(UsageTotal, _compute_measures(total, gaps) | reasons | losses),
        covers=categories,
        data_through=gaps[0].data_through,
        truncated=len(groups) > limit,
    )


def _query_gaps_with_retention(binder: QueryBinder, period: Period, filters: Filters) -> completeness.IngestionGaps:
    """Add a reason if the query reads raw events from before the retention cutoff."""
    gaps = completeness.query_ingestion_gaps(binder.db, period, tenant=binder.tenant, filters=filters)
    if raw_parts := list_expiring_parts(period, binder.fields):
        cutoff = retention.load_retention_cutoff(binder.db)
        if cutoff > max(min(part.start for part in raw_parts), retention.NO_RETENTION_CUTOFF):
            subject = "parts of an hour" if has_hourly_totals(binder.fields) else "these fields"
            gaps.reasons.append(f"{subject} need raw events, which are retained only from {cutoff:%Y-%m-%d}")
    return gaps


def _list_sort_expressions(names: list[str], order: GroupOrder | None, *, is_comparison: bool) -> list[str]:
    keys = list_key_names(len(names))
    if order and keys:
        return [order.build_sort_sql(keys)]
    if is_comparison:
        return _CHANGE_SORT_KEYS
    return [key for name, key in zip(names, keys, strict=True) if name in TIME_DIMENSIONS]


def _extract_sums(group: Sums, prefix: str = "") -> dict[str, Any]:
    return {name: group[column] for name in MEASURES if (column := f"{prefix}sum_{name}") in group}


def _build_row[Row: UsageRow](model: type[Row], values: dict[str, Any]) -> Row:
    """A measure that `values` lacks is left unset, so that it cannot be mistaken for zero."""
    omitted = {name: 0 for name in MEASURES if name not in values}
    row = model.model_validate(values | omitted)
    for name in omitted:
        del vars(row)[name]
    return row


def _compute_measures(group: Sums, gaps: list[completeness.IngestionGaps], tenant: str | None = None) -> dict[str, Any]:
    """Return the values of `UsageRow`'s fields. `gaps` has one entry for each period."""
    current = _extract_sums(group)
    current |= completeness.compute_cost_flags(current, gaps[0], tenant)
    if len(gaps) == 1:
        return current
    previous = _extract_sums(group, "previous_")
    previous |= completeness.compute_cost_flags(previous, gaps[1], tenant)
    current |= {f"previous_{name}": previous[name] for name in ("calls", "billed_cost_usd", "cost_is_partial")}
    change = compute_change(
        current["billed_cost_usd"],
        previous["billed_cost_usd"],
        is_current_partial=current["cost_is_partial"],
        is_previous_partial=previous["cost_is_partial"],
    )
    return current | {"change_usd": change.usd, "change_certainty": change.certainty}
