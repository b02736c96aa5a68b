"""Separates the rows of data from a table's totals, footnotes and repeated headers."""

from collections.abc import Callable, Iterator
from unicodedata import normalize

import polars as pl

from tokenbook_ledger.billing.bills.files import numbers, times
from tokenbook_ledger.billing.bills.files.table import Table
from tokenbook_ledger.errors import UserError

TOTAL_WORD_PATTERN = r"(grand |sub-? ?)?(totals?|sum|summe|gesamt)\b"
TOTAL_LABEL_PATTERN = rf"(?i)^{TOTAL_WORD_PATTERN}[^\d]*$"
_IDENTIFIER_FIELDS = ("tenant",)
_TIMESTAMP_PATTERN = r"^\d{10}|\dT\d\d:"  # a row with only such a timestamp is a day without usage


def iter_data_batches(
    table: Table,
    indexes: dict[str, int],
    number_fields: list[str],
    footer_pattern: str,
    undated_charge_pattern: str,
    describe_cell: Callable[[str, str], str],
) -> Iterator[pl.DataFrame]:
    """Yield the rows other than empty rows, repeated headers, footnotes and totals.

    A table without a time keeps its rows that have no number. The `time` of an undated charge is null.
    """
    first_field = next(iter(indexes))
    for batch in table.iter_batches({**indexes, "first cell": 0}, _IDENTIFIER_FIELDS):
        batch = batch.filter(pl.col(first_field) != normalize("NFKC", table.header[indexes[first_field]]).strip())
        batch = batch.with_columns(numbers.sum_json_amounts(batch[name]) for name in number_fields)
        if "time" not in indexes:
            yield batch
            continue
        has_number = pl.any_horizontal(False, *(pl.col(name) != "" for name in number_fields))
        has_date = pl.col("time").str.contains(r"^(\p{L}{3,9}\.?,? ){0,2}\d")
        if undated_charge_pattern:
            is_charge = ~has_date & pl.any_horizontal(pl.all().str.contains(undated_charge_pattern))
            if batch.select(is_charge.any()).item():
                yield _extract_undated_charges(batch, is_charge, undated_charge_pattern, number_fields)
                batch = batch.filter(~is_charge)
        is_unlabeled = pl.all_horizontal(pl.exclude(number_fields) == "")
        total_pattern = f"{TOTAL_LABEL_PATTERN}|{footer_pattern}" if footer_pattern else TOTAL_LABEL_PATTERN
        is_total = pl.any_horizontal(pl.all().str.contains(total_pattern)) | is_unlabeled
        for row in batch.filter(~has_date).filter(has_number & ~is_total).head(1).iter_rows(named=True):
            if row["time"]:
                raise UserError(f"{describe_cell('time', row['time'])} is not a date. Write dates as 2027-01-31.")
            name = next(name for name in number_fields if row[name])
            raise UserError(f"A row with {describe_cell(name, row[name])} has no date.")
        has_only_time = pl.all_horizontal(pl.exclude("time", "first cell") == "")
        is_note = has_only_time & ~pl.col("time").str.contains(_TIMESTAMP_PATTERN)
        batch = batch.filter(has_date & ~is_note)
        yield batch.with_columns(times.truncate_to_minutes(batch["time"]))


def _extract_undated_charges(
    batch: pl.DataFrame, is_charge: pl.Expr, name_pattern: str, number_fields: list[str]
) -> pl.DataFrame:
    """Return the rows with their numbers, the `currency` of the rows above, and their name as `service`."""
    name = pl.coalesce(pl.when(pl.col(field).str.contains(name_pattern)).then(field) for field in batch.columns)
    cells = {field: pl.lit("") for field in batch.columns} | {"time": pl.lit(None, pl.String), "service": name}
    cells |= {field: pl.col(field).str.replace(name_pattern, "") for field in number_fields}
    cells["currency"] = pl.col("currency").replace("", None).forward_fill().fill_null("")
    return batch.with_columns(is_charge=is_charge, **{field: cells[field] for field in batch.columns}).filter(
        "is_charge"
    )
