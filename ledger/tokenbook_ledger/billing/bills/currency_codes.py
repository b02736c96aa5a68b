"""Maps currency labels, which are codes, signs and names, to ISO 4217 codes. The data is Babel's copy of the CLDR."""

import re
from contextlib import suppress
from functools import cache
from unicodedata import category, normalize

from babel import Locale, UnknownLocaleError
from babel.core import get_global
from babel.numbers import get_territory_currencies

from tokenbook_ledger.errors import UserError

USD = "USD"
# In an upper-case title, these codes are more likely to be English words.
_WORD_CODES = frozenset({"ALL", "TOP", "TRY"})


def parse_currency_code(text: str) -> str:
    if (code := text.strip().upper()) not in _load_territories_by_code():
        raise UserError(f"{text[:20]!r} is not a currency code. Write an ISO 4217 code, such as EUR.")
    return code


def is_currency_code(text: str) -> bool:
    return text.upper() in _load_territories_by_code()


def find_currency_code(label: str) -> str | None:
    """Return the code for a label such as `eur`, `Euro` or `€`. Return None if it is unknown or shared, as `$` is."""
    return label.upper() if is_currency_code(label) else _load_codes_by_label().get(_normalize_label(label))


def can_denote(label: str, code: str) -> bool:
    """Return whether `label` is a code, sign or name of the currency `code`, as `$` is of both USD and AUD."""
    if label_code := find_currency_code(label):
        return label_code == code
    return label == "$" if code == USD else _normalize_label(label) in _load_local_signs(code)


def find_currency_labels(text: str) -> list[str]:
    """Return the currency signs and upper-case codes in free text, such as `Costs in EUR`."""
    signs = re.findall(r"(?:\b[A-Z]{1,2})?\$", text) + [sign for sign in text if sign != "$" and category(sign) == "Sc"]
    codes = [word for word in re.findall(r"\b[A-Z]{3}\b", text) if is_currency_code(word) and word not in _WORD_CODES]
    return signs + codes + re.findall(r"(?i)\beuros?\b", text)


def _normalize_label(label: str) -> str:
    return re.sub(r"[\s.]", "", normalize("NFKC", label)).casefold()


@cache
def _load_territories_by_code() -> dict[str, list[str]]:
    """Include withdrawn currencies, which the bills of past months may have."""
    territories: dict[str, list[str]] = {}
    for territory, currencies in get_global("territory_currencies").items():
        for code, _, end_date, is_tender in currencies:
            if is_tender and (end_date is None or end_date[0] >= 2020):
                territories.setdefault(code, []).append(territory)
    return territories


@cache
def _load_codes_by_label() -> dict[str, str]:
    english, codes = Locale("en"), _load_territories_by_code()
    labels = {f"{code[:2]}$": code for code in codes}
    labels |= {english.currency_symbols.get(code, code): code for code in codes}
    labels |= {name + suffix: code for code in codes if (name := english.currencies.get(code)) for suffix in ("", "s")}
    labels |= {"US$": USD, "$US": USD, "USD$": USD, "$USD": USD}
    return {_normalize_label(label): code for label, code in labels.items() if label not in ("$", "¥")}


@cache
def _load_local_signs(code: str) -> frozenset[str]:
    """Return the signs that `code` has in the territories that use it."""
    signs = {Locale("en").currency_symbols.get(code, code)}
    for territory in _load_territories_by_code().get(code, ()):
        with suppress(UnknownLocaleError, ValueError):
            if code in get_territory_currencies(territory):
                signs.add(Locale.parse(f"und_{territory}").currency_symbols.get(code, code))
    return frozenset(map(_normalize_label, signs))
