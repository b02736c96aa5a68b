"""Prints tables, JSON and CSV. User text is escaped, so that neither a terminal nor a spreadsheet interprets it."""

import csv
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Annotated

import typer
from pydantic import BaseModel
from rich.cells import cell_len

from tokenbook_ledger.formatting import format_amount, format_cost
from tokenbook_ledger.serialization import escape_csv_cell, expand_exponent, serialize_json


class OutputFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[OutputFormat, typer.Option("--format", case_sensitive=False)]
type _Record = BaseModel | Mapping[str, object]
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(value: object) -> str:
    """Replace control characters by escape sequences, so that a label cannot move the cursor or forge a line."""
    text = "" if value is None else str(expand_exponent(value))
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def format_dollars(amount: str | Decimal | None, places: int | None = None) -> str:
    """Without `places`, the text is the same as on the dashboard."""
    return "-" if amount is None else format_amount(Decimal(amount), places)


def format_lower_bound(amount: str | Decimal, is_partial: bool) -> str:
    return format_cost(Decimal(amount), is_partial)


def print_line(text: str = "") -> None:
    print(escape_control_characters(text), flush=True)


def print_freshness(data_through: datetime | None) -> None:
    print_line(f"Data through {data_through:%F %T} UTC." if data_through else "No worker has caught up yet.")


def print_json(value: object) -> None:
    print(serialize_json(value, indent=2))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]], numeric_columns: Collection[str] = ()) -> None:
    """`numeric_columns` contain decimal strings, whose minus sign is not escaped as a formula prefix."""
    writer = csv.writer(sys.stdout)
    writer.writerow(map(escape_csv_cell, header))
    for row in rows:
        writer.writerow(
            cell if name in numeric_columns and isinstance(cell, str) else escape_csv_cell(cell)
            for name, cell in zip(header, row, strict=True)
        )


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    right_aligned: Collection[str] = (),
    footer: Sequence[object] = (),
) -> None:
    """No cell is truncated or wrapped. `rich.table` takes 30 times as long: 5 s for 100,000 cells."""
    lines = [list(map(escape_control_characters, row)) for row in [header, *rows, *([footer] if footer else [])]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    separator = ["─" * width for width in widths]
    lines.insert(1, separator)
    if footer and len(lines) > 3:
        lines.insert(-1, separator)
    for line in lines:
        cells = []
        for name, cell, width in zip(header, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if name in right_aligned else cell + padding)
        print("  ".join(cells).rstrip())


def print_records(
    result: object, records: Iterable[_Record], fields: Sequence[str], output_format: OutputFormat
) -> None:
    """Print all of `result` as JSON, or the JSON values of `fields` of `records` as a table or CSV."""
    if output_format == OutputFormat.json:
        print_json(result)
        return
    rows = (record.model_dump(mode="json") if isinstance(record, BaseModel) else record for record in records)
    print_rows = print_csv if output_format == OutputFormat.csv else print_table
    print_rows(fields, ([row[name] for name in fields] for row in rows))
