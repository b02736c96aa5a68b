"""Measures active alerts again for a request. The worker stores a value only when an alert changes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.conditions import AlertCondition, select_candidates
from tokenbook_ledger.alerts.measures import events, pipeline, reconciliation
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext
from tokenbook_ledger.alerts.results import AlertReading, AlertSelection
from tokenbook_ledger.alerts.selection_totals import READ_ERRORS, SelectionTotal, query_selection_totals
from tokenbook_ledger.alerts.selections import build_selection, drop_oversized
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.utilization import CallScope, query_call_budgets
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_schemas.rules import EVENT_MEASURES, GAP_MEASURES, Budget, Rule

log = logging.getLogger("tokenbook.alerts")

TOTAL_FIELDS = frozendict(
    dict.fromkeys(("billed_cost_usd", "run_cost_usd"), "billed_cost_usd"),
    **dict.fromkeys(("calls", "run_calls", "no_data"), "calls"),
    refused_calls="refused_calls",
)
"""The measures whose value is a field of `SelectionTotal`."""

type Reading = tuple[AlertReading, SelectionTotal | None]
"""The total is that of the reading's selection."""


def query_readings(
    db: Database, alerts: Sequence[Alert], rules: Sequence[Rule], budgets: BudgetSet, now: datetime
) -> dict[str, Reading]:
    """Return the readings by `alert_id`, under the running definitions. See `ActiveAlert.current` for omissions."""
    budget_names = [alert.rule for alert in alerts if alert.kind == "budget"]
    entries = {rule.name: rule for rule in rules} | budgets.load_by_name(db, budget_names)
    alerts = [alert for alert in alerts if _is_measurable(alert, entries.get(alert.rule), now)]
    selections = [build_selection(entries[alert.rule], alert.labels, now) for alert in alerts]
    of_calls = [None if alert.measure in GAP_MEASURES else item for alert, item in zip(alerts, selections, strict=True)]
    totals = query_selection_totals(db, of_calls)
    values = dict(_iter_values(db, alerts, entries, budgets, now))
    readings = {}
    for alert, selection, total in zip(alerts, selections, totals, strict=True):
        if total and alert.measure in TOTAL_FIELDS:
            values[alert.alert_id] = (Decimal(getattr(total, TOTAL_FIELDS[alert.measure])), False)
        if alert.alert_id in values:
            readings[alert.alert_id] = (_build_reading(alert, *values[alert.alert_id], selection, total), total)
    return readings


def is_value_partial(measure: str, total: SelectionTotal) -> bool:
    """A count of calls or a latency does not depend on prices or usage."""
    amount = events.MEASURES[measure].amount if measure in events.MEASURES else measure
    return total.has_ingestion_gaps or (total.has_cost_gaps and amount.endswith(("_usd", "_tokens")))


def _build_reading(
    alert: Alert,
    value: Decimal | None,
    is_partial: bool,
    selection: AlertSelection | None,
    total: SelectionTotal | None,
) -> AlertReading:
    is_partial = is_partial or (total is not None and is_value_partial(alert.measure, total))
    return AlertReading(value=value, is_partial=is_partial, selection=drop_oversized(selection))


def _is_measurable(alert: Alert, entry: Rule | Budget | None, now: datetime) -> bool:
    if entry is None or alert.late or alert.more_groups:
        return False
    condition = AlertCondition.from_rule(entry) if isinstance(entry, Rule) else AlertCondition.from_budget(entry, now)
    return condition.identity == alert.identity


def _iter_values(
    db: Database, alerts: Sequence[Alert], entries: Mapping[str, Rule | Budget], budgets: BudgetSet, now: datetime
) -> Iterator[tuple[str, tuple[Decimal | None, bool]]]:
    """Yield the `alert_id`, the value and whether it is partial, unless the value is in `TOTAL_FIELDS`."""
    alerts_by_rule = defaultdict(list)
    for alert in alerts:
        if alert.kind == "budget" or alert.measure not in TOTAL_FIELDS:
            alerts_by_rule[alert.rule if alert.kind == "rule" else ""].append(alert)
    for name, members in alerts_by_rule.items():
        try:
            if isinstance(rule := entries.get(name), Rule):
                yield from _iter_rule_values(db, rule, members, now)
            else:
                yield from _iter_budget_values(db, budgets, members, now)
        except READ_ERRORS as error:
            log.warning("The current value of %r could not be measured: %s", members[0].rule, error)


def _iter_budget_values(
    db: Database, budgets: BudgetSet, alerts: Sequence[Alert], now: datetime
) -> Iterator[tuple[str, tuple[Decimal, bool]]]:
    all_states = query_call_budgets(db, budgets, [CallScope(**alert.labels) for alert in alerts], now)
    for alert, states in zip(alerts, all_states, strict=True):
        for state in states:
            if state.name == alert.rule:
                yield alert.alert_id, (state.spent_usd, state.spent_is_partial)


def _iter_rule_values(
    db: Database, rule: Rule, alerts: Sequence[Alert], now: datetime
) -> Iterator[tuple[str, tuple[Decimal | None, bool]]]:
    if rule.measure in EVENT_MEASURES:
        groups = {key: tuple({alert.labels[key] for alert in alerts}) for key in rule.group_keys}
        narrowed = rule.model_copy(update={"where": rule.where | groups})
        (measurement,) = events.measure_event_rules([narrowed], db, EvaluationContext(now, timedelta()))
    elif rule.measure in GAP_MEASURES:
        (measurement,) = reconciliation.GapMeasurer().measure_rules([rule], db, EvaluationContext(now, timedelta()))
    elif (data_through := load_freshness(db).data_through) or rule.measure != "pipeline_lag_seconds":
        context = EvaluationContext(now, max(now - (data_through or now), timedelta()))
        (measurement,) = pipeline.PipelineMeasurer().measure_rules([rule], db, context)
    else:
        return
    groups_by_labels = {
        frozendict(group.labels): group
        for group in select_candidates(*measurement, [alert.labels for alert in alerts]).firing
    }
    for alert in alerts:
        yield alert.alert_id, (groups_by_labels[frozendict(alert.labels)].value, False)
