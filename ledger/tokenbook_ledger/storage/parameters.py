"""Prepares server-side `{name:Type}` parameters for the driver."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import polars as pl
from clickhouse_connect.driver.binding import format_query_value

# The server rejects a parameter above `http_max_field_value_size`, 128 KiB by default. A request cannot raise it.
_MAX_PARAMETER_BYTES = 120_000
_INTEGERS_PER_STRING = 4096


def bind_parameters(sql: str, params: Mapping[str, Any] | None) -> tuple[str, dict[str, Any] | None]:
    """Return the statement and its parameters. A list above `_MAX_PARAMETER_BYTES` is sent as several parameters."""
    bound: dict[str, Any] = {}
    for name, original in (params or {}).items():
        value = _format_datetimes(original)
        if isinstance(value, list) and len(chunks := _split_list(value)) > 1:
            named_chunks = {f"{name}__{index}": chunk for index, chunk in enumerate(chunks)}
            placeholders = ", ".join(rf"{{{chunk_name}:\1}}" for chunk_name in named_chunks)
            sql = re.sub(rf"\{{{name}:([^}}]+)\}}", f"arrayConcat({placeholders})", sql)
            bound |= named_chunks
        else:
            bound[name] = value
    return sql, bound or None


def pack_integers(integers: pl.Series) -> list[str]:
    """Encode 64-bit integers for `build_integer_set_sql`. The driver formats a long list of numbers slowly."""
    chunks = integers.unique().to_frame().iter_slices(_INTEGERS_PER_STRING)
    return [chunk.to_numpy().astype("<u8").tobytes().hex() for chunk in chunks]


def build_integer_set_sql(name: str, item_type: str) -> str:
    """Return a subquery of the integers in the parameter `name`."""
    return f"(SELECT arrayJoin(reinterpret(unhex(arrayJoin({{{name}:Array(String)}})), 'Array({item_type})')))"


def _format_datetimes(value: Any) -> Any:
    """The driver would format a datetime in the server's time zone, but `session_timezone` is UTC."""
    if isinstance(value, datetime):
        return value.astimezone(UTC).replace(tzinfo=None).isoformat(" ")
    return [_format_datetimes(item) for item in value] if isinstance(value, list) else value


def _split_list(items: list[Any]) -> list[list[Any]]:
    chunks: list[list[Any]] = [[]]
    byte_count = 0
    for item in items:
        item_bytes = len(f"{format_query_value(item)}, ".encode())
        if byte_count + item_bytes > _MAX_PARAMETER_BYTES:
            chunks.append([])
            byte_count = 0
        chunks[-1].append(item)
        byte_count += item_bytes
    return chunks
