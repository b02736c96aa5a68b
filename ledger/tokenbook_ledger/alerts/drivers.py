"""Ranks an alert's drivers: the tenants, features and prompt versions whose usage changed most."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.budget_drivers import add_budget_drivers
from tokenbook_ledger.alerts.cell_sources import MINUTES
from tokenbook_ledger.alerts.cells import CellQuery, filter_cells, merge_filters, slice_cells, to_epoch_ms, to_ms
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.driver_ranking import MAX_RAW_EVENTS, list_driver_columns, mark_partial_cost, rank_drivers
from tokenbook_ledger.alerts.measures.events import MEASURES
from tokenbook_ledger.alerts.results import AlertDrivers
from tokenbook_ledger.alerts.windows import get_window_start
from tokenbook_ledger.periods import HOUR
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.durations import format_duration, parse_duration
from tokenbook_schemas.rules import Budget, Rule

_ROLLUP_FIELDS = ("tenant", "feature")
_RAW_FIELDS = ("prompt_version",)
_MAX_RAW_WINDOW = timedelta(hours=1)
_MIN_RAW_WINDOW = timedelta(seconds=10)
_OLDEST_RAW_EVENT_SQL = """
SELECT ts FROM usage_raw WHERE ts >= {start:DateTime64(6, 'UTC')} AND ts < {end:DateTime64(6, 'UTC')}
ORDER BY ts DESC LIMIT 1 OFFSET {max_events:UInt32}
"""


@dataclass(frozen=True)
class _DriverQuery:
    alert: Alert
    quantity: str
    window: timedelta
    where: Mapping[str, Sequence[str]]
    unless: Mapping[str, Sequence[str]]
    is_decrease: bool
    fields: tuple[str, ...] = _ROLLUP_FIELDS + _RAW_FIELDS

    @property
    def cell_fields(self) -> tuple[str, ...]:
        return tuple(sorted({*self.fields, *self.where, *self.unless}))

    @property
    def has_rollup(self) -> bool:
        return MINUTES.can_supply(self.cell_fields, [self.quantity])

    def get_boundaries(self, end_ms: int) -> tuple[int, int, int]:
        """Return the start of the previous window, and the start and end of the window."""
        start_ms = get_window_start(end_ms, to_ms(self.window))
        return get_window_start(start_ms, to_ms(self.window)), start_ms, end_ms


def add_drivers(db: Database, changes: Sequence[tuple[AlertCondition, Alert]], now: datetime) -> None:
    """Set each alert's `drivers`. Alerts on the same fields share a query. Long windows may time out, so go last."""
    add_budget_drivers(db, [(item.definition, alert) for item, alert in changes if isinstance(item.definition, Budget)])
    full_queries = [query for condition, alert in changes if (query := _build_query(condition, alert))]
    if not full_queries:
        return
    raw_window = _limit_raw_window(db, max(query.window for query in full_queries), now)
    query_groups = defaultdict(list)
    for query in (part for full_query in full_queries for part in _split_query(full_query, raw_window)):
        query_groups[query.window > _MAX_RAW_WINDOW, query.has_rollup, query.cell_fields].append(query)
    end_ms = to_epoch_ms(now)
    for (*_, fields), queries in sorted(query_groups.items()):
        boundaries_ms = {time_ms for query in queries for time_ms in query.get_boundaries(end_ms)}
        filters = merge_filters([query.where for query in queries])
        columns = {name for query in queries for name in list_driver_columns(query.quantity)}
        cells = CellQuery(fields, columns, sorted(boundaries_ms), filters).fetch_cells(db)
        for query in queries:
            query.alert.drivers = _merge_drivers(query.alert.drivers, _rank_drivers(query, cells, end_ms))


def _build_query(condition: AlertCondition, alert: Alert) -> _DriverQuery | None:
    entry, group_filters = condition.definition, {name: [value] for name, value in alert.labels.items()}
    if not isinstance(entry, Rule) or entry.measure not in MEASURES or not entry.window:
        return None
    quantity = MEASURES[entry.measure].rank_by or MEASURES[entry.measure].amount
    # `cache_hit_rate` ranks by uncached tokens, which rise when the rate falls.
    is_decrease = condition.is_below != (entry.measure == "cache_hit_rate")
    return _DriverQuery(alert, quantity, entry.window, {**entry.where, **group_filters}, entry.unless, is_decrease)


def _limit_raw_window(db: Database, window: timedelta, now: datetime) -> timedelta:
    """Return `window`, or a shorter one if it and the window before it have more than `MAX_RAW_EVENTS`."""
    rows = db.query_rows(_OLDEST_RAW_EVENT_SQL, {"start": now - 2 * window, "end": now, "max_events": MAX_RAW_EVENTS})
    if not rows:
        return window
    limit: timedelta = (now - rows[0]["ts"]) / 2
    unit = next((unit for unit in (HOUR, timedelta(minutes=1)) if unit <= limit), _MIN_RAW_WINDOW)
    return max(limit // unit, 1) * unit


def _split_query(query: _DriverQuery, raw_window: timedelta) -> list[_DriverQuery]:
    """Rank `_RAW_FIELDS` over at most `_MAX_RAW_WINDOW`, and read raw events for at most `raw_window`."""
    long_query = replace(query, fields=_ROLLUP_FIELDS)
    if not long_query.has_rollup:
        long_query = replace(long_query, window=min(query.window, raw_window))
    short_window = min(query.window, raw_window, _MAX_RAW_WINDOW)
    if long_query.window == short_window:
        return [replace(query, window=short_window)]
    return [long_query, replace(query, fields=_RAW_FIELDS, window=short_window)]


def _merge_drivers(first: AlertDrivers | None, second: AlertDrivers | None) -> AlertDrivers | None:
    if not first or not second:
        return first or second
    short, long = sorted((first, second), key=lambda drivers: parse_duration(drivers.window))
    windows = dict.fromkeys(short.top, short.window)
    return long.model_copy(update={"top": long.top | short.top, "shorter_windows": windows})


def _rank_drivers(query: _DriverQuery, cells: pl.DataFrame, end_ms: int) -> AlertDrivers | None:
    previous_start_ms, start_ms, _ = query.get_boundaries(end_ms)
    cells = filter_cells(slice_cells(cells, previous_start_ms, end_ms), query.where, query.unless)
    mark_partial_cost(query.alert, cells, start_ms)
    top = rank_drivers(cells, query.fields, query.quantity, start_ms, "decrease" if query.is_decrease else "increase")
    return AlertDrivers(quantity=query.quantity, window=format_duration(query.window), top=top) if top else None
