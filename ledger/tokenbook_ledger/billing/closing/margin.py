"""Adds revenue and margin to a statement. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from decimal import Decimal
from unicodedata import normalize

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.closing.allocation import UNTAGGED, sum_amounts
from tokenbook_ledger.billing.closing.results import MarginAmounts, Statement, StatementAmounts, TenantMargin

_MAX_LISTED_TENANTS = 10


def add_margins(statement: Statement, revenue: Mapping[str, Decimal]) -> Statement:
    """The margin is the revenue minus `total_usd`. It is null, not negative, for a tenant that `revenue` omits."""
    amounts: dict[str, StatementAmounts] = {row.tenant: row for row in statement.tenants}
    revenue = _normalize_tenant_names(revenue, amounts)
    without_revenue = sorted(amounts.keys() - revenue.keys() - {UNTAGGED})
    without_spend = sorted(revenue.keys() - amounts)
    amounts |= dict.fromkeys(without_spend, sum_amounts([]))
    notes = [
        f"{prefix} for: {', '.join(names[:_MAX_LISTED_TENANTS])}{' and more' * (len(names) > _MAX_LISTED_TENANTS)}."
        for prefix, names in (("No revenue was given", without_revenue), ("Revenue, but no spend,", without_spend))
        if names
    ]
    partial_tenants = {row.tenant for row in statement.tenants if row.metered_is_partial}
    tenants = [
        TenantMargin(
            tenant=key, metered_is_partial=key in partial_tenants, **dict(_compute_margin(row, revenue.get(key)))
        )
        for key, row in amounts.items()
    ]
    total = _compute_margin(statement.total, sum(revenue.values(), ZERO))
    return statement.model_copy(update={"tenants": tenants, "total": total, "notes": statement.notes + notes})


def _compute_margin(amounts: StatementAmounts, revenue_usd: Decimal | None) -> MarginAmounts:
    margin_usd = None if revenue_usd is None else revenue_usd - amounts.total_usd
    return MarginAmounts(
        **{name: getattr(amounts, name) for name in StatementAmounts.model_fields},
        revenue_usd=revenue_usd,
        margin_usd=margin_usd,
        margin_percent=round(margin_usd / revenue_usd * 100, 2) if revenue_usd and margin_usd is not None else None,
    )


def _normalize_tenant_names(revenue: Mapping[str, Decimal], tenants: Collection[str]) -> dict[str, Decimal]:
    """Match names to `tenants` case-insensitively, unless several tenants match."""
    tenants_by_key = group_by_key(tenants, lambda tenant: normalize("NFKC", tenant).casefold())
    normalized: dict[str, Decimal] = defaultdict(Decimal)
    for name, usd in revenue.items():
        matches = tenants_by_key[name.casefold()]
        normalized[matches[0] if len(matches) == 1 else name] += usd
    return dict(normalized)
