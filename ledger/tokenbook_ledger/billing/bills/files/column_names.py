"""Normalizes column names, and separates the unit from a name such as `Cost (€)`."""

import re
from unicodedata import normalize

from tokenbook_ledger.billing.bills.currency_codes import is_currency_code

_BRACKETED_UNIT_PATTERN = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_CODE_SUFFIX_PATTERN = re.compile(r"(.+?)(?:[\W_]*in)?[\W_]*([a-z]{3})", re.IGNORECASE)
_SYMBOL_PATTERN = re.compile(r"(?:\b[A-Z]{1,3})?[^A-Za-z0-9\s_./:*,\"'-]+")
_MAX_NAME_CHARS = 300


def normalize_column_name(name: str) -> str:
    """Return the same key for `lineItem/UsageType`, `line_item_usage_type` and `Line Item Usage Type`."""
    return re.sub(r"[^a-z0-9]", "", normalize("NFKC", name).lower())


def split_units(name: str) -> tuple[str, list[str]]:
    """Return the key of `name` without its units, and the units.

    A unit is text in brackets, a final currency code, or any symbol that `normalize_column_name` would discard.
    """
    name = normalize("NFKC", name[:_MAX_NAME_CHARS]).replace("\ufeff", "")
    units = [re.sub(r"(?i)^in ", "", unit.strip()) for unit in _BRACKETED_UNIT_PATTERN.findall(name)]
    name = _BRACKETED_UNIT_PATTERN.sub(" ", name)
    if symbols := _SYMBOL_PATTERN.findall(name):
        name = re.sub(r"(?i) in\s*$", "", _SYMBOL_PATTERN.sub(" ", name))
    if (match := _CODE_SUFFIX_PATTERN.fullmatch(name.strip())) and is_currency_code(match[2]):
        name, units = match[1], [*units, match[2]]
    return normalize_column_name(name), list(filter(None, units + symbols))
