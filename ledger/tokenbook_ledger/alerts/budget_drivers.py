"""Ranks the drivers of a budget's alert: the tenants, features and prompt versions that spent most in its period."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.cell_sources import SCOPE_DAYS
from tokenbook_ledger.alerts.cells import CellQuery, filter_cells, merge_filters, to_epoch_ms
from tokenbook_ledger.alerts.driver_ranking import MAX_RAW_EVENTS, list_driver_columns, mark_partial_cost, rank_drivers
from tokenbook_ledger.alerts.results import AlertDrivers, AlertSelection
from tokenbook_ledger.alerts.selection_totals import count_raw_events
from tokenbook_ledger.alerts.windows import HOUR_MS, round_up
from tokenbook_ledger.periods import get_period_bounds
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.retention import load_retention_cutoff
from tokenbook_schemas.rules import SCOPE_KEYS, Budget

_QUANTITY = "billed_cost_usd"
_USER_DAYS = replace(SCOPE_DAYS, view="user_spend", fields=frozenset(SCOPE_KEYS))


def add_budget_drivers(db: Database, changes: Sequence[tuple[Budget, Alert]]) -> None:
    """Like the budget, count spend up to the end of the day. The alerts of one period and scope keys share a query."""
    groups = defaultdict(list)
    for budget, alert in changes:
        if selection := alert.selection:
            previous_start = get_period_bounds(
                budget.period, selection.start - timedelta.resolution, budget.billing_day
            )[0]
            end_ms = round_up(to_epoch_ms(selection.end), 24 * HOUR_MS)
            boundaries_ms = (to_epoch_ms(previous_start), to_epoch_ms(selection.start), end_ms)
            scope = selection.model_copy(update={"group": {}}) if alert.more_groups else selection
            groups[boundaries_ms, tuple(scope.accepted_values)].append((alert, scope))
    for (boundaries_ms, keys), members in groups.items():
        _add_group_drivers(db, boundaries_ms, keys, members)


def _add_group_drivers(
    db: Database, boundaries_ms: Sequence[int], keys: Sequence[str], members: Sequence[tuple[Alert, AlertSelection]]
) -> None:
    """Only raw events have prompt versions, so those are omitted unless both periods have few events."""
    has_all_events = to_epoch_ms(load_retention_cutoff(db)) <= boundaries_ms[0]
    is_raw = has_all_events and count_raw_events(db, [(boundaries_ms[0], boundaries_ms[-1])]) <= MAX_RAW_EVENTS
    ranked_fields = ("tenant", "feature", "prompt_version") if is_raw else ("tenant", "feature")
    sources = [] if is_raw else [_USER_DAYS if "user_id" in keys else SCOPE_DAYS]
    filters = merge_filters([scope.accepted_values for _, scope in members])
    fields, columns = sorted({*ranked_fields, *keys}), list_driver_columns(_QUANTITY)
    cells = CellQuery(fields, columns, boundaries_ms, filters, sources=sources).fetch_cells(db)
    for alert, scope in members:
        scope_cells = filter_cells(cells, scope.accepted_values, {})
        mark_partial_cost(alert, scope_cells, boundaries_ms[1])
        if top := rank_drivers(scope_cells, ranked_fields, _QUANTITY, boundaries_ms[1], "value"):
            alert.drivers = AlertDrivers(quantity=_QUANTITY, window=alert.window or "", top=top, is_budget_period=True)
