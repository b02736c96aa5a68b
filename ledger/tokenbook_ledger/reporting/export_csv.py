"""Writes CSV. ClickHouse formats the lines of an event export, and polars those of a frame."""

import io
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import polars as pl
import pyarrow as pa
from clickhouse_connect.driver.binding import format_str

from tokenbook_ledger.reporting.export_pages import JSON_COLUMNS, EventPageReader, is_text
from tokenbook_ledger.serialization import FORMULA_PREFIXES

_FORMULA_PATTERN = f"^( *(?:{'|'.join(map(pl.escape_regex, FORMULA_PREFIXES))}))"
_FORMULA_FIRST_BYTES = [ord(character) for character in (" ", *FORMULA_PREFIXES)]
_QUOTED_CHARACTERS = ',"\r\n'
_BLOCK_ROWS = 8192
"""The intermediate columns of a block of this size fit in the CPU's cache."""


def generate_event_csv(reader: EventPageReader) -> Iterator[bytes]:
    yield f"{','.join(reader.schema.names)}\n".encode()
    for page in reader.iter_pages(partial(_build_line_output, reader.schema), max_block_size=_BLOCK_ROWS):
        for lines in filter(len, page["line"].chunks):
            _, offset_buffer, text = lines.buffers()  # Arrow stores the strings of an array without separators
            offsets = memoryview(offset_buffer).cast("i")
            yield text[offsets[0] : offsets[len(lines)]].to_pybytes()


def encode_csv(pages: Iterable[pl.DataFrame]) -> Iterator[bytes]:
    for index, page in enumerate(pages):
        buffer = io.BytesIO()
        escaped = page.with_columns(_escape_formulas(column) for column in page if column.dtype == pl.String)
        escaped.write_csv(buffer, include_header=index == 0, datetime_format="%Y-%m-%dT%H:%M:%S%.fZ")
        yield buffer.getvalue()


def _escape_formulas(column: pl.Series) -> pl.Series:
    """The vectorized `escape_csv_cell`. Empty strings become null, which is written without quotes."""
    if column.str.contains(_FORMULA_PATTERN).any():  # much faster than a replacement that matches nothing
        column = column.str.replace(_FORMULA_PATTERN, "'$1")
    return column.set(column == "", None)


def _build_line_output(schema: pa.Schema, expressions: Mapping[str, str]) -> dict[str, str]:
    """ClickHouse's CSV format needs settings that a read-only user cannot send, and is slow for empty columns."""
    arguments, separator = [], ""
    for field in schema:
        if field.name in expressions:
            arguments += [f"'{separator}'", _build_cell_sql(field, expressions[field.name])]
            separator = ""
        separator += ","
    return {"line": f"concat({', '.join(arguments[1:])}, '{separator[1:]}\\n')"}


def _build_cell_sql(field: pa.Field, sql: str) -> str:
    if field.name == "event_id":
        return sql
    if field.name in JSON_COLUMNS:
        return f"""if(empty(e.{field.name}), '{{}}', concat('"', replaceAll({sql}, '"', '""'), '"'))"""
    if pa.types.is_timestamp(field.type):
        return f"formatDateTime({sql}, '%Y-%m-%dT%H:%i:%S.%fZ')"
    # A reader that infers types from the first rows must not take these columns for integers.
    if pa.types.is_decimal(field.type):
        return f"ifNull(toDecimalString({sql}, {field.type.scale}), '')"
    if pa.types.is_floating(field.type):
        return f"ifNull(concat(toString({sql}), if({sql} = floor({sql}) AND abs({sql}) < 1e21, '.0', '')), '')"
    if not is_text(field):
        return f"ifNull(toString({sql}), '')"
    escaped = rf"""replaceAll(replaceRegexpOne({sql}, {format_str(_FORMULA_PATTERN)}, '\'\\1'), '"', '""')"""
    quoted = rf"""replaceRegexpOne({escaped}, {format_str(f"(?s)^.*[{_QUOTED_CHARACTERS}].*$")}, '"\\0"')"""
    if pa.types.is_dictionary(field.type):  # ClickHouse evaluates it once for each distinct value
        return quoted
    searches = " OR ".join(f"position({sql}, {format_str(character)}) > 0" for character in _QUOTED_CHARACTERS)
    return f"if(has({_FORMULA_FIRST_BYTES}, ascii({sql})) OR {searches}, {quoted}, {sql})"
