"""What the user states about the files of an import."""

from dataclasses import dataclass, field
from typing import Self

from tokenbook_ledger.billing.bills.currencies.exchange_rates import ExchangeRate
from tokenbook_ledger.billing.bills.currency_codes import parse_currency_code
from tokenbook_ledger.billing.bills.lines import ALL_ACCOUNTS
from tokenbook_ledger.periods import DateFilter


@dataclass(frozen=True)
class ReadOptions:
    date_filter: DateFilter = field(default_factory=DateFilter)
    """The reader uses it to disambiguate dates, and does not filter rows by it."""
    account: str = ALL_ACCOUNTS
    currency: str | None = None
    """The ISO 4217 code of amounts that have no currency, or only a shared sign such as `$`."""
    exchange_rate: ExchangeRate | None = None
    """Converts amounts for which the file has neither a dollar column nor a rate."""
    sheet: str | None = None
    """The worksheet to read from a workbook that has several bills."""

    @classmethod
    def parse(
        cls,
        date_filter: DateFilter,
        account: str | None = None,
        currency: str | None = None,
        exchange_rate: str | None = None,
        sheet: str | None = None,
    ) -> Self:
        """Parse a request's parameters. An empty string, as from a blank form field, means the default."""
        return cls(
            date_filter,
            account or ALL_ACCOUNTS,
            parse_currency_code(currency) if currency else None,
            ExchangeRate.parse(exchange_rate) if exchange_rate else None,
            sheet or None,
        )
