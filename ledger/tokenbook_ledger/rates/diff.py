"""Compares two cards, value by value."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, cast

from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices, PriceSchedule
from tokenbook_ledger.pricing.timeline import load_timeline, query_server_time
from tokenbook_ledger.rates.card_warnings import collect_warnings
from tokenbook_ledger.rates.list_selection import IMPORT_SOURCE
from tokenbook_ledger.rates.queries import summarize_card
from tokenbook_ledger.rates.requests import DiffRequest
from tokenbook_ledger.rates.results import CardDiff, CardDifference, CardSection
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.decimals import format_plain_decimal

_QUALIFIER_KEYS = ("account", "tier", "speed", "region", "price_context", "above_input_tokens", "from")
_SUPPLEMENT_VALUE_KEYS = (
    *("default_rates", "rates", "replaces", "surcharges", "factor", "free", "unconfirmed", "to_provider", "until"),
    *("note", "source", "checked"),
)
_SECTION_RANKS = frozendict(supplement=1, list=2)
_CLAUSE_FORMATS = frozendict(equals="{}", starts_with="{}*", ends_with="*{}", contains="*{}*", regex="/{}/")

type _FlatCard = dict[tuple[CardSection, str], dict[str, str]]
"""Values by key, for each (section, subject)."""


def diff_card(db: Database, request: DiffRequest) -> CardDiff:
    timeline = load_timeline(db)
    old = timeline.get_card(request.against)
    return compare_cards(db, old, request.resolve_card(timeline, refresh_list_prices=True))


def compare_cards(db: Database, old: Card, new: Card) -> CardDiff:
    differences, warnings = list(iter_differences(old, new)), collect_warnings(db, new, old, query_server_time(db))
    return CardDiff(before=summarize_card(old), after=summarize_card(new), differences=differences, warnings=warnings)


def iter_differences(old: Card, new: Card) -> Iterator[CardDifference]:
    old_entries, new_entries = _flatten_own_card(old), _flatten_own_card(new)
    if old.list_prices.id != new.list_prices.id:
        old_entries |= _flatten_supplement(old.list_prices) | _flatten_list_prices(old.list_prices)
        new_entries |= _flatten_supplement(new.list_prices) | _flatten_list_prices(new.list_prices)
    for section, subject in sorted(old_entries | new_entries, key=lambda path: (_SECTION_RANKS.get(path[0], 0), path)):
        old_values, new_values = old_entries.get((section, subject), {}), new_entries.get((section, subject), {})
        for key in old_values | new_values:
            if (before := old_values.get(key)) != (after := new_values.get(key)):
                yield CardDifference(section=section, subject=subject, key=key, before=before, after=after)


def _flatten_own_card(card: Card) -> _FlatCard:
    tables = card.own.model_dump(mode="json", exclude_defaults=True)
    flat_card: _FlatCard = {("card", ""): {"name": tables.pop("name")}} if "name" in tables else {}
    for section, entries in tables.items():
        for entry in entries:
            qualifiers = [f"{key}={_strip_midnight(entry[key])}" for key in _QUALIFIER_KEYS if key in entry]
            for model in entry.get("model", [""]):
                subject = " ".join(filter(None, [entry["provider"], model, *qualifiers]))
                flat_card[cast(CardSection, section), subject] = dict(_flatten_values(entry))
    return flat_card


def _flatten_values(entry: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in entry.items():
        if key == "units":
            for unit, price in value.items():
                yield f"units.{unit}", f"{price['usd']} per {price.get('per', 1):,}"
        elif key not in ("provider", "model", *_QUALIFIER_KEYS):
            yield key, _strip_midnight(value)


def _strip_midnight(value: object) -> str:
    return str(value).removesuffix("T00:00:00Z")


def _flatten_supplement(list_prices: ListPrices) -> _FlatCard:
    """An entry's subject is its table and its selectors. Entries with the same subject are numbered."""
    tables = list_prices.supplement.model_dump(mode="json", exclude_defaults=True)
    units = tables.pop("units", {})
    flat_card: _FlatCard = {("supplement", f"unit {name}"): {"per": f"{per:,}"} for name, per in units.items()}
    subject_counts: Counter[str] = Counter()
    for table, entries in tables.items():
        for entry in (entry for entry in entries if entry["source"]):  # not the implicit entry of an old card
            selectors = {key: value for key, value in entry.items() if key not in _SUPPLEMENT_VALUE_KEYS}
            pairs = (text if key == "provider" else f"{key}={text}" for key, text in _flatten_fields(selectors))
            subject = " ".join([table, *pairs])
            subject_counts[subject] += 1
            suffix = f" ({subject_counts[subject]})" if subject_counts[subject] > 1 else ""
            values = {key: entry[key] for key in _SUPPLEMENT_VALUE_KEYS if key in entry}
            if entry["source"] == IMPORT_SOURCE:
                del values["checked"]  # the date of the import, which alone must not cause a new revision
            flat_card["supplement", subject + suffix] = dict(_flatten_fields(values))
    return flat_card


def _flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _format_field(value)


def _format_field(value: object, separator: str = ",") -> str:
    """A nested list is a range of hours. A verbose regular expression is put on one line."""
    if isinstance(value, list):
        return separator.join(_format_field(item, "-") for item in value)
    text = str(value).lower() if isinstance(value, bool) else _strip_midnight(value)
    return "".join(text.removeprefix("(?x)").split()) if text.startswith("(?x)") else text


def _flatten_list_prices(list_prices: ListPrices) -> _FlatCard:
    """Include everything that affects a price, so that two lists without differences are equivalent."""
    price_keys = {unit.name: unit.price_key for unit in list_prices.units}
    flat_card: _FlatCard = {
        ("list", f"unit {unit.name}"): {"price_key": unit.price_key, "per": f"{unit.per:,}", **unit.dimensions}
        for unit in list_prices.units
        if unit.dimensions
    }
    for provider_id, provider in json.loads(list_prices.document)["providers"].items():
        names = {"aliases": provider["also"], "fallback_providers": provider["borrows"]}
        flat_card["list", f"provider {provider_id}"] = {key: " ".join(ids) for key, ids in names.items() if ids}
    for provider, model in list_prices.iter_models():
        if "note" in model:  # added by the supplement, whose section shows it
            continue
        values = {}
        for schedule in (*model["prices"], *reversed(model["variants"])):
            for unit, tiers in schedule["rates"].items():
                prices = (_format_tier(threshold, usd) for threshold, usd in tiers)
                values[" ".join([price_keys[unit], *_format_conditions(schedule)])] = ", ".join(prices)
        values["names"] = " ".join(_CLAUSE_FORMATS[kind].format(text) for kind, text in model["match"])
        if model["context_window"]:
            values["context_window"] = f"{model['context_window']:,}"
        flat_card.setdefault(("list", f"{provider} {model['id']}"), values)
    return flat_card


def _format_tier(threshold: int, usd: str) -> str:
    return format_plain_decimal(Decimal(usd)) + (f" above {threshold:,}" if threshold >= 0 else "")


def _format_conditions(schedule: PriceSchedule) -> Iterator[str]:
    yield from (f"{key}={value}" for key, value in schedule.get("when", {}).items())
    if "from_s" in schedule:
        yield f"from={datetime.fromtimestamp(schedule['from_s'], UTC):%F}"
    if "daily_s" in schedule:
        yield "-".join(str(timedelta(seconds=second)) for second in schedule["daily_s"]) + " UTC"
