"""Allocates invoices to tenants in whole cents. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from math import lcm
from operator import attrgetter
from typing import NamedTuple

from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.closing.results import InvoiceAmounts, InvoiceBasis, StatementAmounts, TenantAmounts

UNTAGGED = ""
_CENT, _NO_CENTS = Decimal("0.01"), Decimal("0.00")


class Amounts(NamedTuple):
    """The fields of `StatementAmounts`, which is too slow to build for each tenant of each invoice."""

    metered_usd: Decimal = ZERO
    unexplained_usd: Decimal = ZERO
    credits_usd: Decimal = ZERO
    tax_usd: Decimal = ZERO
    total_usd: Decimal = ZERO


@dataclass(frozen=True)
class Invoice:
    """The charges of one provider account. Credits are negative."""

    provider: str
    account: str
    basis: InvoiceBasis
    """The source of `usage_usd`."""
    usage_usd: Decimal
    credits_usd: Decimal
    tax_usd: Decimal
    metered: Mapping[str, Decimal]
    """The metered cost by tenant."""
    unbilled_usd: Decimal = ZERO
    """The part of `usage_usd` that no bill covers."""
    unbilled_days: frozenset[date] = frozenset()
    replaced_usage_usd: Decimal = ZERO
    """The `usage_usd` that an invoice total replaced."""
    partial_tenants: frozenset[str] = frozenset()
    """The tenants whose metered cost is a lower bound."""

    @property
    def label(self) -> str:
        return f"{self.provider} account {self.account}" if self.account else self.provider

    @property
    def gap_usd(self) -> Decimal:
        """The usage charges above the metered cost, in whole cents."""
        return round_to_cents(self.usage_usd - sum(self.metered.values()))


def round_to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(_CENT, "ROUND_HALF_UP")


def allocate_amount(amount: Decimal, weights: Mapping[str, Decimal]) -> dict[str, Decimal]:
    """Split `amount` by largest remainder, so each share is within a cent. If `weights` sum to 0, all is `UNTAGGED`."""
    cents = int(abs(round_to_cents(amount)) * 100)
    if not sum(weights.values()):
        weights = {UNTAGGED: Decimal(1)}
    if not cents:
        return dict.fromkeys(weights, _NO_CENTS)
    ratios = [weight.as_integer_ratio() for weight in weights.values()]
    scale = lcm(*{denominator for _, denominator in ratios})
    integers = [numerator * (scale // denominator) for numerator, denominator in ratios]
    total, shares, ranking = sum(integers), {}, []
    for name, weight in zip(weights, integers, strict=True):
        shares[name], remainder = divmod(cents * weight, total)
        ranking.append((-abs(remainder), name))
    for _, name in sorted(ranking)[: cents - sum(shares.values())]:
        shares[name] += 1
    unit = _CENT.copy_sign(amount)
    return {name: share * unit if share else _NO_CENTS for name, share in shares.items()}


def compute_invoice_amounts(invoice: Invoice) -> Amounts:
    total, credits, tax, metered = (
        round_to_cents(amount) or _NO_CENTS
        for amount in (
            invoice.usage_usd + invoice.credits_usd + invoice.tax_usd,
            invoice.credits_usd,
            invoice.tax_usd,
            sum(invoice.metered.values(), ZERO),
        )
    )
    return Amounts(metered, total - credits - tax - metered, credits, tax, total)


def allocate_invoice(invoice: Invoice) -> dict[str, Amounts]:
    """Return each tenant's amounts. Every field sums exactly to the invoice's."""
    amounts = compute_invoice_amounts(invoice)
    usage, credits, tax, metered = (
        allocate_amount(amount, invoice.metered)
        for amount in (
            amounts.metered_usd + amounts.unexplained_usd,
            amounts.credits_usd,
            amounts.tax_usd,
            amounts.metered_usd,
        )
    )
    return {
        tenant: Amounts(
            metered[tenant], usd - metered[tenant], credits[tenant], tax[tenant], usd + credits[tenant] + tax[tenant]
        )
        for tenant, usd in usage.items()
    }


def sum_amounts(rows: Iterable[StatementAmounts]) -> StatementAmounts:
    return StatementAmounts(**_sum_fields(map(attrgetter(*Amounts._fields), rows))._asdict())


def _sum_fields(rows: Iterable[tuple[Decimal, ...]]) -> Amounts:
    return Amounts(*(sum(column, ZERO) for column in zip(*rows, strict=True)))


def summarize_invoice(invoice: Invoice) -> InvoiceAmounts:
    key = {"provider": invoice.provider, "account": invoice.account, "basis": invoice.basis}
    amounts = compute_invoice_amounts(invoice)._asdict()
    return InvoiceAmounts.model_validate(amounts | key | {"metered_is_partial": bool(invoice.partial_tenants)})


def summarize_tenants(invoices: Sequence[Invoice]) -> list[TenantAmounts]:
    """Allocate each invoice separately, so that a tenant pays only for the provider accounts that it used."""
    partial_tenants = {tenant for invoice in invoices for tenant in invoice.partial_tenants}
    shares_by_tenant: dict[str, list[Amounts]] = {tenant: [] for tenant in partial_tenants}
    for invoice in invoices:
        for tenant, share in allocate_invoice(invoice).items():
            shares_by_tenant.setdefault(tenant, []).append(share)
    rows = [
        TenantAmounts(tenant=tenant, metered_is_partial=tenant in partial_tenants, **_sum_fields(shares)._asdict())
        for tenant, shares in shares_by_tenant.items()
    ]
    return sorted(rows, key=lambda row: (-row.total_usd, row.tenant))
