"""The results of importing, listing, pulling, removing and restoring bills."""

from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field

from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp

type BillAction = Literal["import", "remove", "restore"]
type ChangeKind = Literal["usage", "correction", "credit", "tax", "tokens"]


class ProviderAccount(ResultModel):
    provider: str
    account: str
    """Empty for all accounts of the provider."""


class StoredBill(ResultModel):
    """The days of one import, provider, account and feed that no later import has replaced."""

    bill: str
    """The import's id."""
    provider: str
    account: str
    """Empty for a bill of all accounts."""
    feed: str
    first_day: date
    last_day: date
    days: int
    provisional_days: int
    invoiced_usd: ExactDecimal | None
    """Usage, fees and their corrections. Null unless `feed` is `cost`."""
    credits_usd: ExactDecimal
    tax_usd: ExactDecimal
    original_amounts: dict[str, ExactDecimal]
    """The sum of the amounts that were converted to dollars, by currency."""
    tokens: int | None
    file: str
    imported_by: Annotated[str, Field(alias="by")]
    imported_at: Annotated[Timestamp, Field(alias="at")]


class StoredBillList(ResultModel):
    bills: list[StoredBill]


class PulledBill(ProviderAccount):
    start: Annotated[date, Field(alias="from")]
    end: Annotated[date, Field(alias="to")]
    """Exclusive."""
    invoiced_usd: ExactDecimal
    notes: list[str]


class PulledBillList(ResultModel):
    pulled: list[PulledBill]


class BillChange(ProviderAccount):
    """The amounts of one month and kind that an operation replaces, and those that replace them."""

    month: str
    kind: ChangeKind
    """`usage` includes fees. `tokens` is a token export, whose dollar amounts are null."""
    first_day: date
    last_day: date
    before_usd: ExactDecimal | None
    after_usd: ExactDecimal | None
    change_usd: ExactDecimal | None
    before_tokens: int | None
    after_tokens: int | None


class AffectedBill(ResultModel):
    """The part of another import that stops or starts to count."""

    bill: str
    file: str
    outcome: Literal["superseded", "reinstated"]
    days: int
    usd: ExactDecimal


class BillEffect(ResultModel):
    """What an operation changes. An import of release 0.1.0 has no record of it."""

    changes: list[BillChange] = Field(default_factory=list)
    other_bills: list[AffectedBill] = Field(default_factory=list)
    closed_months: list[str] = Field(default_factory=list)
    """The closed months whose bills change."""
    omitted_usd_by_service: dict[str, ExactDecimal] = Field(default_factory=dict)
    """The amounts in the files that are not imported."""
    original_amounts: dict[str, ExactDecimal] = Field(default_factory=dict)
    """The sum of the imported amounts that were converted to dollars, by currency."""
    notes: list[str] = Field(default_factory=list)

    @property
    def change_usd(self) -> Decimal | None:
        """The net change of all kinds of charge. None if no dollar amount is affected."""
        amounts = [change.change_usd for change in self.changes if change.change_usd is not None]
        return sum(amounts, Decimal(0)) if amounts else None

    def compute_digest(self) -> str:
        return compute_digest(self.model_dump(mode="json", include={"changes", "other_bills", "closed_months"}))


class BillImport(BillEffect):
    bill: str | None
    """The import's id. Null for a preview, and if the files had nothing to store."""
    digest: str
    """Pass it as `previewed` to refuse the import if its effect is no longer this one."""


class BillRemoval(BillEffect):
    """The result of a removal or a restoration."""

    bill: str
    file: str
    days: int
    """The number of days whose bill changes."""
    digest: str
    """Pass it as `previewed` to refuse the operation if its effect is no longer this one."""


class BillOperation(BillEffect):
    at: Timestamp
    actor: str
    action: BillAction
    reason: str
    bill: str
    file: str
    providers: list[str]
    first_day: date
    last_day: date
    state: Literal["current", "partly superseded", "superseded", "removed"]
    """The import's present state."""


class BillHistory(ResultModel):
    operations: list[BillOperation]
    """Latest first."""
