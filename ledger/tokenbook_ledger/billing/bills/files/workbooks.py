"""Reads the worksheets of an `.xlsx` workbook as rows of text.

openpyxl streams the rows, and exposes the number formats, which are often a workbook's only record of its currency.
"""

import locale
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

from tokenbook_ledger.errors import UserError

MAX_WORKBOOK_BYTES = 32 * 2**20
MAX_COMPRESSION_RATIO = 100
MAX_CELLS = 2_000_000
MAX_SHEETS = 100
_MIN_RATIO_CHECK_BYTES = 2**20
_MAX_ROW_BYTES = 2 * 2**20
_SAVE_AS_CSV_HINT = "Save the worksheet as CSV UTF-8."
_LOCALE_CURRENCY_PATTERN = re.compile(r"\[\$([^\]-]+)(?:-([^\]]+))?\]")
_NON_LITERAL_PATTERN = re.compile(r"\[[^\]]*\]|[_*].|General|E[-+]|[\d#?@%,.()/+\-\"\\]", re.IGNORECASE)


@dataclass(frozen=True)
class SheetRow:
    cells: list[str]
    format_units: dict[int, tuple[str, ...]]
    """By column index, the signs and words that the format of a nonzero number displays."""


@contextmanager
def open_workbook(file: IO[bytes]) -> Iterator[dict[str, Iterator[SheetRow]]]:
    """Yield the rows of each visible worksheet, by its name. A formula has the value that was last saved."""
    # Most processes never read a workbook, so they do not pay for this import.
    import openpyxl

    # It warns about each feature that it would not preserve on saving.
    warnings.filterwarnings("ignore", module="openpyxl")
    with _translate_errors():
        with ZipFile(file) as archive:
            _check_declared_sizes(archive.infolist())
            _check_row_sizes(archive)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        if len(workbook.worksheets) > MAX_SHEETS:
            raise UserError(f"The workbook has more than {MAX_SHEETS} worksheets. {_SAVE_AS_CSV_HINT}")
        yield {sheet.title: _iter_rows(sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}


@contextmanager
def _translate_errors() -> Iterator[None]:
    """openpyxl has no base exception. It passes on whatever a malformed part causes, such as `KeyError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"The workbook is corrupt or truncated: {str(error)[:200]}") from None


def _check_declared_sizes(members: list[ZipInfo]) -> None:
    """`zipfile` never reads beyond the size that a member declares."""
    if not any(member.filename.startswith("xl/") and member.filename.endswith("workbook.xml") for member in members):
        raise UserError("This ZIP archive is not an .xlsx workbook. Extract it, or save it as .xlsx or CSV UTF-8.")
    if sum(member.file_size for member in members) > MAX_WORKBOOK_BYTES:
        limit = f"{MAX_WORKBOOK_BYTES // 2**20} MiB"
        raise UserError(f"The workbook is larger than {limit} after decompression. {_SAVE_AS_CSV_HINT}")
    for member in members:
        if member.file_size > max(_MIN_RATIO_CHECK_BYTES, member.compress_size * MAX_COMPRESSION_RATIO):
            raise UserError(f"The workbook's compression ratio is above {MAX_COMPRESSION_RATIO}. {_SAVE_AS_CSV_HINT}")


def _check_row_sizes(archive: ZipFile) -> None:
    """openpyxl holds a whole row and all styles in memory, at up to 80 times the size of their XML."""
    for name in filter(re.compile(r"xl/(styles|worksheets/[^/]+)\.xml").fullmatch, archive.namelist()):
        with archive.open(name) as member:
            while len(block := member.read(_MAX_ROW_BYTES)) == _MAX_ROW_BYTES:
                if not re.search(rb"<(\w+:)?row\b", block):
                    raise UserError(f"The workbook has an oversized row or too much formatting. {_SAVE_AS_CSV_HINT}")


def _iter_rows(sheet: Any) -> Iterator[SheetRow]:
    # Some programs declare a range that omits rows.
    sheet.reset_dimensions()
    cell_count = 0
    with _translate_errors():
        for cells in sheet.iter_rows():
            if (cell_count := cell_count + max(len(cells), 1)) > MAX_CELLS:
                raise UserError(f"The worksheet {sheet.title!r} spans over {MAX_CELLS:,} cells. {_SAVE_AS_CSV_HINT}")
            units = {
                index: _parse_format_units(cell.number_format)
                for index, cell in enumerate(cells)
                if cell.value and cell.data_type == "n"
            }
            yield SheetRow([_format_value(cell.value) for cell in cells], units)


def _format_value(value: object) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return value.date().isoformat() if value.time() == time() else value.isoformat()
        case float():
            # Spreadsheets keep 15 significant digits. A fourth decimal makes `1.234` invalid with a decimal comma.
            return re.sub(r"\.\d{3}$", r"\g<0>0", f"{value:.15g}")
        case _:
            return str(value)


@lru_cache(maxsize=256)
def _parse_format_units(number_format: str) -> tuple[str, ...]:
    """Return `€` for `#,##0.00 "€"` or `[$€-407]0.00`, and `AU$` for `[$$-C09]0.00`, whose locale is Australia's."""
    positive_format = number_format.partition(";")[0]
    if not (match := _LOCALE_CURRENCY_PATTERN.search(positive_format)):
        return tuple(_NON_LITERAL_PATTERN.sub("", positive_format).split())
    sign, locale_name = match[1], match[2] or ""
    if re.fullmatch(r"[\dA-Fa-f]+", locale_name):
        locale_name = locale.windows_locale.get(int(locale_name, 16) & 0xFFFF, "XX")
    return (locale_name[-2:].upper() + sign if sign == "$" else sign,)
