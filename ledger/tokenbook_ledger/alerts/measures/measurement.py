"""The input and output of every `measure_*` function."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl
from polars.exceptions import PolarsError

from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.storage.database import DATABASE_ERRORS

MEASUREMENT_ERRORS = (*DATABASE_ERRORS, PolarsError)  # a failing rule must not stop other rules or ingestion


class EvaluationContext(NamedTuple):
    now: datetime
    pipeline_lag: timedelta


class Measurement(NamedTuple):
    condition: AlertCondition
    values: pl.DataFrame
    """One row for each group, with its keys, `value` and `has_min_volume`. Without rows, it may have no columns."""


def aggregate_values(rows: pl.DataFrame, keys: Sequence[str], value: pl.Expr, has_min_volume: pl.Expr) -> pl.DataFrame:
    columns = {"value": value, "has_min_volume": has_min_volume}
    return rows.group_by(keys).agg(**columns) if keys else rows.select(**columns)


def compute_ratio(numerator: pl.Expr, denominator: pl.Expr) -> pl.Expr:
    """Round to nine decimals, so that a float error cannot cross a threshold. Null unless `denominator` is positive."""
    return pl.when(denominator > 0).then((numerator.cast(pl.Float64) / denominator.cast(pl.Float64)).round(9))
