"""File downloads. A CSV is written for a spreadsheet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import chain
from typing import Any

import polars as pl
from fastapi import Response
from fastapi.responses import StreamingResponse

from tokenbook_console.api.file_names import build_content_disposition
from tokenbook_console.dashboard.rendering import SECURITY_HEADERS
from tokenbook_ledger.reporting.export_csv import encode_csv
from tokenbook_ledger.serialization import escape_csv_cell
from tokenbook_schemas.decimals import format_plain_decimal

MAX_SPREADSHEET_ROWS = 2**20 - 1
"""The rows of an Excel worksheet, without the header."""
_NUMERIC_ID_PATTERN = re.compile(r"0[0-9]+|[0-9]{12,}|[0-9]+[eE][0-9]+")
"""Text that Excel would convert to a number, and show without its leading zeros or in scientific notation."""


def build_csv_response(file_stem: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Response:
    """`file_stem` is a result of `build_file_stem`. The byte order mark makes Excel read the file as UTF-8."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_csv_cell, columns))
    writer.writerows([_format_cell(row[column]) for column in columns] for row in rows)
    return build_file_response(f"{file_stem}.csv", buffer.getvalue().encode("utf-8-sig"), "text/csv")


def build_streaming_csv_response(file_stem: str, pages: Iterator[pl.DataFrame]) -> Response:
    """Write the same format from at least one page. The first is read at once, so that an error gets an error page."""
    chunks = encode_csv(map(_escape_numeric_ids, chain([next(pages)], pages)))
    headers = _build_headers(f"{file_stem}.csv")
    return StreamingResponse(chain([codecs.BOM_UTF8], chunks), headers=headers, media_type="text/csv")


def build_file_response(file_name: str, content: bytes, media_type: str) -> Response:
    return Response(content, headers=_build_headers(file_name), media_type=media_type)


def _build_headers(file_name: str) -> Mapping[str, str]:
    return SECURITY_HEADERS | {"Content-Disposition": build_content_disposition(file_name)}


def _escape_numeric_ids(page: pl.DataFrame) -> pl.DataFrame:
    return page.with_columns(pl.col(pl.String).str.replace(f"^({_NUMERIC_ID_PATTERN.pattern})$", "'$1"))


def _format_cell(value: object) -> object:
    """A decimal keeps every digit. A timestamp is ISO 8601 with `Z`, which Excel leaves as text."""
    match value:
        case Decimal():
            return format_plain_decimal(value)
        case datetime():
            return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
        case str() if _NUMERIC_ID_PATTERN.fullmatch(value):
            return f"'{value}"
    return escape_csv_cell(value)
