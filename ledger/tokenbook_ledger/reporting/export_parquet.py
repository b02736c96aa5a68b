"""Writes an event export as Parquet."""

import io
from collections.abc import Iterator
from functools import cache

import pyarrow as pa
import pyarrow.parquet

from tokenbook_ledger.reporting.export_pages import JSON_COLUMNS, EventPageReader

_REPEATED_TEXT_COLUMNS = ("tenant", "agent", "tool", "call_path", *JSON_COLUMNS)
"""They get a dictionary too. For ids and numbers, building one takes longer than compressing the values."""


def generate_event_parquet(reader: EventPageReader) -> Iterator[bytes]:
    """Each page is a row group. If a query fails, the footer is not yielded, so no reader accepts the file."""
    schema, buffer = reader.schema, io.BytesIO()
    labels = [field.name for field in schema if pa.types.is_dictionary(field.type)] + [*_REPEATED_TEXT_COLUMNS]
    with pyarrow.parquet.ParquetWriter(
        buffer,
        schema,
        compression="zstd",
        use_dictionary=labels,
        column_encoding={"ts": "DELTA_BINARY_PACKED"},
        write_statistics=["ts"],
        write_batch_size=8192,
        store_schema=False,  # a reader then gets strings in place of dictionary arrays
    ) as writer:
        for page in reader.iter_pages(lambda expressions: expressions):
            writer.write_table(_add_empty_columns(page, schema))
            yield buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
    yield buffer.getvalue()


def _add_empty_columns(page: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = dict(zip(page.column_names, page.columns, strict=True))
    create_empty_column = cache(lambda value, data_type: pa.repeat(pa.scalar(value, data_type), len(page)))
    for field in schema:
        if field.name not in columns:
            columns[field.name] = create_empty_column(None if field.nullable else "", field.type)
    return pa.Table.from_pydict(columns, schema)
