"""Links the metered amounts of statements and reconciliations to their calls.

Such an amount is rounded, covers only the billed days, or was stored at a month's close. It gets a link only if the
ledger's present total for that link has the same value.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import NamedTuple, Self

from tokenbook_console.dashboard.selection import build_link
from tokenbook_ledger.billing.bills.lines import ALL_ACCOUNTS, NO_ACCOUNT
from tokenbook_ledger.billing.closing.results import InvoiceAmounts, Statement
from tokenbook_ledger.billing.reconciliation.results import AccountReconciliation, Reconciliation
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.providers import normalize_account
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage.database import Database

_CENT = Decimal("0.01")


class CallsLink(NamedTuple):
    url: str
    total_usd: Decimal
    """The exact total of the page at `url`."""


@dataclass(frozen=True)
class StatementLinks:
    """A statement is allocated in whole cents, so its amounts may differ from the ledger's by less than a cent."""

    statement: Statement
    month: DateRange
    tenant_rows: Sequence[UsageRow]
    account_rows: Sequence[UsageRow]

    @classmethod
    def query_totals(cls, db: Database, statement: Statement, month: DateRange) -> Self:
        return cls(statement, month, _query_rows(db, month, "tenant"), _query_rows(db, month, "provider", "account"))

    def find_total_link(self) -> CallsLink | None:
        return _match_cents(_build_link(self.tenant_rows, self.month), self.statement.total.metered_usd)

    def find_tenant_link(self, tenant: str, metered_usd: Decimal) -> CallsLink | None:
        rows = [row for row in self.tenant_rows if row["tenant"] == tenant]
        return _match_cents(_build_link(rows, self.month, "tenant"), metered_usd)

    def find_invoice_link(self, invoice: InvoiceAmounts) -> CallsLink | None:
        """An invoice without an account covers the provider's accounts that have no invoice of their own."""
        accounts = [row.account for row in self.statement.invoices if row.provider == invoice.provider and row.account]
        has_account = _build_account_predicate([invoice.account] if invoice.account else accounts)
        rows = [row for row in self.account_rows if row["provider"] == invoice.provider]
        rows = [row for row in rows if has_account(row) == bool(invoice.account)]
        fields = ("provider", "account") if accounts else ("provider",)
        return _match_cents(_build_link(rows, self.month, *fields), invoice.metered_usd)


@dataclass(frozen=True)
class ReconciliationLinks:
    report: Reconciliation
    """Not rounded."""
    day_rows: Sequence[UsageRow]

    @classmethod
    def query_totals(cls, db: Database, report: Reconciliation) -> Self:
        days = DateRange(report.start, report.end) if report.start and report.end else None
        return cls(report, _query_rows(db, days, "provider", "account", "day") if days else [])

    def find_link(self, accounts: Sequence[AccountReconciliation], metered_usd: Decimal | None) -> CallsLink | None:
        """`metered_usd` is the unrounded sum of `accounts`."""
        keys = {(account.provider, account.account) for account in accounts}
        if not (compared_days := {row.day for row in self.report.rows if (row.provider, row.account) in keys}):
            return None
        days, providers = DateRange.from_days(compared_days), {account.provider for account in accounts}
        rows = [row for row in self.day_rows if row["provider"] in providers and date.fromisoformat(row["day"]) in days]
        if any(account.account == ALL_ACCOUNTS for account in accounts):
            link = _build_link(rows, days, "provider")
        else:
            has_account = _build_account_predicate([account.account for account in accounts])
            link = _build_link(list(filter(has_account, rows)), days, "provider", "account")
        return link if link and link.total_usd == metered_usd else None


def _query_rows(db: Database, days: DateRange, *group_by: str) -> Sequence[UsageRow]:
    return query_usage(db, UsageQuery(group_by, period=days.to_period())).rows


def _build_account_predicate(accounts: Collection[str]) -> Callable[[UsageRow], bool]:
    keys = set(map(normalize_account, accounts))
    return lambda row: normalize_account(row["account"] or NO_ACCOUNT) in keys


def _build_link(rows: Sequence[UsageRow], days: DateRange, *fields: str) -> CallsLink | None:
    """The URL filters each of `fields` by its values in `rows`, which must have all combinations that it selects."""
    if not rows:
        return None
    filters = {name: sorted({row[name] for row in rows}) for name in fields}
    url = build_link("/calls", {"from": days.start, "to": days.end} | filters)
    return CallsLink(url, sum((row.billed_cost_usd for row in rows), Decimal(0)))


def _match_cents(link: CallsLink | None, amount: Decimal) -> CallsLink | None:
    return link if link and abs(link.total_usd - amount) < _CENT else None
