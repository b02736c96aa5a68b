"""The result of a reconciliation."""

from datetime import date
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from tokenbook_ledger.billing.bills.results import BillImport, ProviderAccount
from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, ResultModel, Timestamp

type Lead = Literal["never_seen", "embeddings", "key", "project", "tier", "hours", "days", "retries"]


class Cause(StrEnum):
    UNMETERED = "unmetered"
    MISSING_USAGE = "missing_usage"
    UNPRICED = "unpriced"
    WRONG_RATE = "wrong_rate"
    TIMING = "timing"
    FEES = "fees"
    OWN_KEY = "own_key"
    PROVISIONAL = "provisional"
    ROUNDING = "rounding"
    UNEXPLAINED = "unexplained"


class RateDifference(ResultModel):
    token_class: str
    metered_usd_per_million: ExactDecimal | None
    implied_usd_per_million: ExactDecimal | None
    ratio: ExactDecimal
    """The bill's rate divided by the ledger's."""


class GapFinding(ResultModel):
    """The part of one model's gap that has one cause."""

    cause: Cause
    provider: str
    account: str
    model: str
    usd: ExactDecimal | None
    tokens: int | None
    """Set instead of `usd` if the bill has only token counts."""
    detail: str
    next_step: str
    leads: list[Lead] | None = OMIT_IF_NONE
    """For `unmetered`, the likely sources."""
    rates: list[RateDifference] | None = OMIT_IF_NONE
    """For `wrong_rate`, the rates by token class."""
    fallbacks: list[str] | None = OMIT_IF_NONE
    """For `wrong_rate`, the price flags of the calls."""


class ReconciliationRow(ProviderAccount):
    model: str
    day: date
    token_class: str
    invoiced_usd: ExactDecimal | None
    metered_usd: ExactDecimal | None
    gap_usd: ExactDecimal | None
    invoiced_tokens: int | None
    metered_tokens: int
    gap_tokens: int | None
    provisional: bool


class ReconciliationTotals(ResultModel):
    invoiced_usd: ExactDecimal | None
    """Usage and fees, without credits and tax. Null if the bills have only token counts."""
    metered_usd: ExactDecimal | None
    gap_usd: ExactDecimal | None
    coverage: float | None
    """Metered divided by invoiced: in dollars, or else in tokens. Null if only the ledger has usage."""
    invoiced_tokens: int | None
    metered_tokens: int | None
    gap_tokens: int | None
    within_tolerance: bool
    metered_is_partial: bool = False
    """Whether `metered_usd` is a lower bound, because calls have no price or usage, or events were lost."""


class AccountReconciliation(ReconciliationTotals, ProviderAccount):
    pass


class BillFileSummary(ResultModel):
    name: str
    format: str
    row_count: Annotated[int, Field(alias="rows")]
    start: Annotated[date | None, Field(alias="from")]
    end: Annotated[date | None, Field(alias="to")]
    file_total_usd: ExactDecimal | None
    """The sum of all rows: `invoiced_usd`, `credits_usd`, `tax_usd` and the omitted amounts."""
    invoiced_usd: ExactDecimal | None
    credits_usd: ExactDecimal
    tax_usd: ExactDecimal
    omitted_usd_by_service: dict[str, ExactDecimal]
    tokens: int | None


class Reconciliation(ReconciliationTotals):
    tolerance_percent: ExactDecimal
    disputed_usd: ExactDecimal | None
    """The sum of the rows' absolute gaps, minus the bill's rounding error."""
    credits_usd: ExactDecimal
    tax_usd: ExactDecimal
    start: Annotated[date | None, Field(alias="from")]
    end: Annotated[date | None, Field(alias="to")]
    """Exclusive."""
    provisional_days: list[date]
    data_through: Timestamp | None
    notes: list[str]
    accounts: list[AccountReconciliation]
    causes: list[GapFinding]
    """By descending absolute amount. They sum to the gap."""
    rows: list[ReconciliationRow]
    files: list[BillFileSummary]
    """Empty if stored bills were compared."""
    bill_import: Annotated[BillImport | None, Field(alias="import")] = OMIT_IF_NONE
    """What the files replace. Absent if stored bills were compared."""
