"""Gives each figure of an alert its link, and the total that the link opens. `templates/alert_parts.html` renders them.

A call can be stored, re-priced or retagged after its alert fired, so a stored value is compared with a new total.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal

from tokenbook_console.dashboard.filters import format_period_params
from tokenbook_console.dashboard.selection import build_link
from tokenbook_ledger.alerts import listing, selections
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.budget_evaluator import PENDING_ALERT_NAME
from tokenbook_ledger.alerts.messages import format_reading
from tokenbook_ledger.alerts.readings import TOTAL_FIELDS, is_value_partial
from tokenbook_ledger.alerts.results import ActiveAlert, AlertChange, AlertSelection
from tokenbook_ledger.alerts.selection_totals import SelectionTotal, query_selection_totals
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_ledger.corrections.history import ERASED_VALUE
from tokenbook_ledger.periods import DAY, Period, get_period_bounds
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import GAP_MEASURES, PIPELINE_MEASURES, SCOPE_KEYS

_DRILL_DOWN_LEVELS = ("tenant", "feature", "step")


@dataclass
class AlertFigure:
    measure: str
    value: Decimal | None
    selection: AlertSelection | None
    """None unless a link can select the calls."""
    total: SelectionTotal | None = None
    is_partial: bool = False

    @property
    def text(self) -> str:
        is_partial = self.is_partial or (self.total is not None and is_value_partial(self.measure, self.total))
        return format_reading(self.measure, self.value, is_partial)

    @property
    def total_field(self) -> str | None:
        """The field of `total` that has the same meaning as `value`."""
        is_all_billed = self.total is not None and self.total.billed_cost_usd == self.value
        is_budget = self.measure == "billed_and_estimated_cost_usd"
        return "billed_cost_usd" if is_budget and is_all_billed else TOTAL_FIELDS.get(self.measure)

    @property
    def url(self) -> str | None:
        if not self.selection:
            return None
        if self.measure == "refused_calls":
            return build_calls_url(self.selection, "/calls", status="refused")
        level = next((name for name in _DRILL_DOWN_LEVELS if name not in self.selection.accepted_values), None)
        if level and "trace_id" not in self.selection.group:
            return build_calls_url(self.selection, "/explore", group_by=level)
        return build_calls_url(self.selection, "/calls")


@dataclass
class AlertView[Change: AlertChange]:
    alert: Change
    stored: AlertFigure
    """The value of the stored change."""
    current: AlertFigure | None = None
    drivers: dict[str, dict[str, AlertFigure]] = field(default_factory=dict)
    """By field and name."""

    @property
    def related_link(self) -> tuple[str, str] | None:
        """The text and the URL of the page that explains the alert, besides the calls of its figures."""
        alert, selection = self.alert, self.alert.selection
        if alert.measure in PIPELINE_MEASURES:
            return "Open the pipeline", "/pipeline"
        if alert.measure in GAP_MEASURES:
            return "Open the reconciliation", _build_reconciliation_url(selection)
        if alert.rule == PENDING_ALERT_NAME:
            return "Open the budgets", "/budgets"
        if trace_id := alert.labels.get("trace_id"):
            return "Open the run", build_link("/trace", {"id": trace_id})
        if alert.more_groups and selection and selection.group:
            all_groups = selection.model_copy(update={"group": {}})
            return "Open all groups", build_calls_url(all_groups, "/explore", group_by=",".join(selection.group))
        return None

    @property
    def missing_link_cause(self) -> str | None:
        if self.stored.selection or self.related_link or not self.alert.window:
            return None
        if ERASED_VALUE in self.alert.list_user_ids():
            return "the user was erased"
        return "the rule's filters are too long for a URL, or were erased"


def build_calls_url(selection: AlertSelection, path: str, **params: str) -> str:
    period = format_period_params(Period(selection.start, selection.end))
    return build_link(path, {**period, **selections.build_usage_filters(selection), **params})


def build_budget_url(state: BudgetState) -> str | None:
    """A budget counts the calls up to the end of the current day."""
    scope = {key: value for key in SCOPE_KEYS if (value := getattr(state, key))}
    end = min(get_period_bounds("day", datetime.now(UTC))[1], state.resets_at)
    return AlertFigure("billed_cost_usd", None, AlertSelection(start=state.starts_at, end=end, group=scope)).url


def query_change_views[Change: AlertChange](db: Database, changes: Sequence[Change]) -> list[AlertView[Change]]:
    views = [AlertView(change, _build_stored_figure(change)) for change in changes]
    _add_totals(db, [view.stored for view in views])
    return views


def query_active_views(
    db: Database, budgets: BudgetSet, alerts: Sequence[Alert], *, has_drivers: bool = True
) -> list[AlertView[ActiveAlert]]:
    """Each view has a current value, if it can be measured."""
    views: list[AlertView[ActiveAlert]] = []
    figures = []
    for alert, total in listing.query_active_alerts(db, budgets, alerts):
        views.append(view := AlertView(alert, _build_stored_figure(alert)))
        if current := alert.current:
            selection = _drop_unlinkable(alert, current.selection)
            view.current = AlertFigure(alert.measure, current.value, selection, total, current.is_partial)
        view.drivers = _build_driver_figures(alert) if has_drivers else {}
        figures += [view.stored, *(figure for ranking in view.drivers.values() for figure in ranking.values())]
    _add_totals(db, figures)
    return views


def _build_stored_figure(alert: AlertChange) -> AlertFigure:
    return AlertFigure(alert.measure, alert.value, _drop_unlinkable(alert, alert.selection))


def _build_driver_figures(alert: AlertChange) -> dict[str, dict[str, AlertFigure]]:
    if not alert.drivers:
        return {}
    return {
        name: {
            driver.name: AlertFigure(
                alert.drivers.quantity,
                driver.value,
                _drop_unlinkable(alert, selections.build_driver_selection(alert, name, driver.name)),
                is_partial=driver.is_partial,
            )
            for driver in ranking
        }
        for name, ranking in alert.drivers.top.items()
        if name not in alert.labels
    }


def _drop_unlinkable(alert: AlertChange, selection: AlertSelection | None) -> AlertSelection | None:
    """The selection of a bill's alert has days and accounts, and no call has the id of an erased user."""
    return None if alert.measure in GAP_MEASURES or ERASED_VALUE in alert.list_user_ids() else selection


def _add_totals(db: Database, figures: Sequence[AlertFigure]) -> None:
    for figure, total in zip(figures, query_selection_totals(db, [item.selection for item in figures]), strict=True):
        figure.total = total


def _build_reconciliation_url(selection: AlertSelection | None) -> str:
    """That page takes one provider and one account, so any other filter is omitted."""
    if not selection:
        return "/reconciliation"
    single_values = {name: values[0] for name, values in selection.accepted_values.items() if len(values) == 1}
    days = [selection.start.date(), selection.end.date()]
    with suppress(KeyError, ValueError):
        days = [date.fromisoformat(single_values.pop("day"))]
    return build_link("/reconciliation", {"from": days[0], "to": days[-1] + DAY, **single_values})
