"""Converts events to polars frames. The columns and their types derive from `UsageEvent`."""

from collections.abc import Iterable, Sequence
from datetime import UTC
from decimal import ROUND_HALF_EVEN, Decimal
from itertools import chain
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import AwareDatetime

from tokenbook_schemas.event import UsageEvent

MONEY = pl.Decimal(38, 12)
TIME = pl.Datetime("us", "UTC")
_DTYPES: frozendict[object, pl.DataType] = frozendict(
    {
        str: pl.String(),
        UUID: pl.String(),
        int: pl.Int64(),
        float: pl.Float64(),
        bool: pl.Boolean(),
        Decimal: MONEY,
        AwareDatetime: TIME,
    }
)


def _get_dtype(annotation: Any) -> pl.DataType:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _get_dtype(args[0])
    if origin is Literal:
        return pl.String()
    if origin is dict:
        return pl.Map(_get_dtype(args[0]), _get_dtype(args[1]))
    return _DTYPES[annotation]


SCHEMA = pl.Schema({name: _get_dtype(field.annotation) for name, field in UsageEvent.model_fields.items()})
PRICE_SCHEMA = pl.Schema(
    {
        "billed_cost_usd": MONEY,
        "estimated_cost_usd": MONEY,
        "rate_card": pl.String(),
        "price_basis": pl.String(),
        "pricing_revision": pl.UInt32(),
    }
)
_EMPTY_STRING_SERIES = pl.Series([""])


def build_column(name: str, values: Sequence[Any]) -> pl.Series:
    """In a string or map column, None becomes an empty string or map."""
    dtype = SCHEMA[name]
    if isinstance(dtype, pl.Map):
        return _build_map_column(name, dtype, values)
    if not isinstance(dtype, pl.String):
        return pl.Series(name, values, dtype=dtype)
    if not any(values):
        return build_blank_column(name, len(values))
    text = pl.Series(name, values, dtype=dtype)
    return text.fill_null("") if text.has_nulls() else text


def build_blank_column(name: str, row_count: int) -> pl.Series:
    return _EMPTY_STRING_SERIES.new_from_index(0, row_count).alias(name)


def has_text(column: pl.Series) -> bool:
    """Return whether any string is not empty. It costs a fraction of a polars expression."""
    return bool(len(column)) and (bool(column[0]) or (column != _EMPTY_STRING_SERIES).any())


def wrap_array(name: str, arrow_type: Any, values: Any, is_valid: Any) -> pl.Series:
    """Wrap the numpy array `values` without a copy. The result is null where `is_valid` is false."""
    buffers = [pa.py_buffer(np.packbits(is_valid, bitorder="little")), pa.py_buffer(values)]
    return pl.Series(name, pa.Array.from_buffers(arrow_type, len(is_valid), buffers))


def assemble_map_column(name: str, lengths: Any, keys: pl.Series, values: pl.Series) -> pl.Series:
    """`keys` and `values` are the entries of all rows. `lengths` has each row's number of entries."""
    offsets: Any = np.zeros(len(lengths) + 1, np.int32)
    offsets[1:] = np.cumsum(lengths)
    return pl.Series(name, pa.MapArray.from_arrays(offsets, keys.to_arrow(), values.to_arrow()))


def _build_map_column(name: str, dtype: pl.Map, maps: Sequence[dict[str, Any] | None]) -> pl.Series:
    """Build the column from flat arrays of keys and values, because polars converts dicts slowly."""
    non_empty_maps = list(filter(None, maps))
    keys = pl.Series(list(chain.from_iterable(non_empty_maps)), dtype=dtype.key)
    values = pl.Series(list(chain.from_iterable(map(dict.values, non_empty_maps))), dtype=dtype.value)
    return assemble_map_column(name, [len(mapping) if mapping else 0 for mapping in maps], keys, values)


def to_money(amount: Decimal) -> Decimal:
    return amount.quantize(Decimal("1e-12"), ROUND_HALF_EVEN)


def build_event_frame(events: Iterable[UsageEvent]) -> pl.DataFrame:
    rows = []
    for event in events:
        cost = None if event.reported_cost_usd is None else to_money(event.reported_cost_usd)
        converted = {"event_id": str(event.event_id), "ts": event.ts.astimezone(UTC), "reported_cost_usd": cost}
        rows.append(vars(event) | converted)
    return pl.DataFrame([build_column(name, [row[name] for row in rows]) for name in SCHEMA])
