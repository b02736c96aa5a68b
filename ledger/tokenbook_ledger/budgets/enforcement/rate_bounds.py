"""Upper bounds of a model's rates, with which a process prices its own calls."""

import math
from decimal import ROUND_UP, Context
from fractions import Fraction

from tokenbook_ledger.budgets.enforcement.results import RateKey
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.tariff import TariffKey
from tokenbook_ledger.pricing.units import INPUT, TOKENS_FAMILY
from tokenbook_schemas.budget_protocol import NANOUSD_PER_USD

_TWO_DIGITS = Context(prec=2, rounding=ROUND_UP)
_CACHE_READ = "cache_read_tokens"


class RateBounds:
    """A bound is at least the list rate, so that it hides a discount. A higher own rate is rounded up to two digits."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._list_card = Card(card.list_prices) if card.entries else card

    def compute_rates(self, key: RateKey, timestamp_us: int, tenant: str | None = None) -> dict[str, float]:
        """Return 10^-9 dollars for one of each unit that has a rate.

        For a token that is restricted to `tenant`, an own rate is rounded up to a power of two instead.
        """
        own, listed = (_resolve_rates(card, key, timestamp_us) for card in (self.card, self._list_card))
        if _CACHE_READ in listed and INPUT in own:
            own.setdefault(_CACHE_READ, own[INPUT])
        if _CACHE_READ in own and INPUT in listed:
            listed.setdefault(_CACHE_READ, listed[INPUT])
        bounds = {unit: float(rate) for unit, rate in listed.items()}
        for unit, rate in own.items():
            if unit not in listed or rate > listed[unit]:
                bound = float(_TWO_DIGITS.divide(rate.numerator, rate.denominator))
                bounds[unit] = bound if tenant is None or not bound else 2.0 ** math.ceil(math.log2(bound))
        return bounds


def _resolve_rates(card: Card, key: RateKey, timestamp_us: int) -> dict[str, Fraction]:
    tariff_key = TariffKey(**key.model_dump(exclude={"input_tokens"}))
    tariff = card.resolve_tariff_at(tariff_key, timestamp_us, key.input_tokens)
    rates = {rate.unit: rate.usd_per_unit * NANOUSD_PER_USD for rate in tariff.rates}
    # A unit without a rate is charged as its ancestor. A process counts tokens in their totals already.
    inherited = {
        name: max(rates[ancestor] for ancestor in priced_ancestors)
        for name, unit in card.units.by_name.items()
        if unit.family != TOKENS_FAMILY and (priced_ancestors := card.units.ancestors[name] & rates.keys())
    }
    return inherited | rates
