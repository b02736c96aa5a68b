"""Reads and writes alert state in ClickHouse. This state alone decides whether a change is sent again."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from tokenbook_ledger.alerts import silence_store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.silence_changes import suppress_change
from tokenbook_ledger.alerts.transitions import NEW_ALERT_WINDOW, RuleState
from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.locks import try_acquire_lock
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.rule_sets import LATEST_DIGEST_SQL
from tokenbook_schemas.rules import Severity

VERSION_TABLES = ("alert_changes", "alert_rule_sets", "hour_bumps", silence_store.TABLE)
"""The tables that `load_version` reads."""
_LOCK_TTL_SECONDS = 15
_COLUMNS = ("id", "alert_id", "revision", "at", "rule", "state", "severity", "summary", "channels")
_LATEST_REVISION_SQL = "SELECT max(revision) FROM alert_changes"
_STORE_VERSION_SQL = f"""
SELECT ({_LATEST_REVISION_SQL}) AS revision, ({LATEST_DIGEST_SQL}) AS rules_digest, sum(bumps) AS write_count,
    (SELECT count() FROM {silence_store.TABLE}) AS silence_record_count
FROM hour_bumps
"""
_FIRINGS_SQL = """
SELECT rule, at FROM alert_history
WHERE state = 'firing' AND at > {since:DateTime64(6)} AND JSONType(body, 'late') != 'Object'
    AND NOT JSONExtractBool(body, 'is_repeat')
ORDER BY at
"""


class StoreVersion(NamedTuple):
    """The version of each input of an evaluation round, read in one cheap query."""

    revision: int
    rules_digest: str
    write_count: int  # increases with every write of events
    silence_record_count: int


class EvaluationStatus(NamedTuple):
    evaluated_at: datetime | None  # None if no worker has reported
    problems: list[str]


def load_version(db: Database) -> StoreVersion:
    return StoreVersion(**db.query_rows(_STORE_VERSION_SQL, None, SINGLE_THREAD)[0])


def load_revision(db: Database) -> int:
    return int(db.query_value(_LATEST_REVISION_SQL))


def load_active_alerts(db: Database) -> list[Alert]:
    return [Alert.model_validate_json(row["body"]) for row in db.query_rows("SELECT body FROM active_alerts")]


def count_active_alerts(db: Database) -> Counter[Severity]:
    rows = db.query_rows("SELECT severity, count() AS alert_count FROM active_alerts GROUP BY severity")
    return Counter({row["severity"]: row["alert_count"] for row in rows})


def load_rule_states(db: Database, now: datetime) -> defaultdict[str, RuleState]:
    """Omit the late alerts, which must neither suppress a current alert nor count toward its limits."""
    states: defaultdict[str, RuleState] = defaultdict(RuleState)
    for alert in load_active_alerts(db):
        if not alert.late:
            states[alert.rule].active[alert.alert_id] = alert
    for row in db.query_rows(_FIRINGS_SQL, {"since": now - NEW_ALERT_WINDOW}):
        states[row["rule"]].firing_times.append(row["at"])
    return states


def commit_changes(db: Database, changes: Sequence[Alert], base_revision: int) -> bool:
    """Store all `changes`, or return False if another writer holds the lock or has written since `base_revision`.

    A change that a silence matches is stored without recipients.
    """
    with try_acquire_lock(db, "changes", _LOCK_TTL_SECONDS) as is_acquired:
        if not is_acquired or load_revision(db) != base_revision:
            return False
        _suppress_silenced(db, changes)
        for change in changes:
            change.revision = base_revision + 1
            change.id = f"msg_{compute_digest(change.alert_id, change.revision)}"
        rows = [change.model_dump(include=set(_COLUMNS)) | {"body": change.model_dump_json()} for change in changes]
        db.insert_rows("alert_changes", rows)
    return True


def _suppress_silenced(db: Database, changes: Sequence[Alert]) -> None:
    """A resolve and an acknowledgement go only to channels that have the alert, so they are never suppressed."""
    notifications = [change for change in changes if change.state in ("firing", "escalated")]
    silences = silence_store.load_unexpired(db, max(change.at for change in notifications)) if notifications else []
    matches = [
        (change, silence) for change in notifications if (silence := silence_store.find_silence(silences, change))
    ]
    previous_changes = {alert.alert_id: alert for alert in load_active_alerts(db)} if matches else {}
    for change, silence in matches:
        suppress_change(change, silence, previous_changes.get(change.alert_id))


def save_evaluation_status(db: Database, problems: list[str]) -> None:
    db.insert_rows("alert_rounds", [{"problems": problems}])


def load_evaluation_status(db: Database) -> EvaluationStatus:
    rows = db.query_rows("SELECT at, problems FROM alert_rounds ORDER BY at DESC LIMIT 1")
    return EvaluationStatus(rows[0]["at"], rows[0]["problems"]) if rows else EvaluationStatus(None, [])
