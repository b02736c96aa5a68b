"""An exchange rate, written as an equation so that it states both its currency and its direction."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from tokenbook_ledger.billing.bills.currency_codes import USD, parse_currency_code
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.decimals import format_plain_decimal

_SIDE_PATTERN = r"\s*(\d{1,9}(?:\.\d{1,18})?)\s*([A-Za-z]{3})\s*"
_EQUATION_PATTERN = re.compile(f"{_SIDE_PATTERN}={_SIDE_PATTERN}", re.ASCII)
_CODES_ABOVE_PARITY = frozenset({"BHD", "CHF", "EUR", "FKP", "GBP", "GIP", "JOD", "KWD", "KYD", "OMR", "SHP"})
"""One unit of these currencies is usually worth more than one US dollar, and one unit of any other is not."""
_MAX_PARITY_DEVIATION = Decimal("1.1")
_MAX_USD_PER_UNIT = 4
_MAX_UNITS_PER_USD = 10**7


@dataclass(frozen=True)
class ExchangeRate:
    """`amount` units of `currency` equal `usd` US dollars. Both sides are kept, because a reciprocal is inexact."""

    currency: str
    amount: Decimal
    usd: Decimal

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `1 EUR = 1.08 USD` or `1 USD = 1380 KRW`. Reject a rate that is evidently inverted."""
        if not (match := _EQUATION_PATTERN.fullmatch(text)):
            raise UserError(
                f"{text[:40]!r} is not an exchange rate. Write both currencies, with a decimal point and no thousands"
                " separator, as in '1 EUR = 1.08 USD' or '1 USD = 1380 KRW'."
            )
        amounts = {parse_currency_code(match[index + 1]): Decimal(match[index]) for index in (1, 3)}
        usd = amounts.pop(USD, None)
        if usd is None or not amounts:
            raise UserError(f"The exchange rate {text!r} must have USD on exactly one side.")
        [(currency, amount)] = amounts.items()
        rate = cls(currency, amount, usd)
        rate.check_plausibility()
        return rate

    def check_plausibility(self) -> None:
        if min(self.amount, self.usd) <= 0:
            raise UserError(f"Both sides of the exchange rate '{self}' must be positive.")
        if self.parity_deviation > _MAX_PARITY_DEVIATION:
            raise UserError(self.describe_inversion())
        if self.usd > self.amount * _MAX_USD_PER_UNIT or self.amount > self.usd * _MAX_UNITS_PER_USD:
            raise UserError(f"The exchange rate '{self}' is implausible. Check its decimal point.")

    @property
    def parity_deviation(self) -> Decimal:
        """Above 1 if the rate puts `currency` on the unusual side of parity with the US dollar."""
        return self.amount / self.usd if self.currency in _CODES_ABOVE_PARITY else self.usd / self.amount

    def describe_inversion(self) -> str:
        comparison = "more" if self.currency in _CODES_ABOVE_PARITY else "less"
        return (
            f"The exchange rate '{self}' looks inverted: 1 {self.currency} is usually worth {comparison} than 1 USD."
            f" The inverse is '{ExchangeRate(self.currency, self.usd, self.amount)}'."
        )

    def __str__(self) -> str:
        sides = [f"{format_plain_decimal(self.amount)} {self.currency}", f"{format_plain_decimal(self.usd)} {USD}"]
        return " = ".join(reversed(sides) if self.usd == 1 else sides)
