"""Reads a spreadsheet of revenue by tenant."""

import re
from collections import defaultdict
from dataclasses import replace
from decimal import Decimal

import polars as pl

from tokenbook_ledger.billing.bills.currencies.converter import (
    CurrencyConverter,
    MissingRateError,
    UnknownCurrencyError,
)
from tokenbook_ledger.billing.bills.currencies.sources import find_currency_sources
from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row, aggregate_table
from tokenbook_ledger.billing.bills.files.data_rows import TOTAL_WORD_PATTERN
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.files.times import parse_months
from tokenbook_ledger.billing.bills.files.unpacking import open_table
from tokenbook_ledger.billing.bills.formats.layout import HALF_CENT_USD
from tokenbook_ledger.billing.bills.grouping import sum_by_key
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_schemas.decimals import format_plain_decimal

_TOTAL_PATTERN = re.compile(rf"({TOTAL_WORD_PATTERN}( (revenue|usd|for .*|\(.*\)|\w* ?20\d\d.*))?\W*)?", re.IGNORECASE)
_FOOTNOTE_PATTERN = re.compile(r"^\W|:|(\s+\S+){3}")
_COLUMNS = ColumnSpec(
    "tenant revenue",
    labels={"tenant": "tenant tenant_id customer", "month": "month period date", "currency": "currency"},
    amounts={"revenue": "revenue revenue_usd amount amount_usd"},
)


def read_revenue(upload: Upload, month: DateRange) -> dict[str, Decimal]:
    """Sum each tenant's rows, in US dollars. If the file has a `month` column, skip the rows of other months."""
    with open_table(upload, _COLUMNS.find_indexes) as table:
        if not (sources := find_currency_sources(table, _COLUMNS, "revenue")):
            raise UserError("A revenue file needs the columns tenant and revenue.")
        blank_rows: list[Row] = []

        def collect_blank_rows(batch: pl.DataFrame) -> pl.DataFrame:
            """A sum would hide a blank amount among a tenant's other rows."""
            blank_batch = batch.filter(pl.col("revenue").is_null() & (pl.col("tenant") != "")).unique()
            blank_rows.extend(_COLUMNS.default_row | row for row in blank_batch.iter_rows(named=True))
            return batch

        converter = CurrencyConverter(sources)
        all_rows = aggregate_table(table, replace(sources.columns, prepare_batch=collect_blank_rows), month)
        rows = _drop_total_rows([row for row in all_rows if row["revenue"] is not None])
        tenants = {row["tenant"] for row in rows}
        rows += [row for row in blank_rows if row["tenant"] in tenants or not _is_footnote(row)]
        months = parse_months({row["month"] for row in rows} - {""}, month)
        revenue: dict[str, Decimal] = defaultdict(Decimal)
        for row in rows:
            if "\ufffd" in row["tenant"]:
                raise UserError(f"The tenant {row['tenant'][:80]!r} was damaged by a wrong encoding. Retype its name.")
            if not row["tenant"]:
                raise UserError(f"A row with a revenue of {format_plain_decimal(row['revenue'])} names no tenant.")
            if not row["month"] or months[row["month"]] == month.start:
                if row["revenue"] is None:
                    raise UserError(f"A row of {row['tenant'][:80]!r} has no revenue. Write 0, or delete the row.")
                revenue[row["tenant"]] += _convert_revenue(converter, row)
        if not revenue:
            raise UserError(f"The file has no revenue for {month.start:%Y-%m}.")
    return dict(revenue)


def _is_footnote(row: Row) -> bool:
    """`row` has no amount."""
    return bool(
        _TOTAL_PATTERN.fullmatch(row["tenant"]) or (not row["month"] and _FOOTNOTE_PATTERN.search(row["tenant"]))
    )


def _convert_revenue(converter: CurrencyConverter, row: Row) -> Decimal:
    try:
        return converter.resolve_conversion(row).convert_amount(row["revenue"])
    except (MissingRateError, UnknownCurrencyError) as error:
        raise UserError(f"{error} Add a column revenue_usd with the amounts in US dollars.") from None


def _drop_total_rows(rows: list[Row]) -> list[Row]:
    """Identify a totals row by both its name and its amount, because a tenant may be named Total."""
    candidates = [row for row in rows if _TOTAL_PATTERN.fullmatch(row["tenant"])]
    tenant_rows = [row for row in rows if not _TOTAL_PATTERN.fullmatch(row["tenant"])]
    by_month = sum_by_key((row["month"], row["revenue"]) for row in tenant_rows)
    grand_total = sum(by_month.values())
    tolerance = HALF_CENT_USD * sum(row["row_count"] for row in tenant_rows)
    for row in candidates:
        if all(abs(row["revenue"] - usd) > tolerance for usd in (grand_total, by_month[row["month"]])):
            tenant_rows.append(row)
    return tenant_rows
