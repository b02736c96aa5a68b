"""The results of rate card queries and jobs."""

from typing import Annotated, Literal
from uuid import UUID

from pydantic import Field, PlainSerializer

from tokenbook_ledger.pricing.results import QuoteLine, RevisionKind
from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, GroupedRow, ResultModel, Timestamp
from tokenbook_schemas.rate_card import CustomRateCard

type CardSection = Literal["card", "rate", "discount", "alias", "supplement", "list"]


class RateRevision(ResultModel):
    """A timeline entry: `card` prices the calls from `start` up to, and excluding, `end`."""

    revision: int
    kind: RevisionKind
    """A `fill` covers only the calls that earlier revisions leave unpriced."""
    card: str
    start: Timestamp
    end: Timestamp
    actor: str
    reason: str
    recorded_at: Timestamp
    previewed_change_usd: ExactDecimal | None


class RateRevisionStatus(RateRevision):
    name: str | None
    list_prices: str
    finished: bool
    """False while stored events are still being re-priced."""


class RateRevisionList(ResultModel):
    current: str
    """The id of the card that prices new calls."""
    revisions: list[RateRevisionStatus]


class CardSummary(ResultModel):
    card: str
    """The card's id."""
    name: str | None
    list_prices: str
    """The source of the list prices, with its version."""


class CardDetails(CardSummary):
    text: str
    """The TOML source."""
    own: Annotated[CustomRateCard, PlainSerializer(lambda own: own.model_dump(mode="json", exclude_defaults=True))]
    """The parsed `text`, without default values."""


class TariffRate(ResultModel):
    unit: str
    usd: ExactDecimal
    """Dollars for `per` units, before the discount."""
    per: int
    own: bool
    """False for a list price."""
    discount_percent: ExactDecimal
    is_confirmed: bool = True
    """False if a call that uses the unit is flagged `unconfirmed_rate`."""


class TariffDetails(CardSummary):
    priced_as: str
    price_basis: str
    notes: list[str]
    rates: list[TariffRate]


class CostExplanation(ResultModel):
    """A token that is restricted to a tenant gets no `lines`, and null for the account and the rate card's fields."""

    event_id: UUID
    ts: Timestamp
    provider: str
    model: str
    requested_model: str
    service_tier: str
    speed: str
    region: str
    price_context: str
    account: str | None
    tenant: str
    usage_state: str
    billed_cost_usd: ExactDecimal | None
    estimated_cost_usd: ExactDecimal | None
    price_basis: str
    rate_card: str | None
    priced_as: str | None = None
    lines: list[QuoteLine] = Field(default_factory=list)
    notes: list[str]
    revision: RateRevision | None = None


class CardDifference(ResultModel):
    """`before` is null for an added value, and `after` for a removed value."""

    section: CardSection
    subject: str
    key: str
    before: str | None
    after: str | None


class CardDiff(ResultModel):
    before: CardSummary
    after: CardSummary
    differences: list[CardDifference]
    """The differences in own entries come first, then those in the supplement, then those in list prices."""
    warnings: list[str]


class CardApplyResult(CardDiff):
    revision: RateRevision | None
    """Null if the card was already the current card."""


class UpdateConfirmation(ResultModel):
    """The fields to add to the preview's request in order to confirm it."""

    revision: int
    previewed_card: str


class UpdatePreview(CardDiff):
    sha256: str
    """The hash of the uploaded document."""
    confirm: UpdateConfirmation


class ListPriceImpact(ResultModel):
    """How the newest list prices and supplement would change the events that were priced with other ones."""

    list_prices: str
    """The source of the newest list prices."""
    is_current: bool
    """The current card has the newest list prices and supplement."""
    compared_events: int
    compared_from: Timestamp | None
    """Set if there are too many events to compare. The figures then exclude those before this time."""
    changed_events: int
    newly_flagged_events: int
    increase_usd: ExactDecimal
    decrease_usd: ExactDecimal
    reprice_from: Timestamp | None
    """The start of a re-pricing that covers every event that may change. Null if none would."""
    notes: list[str]
    """The figures as sentences, with the commands to run. Empty if there is nothing to report."""

    @property
    def needs_action(self) -> bool:
        return not self.is_current or self.changed_events > 0


class PriceComparisonSums(ResultModel):
    calls: int
    changed_events: int
    unpriced_before: int
    unpriced_after: int
    approximate_after: int
    cost_before_usd: ExactDecimal
    cost_after_usd: ExactDecimal | None
    """Excludes the unpriced calls. Null if `pricing_after` is `unpriced`."""
    change_usd: ExactDecimal | None
    """Null if `cost_after_usd` is null or a call loses its price, because an unknown cost is not a saving."""
    newly_unpriced: int
    """The calls that lose all or part of their price."""
    pricing_after: Literal["priced", "partly_unpriced", "unpriced"]
    cost_before_is_partial: bool
    cost_after_is_partial: bool
    """The cost is a lower bound, by the rule of a usage report's `cost_is_partial`."""


class PriceComparisonRow(GroupedRow, PriceComparisonSums):
    """The sums for one value of the `by` dimension."""

    model_config = GroupedRow.model_config


class PriceComparison(ResultModel):
    by: str
    rows: list[PriceComparisonRow]
    """The rows without a `change_usd` come first, then the others in descending order of its absolute value."""
    total: PriceComparisonSums


class RepriceConfirmation(ResultModel):
    """The fields to add to the preview's request in order to confirm it."""

    start: Timestamp = Field(validation_alias="from", serialization_alias="from")
    end: Timestamp = Field(validation_alias="to", serialization_alias="to")
    revision: int
    previewed_card: str
    previewed_change_usd: ExactDecimal


class RepricePreview(PriceComparison):
    changed_months: list[str]
    """The months, such as 2027-01, in which an event changes. The change to a closed month becomes an adjustment."""
    confirm: RepriceConfirmation


class RepriceResult(ResultModel):
    revision: RateRevision


class RepriceResumeResult(ResultModel):
    resumed: list[int]
    """The revisions that were unfinished."""


class RateJobLine[T](ResultModel):
    """A line of a streamed job: `done` and `total` for progress, then `answer` on success or `detail` on failure."""

    done: int | None = OMIT_IF_NONE
    total: int | None = OMIT_IF_NONE
    answer: T | None = OMIT_IF_NONE
    detail: str | None = OMIT_IF_NONE
