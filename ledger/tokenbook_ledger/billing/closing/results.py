"""Statements of closed months. Field names are also the JSON keys of the documents in `closed_months`."""

from collections.abc import Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import Field

from tokenbook_ledger.billing.bills.results import ProviderAccount
from tokenbook_ledger.formatting import format_amount
from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, ResultModel, Timestamp
from tokenbook_schemas.decimals import format_plain_decimal

type InvoiceBasis = Literal["invoice", "bill", "bill and metered", "metered"]
type AdjustmentReason = Literal[
    "late events",
    "re-pricing",
    "late events and re-pricing",
    "retag",
    "bill revised",
    "bill removed",
    "bill imported later, less what was metered",
]


class CheckName(StrEnum):
    MONTH_NOT_ENDED = "month_not_ended"
    NOTHING_TO_CLOSE = "nothing_to_close"
    LEDGER_LAG = "ledger_lag"
    DEAD_LETTERS = "dead_letters"
    DROPPED_EVENTS = "dropped_events"
    LOST_RECORDS = "lost_records"
    UNFINISHED_REPRICING = "unfinished_repricing"
    UNFINISHED_RETAG = "unfinished_retag"
    UNPRICED = "unpriced"
    MISSING_USAGE = "missing_usage"
    APPROXIMATE_PRICE = "approximate_price"
    UNTAGGED = "untagged"
    PROVISIONAL_BILL = "provisional_bill"
    DOUBLE_COUNT = "double_count"
    DUPLICATE_BILL = "duplicate_bill"
    INVOICE_MISMATCH = "invoice_mismatch"
    UNBILLED_DAYS = "unbilled_days"
    NO_BILL = "no_bill"
    GAP = "gap"


_PARTIAL_COST_CHECKS = (
    *(CheckName.LEDGER_LAG, CheckName.DEAD_LETTERS, CheckName.DROPPED_EVENTS, CheckName.LOST_RECORDS),
    *(CheckName.UNPRICED, CheckName.MISSING_USAGE),
)


class Check(ResultModel):
    """One item of a month's checklist."""

    name: CheckName
    severity: Literal["blocker", "warning"]
    provider: str = ""
    """Empty if the item concerns all providers."""
    summary: str
    next_step: str
    link: str
    """The path of the dashboard page for `next_step`."""

    @property
    def can_be_acknowledged(self) -> bool:
        return self.severity == "blocker" and self.name not in (CheckName.MONTH_NOT_ENDED, CheckName.NOTHING_TO_CLOSE)


class StatementAmounts(ResultModel):
    """In whole cents. `total_usd` is the sum of the other four."""

    metered_usd: ExactDecimal
    unexplained_usd: ExactDecimal
    """The share of what the provider charged above the metered cost."""
    credits_usd: ExactDecimal
    tax_usd: ExactDecimal
    total_usd: ExactDecimal


class MarginAmounts(StatementAmounts):
    """Replaces `StatementAmounts` if the month has a revenue file. Null for a tenant that the file omits."""

    revenue_usd: ExactDecimal | None
    margin_usd: ExactDecimal | None
    margin_percent: ExactDecimal | None


# The key fields are in a last base class, which puts them first in the JSON.
class _TenantKey(ResultModel):
    tenant: str
    """Empty for spend without a tenant."""
    metered_is_partial: bool = False
    """Whether `metered_usd` is a lower bound."""


class _InvoiceKey(ProviderAccount):
    basis: InvoiceBasis
    """The source of the total."""
    metered_is_partial: bool = False
    """Whether `metered_usd` is a lower bound."""


class TenantAmounts(StatementAmounts, _TenantKey):
    pass


class TenantMargin(MarginAmounts, _TenantKey):
    pass


class InvoiceAmounts(StatementAmounts, _InvoiceKey):
    pass


class Adjustment(ResultModel):
    tenant: str | None
    """Null for a change in a bill."""
    provider: str
    account: str | None = OMIT_IF_NONE
    """Set for a `retag`. `(none)` stands for calls without an account."""
    reason: AdjustmentReason
    usd: ExactDecimal


class AdjustmentTable(NamedTuple):
    side: Literal["ledger", "bill"]
    rows: list[Adjustment]

    @property
    def total_usd(self) -> Decimal:
        return sum((row.usd for row in self.rows), Decimal(0))

    @staticmethod
    def format_change(usd: Decimal) -> str:
        """Show every decimal place, so that the displayed rows sum to the displayed total."""
        return format_amount(usd, max(2, len(format_plain_decimal(usd).partition(".")[2])), signed=True)


class BaseStatement(ResultModel):
    """The fields that a stored statement and the API's have in common."""

    month: str
    closed_at: Timestamp | None
    """Null in a preview."""
    closed_by: str | None
    total: MarginAmounts | StatementAmounts
    tenants: Sequence[TenantMargin | TenantAmounts]
    invoices: list[InvoiceAmounts]
    notes: list[str]
    checklist: list[Check] = Field(default_factory=list)
    """Blockers come first. Every blocker of a closed month was acknowledged."""
    reason: str = ""
    """The reason given for the close, which an acknowledgement requires."""
    digest: str = ""
    """Identifies the amounts and the checklist. Pass a preview's digest to close only if they are unchanged."""

    @property
    def blockers(self) -> list[Check]:
        return [check for check in self.checklist if check.severity == "blocker"]

    @property
    def is_metered_partial(self) -> bool:
        """Whether `metered_usd` is a lower bound."""
        return any(check.name in _PARTIAL_COST_CHECKS for check in self.checklist)


class Statement(BaseStatement):
    adjustments: list[Adjustment]
    """Changes since the close. The other fields exclude them."""

    @property
    def amount_columns(self) -> list[str]:
        """The names of the amount fields in `total` and `tenants`."""
        return list(type(self.total).model_fields)

    def describe_account(self, invoice: InvoiceAmounts) -> str:
        """An empty `account` stands for the provider's accounts that have no row of their own."""
        has_named_accounts = any(row.account for row in self.invoices if row.provider == invoice.provider)
        return invoice.account or ("(others)" if has_named_accounts else "(all)")

    @property
    def cost_without_revenue_usd(self) -> Decimal:
        """The cost of the tenants that the revenue file omits. The total margin includes it, and no tenant's does."""
        rows = [row for row in self.tenants if isinstance(row, TenantMargin) and row.revenue_usd is None]
        return sum((row.total_usd for row in rows), Decimal(0))

    @property
    def adjustment_tables(self) -> list[AdjustmentTable]:
        """The tables that have rows. They are opposite sides of one gap, so their totals must not be added."""
        tables = [
            AdjustmentTable("ledger", [row for row in self.adjustments if row.tenant is not None]),
            AdjustmentTable("bill", [row for row in self.adjustments if row.tenant is None]),
        ]
        return [table for table in tables if table.rows]


class ClosedMonth(ResultModel):
    month: str
    closed_at: Timestamp
    closed_by: str
    total_usd: ExactDecimal


class ClosedMonthList(ResultModel):
    months: list[ClosedMonth]


class ClosingChange(ResultModel):
    """An entry of the audit log."""

    at: Timestamp
    actor: str
    action: Literal["close", "revenue"]
    month: str
    reason: str
    old: dict[str, str]
    new: dict[str, str]
