"""The thresholds of a rule or budget, and the selection of the groups that breach them."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal, Self

import polars as pl

from tokenbook_ledger.periods import DateRange, get_period_bounds
from tokenbook_schemas.decimals import format_plain_decimal
from tokenbook_schemas.durations import format_duration
from tokenbook_schemas.rules import SEVERITIES, SUM_MEASURES, WILDCARD, Budget, Rule, Severity

MAX_CANDIDATES = 100


@dataclass(frozen=True)
class Level:
    rank: int  # for a rule, the index of `severity` in `SEVERITIES`; for a budget, the percentage of the limit
    severity: Severity
    threshold: Decimal


@dataclass(frozen=True)
class AlertCondition:
    kind: Literal["rule", "budget"]
    definition: Rule | Budget
    identity: str  # stored with each alert; a different value resolves the alert, so its format must not change
    measure: str
    window: str | None
    group_keys: tuple[str, ...]
    levels: tuple[Level, ...]  # by ascending rank
    is_below: bool = False
    hold: timedelta = timedelta()
    resolve_after: timedelta | None = None  # None for a budget, whose alerts last until its period ends

    @classmethod
    def from_rule(cls, rule: Rule) -> Self:
        thresholds = {rule.severity: Decimal(1)} if rule.measure == "no_data" else rule.above or rule.below
        levels = tuple(
            Level(rank, severity, thresholds[severity])
            for rank, severity in enumerate(SEVERITIES)
            if severity in thresholds
        )
        identity = ",".join([rule.measure, "above" if rule.above else "below", *sorted(rule.group_keys)])
        window = format_duration(rule.window) if rule.window else None
        options = (not rule.above, rule.hold, rule.resolve_after)
        return cls("rule", rule, identity, rule.measure, window, rule.group_keys, levels, *options)

    @classmethod
    def from_budget(cls, budget: Budget, now: datetime) -> Self:
        levels = tuple(
            Level(percent, get_budget_severity(percent), budget.limit_usd * percent / 100)
            for percent in sorted(set(budget.thresholds))
        )
        window = _format_budget_period(budget, now)
        identity = f"{window},{format_plain_decimal(budget.limit_usd)},{budget.scope}"
        measure = "billed_and_estimated_cost_usd" if budget.count_estimates else "billed_cost_usd"
        return cls("budget", budget, identity, measure, window, tuple(budget.scope), levels)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def has_multiple_groups(self) -> bool:
        if isinstance(self.definition, Budget):
            return WILDCARD in self.definition.scope.values()
        return bool(self.group_keys)

    def get_breached_levels(self, value: Decimal | None) -> list[Level]:
        return [] if value is None else [level for level in self.levels if self._comparison(value, level.threshold)]

    def filter_breaching_groups(self, values: pl.DataFrame) -> pl.DataFrame:
        """Return the rows of `Measurement.values` that breach the lowest level and have the minimum volume."""
        value, threshold = values["value"], self.levels[0].threshold
        is_breaching = self._comparison(value, float(threshold) if value.dtype.is_float() else threshold)
        return values.filter(is_breaching & values["has_min_volume"])

    @property
    def _comparison(self) -> Callable[[Any, Any], Any]:
        return operator.ge if self.kind == "budget" else operator.lt if self.is_below else operator.gt


def get_budget_severity(percent: int) -> Severity:
    return SEVERITIES[(percent >= 80) + (percent >= 100)]


def _format_budget_period(budget: Budget, now: datetime) -> str:
    if budget.billing_day == 1:
        return format(now, {"day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}[budget.period])
    start, end = get_period_bounds(budget.period, now, budget.billing_day)
    return str(DateRange(start.date(), end.date()))


@dataclass(frozen=True)
class GroupValue:
    labels: Mapping[str, str]
    value: Decimal | None
    has_min_volume: bool = True  # the group reaches the rule's `min_calls` and `min_usd`


@dataclass(frozen=True)
class Candidates:
    firing: list[GroupValue]  # the groups with an active alert, whether or not they still breach a level
    top_breaching: list[GroupValue]  # up to `MAX_CANDIDATES` other groups, the furthest past the threshold first
    breaching_count: int  # the number of other groups that breach a level


def select_candidates(
    condition: AlertCondition, values: pl.DataFrame, firing_labels: Collection[Mapping[str, str]]
) -> Candidates:
    """`values` is `Measurement.values`. It may have many rows, so only the candidates become Python objects."""
    keys = list(condition.group_keys)
    firing = []
    if firing_labels and not values.is_empty():
        if keys:
            firing_keys = pl.DataFrame(list(firing_labels), schema=dict.fromkeys(keys, pl.String))
            firing = _to_group_values(values.join(firing_keys, keys, "semi"), keys)
            values = values.join(firing_keys, keys, "anti")
        else:
            firing, values = _to_group_values(values, keys), values.clear()
    measured_keys = {tuple(group.labels.values()) for group in firing}
    unmeasured_labels = [labels for labels in firing_labels if tuple(labels[key] for key in keys) not in measured_keys]
    empty_value = Decimal(0) if condition.measure in (*SUM_MEASURES, "no_data") else None
    firing += [GroupValue(labels, empty_value) for labels in unmeasured_labels]
    if values.is_empty() or not condition.levels:
        return Candidates(firing, [], 0)
    breaching = condition.filter_breaching_groups(values)
    if breaching.height > 1:
        breaching = breaching.sort(["value", *keys], descending=[not condition.is_below, *(False for _ in keys)])
    return Candidates(firing, _to_group_values(breaching.head(MAX_CANDIDATES), keys), breaching.height)


def _to_group_values(values: pl.DataFrame, keys: list[str]) -> list[GroupValue]:
    return [
        GroupValue(
            {key: row[key] for key in keys},
            None if row["value"] is None else Decimal(str(row["value"])),
            row["has_min_volume"],
        )
        for row in values.iter_rows(named=True)
    ]
