"""Parses and validates a TOML rate card. Each error names its file, line, key and cause."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, combinations, islice

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tokenbook_ledger.config_files import FilePath, TomlError, parse_toml, read_text
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.pricing import names
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.pricing.units import INPUT, OUTPUT
from tokenbook_schemas.hints import suggest_close_match
from tokenbook_schemas.limits import MAX_CARD_BYTES
from tokenbook_schemas.rate_card import MAX_CUSTOM_UNITS, Alias, CustomRate, CustomRateCard, Discount, UnitPrice

_MAX_ERRORS = 20
_TABLE_MODELS: frozendict[str, type[BaseModel]] = frozendict(rate=CustomRate, discount=Discount, alias=Alias)

type _EntryError = tuple[Sequence[str | int], str]
"""A path (the table, the entry's index, and the keys within the entry), and the cause."""


class CardError(UserError):
    """The card is valid TOML, but has the invalid entries in `errors`."""

    def __init__(self, message: str, errors: Sequence[_EntryError]) -> None:
        super().__init__(message)
        self.errors = errors


def load_card(path: FilePath | None) -> Card:
    """Build a card from the installed list prices and, unless `path` is None, the rates in that file."""
    list_prices = ListPrices.load_installed()
    return Card(list_prices) if path is None else read_card(read_text(path, MAX_CARD_BYTES), str(path), list_prices)


def read_card(text: str, file: str, list_prices: ListPrices) -> Card:
    """Raise `UserError` with one line per validation error. `file` names `text` in those lines."""
    if re.search(r"[\ud800-\udfff]", text):  # JSON can encode a lone surrogate, but UTF-8 cannot.
        raise UserError(f"{file} is not valid Unicode text: it contains a lone surrogate.")
    try:
        tables = parse_toml(text, file, max_bytes=MAX_CARD_BYTES, parse_float=Decimal)
    except TomlError as error:
        raise UserError(f"{error}{_quote_error_line(text, str(error))}") from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")

    rate_keys = [*_get_field_keys(CustomRate), *(unit.price_key for unit in list_prices.units if unit.dimensions)]
    try:
        card = Card(list_prices, CustomRateCard.model_validate(tables), text)
        errors = list(islice(_find_unknown_keys(card, rate_keys), _MAX_ERRORS)) or _find_semantic_errors(card)
    except ValidationError as error:
        errors = [_convert_validation_error(details, rate_keys) for details in error.errors()[:_MAX_ERRORS]]
    if errors:
        raise CardError("\n".join(f"{file}{_format_path(text, path)}: {cause}" for path, cause in errors), errors)
    return card


def _quote_error_line(text: str, message: str) -> str:
    match = re.search(r"at line (\d+), column \d+\)$", message)
    lines = text.removeprefix("\ufeff").split("\n")
    return f": {lines[int(match[1]) - 1].strip()[:120]}" if match else ""


def _format_path(text: str, path: Sequence[str | int]) -> str:
    if len(path) < 2 or not isinstance(index := path[1], int):
        return f": {'.'.join(map(str, path))}"
    table, _, *keys = path
    headers = list(re.finditer(rf"^[ \t]*\[\[[ \t]*{table}[ \t]*]]", text, re.MULTILINE))
    line = f":{text.count('\n', 0, headers[index].start()) + 1}" if index < len(headers) else ""
    return f"{line}: [[{table}]] {index + 1}" + (f", {'.'.join(map(str, keys))}" if keys else "")


def _get_field_keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _convert_validation_error(details: ErrorDetails, rate_keys: list[str]) -> _EntryError:
    path, error_type = details["loc"], details["type"]
    table, key, depth = str(path[0]), str(path[-1]), len(path)
    if table == "rate" and depth == 3 and key not in rate_keys:
        return path, f"unknown key.{suggest_close_match(key, rate_keys)}"
    if error_type == "extra_forbidden":
        keys = _get_field_keys(_TABLE_MODELS.get(table, CustomRateCard) if depth < 4 else UnitPrice)
        return path, "unknown key." + (suggest_close_match(key, keys) or f" The keys are {', '.join(keys)}.")
    if error_type == "tuple_type" and depth == 1:
        return path, f"begin each entry with [[{table}]], in double brackets."
    if error_type in ("decimal_parsing", "decimal_type"):
        return path, f"write a plain number such as 2.50, not {str(details['input'])[:40]!r}."
    cause = "this key is required" if error_type == "missing" else details["msg"].removeprefix("Value error, ")
    return path, f"{cause.replace('Input should', 'must').replace('Decimal input should', 'must')}."


def _find_unknown_keys(card: Card, rate_keys: list[str]) -> Iterator[_EntryError]:
    for index, rate in enumerate(card.own.rate):
        for key in rate.model_extra or ():
            if key not in rate_keys:
                yield ("rate", index, key), f"unknown key.{suggest_close_match(key, rate_keys)}"
    if len(card.units.by_name) - len(card.list_prices.units) - 1 > MAX_CUSTOM_UNITS:
        yield ("rate", "units"), f"a card may define at most {MAX_CUSTOM_UNITS} units of its own."


def _find_semantic_errors(card: Card) -> list[_EntryError]:
    rate_errors = (_find_rate_errors(card, index, entry) for index, entry in enumerate(card.own.rate))
    errors = chain(*rate_errors, _find_alias_errors(card), _find_discount_errors(card), _find_conflicts(card))
    return list(islice(errors, _MAX_ERRORS))


def _find_rate_errors(card: Card, index: int, entry: CustomRate) -> Iterator[_EntryError]:
    """Check that the prices of `entry` charge each token exactly once."""
    units, path = card.units, ("rate", index)
    priced_units = [rate.unit for rate in card.build_own_rates(entry)]
    if not priced_units:
        yield path, "it has no price. Add keys such as input_mtok and output_mtok, or `units`."
    for unit in entry.units:
        if priced_units.count(unit) > 1:
            yield (*path, "units", unit), f"{units.by_name[unit].price_key} already prices this unit."
        elif unit in units.by_price_key:
            yield (*path, "units", unit), "this key belongs beside `provider`, not in `units`."

    # Each unit that needs a price, with the reason.
    required = {ancestor: f"{unit} is part of it" for unit in priced_units for ancestor in units.ancestors[unit]}
    for first, second in combinations((unit for unit in priced_units if units.by_name[unit].dimensions), 2):
        if intersection := units.find_intersection(first, second):
            required.setdefault(intersection, f"some tokens are both {first} and {second}")
    if INPUT in priced_units or OUTPUT in priced_units:
        for model in entry.model:
            listing = card.list_prices.find_billed_model(card.resolve_provider_id(entry.provider), model)
            for schedule in listing.model["prices"][-1:] if listing else ():
                required |= {unit: f"{model} bills it" for unit in (INPUT, OUTPUT) if unit in schedule["rates"]}
    for unit in sorted(required.keys() - set(priced_units)):
        yield (*path, units.by_name[unit].price_key), f"this price is missing, and {required[unit]}."


def _find_alias_errors(card: Card) -> Iterator[_EntryError]:
    list_prices = card.list_prices
    own_models = {(card.resolve_provider_id(rate.provider), model) for rate in card.own.rate for model in rate.model}
    providers = {*list_prices.providers, *(provider for provider, _ in own_models)}
    providers.update(resale.provider for resale in list_prices.supplement.resale)
    for index, alias in enumerate(card.own.alias):
        provider = card.resolve_provider_id(alias.to_provider or alias.provider)
        if provider not in providers:
            cause = f"{provider} has no list prices and no [[rate]].{suggest_close_match(provider, providers)}"
            yield ("alias", index, "to_provider" if alias.to_provider else "provider"), cause
        elif alias.to and (card.resolve_provider_id(alias.provider), alias.to) not in own_models:
            listing = list_prices.find_billed_model(provider, alias.to)
            if (listing is None or listing.is_loose_match) and not list_prices.supplement.is_router(provider, alias.to):
                hint = suggest_close_match(alias.to, list_prices.list_model_ids(provider))
                cause = f"{provider} lists no model {alias.to}, and no [[rate]] names it.{hint}"
                yield ("alias", index, "to"), cause


def _find_discount_errors(card: Card) -> Iterator[_EntryError]:
    list_prices = card.list_prices
    providers = {*list_prices.providers, *(resale.provider for resale in list_prices.supplement.resale)}
    providers.update(alias.provider for alias in card.own.alias if alias.model)
    aliased_models = {name for alias in card.own.alias for name in (alias.to, *(alias.model or ()))}
    for index, discount in enumerate(card.own.discount):
        provider = card.resolve_provider_id(discount.provider)
        if discount.provider not in providers:
            hint = suggest_close_match(discount.provider, providers)
            yield ("discount", index, "provider"), f"{provider} has no list prices to discount.{hint}"
            continue
        for model in discount.model or ():
            if model not in aliased_models and not list_prices.find_billed_model(provider, model):
                hint = suggest_close_match(model, list_prices.list_model_ids(provider))
                yield ("discount", index, "model"), f"{provider} lists no model {model}.{hint}"


def _find_conflicts(card: Card) -> Iterator[_EntryError]:
    gateways = {
        card.resolve_provider_id(alias.provider)
        for alias in card.own.alias
        if not (alias.model or alias.account or alias.start or alias.until)
    }
    for table in _TABLE_MODELS:
        first_indices: dict[tuple[object, ...], int] = {}
        for index, entry in enumerate(getattr(card.own, table)):
            if card.resolve_provider_id(entry.provider) in gateways and (entry.model or table != "alias"):
                cause = f"an [[alias]] maps all of {entry.provider}'s calls to another provider. Name that provider."
                yield (table, index, "provider"), cause
            for model in entry.model or (None,):
                if (first_index := first_indices.setdefault((model, *_build_selector(card, entry)), index)) != index:
                    cause = f"[[{table}]] {first_index + 1} covers the same calls. Set a later `from` on one of them."
                    yield (table, index), cause
                    break


def _build_selector(card: Card, entry: CustomRate | Discount | Alias) -> tuple[object, ...]:
    """Return the values, other than the model, that determine which calls `entry` matches."""
    selector = card.resolve_provider_id(entry.provider), entry.account, getattr(entry, "region", None), entry.start
    if isinstance(entry, CustomRate):
        tier, speed = names.normalize_tier(entry.tier), names.normalize_tier(entry.speed)
        return *selector, tier, speed, entry.price_context, entry.above_input_tokens
    return selector
