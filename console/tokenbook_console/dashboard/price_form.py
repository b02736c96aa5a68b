"""Converts between the fields of the price form and a `ModelPrice`, and rejects likely mistakes."""

from collections.abc import Iterable, Mapping
from decimal import Decimal

from tokenbook_console.dashboard.filters import format_label
from tokenbook_console.dashboard.forms import FormState
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.card_file import CardError
from tokenbook_ledger.pricing.units import INPUT, OUTPUT
from tokenbook_ledger.rates.model_price import ModelPrice, get_unit_quantity
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_schemas.decimals import format_plain_decimal

_TOKEN_UNITS = (INPUT, OUTPUT, "cache_read_tokens", "cache_write_tokens")
_MILLION = 10**6
# A price for one token is below the minimum, and a price for a million tokens is above it.
_MIN_USD_PER_MILLION, _MAX_USD_PER_MILLION = Decimal("0.001"), Decimal(2000)
_ALIAS_FIELDS = frozendict(to="alias_model", to_provider="alias_provider", provider="alias_provider")


def list_unit_fields(card: Card, other_units: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Map each unit to its field's label and hint. The field's name is `usd.UNIT`."""
    fields = {}
    for unit in dict.fromkeys((*_TOKEN_UNITS, *filter(None, other_units))):
        quantity = get_unit_quantity(card, unit)
        hint = {1: "USD each", _MILLION: "USD per million"}.get(quantity, f"USD per {quantity:,}")
        is_token_unit = unit.endswith("_tokens") and quantity == _MILLION
        fields[unit] = format_label(unit.removesuffix("_tokens")), hint + " tokens" * is_token_unit
    return fields


def build_form(price: ModelPrice) -> FormState:
    values = {f"usd.{unit}": format_plain_decimal(usd) for unit, usd in price.usd_by_unit.items()}
    return FormState(values | {"alias_model": price.alias_model, "alias_provider": price.alias_provider})


def parse_price(
    form: FormState, card: Card, provider: str, model: str, units: Iterable[str], usage: UsageRow
) -> ModelPrice:
    """The result is valid only if `form.errors` stays empty. `usage` is the model's, in the page's period."""
    usd_by_unit = {unit: usd for unit in units if (usd := form.parse_decimal(f"usd.{unit}")) is not None}
    has_rates = bool(usd_by_unit or form.errors)
    if form["alias_model"] and has_rates:
        form.errors["alias_model"] = "Enter rates or a model, not both."
    elif form["alias_provider"] and not form["alias_model"]:
        form.errors["alias_model"] = "Enter one of that provider's models."
    elif not form["alias_model"] and not has_rates:
        form.errors[f"usd.{INPUT}"] = "Enter the rates, or a model to price it as."
    elif has_rates:
        _check_token_rates(form, card, usd_by_unit, usage)
    return ModelPrice(provider, model, usd_by_unit, form["alias_model"], form["alias_provider"])


def _check_token_rates(form: FormState, card: Card, usd_by_unit: Mapping[str, Decimal], usage: UsageRow) -> None:
    for unit, usd in usd_by_unit.items():
        if not unit.endswith("_tokens") or get_unit_quantity(card, unit) != _MILLION:
            continue
        if 0 < usd < _MIN_USD_PER_MILLION:
            converted = format_plain_decimal(usd * _MILLION)
            form.errors[f"usd.{unit}"] = f"This looks like the price of one token. For a million, enter {converted}."
        elif usd > _MAX_USD_PER_MILLION:
            form.errors[f"usd.{unit}"] = f"This is over ${_MAX_USD_PER_MILLION:,} per million. Check the decimal point."
    if usd_by_unit.keys() & _TOKEN_UNITS:
        for unit in _TOKEN_UNITS:
            if (count := getattr(usage, f"billed_{unit}")) and unit not in usd_by_unit:
                message = f"The calls used {count:,} {unit.replace('_', ' ')}. Enter their price."
                form.errors.setdefault(f"usd.{unit}", message)


def assign_card_errors(form: FormState, card: Card, units: Iterable[str], error: CardError) -> None:
    """Store each error under the field of its key, or as the whole form's if there is no such field."""
    price_keys = {card.units.by_name[unit].price_key: unit for unit in units if unit in card.units.by_name}
    for path, cause in error.errors:
        key = str(path[-1])
        if path[0] == "alias" and key in _ALIAS_FIELDS and form["alias_model"]:
            hint = " Enter the provider that lists that model." if key == "provider" else ""
            form.errors.setdefault(_ALIAS_FIELDS[key], cause.replace("[[rate]]", "rate on your card") + hint)
        elif path[0] == "rate" and key in price_keys:
            form.errors.setdefault(f"usd.{price_keys[key]}", cause[:1].upper() + cause[1:])
        else:
            form.errors[""] = str(error)
