"""Selects what Alertmanager receives again. It keeps alerts only in memory, so it loses them in a restart."""

from collections.abc import Iterable

from tokenbook_ledger.alerts import store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.storage.database import Database

RESOLVE_REPEAT_SECONDS = 300
# The time runs from the delivery, which may be long after the change.
_RECENT_CHANGES_SQL = """
SELECT body FROM alert_history WHERE state IN ('escalated', 'resolved') AND id IN (
    SELECT id FROM alert_attempts WHERE channel = {channel:String} AND at > now64(3) - {seconds:UInt32})
ORDER BY revision
"""


def load_repeats(db: Database, channel_name: str) -> list[Alert]:
    """Return the channel's firing alerts, and the label sets that ended in the last `RESOLVE_REPEAT_SECONDS`."""
    rows = db.query_rows(_RECENT_CHANGES_SQL, {"channel": channel_name, "seconds": RESOLVE_REPEAT_SECONDS})
    firing = [alert for alert in store.load_active_alerts(db) if channel_name in alert.notified_channels]
    return _select_repeats((Alert.model_validate_json(row["body"]) for row in rows), firing)


def _select_repeats(recent_changes: Iterable[Alert], firing: Iterable[Alert]) -> list[Alert]:
    """Keep the latest state of each label set, so that a repeated resolve never ends an alert that fired again."""
    resolved = [
        change.model_copy(update={"state": "resolved", "severity": change.previous_severity or change.severity})
        for change in recent_changes
    ]
    # A suppressed escalation must not replace the label set that Alertmanager has.
    notified = [alert.model_copy(update={"severity": alert.notified_severity or alert.severity}) for alert in firing]
    latest = {(alert.alert_id, alert.severity): alert for alert in (*resolved, *notified)}
    return [alert.model_copy(update={"previous_severity": None}) for alert in latest.values()]
