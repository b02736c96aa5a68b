"""Builds the JSON data that `static/charts.js` draws. Floats give bar heights only; labels use exact decimals."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from tokenbook_console.dashboard.filters import format_period_params
from tokenbook_console.dashboard.selection import PERIOD_PARAMETERS, Selection
from tokenbook_ledger.formatting import format_cost
from tokenbook_ledger.periods import MIN_TIMESTAMP, DateRange, Period, parse_timestamp
from tokenbook_ledger.reporting.filters import Filters, build_filter_key
from tokenbook_ledger.reporting.results import UsageRow
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.decimals import format_plain_decimal

type Chart = dict[str, Any]
type Series = dict[str, Any]

MAX_NAMED_SERIES = 5
_GRAIN_DURATIONS = frozendict(hour=timedelta(hours=1), day=timedelta(days=1), week=timedelta(weeks=1))
_MAX_BARS = 100


def select_grain(selection: Selection) -> str:
    duration = selection.end - selection.query.period.start
    return next((grain for grain, step in _GRAIN_DURATIONS.items() if duration <= _MAX_BARS * step), "week")


def build_series(
    name: str, color: str, points: Mapping[str, Decimal], partial_times: Container[str] = (), *, estimated: bool = False
) -> Series:
    """`color` is the name of a CSS custom property in `layout.css`. The points at `partial_times` are lower bounds."""
    return {
        "name": name,
        "color": color,
        "estimated": estimated,
        "x": list(points),
        "y": list(map(float, points.values())),
        "amounts": list(map(format_plain_decimal, points.values())),
        "text": ["~" * estimated + format_cost(amount, time in partial_times) for time, amount in points.items()],
    }


def build_spend_chart(db: Database, selection: Selection, dimension: str | None, rows: Sequence[UsageRow]) -> Chart:
    """Stack billed spend by the first values of `dimension` in `rows`, then all other spend, then estimates.

    A click on a segment opens its series' `url` with the bar's entry of `periods`. A click elsewhere opens `total`.
    """
    selection, grain = selection.pin_period(), select_grain(selection)
    series, colors, rest_filters = [], {}, {}
    named_rows: list[UsageRow] = []
    if dimension and rows:
        top_values = list(dict.fromkeys(row[dimension] for row in rows))[:MAX_NAMED_SERIES]
        key, negated_key = build_filter_key(dimension), build_filter_key(dimension, is_negated=True)
        named_rows = _query_rows(db, selection, {key: top_values}, grain, dimension)
        colors = {value: f"c{index}" for index, value in enumerate(top_values)}
        for value, color in colors.items():
            value_rows = [row for row in named_rows if row[dimension] == value]
            url = _build_drill_down_url(selection, grain, {key: [value]}, selection.find_next_level([dimension]))
            name = value or f"(no {dimension.replace('_', ' ')})"
            series.append(_build_usage_series(name, color, value_rows, grain) | {"url": url})
        rest_filters = {negated_key: [*selection.query.filters.get(negated_key, ()), *top_values]}
    if rest_rows := _query_rows(db, selection, rest_filters, grain):
        name, color = ("All others", "rest") if series else ("Billed", "c0")
        url = _build_drill_down_url(selection, grain, rest_filters, dimension)
        series.append(_build_usage_series(name, color, rest_rows, grain) | {"url": url})
    all_rows = named_rows + rest_rows
    total = _build_usage_series("Total billed", "card", all_rows, grain)
    total["url"] = _build_drill_down_url(selection, grain, {}, dimension)
    if estimates := _sum_by_time((row for row in all_rows if row.estimated_cost_usd), grain, "estimated_cost_usd"):
        series.append(build_series("Estimated, not billed", "estimate", estimates, estimated=True))
    time_axis = _build_time_axis(selection, grain, total["x"])
    return build_bar_chart(series, grain) | time_axis | {"total": total, "colors": colors}


def query_partial_days(db: Database, days: Collection[date]) -> set[str]:
    """Return the days in the range of `days` whose total cost is a lower bound."""
    rows = query_usage(db, UsageQuery(["day"], period=DateRange.from_days(days).to_period())).rows if days else []
    return {row["day"] for row in rows if row.cost_is_partial}


def _query_rows(db: Database, selection: Selection, filters: Filters, *names: str) -> list[UsageRow]:
    query = replace(selection.query, group_by=names, filters={**selection.query.filters, **filters}, is_cost_only=True)
    return query_usage(db, query).rows


def _sum_by_time(rows: Iterable[UsageRow], grain: str, measure: str) -> dict[str, Decimal]:
    sums: dict[str, Decimal] = {}
    for row in sorted(rows, key=lambda row: row[grain]):
        sums[row[grain]] = sums.get(row[grain], 0) + getattr(row, measure)
    return sums


def _build_usage_series(name: str, color: str, rows: Sequence[UsageRow], grain: str) -> Series:
    points = _sum_by_time(rows, grain, "billed_cost_usd")
    return build_series(name, color, points, {row[grain] for row in rows if row.cost_is_partial})


def _build_drill_down_url(selection: Selection, grain: str, filters: Filters, group_by: str | None) -> str:
    """The URL has no period. An hour opens its calls, because no chart has a finer grain."""
    changes = {**dict.fromkeys(PERIOD_PARAMETERS), **filters}
    if grain == "hour":
        return selection.build_url("/calls", changes)
    return selection.build_url("/explore", changes | {"group_by": group_by})


def _build_time_axis(selection: Selection, grain: str, times: Iterable[str]) -> Chart:
    """The first and the last bar cover only the part of their hour, day or week that is in the selected period."""
    period, periods, clipped_times = selection.query.period, {}, []
    for time in times:
        start = parse_timestamp(time)
        end = start + _GRAIN_DURATIONS[grain]
        params = format_period_params(Period(max(start, period.start), min(end, period.end)))
        periods[time] = {name: params[name] for name in ("from", "to")}
        if start < period.start or period.end < end:
            clipped_times.append(time)
    bounds = None if period.start == MIN_TIMESTAMP else [f"{bound:%FT%TZ}" for bound in (period.start, selection.end)]
    return {"range": bounds, "periods": periods, "clipped_times": clipped_times}


def build_bar_chart(series: list[Series], grain: str, *, grouped: bool = False) -> Chart:
    step_ms = _GRAIN_DURATIONS[grain] // timedelta(milliseconds=1)
    return {"series": series, "grain": grain, "step_ms": step_ms, "grouped": grouped}
