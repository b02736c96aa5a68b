"""The parameters of rate card operations, which are also the API's request bodies."""

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.pricing.timeline import Timeline
from tokenbook_ledger.rates.list_selection import select_list_prices
from tokenbook_schemas.event import Label

Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
# pydantic rejects a lone surrogate, which JSON can encode but ClickHouse cannot, only in a constrained string.
UnicodeText = Annotated[str, StringConstraints(min_length=0)]


class CardRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    card: str | None = None
    """The name of a stored card."""
    text: str | None = None
    """The TOML of a new card, which gets the newest list prices: the installed ones, or those of an update."""
    file: Label = "card"
    """Names `text` in error messages."""
    keep_list_prices: bool = False
    """Use the current card's list prices instead of the newest ones."""

    def resolve_card(self, timeline: Timeline, *, refresh_list_prices: bool = False) -> Card:
        """The default is the current card or, with `refresh_list_prices`, a new card built from its text."""
        if self.card and self.text is not None:
            raise UserError("Set `card` or `text`, not both.")
        if self.card:
            return timeline.get_card(self.card)
        if self.text is None and not refresh_list_prices:
            return timeline.current
        current_prices = timeline.current.list_prices
        list_prices = current_prices if self.keep_list_prices else select_list_prices(current_prices)
        if self.text is None:
            return read_card(timeline.current.text, "the current card", list_prices)
        if not self.text.strip():
            raise UserError(f"{self.file} is empty. To remove all your own rates, apply a card with only a `name`.")
        return read_card(self.text, self.file, list_prices)


class DiffRequest(CardRequest):
    against: str = "current"


class ApplyRequest(CardRequest):
    reason: Reason
    drop_dashboard_entries: bool = False
    """Apply the card even if it lacks rates or aliases that were entered in the dashboard."""


class PeriodRequest(CardRequest):
    start: str | None = Field(None, alias="from")
    end: str | None = Field(None, alias="to")


class WhatIfRequest(PeriodRequest):
    provider: Label | None = None
    model: Label | None = None
    where: dict[UnicodeText, list[UnicodeText]] = {}
    by: UnicodeText = "tenant"


class RepriceRequest(PeriodRequest):
    only_unpriced: bool = False
    newest_list_prices: bool = False
    """Combine the own rates of the stored card with the newest list prices, instead of its stored ones."""

    def resolve_card(self, timeline: Timeline, *, refresh_list_prices: bool = False) -> Card:
        if self.newest_list_prices and self.keep_list_prices:
            raise UserError("Set `newest_list_prices` or `keep_list_prices`, not both.")
        card = super().resolve_card(timeline, refresh_list_prices=refresh_list_prices)
        if not self.newest_list_prices:
            return card
        return read_card(card.text, f"card {card.id}", select_list_prices(timeline.current.list_prices))


class ConfirmRepriceRequest(RepriceRequest):
    """The preview's request, plus the `confirm` fields of its response and a reason."""

    reason: Reason
    revision: int
    previewed_card: str
    previewed_change_usd: Annotated[Decimal, Field(max_digits=38, decimal_places=12)]


class UpdateRequest(BaseModel, extra="forbid", use_attribute_docstrings=True):
    document: UnicodeText
    """The text of genai-prices' `data.json`."""
    source: Label = "data.json"
    """Names `document` in error messages and in the audit trail. The console never fetches it."""
    allow_older: bool = False
    """Accept a list that has fewer models and dated prices than the newest known list."""


class ConfirmUpdateRequest(UpdateRequest):
    """The preview's request, plus the `confirm` fields of its response and a reason."""

    reason: Reason
    revision: int
    previewed_card: str
