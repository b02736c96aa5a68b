"""Finds card entries that are valid but probably unintended."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from fractions import Fraction
from itertools import chain

from tokenbook_ledger.pricing import names
from tokenbook_ledger.pricing.basis import PriceSource
from tokenbook_ledger.pricing.card import Card, to_epoch_us
from tokenbook_ledger.pricing.list_prices import Conditions
from tokenbook_ledger.pricing.tariff import TariffKey
from tokenbook_ledger.rates.dashboard_entries import describe_dropped_entries
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.hints import suggest_close_match
from tokenbook_schemas.rate_card import CustomRate, Discount, normalize_model_name

_LOOKBACK = timedelta(days=1)
_MAX_LIST_PRICE_RATIO = 20
_MAX_WARNINGS = 50
_MAX_SPELL_CHECKS = 200  # Each takes milliseconds, and a card may name thousands of fine-tuned models.


def collect_warnings(db: Database, card: Card, current: Card, now: datetime) -> list[str]:
    warnings: dict[str, None] = dict.fromkeys(filter(None, [describe_dropped_entries(current, card)]))
    for warning in chain(_check_dates(card, current, now), _check_snapshots(db, card, now), _check_rates(card, now)):
        warnings[warning] = None
        if len(warnings) == _MAX_WARNINGS:
            break
    return list(warnings)


def _check_dates(card: Card, current: Card, now: datetime) -> Iterator[str]:
    current_entries = {entry.model_dump_json() for entry in current.entries}
    starts = (entry.start for entry in card.entries if entry.start and entry.model_dump_json() not in current_entries)
    if (earliest := min(starts, default=now)) < now:
        day = f"{earliest:%F}"
        yield f"Calls already made keep their prices. To backdate this card: tokenbook rates reprice --from {day}"


def _check_snapshots(db: Database, card: Card, now: datetime) -> Iterator[str]:
    """Find recent calls to a dated snapshot of a model that `card` names only without that date."""
    entries: list[CustomRate | Discount] = [*card.own.rate, *card.own.discount]
    own_models = {(card.resolve_provider_id(entry.provider), model) for entry in entries for model in entry.model or ()}
    if not own_models:
        return
    models_by_base_name = {(provider, names.get_base_model_name(model)): model for provider, model in own_models}
    rows = db.query_rows(
        "SELECT DISTINCT provider, model, requested_model FROM usage_raw WHERE ts >= {since:DateTime64(6, 'UTC')} "
        "ORDER BY ALL LIMIT 10000",
        {"since": now - _LOOKBACK},
    )
    for row in rows:
        provider, model = card.resolve_provider_id(row["provider"].lower()), normalize_model_name(row["model"])
        similar = models_by_base_name.get((provider, names.get_base_model_name(model)))
        if not similar or own_models & {(provider, model), (provider, normalize_model_name(row["requested_model"]))}:
            continue
        if card.resolve_tariff_at(TariffKey(**row), to_epoch_us(now)).source is not PriceSource.OWN:
            yield f"Recent calls name {provider} {model}, which the entry for {similar} does not cover. Add that name."


def _check_rates(card: Card, now: datetime) -> Iterator[str]:
    list_prices = card.list_prices
    remaining_spell_checks = _MAX_SPELL_CHECKS
    aliased_models = {name for alias in card.own.alias for name in (alias.to, *(alias.model or ()))}
    for number, entry in enumerate(card.own.rate, 1):
        provider = card.resolve_provider_id(entry.provider)
        if provider not in list_prices.providers:
            if hint := suggest_close_match(provider, list_prices.providers, 0.8):
                yield f"[[rate]] {number}: {provider} is not a listed provider.{hint}"
            continue
        for model in entry.model:
            if listing := list_prices.find_model(provider, model):
                list_usd_by_unit, _ = listing.get_rates(Conditions(int(now.timestamp())))
                for rate in card.build_own_rates(entry):
                    unit, list_usd = card.units.by_name[rate.unit], list_usd_by_unit.get(rate.unit, 0)
                    ratio = rate.usd_per_unit * unit.per / Fraction(list_usd) if rate.usd and list_usd else 1
                    if not 1 / _MAX_LIST_PRICE_RATIO < ratio < _MAX_LIST_PRICE_RATIO:
                        problem = f"{unit.price_key} is far from the list price of {list_usd:f}"
                        yield f"[[rate]] {number}: {problem}. Check the unit."
            elif model and model not in aliased_models and remaining_spell_checks:
                remaining_spell_checks -= 1
                if hint := suggest_close_match(model, list_prices.list_model_ids(provider), 0.85):
                    yield f"[[rate]] {number}: {provider} lists no model {model}.{hint}"
