"""Reads the rows below a table's header as batches of string columns."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tokenbook_ledger.billing.bills.files.column_names import normalize_column_name
from tokenbook_ledger.errors import UserError

MAX_COLUMNS = 5000
BLOCK_BYTES = 4 * 2**20
_BATCH_ROWS = 50_000
_MAX_FIRST_ROW_CHARS = 2**16
_LAST_ROWS_BYTES = 2048


class Upload(NamedTuple):
    name: str
    file: IO[bytes]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    delimiter: str | None
    """None for Parquet."""
    header_line: int = 0
    """0 if the rows of `path` are not the lines of the uploaded file, as for JSON and Parquet."""
    is_json: bool = False
    preamble: Sequence[Sequence[str]] = ()
    """The rows above the header."""
    format_units: Mapping[int, Collection[str]] = frozendict()
    """By column index, the signs and words in a workbook's number formats."""
    sheet_name: str | None = None
    """Set if the workbook has several worksheets."""

    @property
    def keys(self) -> list[str]:
        return [normalize_column_name(name) for name in self.header]

    def iter_batches(self, columns: dict[str, int], identifiers: Collection[str] = ()) -> Iterator[pl.DataFrame]:
        """`columns` maps output names to column indexes. Text is stripped, and null is empty.

        Text is NFKC-normalized. That can merge distinct names, so the columns in `identifiers` are only NFC-normalized.
        """
        indexes = sorted(set(columns.values()))
        batches = self._read_csv(indexes, self.delimiter) if self.delimiter else self._read_parquet(indexes)
        for batch in batches:
            yield pl.DataFrame(
                {
                    name: _normalize_text(batch[str(index)], "NFC" if name in identifiers else "NFKC")
                    for name, index in columns.items()
                }
            )

    def read_first_row(self) -> list[str]:
        if not self.delimiter:
            return []
        with self.path.open(encoding="utf-8", newline="") as text:
            return next(csv.reader([text.readline(_MAX_FIRST_ROW_CHARS)], delimiter=self.delimiter), [])

    def read_last_rows(self) -> list[list[str]]:
        """Return the last rows, where footnotes are."""
        if not self.delimiter:
            return []
        with self.path.open("rb") as file:
            offset = file.seek(max(self.path.stat().st_size - _LAST_ROWS_BYTES, 0))
            lines = file.read().splitlines()[bool(offset) :]
        return list(csv.reader(map(bytes.decode, lines), delimiter=self.delimiter))

    def describe_location(self, column_index: int, value: str) -> str:
        """Return the column's name and the first line that has `value` in that column, for an error message."""
        location = f"column {self.header[column_index].strip()!r}"
        if self.delimiter and self.header_line:
            with self.path.open(encoding="utf-8", newline="") as text:
                rows = csv.reader(text, delimiter=self.delimiter)
                if any(len(row) > column_index and row[column_index].strip().startswith(value) for row in rows):
                    return f"line {self.header_line + rows.line_num}, {location}"
        return location

    def _read_csv(self, indexes: list[int], delimiter: str) -> Iterator[pl.DataFrame]:
        column_count, names = len(self.header), [str(index) for index in indexes]
        all_names = [str(index) for index in range(column_count)]
        invalid_rows: list[str] = []

        def store_row(row: Any) -> str:
            if row.actual_columns > MAX_COLUMNS:
                return "error"
            invalid_rows.append(row.text)
            return "skip"

        def parse_invalid_rows() -> pl.DataFrame:
            rows = list(csv.reader([invalid_rows.pop() for _ in range(len(invalid_rows))], delimiter=delimiter))
            for row in rows:
                if "".join(row[column_count:]).strip():
                    raise UserError(
                        f"The row {delimiter.join(row)[:200]!r} has {len(row)} cells; expected {column_count}."
                        f" A cell that contains {delimiter!r} must be quoted."
                    )
            cells = [[row[index] if index < len(row) else "" for row in rows] for index in indexes]
            return pl.DataFrame(cells, dict.fromkeys(names, pl.String), orient="col")

        with pyarrow.csv.open_csv(
            self.path,
            pyarrow.csv.ReadOptions(column_names=all_names, block_size=BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=store_row),
            pyarrow.csv.ConvertOptions(include_columns=names, column_types=dict.fromkeys(names, pa.string())),
        ) as reader:
            for batch in reader:
                yield pl.concat([pl.DataFrame(batch), parse_invalid_rows()])
        yield parse_invalid_rows()

    def _read_parquet(self, indexes: list[int]) -> Iterator[pl.DataFrame]:
        names = [self.header[index] for index in indexes]
        with pyarrow.parquet.ParquetFile(self.path) as file:
            roots = [root for root in file.schema_arrow.names if any(f"{key}.".startswith(f"{root}.") for key in names)]
            for batch in file.iter_batches(_BATCH_ROWS, columns=roots):
                frame = pl.DataFrame(pa.Table.from_batches([batch]).flatten().select(names))
                yield pl.DataFrame(dict(zip(map(str, indexes), map(_cast_to_string, frame), strict=True)))


def _normalize_text(cells: pl.Series, form: Literal["NFC", "NFKC"]) -> pl.Series:
    cells = cells.fill_null("")
    is_ascii = cells.str.len_bytes().sum() == cells.str.len_chars().sum()
    return (cells if is_ascii else cells.str.normalize(form)).str.strip_chars()


def _cast_to_string(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        return column.to_frame().to_struct().struct.json_encode()
    return column.cast(pl.String)
