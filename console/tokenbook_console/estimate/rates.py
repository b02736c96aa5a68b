"""Selects an estimate's provider, and converts explicit rates or a ledger's tariff to a card."""

from collections.abc import Callable, Mapping

from pydantic import ValidationError

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.rates.results import TariffDetails
from tokenbook_schemas.hints import suggest_close_match
from tokenbook_schemas.rate_card import CustomRateCard, normalize_model_name

# These have precedence over the clouds and gateways that list the same models.
_MODEL_VENDORS = ("openai", "anthropic", "google", "mistral", "cohere", "deepseek", "x-ai", "voyageai", "perplexity")
EXPLICIT_RATES_ID = "given"
"""The `price_basis` of an estimate with explicit rates, and the provider and model of the card that holds them."""

type TariffLookup = Callable[[str, str, str, int], TariffDetails]
"""Fetches a ledger's rates by provider, model, tier and input token count."""


def resolve_provider_and_model(card: Card, provider: str | None, model: str) -> tuple[str, str]:
    """The default provider is that of the card's own entries, else the model's vendor, else the only one listing it."""
    model = normalize_model_name(model.strip())
    if provider:
        return card.resolve_provider_id(provider.strip().lower()), model
    providers = {card.resolve_provider_id(rate.provider) for rate in card.own.rate if model in rate.model}
    providers |= {card.resolve_provider_id(alias.provider) for alias in card.own.alias if model in (alias.model or ())}
    prefix, _, suffix = model.partition("/")
    if not providers and suffix and prefix in card.list_prices.providers:
        return card.resolve_provider_id(prefix), suffix
    candidates = sorted(providers or _find_list_providers(card.list_prices, model))
    if len(candidates) > 1:
        raise UserError(f"Several providers price {model}. Name the provider: {', '.join(candidates)}.")
    return candidates[0] if candidates else "", model


def _find_list_providers(list_prices: ListPrices, model: str) -> list[str]:
    matches = {
        provider: match
        for provider in set(list_prices.providers.values())
        if (match := list_prices.find_model(provider, model)) and not match.is_from_fallback_provider
    }
    providers = [provider for provider, match in matches.items() if not match.is_loose_match] or list(matches)
    return [vendor for vendor in _MODEL_VENDORS if vendor in providers][:1] or providers


def build_unpriced_error(card: Card, provider: str, model: str) -> UserError:
    model_ids = [listed["id"] for owner, listed in card.list_prices.iter_models() if provider in ("", owner)]
    problem = f"{model} has no price" + (f" at {provider}" if provider else "")
    problem += " for some of these tokens." if model in model_ids else f".{suggest_close_match(model, model_ids)}"
    return UserError(f"{problem} Pass its rates, or a rate card that has them.")


def build_card_from_units(units: Mapping[str, tuple[object, int]]) -> Card:
    """Build a card with one rate, for `EXPLICIT_RATES_ID`. `units` maps each unit to its `usd` and `per`."""
    prices = {unit: {"usd": usd, "per": per} for unit, (usd, per) in units.items()}
    rate = {"provider": EXPLICIT_RATES_ID, "model": EXPLICIT_RATES_ID, "units": prices}
    try:
        own = CustomRateCard.model_validate({"rate": [rate]})
    except ValidationError as error:
        value = error.errors()[0]["input"]
        raise UserError(f"A rate is dollars per million tokens, such as 2.50, not {value!r}.") from None
    return Card(ListPrices.load_installed(), own)


def build_card_from_tariff(tariff: TariffDetails) -> Card:
    units = {rate.unit: (rate.usd * (100 - rate.discount_percent) / 100, rate.per) for rate in tariff.rates}
    return build_card_from_units(units)
