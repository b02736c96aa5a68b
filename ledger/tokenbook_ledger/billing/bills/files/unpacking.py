"""Converts an uploaded CSV, JSON, Parquet or `.xlsx` file to a `Table`, and finds its header."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from tokenbook_ledger.billing.bills.files import json_records
from tokenbook_ledger.billing.bills.files.table import BLOCK_BYTES, Table, Upload
from tokenbook_ledger.billing.bills.files.workbooks import open_workbook
from tokenbook_ledger.errors import UserError

MAX_FILE_BYTES = 8 * 2**30
MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_FIELDS = 2000
MAX_LINE_CHARS = 2**20
_MAX_HEADER_CHARS = 2**17
_MAX_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"
_ZIP_MAGIC_BYTES = b"PK\x03\x04"
_READ_ERRORS = (pa.ArrowException, pl.exceptions.PolarsError, csv.Error, gzip.BadGzipFile, EOFError, zlib.error)

type HeaderPredicate = Callable[[Sequence[str]], object]


class AmbiguousSheetError(UserError):
    """Several worksheets have a header."""


@contextmanager
def open_table(upload: Upload, is_header: HeaderPredicate, sheet_name: str | None = None) -> Iterator[Table]:
    """Use the first row that `is_header` accepts as the header, or else the first row.

    `sheet_name` applies only to a workbook. The file's name is prepended to each `UserError` of the `with` block.
    """
    try:
        with TemporaryDirectory(prefix="tokenbook-table-") as directory:
            yield _unpack_upload(upload.file, Path(directory) / "table", is_header, sheet_name)
    except UserError as error:
        raise type(error)(f"{upload.name}: {error}") from None
    except UnicodeError as error:
        raise UserError(f"{upload.name}: {_describe_encoding_error(error)}") from None
    except _READ_ERRORS as error:
        raise UserError(f"{upload.name}: The file is corrupt or truncated: {str(error)[:200]}") from None


def _describe_encoding_error(error: UnicodeError) -> str:
    detail = ""
    if isinstance(error, UnicodeDecodeError):
        context = error.object[max(error.start - 20, 0) : error.end + 20].decode("ascii", "replace")
        detail = f": the byte 0x{error.object[error.start]:02X} in {context!r} is invalid"
    return (
        f"The file's encoding is not UTF-8{detail}. It may be Windows-1252 or UTF-16."
        " In the spreadsheet program, save it as CSV UTF-8 or as .xlsx."
    )


def _unpack_upload(source: IO[bytes], path: Path, is_header: HeaderPredicate, sheet_name: str | None) -> Table:
    magic_bytes = _peek_magic_bytes(source)
    if magic_bytes == _ZIP_MAGIC_BYTES:
        return _unpack_workbook(source, path, is_header, sheet_name)
    file: Any = gzip.GzipFile(fileobj=source, mode="rb") if magic_bytes.startswith(b"\x1f\x8b") else source
    magic_bytes = _peek_magic_bytes(file)
    if magic_bytes in (_ZIP_MAGIC_BYTES, b"\xd0\xcf\x11\xe0", b"%PDF"):
        raise UserError(
            "This is a PDF, or a workbook that is gzipped, encrypted or in the .xls format."
            " Save the data as CSV UTF-8, or as .xlsx without a password."
        )
    if magic_bytes == b"PAR1":
        _write_blocks(path, iter(lambda: file.read(BLOCK_BYTES), b""))
        return Table(path, pyarrow.parquet.read_schema(path).empty_table().flatten().column_names, None)
    text = io.TextIOWrapper(file, "utf-8-sig")
    try:
        return _unpack_text(text, path, is_header)
    finally:
        text.detach()


def _unpack_text(text: IO[str], path: Path, is_header: HeaderPredicate) -> Table:
    prefix = text.read(MAX_LINE_CHARS)
    if re.match(r"\s*(\{|\[\s*[{\]])", prefix):
        return _convert_json_to_table(prefix + text.read(MAX_JSON_BYTES), path)
    blocks = (
        _complete_last_line(block, text) for block in chain([prefix], iter(lambda: text.read(MAX_LINE_CHARS), ""))
    )
    first_lines = next(blocks).split("\n", _MAX_HEADER_SEARCH_LINES)
    header_lines = [line[:_MAX_HEADER_CHARS] for line in first_lines[:_MAX_HEADER_SEARCH_LINES]]
    delimiters = [max(_DELIMITERS, key=line.count) for line in header_lines]
    rows = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for line, delimiter in zip(header_lines, delimiters, strict=True)
    ]
    table = _locate_header(path, rows, is_header)
    _write_blocks(path, map(str.encode, chain(["\n".join(first_lines[table.header_line :])], blocks, ["\n"])))
    return replace(table, delimiter=delimiters[table.header_line - 1])


def _complete_last_line(block: str, text: IO[str]) -> str:
    """Append the rest of the last line of `block`. No other line can be too long, since a block has the same limit."""
    length = len(block.rpartition("\n")[2])
    remainder = text.readline(MAX_LINE_CHARS + 1 - length)
    if length + len(remainder.removesuffix("\n")) > MAX_LINE_CHARS:
        raise UserError(f"A line is longer than {MAX_LINE_CHARS:,} characters. A CSV file needs one line for each row.")
    return block + remainder


def _locate_header(path: Path, first_rows: list[list[str]], is_header: HeaderPredicate) -> Table:
    if not (indexes := [index for index, row in enumerate(first_rows) if "".join(row).strip()]):
        raise UserError("The file is empty.")
    index = next((index for index in indexes if is_header(first_rows[index])), indexes[0])
    return Table(path, first_rows[index], ",", index + 1, preamble=first_rows[:index])


def _unpack_workbook(file: IO[bytes], path: Path, is_header: HeaderPredicate, sheet_name: str | None) -> Table:
    with open_workbook(file) as sheets:
        if sheet_name and sheet_name not in sheets:
            raise UserError(f"The workbook has no worksheet {sheet_name!r}. It has: {_quote_names(sheets)}.")
        candidates = [sheet_name] if sheet_name else list(sheets)
        first_rows = {name: list(islice(sheets[name], _MAX_HEADER_SEARCH_LINES)) for name in candidates}
        first_cells = {name: [row.cells for row in rows] for name, rows in first_rows.items()}
        matches = [name for name, rows in first_cells.items() if any(map(is_header, rows))]
        if len(matches) > 1:
            raise AmbiguousSheetError(
                f"Several worksheets have the required columns: {_quote_names(matches)}. Save one as a file of its own."
            )
        name = next(chain(matches, (name for name, rows in first_cells.items() if any(map(any, rows)))), "")
        table = _locate_header(path, first_cells.get(name, []), is_header)
        format_units: dict[int, set[str]] = {}
        with path.open("w", encoding="utf-8", newline="") as output:
            writer, column_count, char_count = csv.writer(output), len(table.header), 0
            for row in chain(first_rows[name][table.header_line :], sheets[name]):
                char_count += writer.writerow(row.cells[:column_count] + [""] * (column_count - len(row.cells)))
                _check_file_size(char_count)
                for index, units in row.format_units.items():
                    format_units.setdefault(index, set()).update(units)
            output.write("\n")
    return replace(table, format_units=format_units, sheet_name=name if len(sheets) > 1 else None)


def _quote_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names)


def _peek_magic_bytes(file: IO[bytes]) -> bytes:
    magic_bytes = file.read(4)
    file.seek(0)
    return magic_bytes


def _write_blocks(path: Path, blocks: Iterator[bytes]) -> None:
    with path.open("wb") as output:
        for block in blocks:
            output.write(block)
            _check_file_size(output.tell())


def _check_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise UserError(f"The file is larger than {MAX_FILE_BYTES // 2**30} GiB. Export a shorter period.")


def _convert_json_to_table(text: str, path: Path) -> Table:
    if len(text) > MAX_JSON_BYTES:
        raise UserError(f"A JSON file is limited to {MAX_JSON_BYTES // 2**20} MiB. Export the bill as CSV or Parquet.")
    records = json_records.parse_json_records(text)
    header = list(dict.fromkeys(name for record in records for name in record))
    if len(header) > MAX_JSON_FIELDS:
        raise UserError(f"The JSON has more than {MAX_JSON_FIELDS:,} field names, so it is not a bill.")
    with path.open("w", encoding="utf-8", newline="") as output:
        csv.DictWriter(output, header).writerows(records)
        output.write("\n")
    return Table(path, header, ",", is_json=True)
