"""Merges the breaching windows of a rule into breaches. It uses no I/O."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.alerts.cells import to_ms
from tokenbook_ledger.alerts.conditions import AlertCondition, Level
from tokenbook_ledger.alerts.windows import get_window_start


class Breach(NamedTuple):
    """Consecutive windows of one group that breach a level. Times are in milliseconds since the epoch."""

    condition: AlertCondition
    labels: Mapping[str, str]
    level: Level
    """The highest level that was breached for the rule's `hold`."""
    value: Decimal
    """The value that is furthest past the threshold."""
    window: tuple[int, int]
    """The start and the end of the first window with `value`."""
    interval: tuple[int, int]
    """The ends of the first and the last window."""
    level_end_ms: int
    """The end of the last window that breaches `level`."""
    step_ms: int


class BreachCollector:
    """Its memory depends on the number of breaches, not on the number of windows."""

    def __init__(self, condition: AlertCondition, window_ms: int, step_ms: int) -> None:
        self._condition = condition
        self._window_ms = window_ms
        self._step_ms = step_ms
        self._parts: list[pl.DataFrame] = []

    def add_windows(self, values: pl.DataFrame) -> None:
        """`values` is `Measurement.values` for any number of windows, each row with its `end_ms`."""
        for index, level in enumerate(self._condition.levels):
            if values.is_empty():
                return
            values = replace(self._condition, levels=(level,)).filter_breaching_groups(values)
            if not values.is_empty():
                times = dict.fromkeys(("start_ms", "end_ms", "peak_ms", "level_end_ms"), pl.col("end_ms"))
                rows = values.select(*self._condition.group_keys, "value", **times, level_index=pl.lit(index))
                self._parts.append(self._merge_rows(rows, "level_index"))

    def build_breaches(self) -> list[Breach]:
        if not self._parts:
            return []
        condition, rows = (
            self._condition,
            self._merge_rows(pl.concat(self._parts, how="vertical_relaxed"), "level_index"),
        )
        held_rows = rows.filter(pl.col("end_ms") - pl.col("start_ms") >= to_ms(condition.hold))
        return [
            Breach(
                condition,
                {key: row[key] for key in condition.group_keys},
                condition.levels[row["level_index"]],
                Decimal(str(row["value"])),
                (get_window_start(row["peak_ms"], self._window_ms), row["peak_ms"]),
                (row["start_ms"], row["end_ms"]),
                row["level_end_ms"],
                self._step_ms,
            )
            for row in self._merge_rows(held_rows).iter_rows(named=True)
        ]

    def _merge_rows(self, rows: pl.DataFrame, *extra_keys: str) -> pl.DataFrame:
        """Merge the rows with equal keys that overlap, or are one step apart."""
        keys = [*self._condition.group_keys, *extra_keys]
        previous_end = pl.col("end_ms").cum_max().shift()
        gap = pl.col("start_ms") - (previous_end.over(keys) if keys else previous_end)
        level_index = pl.col("level_index")
        return (
            rows.sort(*keys, "start_ms")
            .with_columns(breach_index=(gap > self._step_ms).fill_null(True).cum_sum())
            .sort("value", "peak_ms", descending=[not self._condition.is_below, False])
            .group_by("breach_index")
            .agg(
                *(pl.col(name).first() for name in (*self._condition.group_keys, "value", "peak_ms")),
                pl.col("start_ms").min(),
                pl.col("end_ms").max(),
                level_index.max(),
                pl.col("level_end_ms").filter(level_index == level_index.max()).max(),
            )
        )
