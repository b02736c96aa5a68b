"""Parses the rows of a table into bill lines in US dollars."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

import polars as pl

from tokenbook_ledger.billing.bills.billing_periods import is_correction_row, mark_correction_lines
from tokenbook_ledger.billing.bills.currencies.conversion import NO_CONVERSION, Conversion
from tokenbook_ledger.billing.bills.currencies.converter import (
    CurrencyConverter,
    MissingRateError,
    UnknownCurrencyError,
)
from tokenbook_ledger.billing.bills.currencies.sources import find_currency_sources
from tokenbook_ledger.billing.bills.currency_codes import USD
from tokenbook_ledger.billing.bills.files.aggregation import NULL_LABELS, Row, aggregate_table
from tokenbook_ledger.billing.bills.files.table import Table
from tokenbook_ledger.billing.bills.files.times import is_longer_than_day
from tokenbook_ledger.billing.bills.formats.layout import Layout
from tokenbook_ledger.billing.bills.formats.registry import DAILY_ROWS_HINT
from tokenbook_ledger.billing.bills.lines import CLOUD_PROVIDERS, FEE, ZERO, BillLine
from tokenbook_ledger.billing.bills.omissions import FileTotals
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateBounds

_CURRENCY_HINT = "Pass the currency with --currency, as a code such as USD or EUR."


@dataclass
class ParsedRows:
    totals: FileTotals
    lines: list[BillLine] = field(default_factory=list)
    timestamps: set[datetime] = field(default_factory=set)
    """The hours of all rows other than corrections."""
    providers: set[str] = field(default_factory=set)
    row_count: int = 0
    notes: list[str] = field(default_factory=list)


def parse_rows(
    table: Table, layout: Layout, options: ReadOptions, expected_days: DateBounds, id_hashes: list[pl.Series] | None
) -> ParsedRows:
    parsed, counts = ParsedRows(FileTotals(layout)), defaultdict[str, Decimal](Decimal)
    sources = find_currency_sources(table, layout.columns, "cost")
    # Only the clouds bill in other currencies.
    implied_currency = USD if layout.has_only_model_rows else None
    converter = sources and CurrencyConverter(sources, options.currency, options.exchange_rate, implied_currency)
    for row in aggregate_table(table, sources.columns if sources else layout.columns, expected_days, id_hashes):
        if row["timestamp"] and not is_correction_row(row):
            parsed.timestamps.add(row["timestamp"])
        if not row["row_count"]:
            continue
        conversion = _resolve_conversion(converter, row) if converter else NO_CONVERSION
        lines = _parse_row_lines(row, layout)
        parsed.totals.add_row(row, lines, conversion)
        parsed.lines += map(conversion.convert_line, lines)
        parsed.providers.add(row.get("provider", layout.provider))
        parsed.row_count += row["row_count"]
        for name in layout.columns.counts:
            counts[name] += row[name] or ZERO
    parsed.notes += [layout.note.format_map(counts)] if layout.note else []
    parsed.notes += _generate_currency_notes(converter, layout) if converter else []
    return parsed


def _resolve_conversion(converter: CurrencyConverter, row: Row) -> Conversion:
    """Add the options that resolve it to each currency error."""
    try:
        return converter.resolve_conversion(row)
    except UnknownCurrencyError as error:
        raise UserError(f"{error} {_CURRENCY_HINT}") from None
    except MissingRateError as error:
        equations = f"'1 {error.currency} = X USD' or '1 USD = X {error.currency}'"
        raise UserError(f"{error} Pass --exchange-rate {equations}, with the rate in place of X.") from None


def _generate_currency_notes(converter: CurrencyConverter, layout: Layout) -> Iterator[str]:
    yield from converter.generate_notes()
    if converter.has_assumed_usd and layout.provider in CLOUD_PROVIDERS:
        yield "The file names no currency, so US dollars were assumed. If it has another, import it with --currency."


def _parse_row_lines(row: Row, layout: Layout) -> list[BillLine]:
    labels = {name: "" if row[name] in NULL_LABELS else row[name] for name in layout.columns.labels}
    lines = mark_correction_lines(row, list(layout.parse_row({**row, **labels})))
    has_usage = any(
        line.charge == "usage" and line.token_class != FEE and line.amount and not line.is_correction for line in lines
    )
    if has_usage and (end := labels.get("end")) and is_longer_than_day(row["timestamp"], end, layout.has_inclusive_end):
        hint = f"{DAILY_ROWS_HINT} {layout.daily_rows_hint}".strip()
        raise UserError(f"A row runs from {row['timestamp']:%Y-%m-%d} to {end[:40]!r}. {hint}")
    return lines
