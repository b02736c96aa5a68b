"""Builds the selection of an alert: the window and the filters of the calls that its value measures. No I/O."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from urllib.parse import urlencode

from tokenbook_ledger.alerts.cells import from_epoch_ms, to_epoch_ms, to_ms
from tokenbook_ledger.alerts.results import AlertChange, AlertSelection
from tokenbook_ledger.alerts.windows import get_window_start
from tokenbook_ledger.periods import get_period_bounds
from tokenbook_ledger.reporting.filters import build_filter_key
from tokenbook_schemas.durations import parse_duration
from tokenbook_schemas.rules import EVENT_MEASURES, GAP_MEASURES, WILDCARD, Budget, Rule

MAX_QUERY_STRING_BYTES = 6000
"""Proxies reject longer URLs. It also bounds each stored alert, and admits fewer than 1,000 filter values."""
_MILLISECOND = timedelta(milliseconds=1)

type _FieldValues = dict[str, tuple[str, ...]]


def build_selection(definition: Rule | Budget, labels: Mapping[str, str], now: datetime) -> AlertSelection | None:
    """Return the selection of an evaluation at `now`, or None for a measure of the pipeline."""
    end = from_epoch_ms(to_epoch_ms(now))
    if isinstance(definition, Budget):
        start = get_period_bounds(definition.period, now, definition.billing_day)[0]
        return build_budget_selection(definition.scope, labels, start, end)
    if definition.measure not in (*EVENT_MEASURES, *GAP_MEASURES):
        return None
    start = _get_start(end, definition.window)
    return AlertSelection(start=start, end=end, where=definition.where, unless=definition.unless, group=dict(labels))


def build_budget_selection(
    scope: Mapping[str, str], labels: Mapping[str, str], start: datetime, end: datetime
) -> AlertSelection:
    where: _FieldValues = {name: (value,) for name, value in scope.items() if value != WILDCARD}
    unless: _FieldValues = {name: ("",) for name in scope if name not in where and name not in labels}
    group = {name: value for name, value in labels.items() if name not in where}
    end = max(from_epoch_ms(to_epoch_ms(end)), start + _MILLISECOND)
    return AlertSelection(start=start, end=end, where=where, unless=unless, group=group)


def drop_oversized(selection: AlertSelection | None) -> AlertSelection | None:
    """Return None if the filters of `selection` do not fit in a URL."""
    if selection and len(urlencode(build_usage_filters(selection), doseq=True)) > MAX_QUERY_STRING_BYTES:
        return None
    return selection


def build_usage_filters(selection: AlertSelection) -> _FieldValues:
    """Return the filters of a usage query that selects the same calls."""
    accepted = {build_filter_key(name): values for name, values in selection.accepted_values.items()}
    return accepted | {build_filter_key(name, is_negated=True): values for name, values in selection.unless.items()}


def build_driver_selection(alert: AlertChange, field: str, name: str) -> AlertSelection | None:
    """Return the calls of one of the alert's drivers. They may cover a shorter window than the alert."""
    if not (alert.selection and alert.drivers):
        return None
    selection, window = alert.selection, alert.drivers.shorter_windows.get(field, alert.drivers.window)
    start = selection.start if alert.drivers.is_budget_period else _get_start(selection.end, parse_duration(window))
    group = {} if alert.more_groups else selection.group
    return selection.model_copy(update={"start": start, "group": group | {field: name}})


def _get_start(end: datetime, window: timedelta | None) -> datetime:
    return from_epoch_ms(get_window_start(to_epoch_ms(end), to_ms(window)))
