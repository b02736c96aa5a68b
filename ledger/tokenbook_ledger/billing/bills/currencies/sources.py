"""Finds the columns, formats and titles of a table that state a currency or an exchange rate."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

import polars as pl

from tokenbook_ledger.billing.bills.currency_codes import USD, find_currency_code, find_currency_labels
from tokenbook_ledger.billing.bills.files import numbers
from tokenbook_ledger.billing.bills.files.aggregation import DOLLAR_FIELD, ColumnSpec
from tokenbook_ledger.billing.bills.files.column_names import normalize_column_name, split_units
from tokenbook_ledger.billing.bills.files.data_rows import TOTAL_WORD_PATTERN
from tokenbook_ledger.billing.bills.files.table import Table

RATE_FIELD = "units_per_usd"
_CURRENCY_COLUMNS = "currency currency_code billing_currency cost_currency ccy curr währung devise moneda moeda valuta"
# Only Google's names, whose direction is documented. A column such as `rate` could have either direction.
_RATE_COLUMNS = "currency_conversion_rate"
_TOTAL_PATTERN = rf"(?i){TOTAL_WORD_PATTERN}"
_RATE_PREAMBLE_KEY = "currencyexchangerate"


@dataclass(frozen=True)
class CurrencySources:
    columns: ColumnSpec
    """The format's columns, with the table's currency, dollar and rate columns."""
    column_name: str
    """The name of the column of amounts."""
    labels: tuple[str, ...]
    """The units in that column's name and number formats, and the currency that the preamble declares."""
    title_labels: tuple[str, ...]
    """The signs and codes in titles and footnotes."""
    units_per_usd: Decimal | None
    """The rate that the preamble declares."""
    uses_currency_column: bool
    """False if the amounts have their own code, as `CostInUsd` has beside `BillingCurrency`."""


def find_currency_sources(table: Table, columns: ColumnSpec, amount_field: str) -> CurrencySources | None:
    """Return None if `table` has no column for `amount_field`, as in a token export."""
    currency_aliases = f"{columns.labels.get('currency', '')} {_CURRENCY_COLUMNS}"
    columns = replace(columns, labels={**columns.labels, "currency": currency_aliases})
    indexes = columns.find_indexes(table.header) or {}
    if amount_field not in indexes:
        return None
    amount_index, dollar_index = _select_amount_columns(table, columns.amounts[amount_field], indexes[amount_field])
    pinned_indexes = {amount_field: amount_index} | ({} if dollar_index is None else {DOLLAR_FIELD: dollar_index})
    name = table.header[amount_index].strip()
    name_units = split_units(name)[1]
    declarations = {normalize_column_name(key): value.strip() for key, value in _list_declarations(table)}
    labels = [*name_units, *sorted(table.format_units.get(amount_index, ())), declarations.get("currency", "")]
    has_billing_currency = "currency" in indexes and "billing" in table.keys[indexes["currency"]]
    return CurrencySources(
        replace(
            columns,
            amounts={**columns.amounts, DOLLAR_FIELD: ""},
            rates={RATE_FIELD: _RATE_COLUMNS},
            pinned_indexes=pinned_indexes,
            amount_field=amount_field,
        ),
        name,
        tuple(filter(None, labels)),
        tuple(find_currency_labels(" ".join(_list_annotations(table)))),
        _parse_declared_rate(declarations.get(_RATE_PREAMBLE_KEY, ""), table.delimiter),
        uses_currency_column=not (has_billing_currency and any(map(find_currency_code, name_units))),
    )


def _select_amount_columns(table: Table, aliases: str, default_index: int) -> tuple[int, int | None]:
    """Return the column of original amounts, and the column with the same amounts in dollars, if there is one."""
    keys = [normalize_column_name(alias) for alias in aliases.split()]
    split_names = [split_units(name) for name in table.header]
    # Azure's FOCUS files have `x_BilledCostInUsd`.
    candidates = [index for key in keys for index, (base, _) in enumerate(split_names) if base in (key, f"x{key}")]
    codes = {index: set(map(find_currency_code, split_names[index][1])) for index in [default_index, *candidates]}
    foreign = [index for index in codes if codes[index] - {USD, None}]
    dollar = [index for index in codes if USD in codes[index] or (foreign and split_names[index][1] == ["$"])]
    if not dollar:
        return default_index, None
    unmarked = [] if codes[default_index] else [default_index]
    return next(((index, dollar[0]) for index in foreign + unmarked), (dollar[0], None))


def _list_annotations(table: Table) -> list[str]:
    """Return the cells of the titles, of a row of units below the header, and of footnotes and totals at the end."""
    unit_rows = [row for row in [table.read_first_row()] if not re.search(r"\d", "".join(row))]
    last_rows = [cells for row in table.read_last_rows() if (cells := [cell for cell in row if cell.strip()])]
    footer = [cells for cells in last_rows if len(cells) == 1 or re.match(_TOTAL_PATTERN, cells[0])]
    return [cell for row in (*table.preamble, *unit_rows, *footer) for cell in row]


def _list_declarations(table: Table) -> list[tuple[str, str]]:
    """Return the name and value of each preamble row such as `Currency,AUD`."""
    rows = ([cell for cell in row if cell.strip()] for row in table.preamble)
    return [(row[0], ",".join(row[1:])) for row in rows if len(row) > 1]


def _parse_declared_rate(text: str, delimiter: str | None) -> Decimal | None:
    def describe_cell(_: str, value: str) -> str:
        return f"The exchange rate {value[:40]!r} above the header"

    if not text:
        return None
    cells, detector = pl.Series([text]), numbers.DecimalMarkDetector()
    detector.scan_column(cells, is_count=False)
    rate: Decimal | None = numbers.parse_decimals(cells, detector.detect_mark(delimiter, describe_cell), describe_cell)[
        0
    ]
    return rate
