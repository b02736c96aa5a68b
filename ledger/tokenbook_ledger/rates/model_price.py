"""Sets one model's rate or alias in the current card. The card's other entries, comments and list prices remain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import tomlkit
from tomlkit.items import Array

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates.changes import append_card, finish_revisions, require_no_pending_revision
from tokenbook_ledger.rates.dashboard_entries import DASHBOARD_NOTE
from tokenbook_ledger.rates.diff import compare_cards
from tokenbook_ledger.rates.queries import describe_revision
from tokenbook_ledger.rates.repricing import Job
from tokenbook_ledger.rates.results import CardDiff, RateRevision, UpdateConfirmation
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.decimals import format_plain_decimal
from tokenbook_schemas.rate_card import Alias, CustomRate, normalize_model_name

_QUALIFIER_FIELDS = ("account", "start", "until", "tier", "speed", "region", "price_context", "above_input_tokens")
_TABLES = ("rate", "alias")


@dataclass(frozen=True)
class ModelPrice:
    """Either `usd_by_unit` or `alias_model` is set."""

    provider: str
    model: str
    """Empty for spend that has no model."""
    usd_by_unit: Mapping[str, Decimal] = frozendict()
    """Dollars for `get_unit_quantity` of each unit."""
    alias_model: str = ""
    alias_provider: str = ""


def get_unit_quantity(card: Card, unit: str) -> int:
    """Return the quantity that a price of `unit` is for, such as a million for tokens."""
    return card.units.by_name[unit].per if unit in card.units.by_name else 1


def find_model_price(card: Card, provider: str, model: str) -> ModelPrice:
    """Return the values of the entry that a new price would replace. They are empty if `card` has none."""
    for _, _, entry in _iter_model_entries(card, provider, model):
        if _is_qualified(entry):
            continue
        if isinstance(entry, Alias):
            return ModelPrice(provider, model, alias_model=entry.to or "", alias_provider=entry.to_provider or "")
        rates = card.build_own_rates(entry)
        usd_by_unit = {rate.unit: rate.usd * get_unit_quantity(card, rate.unit) / rate.per for rate in rates}
        return ModelPrice(provider, model, usd_by_unit)
    return ModelPrice(provider, model)


def preview_model_price(db: Database, price: ModelPrice) -> tuple[CardDiff, UpdateConfirmation]:
    """Raise `CardError` if the resulting card is invalid."""
    timeline = load_timeline(db)
    require_no_pending_revision(db, timeline)
    card = build_card(timeline.current, price)
    diff = compare_cards(db, timeline.current, card)
    if any(_is_qualified(entry) for _, _, entry in _iter_model_entries(card, price.provider, price.model)):
        note = "The card has other entries for this model, for certain accounts, tiers or dates. They keep precedence."
        diff = diff.model_copy(update={"warnings": [note, *diff.warnings]})
    return diff, UpdateConfirmation(revision=timeline.revision + 1, previewed_card=card.id)


def save_model_price(
    db: Database, price: ModelPrice, previewed: UpdateConfirmation, actor: str, reason: str
) -> Job[RateRevision]:
    """Make the previewed card current. Past calls keep their prices."""
    timeline = load_timeline(db)
    card = build_card(timeline.current, price)
    is_previewed = (timeline.revision + 1, card.id) == (previewed.revision, previewed.previewed_card)
    if not (entry := is_previewed and append_card(db, timeline, card, actor, reason)):
        raise UserError("The rates changed after the preview, so nothing was written. Check the new preview.")
    return finish_revisions(db, describe_revision(entry))


def build_card(current: Card, price: ModelPrice) -> Card:
    """Replace the model's entries that have no qualifier, such as an account or a date, by one for `price`."""
    document = tomlkit.parse(f"{current.text.rstrip()}\n".lstrip())
    for table, index, entry in reversed(list(_iter_model_entries(current, price.provider, price.model))):
        if not _is_qualified(entry):
            _remove_model(document[table], index, normalize_model_name(price.model))
    values: dict[str, Any] = {"provider": _resolve_provider(current, price.provider)}
    values |= {"model": price.model} if price.model else {}
    if price.alias_model:
        values |= {"to": price.alias_model} | ({"to_provider": price.alias_provider} if price.alias_provider else {})
    else:
        values |= _build_price_keys(current, price.usd_by_unit)
    entries = document.setdefault("alias" if price.alias_model else "rate", tomlkit.aot())
    new_entry = tomlkit.inline_table() if isinstance(entries, Array) else tomlkit.table()
    new_entry.update(values | {"note": DASHBOARD_NOTE})
    entries.append(new_entry)
    return read_card(tomlkit.dumps(document), "The card", current.list_prices)


def _iter_model_entries(card: Card, provider: str, model: str) -> Iterator[tuple[str, int, CustomRate | Alias]]:
    """Yield each entry that names the model, with its table and its index there."""
    provider, model = _resolve_provider(card, provider), normalize_model_name(model)
    for table in _TABLES:
        for index, entry in enumerate(getattr(card.own, table)):
            if card.resolve_provider_id(entry.provider) == provider and model in (entry.model or ()):
                yield table, index, entry


def _resolve_provider(card: Card, name: str) -> str:
    """An alias for all calls of a gateway makes its target's entries apply to them."""
    provider = card.resolve_provider_id(name.strip().lower())
    for alias in card.own.alias:
        if not (alias.model or _is_qualified(alias)) and card.resolve_provider_id(alias.provider) == provider:
            return card.resolve_provider_id(alias.to_provider or provider)
    return provider


def _is_qualified(entry: CustomRate | Alias) -> bool:
    return any(getattr(entry, name, None) is not None for name in _QUALIFIER_FIELDS)


def _remove_model(entries: Any, index: int, model: str) -> None:
    """An entry for several models remains for the others."""
    names = entries[index].get("model")
    others = [name for name in names if normalize_model_name(name.strip()) != model] if isinstance(names, list) else []
    if others:
        entries[index]["model"] = others
    else:
        del entries[index]


def _build_price_keys(card: Card, usd_by_unit: Mapping[str, Decimal]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, usd in usd_by_unit.items():
        number, unit = tomlkit.value(format_plain_decimal(usd)), card.units.by_name.get(name)
        if unit and unit.dimensions:
            keys[unit.price_key] = number
        else:
            unit_price = keys.setdefault("units", tomlkit.inline_table())
            unit_price[name] = {"usd": number, "per": get_unit_quantity(card, name)}
    return keys
