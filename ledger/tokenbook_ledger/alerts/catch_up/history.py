"""Reads the alerts that may already report a breach, and the late alerts that are due to resolve."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import NamedTuple

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.storage.database import Database

LATE_ALERT_DURATION = timedelta(hours=1)
"""Longer than Alertmanager's usual `group_interval`, and than PagerDuty's usual escalation timeout."""
# The subquery also selects the earlier changes of an alert that resolved recently, or is still open.
_HISTORY_SQL = """
SELECT body FROM alert_history WHERE (rule IN {names:Array(String)} OR {all_names:Bool}) AND alert_id IN (
    SELECT alert_id FROM alert_changes GROUP BY alert_id
    HAVING max(at) >= {since:DateTime64(6)} OR argMax(state, revision) != 'resolved')
ORDER BY revision
"""
_RECENT_DELIVERIES_SQL = """
SELECT id FROM alert_deliveries
WHERE id IN {ids:Array(String)} AND (status = 'pending' OR next_attempt_at > now64(3) - {seconds:UInt32})
"""


class PastAlert(NamedTuple):
    """One alert from its firing to its resolve."""

    change: Alert
    """The change that reached the highest level."""
    resolved_at: datetime | None


def load_past_alerts(db: Database, names: Collection[str] | None, since: datetime) -> defaultdict[str, list[PastAlert]]:
    """Return the alerts that were open at any time after `since`, by name. None selects every rule and budget."""
    alerts: dict[tuple[str, datetime], PastAlert] = {}
    for row in db.query_rows(_HISTORY_SQL, {"names": list(names or ()), "all_names": names is None, "since": since}):
        change = Alert.model_validate_json(row["body"])
        key = (change.alert_id, change.started_at)
        if change.state == "resolved":
            alerts[key] = PastAlert(alerts[key].change if key in alerts else change, change.at)
        else:
            alerts[key] = PastAlert(change, None)
    alerts_by_name = defaultdict(list)
    for alert in alerts.values():
        if not alert.resolved_at or alert.resolved_at >= since:
            alerts_by_name[alert.change.rule].append(alert)
    return alerts_by_name


def find_expired_alerts(db: Database, late_alerts: Collection[Alert], now: datetime) -> list[Alert]:
    """The duration runs from the last delivery. A channel that was down would otherwise get both changes at once."""
    expired = [alert for alert in late_alerts if now - alert.at >= LATE_ALERT_DURATION]
    params = {"ids": [alert.id for alert in expired], "seconds": int(LATE_ALERT_DURATION.total_seconds())}
    recent_ids = {row["id"] for row in db.query_rows(_RECENT_DELIVERIES_SQL, params)} if expired else set()
    return [alert for alert in expired if alert.id not in recent_ids]
