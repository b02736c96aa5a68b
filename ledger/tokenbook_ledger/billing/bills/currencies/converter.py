"""Determines each row's currency and exchange rate. An amount is in US dollars only if nothing indicates otherwise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from tokenbook_ledger.billing.bills.currencies.conversion import NO_CONVERSION, Conversion
from tokenbook_ledger.billing.bills.currencies.exchange_rates import ExchangeRate
from tokenbook_ledger.billing.bills.currencies.sources import RATE_FIELD, CurrencySources
from tokenbook_ledger.billing.bills.currency_codes import USD, can_denote, find_currency_code
from tokenbook_ledger.billing.bills.files.aggregation import DOLLAR_FIELD, NULL_LABELS, Row
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.frames import to_money

_DOLLAR_COLUMN_SOURCE = "with the file's dollar column"


class UnknownCurrencyError(UserError):
    """The file does not determine the currency of its amounts."""


class MissingRateError(UserError):
    """Amounts are in another currency, and there is no rate for it."""

    def __init__(self, message: str, currency: str = "") -> None:
        super().__init__(message)
        self.currency = currency


@dataclass
class CurrencyConverter:
    sources: CurrencySources
    user_currency: str | None = None
    user_rate: ExchangeRate | None = None
    implied_currency: str | None = None
    """The currency of a format that has only one."""
    has_assumed_usd: bool = False
    _currencies: dict[tuple[str, ...], str | None] = field(default_factory=dict)
    _totals: dict[tuple[str | None, str], list[Decimal]] = field(
        default_factory=lambda: defaultdict(lambda: [ZERO] * 2)
    )
    """By currency and source of the rate, the original total and the dollar total."""

    def resolve_conversion(self, row: Row) -> Conversion:
        """Prefer the row's dollar column, then the file's rate, then the user's rate."""
        if not any(to_money(row[name] or ZERO) for name in self.sources.columns.money_fields):
            return NO_CONVERSION
        currency_label = row["currency"] if self.sources.uses_currency_column else ""
        labels = tuple(label for label in (currency_label, *row["cell_units"].split()) if label not in NULL_LABELS)
        if labels not in self._currencies:
            self._currencies[labels] = self._resolve_currency((*self.sources.labels, *labels))
        if (currency := self._currencies[labels]) == USD:
            return NO_CONVERSION
        amount = to_money(row[self.sources.columns.amount_field] or ZERO)
        if row["has_dollar_amount"] and amount:
            conversion = Conversion(currency or USD, amount, to_money(row[DOLLAR_FIELD]))
            source = _DOLLAR_COLUMN_SOURCE
        elif currency:
            rate, source = self._select_rate(currency, row)
            conversion = Conversion(currency, rate.amount, rate.usd)
        else:
            return self._resolve_unmarked_row(row)
        totals = self._totals[currency, source]
        totals[:] = totals[0] + amount, totals[1] + conversion.convert_amount(amount)
        return conversion

    def generate_notes(self) -> Iterator[str]:
        """Describe each conversion, and each of the user's options that had no effect."""
        for (currency, source), (amount, usd) in self._totals.items():
            unit = currency or "in an unnamed currency"
            yield f"Converted {amount:,.2f} {unit} to {usd:,.2f} USD {source}."
        if self.user_rate and (self.user_rate.currency, self._user_rate_source) not in self._totals:
            yield f"The exchange rate '{self.user_rate}' was not used: the file has its own rate, or US dollar amounts."
        elif self.user_rate and self.user_rate.parity_deviation > 1:
            yield self.user_rate.describe_inversion()
        other_codes = sorted({code for code in self._currencies.values() if code and code != self.user_currency})
        if self.user_currency and other_codes:
            yield f"The currency {self.user_currency} was not applied to amounts in {', '.join(other_codes)}."

    @property
    def _subject(self) -> str:
        return f"The amounts in {self.sources.column_name[:60]!r}"

    @property
    def _user_rate_source(self) -> str:
        return f"at the given rate of {self.user_rate}"

    def _resolve_currency(self, labels: tuple[str, ...]) -> str | None:
        """Return None if there is no label, or only `$`. Titles count only if `labels` identify no currency."""
        title_labels = () if any(map(find_currency_code, labels)) else self._list_title_labels()
        labels = tuple(dict.fromkeys(labels + title_labels))
        code = next(filter(None, map(find_currency_code, labels)), None)
        if not code and set(labels) <= {"$"}:
            code = self.implied_currency or self.user_currency
        elif not code:
            code = self.user_currency or (self.user_rate.currency if self.user_rate else None)
        statement = f"{self._subject} are marked {' and '.join(repr(label[:20]) for label in labels[:4])}"
        if not code and set(labels) - {"$"}:
            raise UnknownCurrencyError(f"{statement}, which is not known to be US dollars.")
        if code and not all(can_denote(label, code) for label in labels):
            raise (UnknownCurrencyError if title_labels else UserError)(
                f"{statement}, so they may not be in {code}."
                " Check the column's name and number format, and the file's titles and footnotes."
            )
        return code

    def _list_title_labels(self) -> tuple[str, ...]:
        """A title may mention a currency in passing, so the user can select one of its currencies, or US dollars."""
        labels, code = self.sources.title_labels, self.user_currency
        return () if code and (code == USD or any(can_denote(label, code) for label in labels)) else labels

    def _get_file_rate(self, row: Row) -> Decimal | None:
        """A rate of 1 is for US dollars, or is a placeholder."""
        rate: Decimal | None = self.sources.units_per_usd if row[RATE_FIELD] is None else row[RATE_FIELD]
        return None if rate == 1 else rate

    def _select_rate(self, currency: str, row: Row) -> tuple[ExchangeRate, str]:
        if (units_per_usd := self._get_file_rate(row)) is not None:
            rate = ExchangeRate(currency, units_per_usd, Decimal(1))
            rate.check_plausibility()
            return rate, "at the file's rate" + (f" of {rate}" if row[RATE_FIELD] is None else "")
        if self.user_rate and self.user_rate.currency == currency:
            return self.user_rate, self._user_rate_source
        reason = f"the given rate is for {self.user_rate.currency}" if self.user_rate else "the file has no rate"
        raise MissingRateError(f"{self._subject} are in {currency}, and {reason}.", currency)

    def _resolve_unmarked_row(self, row: Row) -> Conversion:
        if self.user_rate:
            raise UnknownCurrencyError(f"An exchange rate was given. {self._subject} have no currency.")
        if self._get_file_rate(row) is not None or DOLLAR_FIELD in self.sources.columns.pinned_indexes:
            raise UnknownCurrencyError(f"The file has a rate or a dollar column. {self._subject} have no currency.")
        self.has_assumed_usd = True
        return NO_CONVERSION
