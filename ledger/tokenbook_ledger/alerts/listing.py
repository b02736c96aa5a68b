"""Queries active alerts, their history and the status of channels, for the API and the dashboard."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from tokenbook_ledger.alerts import results, silence_store, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.builtin import add_builtin_rules
from tokenbook_ledger.alerts.past_selections import add_missing_selections
from tokenbook_ledger.alerts.readings import query_readings
from tokenbook_ledger.alerts.selection_totals import SelectionTotal
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.health.alert_hops import EVALUATION_STALE_AFTER
from tokenbook_ledger.periods import Period
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_schemas.rules import SEVERITIES, RuleSet

MAX_HISTORY_ROWS = 10_000
MAX_MEASURED_ALERTS = 200
_HISTORY_SQL = """
SELECT body FROM alert_history
WHERE at >= {start:DateTime64(6)} AND at < {end:DateTime64(6)} AND {rule:String} IN ('', rule)
ORDER BY revision DESC, alert_id LIMIT {limit:UInt32}
"""
_HISTORY_MATCHES_SQL = """
FROM alert_history WHERE positionCaseInsensitiveUTF8(concat(state, ' ', severity, ' ', summary), {search:String}) > 0
"""
HISTORY_SORT_COLUMNS = frozendict(time="revision", state="state", rule="rule")
_DELIVERIES_SQL = """
SELECT id, channel, status, attempts, detail FROM alert_deliveries
WHERE revision IN {revisions:Array(UInt64)} ORDER BY channel
"""
_BACKLOGS_SQL = """
SELECT channel, countIf(status = 'pending') AS pending, countIf(status = 'failed') AS failed,
    argMaxIf(if(status = 'sent', '', detail), (next_attempt_at, revision), attempts > 0) AS last_error
FROM alert_deliveries GROUP BY channel
"""


def list_active_alerts(db: Database) -> list[Alert]:
    """Return the latest change of each unresolved alert, by descending severity."""
    add_missing_selections(db, alerts := store.load_active_alerts(db))
    return sorted(alerts, key=lambda alert: (-SEVERITIES.index(alert.severity), alert.started_at, alert.summary))


def query_history(db: Database, period: Period, rule: str | None = None, limit: int = 100) -> results.AlertHistory:
    params = {"start": period.start, "end": period.end, "rule": rule or "", "limit": min(limit, MAX_HISTORY_ROWS)}
    return results.AlertHistory(rows=_load_history_rows(db, _HISTORY_SQL, params))


def query_history_page(
    db: Database, search: str, sort_key: str, is_descending: bool, limit: int, offset: int
) -> tuple[list[results.AlertHistoryRow], int]:
    """Return one page of the changes that contain `search`, and their number. See `HISTORY_SORT_COLUMNS`."""
    order = f"{HISTORY_SORT_COLUMNS[sort_key]} {'DESC' if is_descending else 'ASC'}, revision DESC, alert_id"
    sql = f"SELECT body {_HISTORY_MATCHES_SQL} ORDER BY {order} LIMIT {{limit:UInt32}} OFFSET {{offset:UInt64}}"
    params = {"search": search, "limit": limit, "offset": offset}
    return _load_history_rows(db, sql, params), db.query_value(f"SELECT count() {_HISTORY_MATCHES_SQL}", params)


def _load_history_rows(db: Database, sql: str, params: Params) -> list[results.AlertHistoryRow]:
    changes = [Alert.model_validate_json(row["body"]) for row in db.query_rows(sql, params)]
    add_missing_selections(db, changes)
    deliveries = defaultdict(list)
    if changes:
        for row in db.query_rows(_DELIVERIES_SQL, {"revisions": list({change.revision for change in changes})}):
            change_id = row.pop("id")
            deliveries[change_id].append(results.AlertDelivery(**row))
    return [results.AlertHistoryRow(**dict(alert.to_result()), deliveries=deliveries[alert.id]) for alert in changes]


def query_active_alerts(
    db: Database, budgets: BudgetSet, alerts: Sequence[Alert]
) -> list[tuple[results.ActiveAlert, SelectionTotal | None]]:
    """Measure the first `MAX_MEASURED_ALERTS` of `alerts`. Each total is that of the selection in `current`."""
    if not alerts:
        return []
    now, rows = datetime.now(UTC), []
    silences = silence_store.load_unexpired(db, now)
    readings = query_readings(db, alerts[:MAX_MEASURED_ALERTS], add_builtin_rules(budgets.rules), budgets, now)
    for alert in alerts:
        current, total = readings.get(alert.alert_id, (None, None))
        active = results.ActiveAlert(
            **dict(alert.to_result()),
            current=current,
            silence=silence_store.find_silence(silences, alert),
            acknowledgement=silence_store.find_acknowledgement(silences, alert),
        )
        rows.append((active, total))
    return rows


def query_overview(db: Database, budgets: BudgetSet, alerts: Sequence[Alert]) -> results.AlertOverview:
    """`alerts` are the active alerts to include."""
    rules = budgets.rules
    evaluated_at, problems = store.load_evaluation_status(db)
    channels = query_channel_statuses(db, rules)
    if not (rules.rule or rules.budget or budgets.stored_count):
        hint = "Start `tokenbook up` or the worker with --rules FILE."
        problems.append(f"No rules are running except the built-in one. {hint}")
    elif not evaluated_at or datetime.now(UTC) - evaluated_at > EVALUATION_STALE_AFTER:
        since = f" since {evaluated_at:%Y-%m-%d %H:%M:%S} UTC" if evaluated_at else ""
        problems.append(f"No worker has evaluated the rules{since}.")
    elif not rules.channel:
        problems.append("The rules define no [[channel]], so no alert is delivered.")
    for channel in channels:
        if channel.last_error:
            problems.append(f"The last delivery to channel {channel.name!r} failed: {channel.last_error}")
    return results.AlertOverview(
        active=[alert for alert, _ in query_active_alerts(db, budgets, alerts)],
        rules=add_builtin_rules(rules),
        budgets=list(rules.budget),
        channels=channels,
        evaluated_at=evaluated_at,
        problems=problems,
    )


def query_channel_statuses(db: Database, rules: RuleSet) -> list[results.AlertChannelStatus]:
    backlogs = {row.pop("channel"): row for row in db.query_rows(_BACKLOGS_SQL)}
    channels = (channel.model_dump(include={"name", "kind", "min_severity"}) for channel in rules.channel)
    return [results.AlertChannelStatus(**channel, **backlogs.get(channel["name"], {})) for channel in channels]
