"""Ranks the label values in the cells of a window and of the window before it, and marks partial costs. No I/O."""

from collections.abc import Sequence
from typing import Literal

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.messages import mark_lower_bound
from tokenbook_ledger.alerts.results import AlertDriver
from tokenbook_ledger.budgets.sums import INCOMPLETE_COUNTS

MAX_DRIVERS_PER_FIELD = 3
MAX_RAW_EVENTS = 500_000  # in a window and the one before it; a larger scan would delay the alert
_COST_MEASURES = ("billed_cost_usd", "billed_and_estimated_cost_usd", "run_cost_usd")

type DriverOrder = Literal["increase", "decrease", "value"]


def list_driver_columns(quantity: str) -> list[str]:
    """Return the columns that `rank_drivers` reads."""
    return [quantity, *INCOMPLETE_COUNTS] if quantity == "billed_cost_usd" else [quantity]


def mark_partial_cost(alert: Alert, cells: pl.DataFrame, start_ms: int) -> None:
    """Show the cost in `alert.summary` as a lower bound if a call since `start_ms` lacks a price or some usage.

    The cells of an alert with `more_groups` are those of all groups, but its value is that of one.
    """
    if alert.measure in _COST_MEASURES and alert.value is not None and not alert.more_groups:
        gap_counts = cells.filter(pl.col("bucket_ms") >= start_ms).select(INCOMPLETE_COUNTS).sum().row(0)
        if any(gap_counts):
            alert.summary = mark_lower_bound(alert.summary, alert.measure, alert.value)


def rank_drivers(
    cells: pl.DataFrame, fields: Sequence[str], quantity: str, start_ms: int, order: DriverOrder
) -> dict[str, list[AlertDriver]]:
    """Return `AlertDrivers.top`. The cells before `start_ms` are those of the previous window."""
    if cells.is_empty():
        return {}
    amount, in_window = pl.col(quantity), pl.col("bucket_ms") >= start_ms
    columns = list_driver_columns(quantity)
    has_gap = pl.sum_horizontal(pl.lit(0), *columns[1:]) > 0
    sort_key = pl.col("value") if order == "value" else pl.col("value") - pl.col("previous")
    ranked_rows = (
        cells.lazy()
        .unpivot(list(fields), index=["bucket_ms", *columns], variable_name="field", value_name="name")
        .group_by("field", "name")
        .agg(
            value=amount.filter(in_window).sum(),
            previous=amount.filter(~in_window).sum(),
            is_partial=(has_gap & in_window).any(),
            previous_is_partial=(has_gap & ~in_window).any(),
        )
        .filter((pl.col("previous" if order == "decrease" else "value") > 0) | pl.col("is_partial"))
        .sort(sort_key, "name", descending=[order != "decrease", False])
        .group_by("field")
        .head(MAX_DRIVERS_PER_FIELD)
        .collect()
        .to_dicts()
    )
    top = {}
    for field in fields:
        drivers = [AlertDriver(**row) for row in ranked_rows if row["field"] == field]
        if drivers and (field == "tenant" or any(driver.name for driver in drivers)):
            top[field] = drivers
    return top
