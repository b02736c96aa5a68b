"""Converts the amounts of one row to US dollars."""

from dataclasses import dataclass
from decimal import Decimal

from tokenbook_ledger.billing.bills.currency_codes import USD
from tokenbook_ledger.billing.bills.files.numbers import MAX_ABSOLUTE_VALUE
from tokenbook_ledger.billing.bills.lines import BillLine
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.frames import to_money


@dataclass(frozen=True)
class Conversion:
    """`amount` units of `currency` equal `usd` US dollars. Both sides are kept, because a quotient is inexact."""

    currency: str = USD
    """USD if the amounts are dollars, or if the file has a dollar column and names no other currency."""
    amount: Decimal = Decimal(1)
    usd: Decimal = Decimal(1)

    def convert_amount(self, amount: Decimal) -> Decimal:
        if self.amount == self.usd:
            return amount
        if abs(usd := amount * self.usd / self.amount) > MAX_ABSOLUTE_VALUE:
            raise UserError(f"{amount:.0f} {self.currency} is too large in US dollars.")
        return to_money(usd)

    def convert_line(self, line: BillLine) -> BillLine:
        """The `cost_usd` and `rounding_usd` of `line` are still in `currency`."""
        if self == NO_CONVERSION:
            return line
        return line._replace(
            cost_usd=self.convert_amount(line.cost_usd),
            rounding_usd=self.convert_amount(line.rounding_usd),
            currency=self.currency,
            original_cost=None if self.currency == USD else line.cost_usd,
        )


NO_CONVERSION = Conversion()
