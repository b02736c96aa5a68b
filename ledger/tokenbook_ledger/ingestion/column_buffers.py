"""Collects decoded values into columns, a chunk of rows at a time.

A chunk must not be empty. A buffer packs it into one object while its values are in the CPU's cache, which is faster
than handing polars a list of Python objects for each column.
"""

import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from tokenbook_ledger import frames

NULL_NUMBER = -1
"""Stands for null. No numeric field of an event can be negative."""
_STRUCT_FORMATS = frozendict({pl.Int64(): "q", pl.Float64(): "d", pl.Boolean(): "?"})


class SeparatorError(ValueError):
    """A string contains U+0000, which a `TextBuffer` cannot hold."""


class TextBuffer:
    """None becomes an empty string."""

    def __init__(self) -> None:
        self._chunks: list[str] = []
        self._row_count = 0

    def extend(self, values: Sequence[Any]) -> None:
        try:
            self._chunks.append("\0".join(values))
        except TypeError:
            self._chunks.append("\0".join([value or "" for value in values]))
        self._row_count += len(values)

    def build_series(self, name: str) -> pl.Series:
        data = "\0".join([*self._chunks, ""]).encode()
        if len(data) == self._row_count:
            return frames.build_blank_column(name, self._row_count)
        separator_indexes = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
        if len(separator_indexes) != self._row_count:
            raise SeparatorError(f"a value of {name} contains U+0000")
        offsets = np.append(0, separator_indexes - np.arange(self._row_count))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data.replace(b"\0", b""))]
        return pl.Series(name, pa.Array.from_buffers(pa.large_string(), self._row_count, buffers))


class NumberBuffer:
    """None and `NULL_NUMBER` become null."""

    def __init__(self, dtype: pl.DataType) -> None:
        self._format = _STRUCT_FORMATS[dtype]
        self._data = bytearray()

    def extend(self, values: Sequence[Any]) -> None:
        layout = struct.Struct(f"{len(values)}{self._format}")
        try:
            self._data += layout.pack(*values)
        except struct.error:
            self._data += layout.pack(*[NULL_NUMBER if value is None else value for value in values])

    def build_series(self, name: str) -> pl.Series:
        numbers = np.frombuffer(self._data, self._format)
        if (is_valid := numbers != NULL_NUMBER).all():
            return pl.Series(name, numbers)
        return frames.wrap_array(name, pa.from_numpy_dtype(numbers.dtype), numbers, is_valid)


class MapBuffer:
    """Takes dicts, and `()` for an empty map."""

    def __init__(self, dtype: pl.Map) -> None:
        self._lengths = NumberBuffer(pl.Int64())
        self._keys, self._values = create_buffer(dtype.key), create_buffer(dtype.value)

    def extend(self, values: Sequence[Any]) -> None:
        self._lengths.extend(list(map(len, values)))
        if maps := list(filter(None, values)):
            self._keys.extend(list(chain.from_iterable(maps)))
            self._values.extend(list(chain.from_iterable(map(dict.values, maps))))

    def build_series(self, name: str) -> pl.Series:
        lengths = self._lengths.build_series(name).to_numpy()
        return frames.assemble_map_column(name, lengths, self._keys.build_series(name), self._values.build_series(name))


def create_buffer(dtype: Any) -> TextBuffer | NumberBuffer | MapBuffer:
    if isinstance(dtype, pl.Map):
        return MapBuffer(dtype)
    return TextBuffer() if dtype == pl.String else NumberBuffer(dtype)
