"""Reconstructs the selection of an alert that was stored without one, from the rules that ran when it fired."""

import ast
import json
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache

from pydantic import ValidationError

from tokenbook_ledger.alerts import selections
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.results import AlertSelection
from tokenbook_ledger.periods import parse_timestamp
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import EVENT_MEASURES, GAP_MEASURES, Rule

_VERSIONS_SQL = "SELECT at, digest FROM alert_rule_sets ORDER BY at"
_BODY_SQL = "SELECT body FROM alert_rule_sets WHERE digest = {digest:String} LIMIT 1"


def add_missing_selections(db: Database, alerts: Iterable[Alert]) -> None:
    """Runs no query unless a rule's alert lacks a selection. It stays None if an erasure deleted those rules."""
    versions = None

    @cache
    def load_rules(digest: str) -> dict[str, object]:
        return {rule["name"]: rule for rule in json.loads(db.query_value(_BODY_SQL, {"digest": digest}))["rule"]}

    for alert in alerts:
        if alert.selection or not alert.window:
            continue
        # A resolve without a value measures no window of its own.
        measured_at = alert.started_at if alert.value is None else alert.at
        if alert.kind == "budget":
            scope = ast.literal_eval(alert.identity.split(",", 2)[2])
            start = parse_timestamp(alert.window.partition(" to ")[0])
            alert.selection = _apply_late_window(
                alert, selections.build_budget_selection(scope, alert.labels, start, measured_at)
            )
        elif alert.measure in (*EVENT_MEASURES, *GAP_MEASURES):
            versions = db.query_rows(_VERSIONS_SQL) if versions is None else versions
            index = max(bisect_right(versions, measured_at, key=lambda version: version["at"]) - 1, 0)
            rule = _parse_rule(load_rules(versions[index]["digest"]).get(alert.rule)) if versions else None
            if rule and _is_source_of(rule, alert):
                selection = selections.drop_oversized(selections.build_selection(rule, alert.labels, measured_at))
                alert.selection = selection and _apply_late_window(alert, selection)


def _parse_rule(stored: object) -> Rule | None:
    """Return None if the rule is missing, or if only the release that stored it accepts it."""
    try:
        return Rule.model_validate(stored)
    except ValidationError:
        return None


def _is_source_of(rule: Rule, alert: Alert) -> bool:
    condition = AlertCondition.from_rule(rule)
    return condition.identity == alert.identity and (condition.window == alert.window or alert.state == "resolved")


def _apply_late_window(alert: Alert, selection: AlertSelection) -> AlertSelection:
    return selection.replace_window(alert.late.window_start, alert.late.window_end) if alert.late else selection
