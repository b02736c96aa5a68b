"""Separate from `export`, so that the CLI does not import polars and pyarrow."""

from enum import StrEnum


class ExportFormat(StrEnum):
    csv = "csv"
    parquet = "parquet"
    focus = "focus"
