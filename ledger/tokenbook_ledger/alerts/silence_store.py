"""Reads and writes silences and acknowledgements. The table is append-only, so it is also their audit log."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.results import Silence, SilenceRecord
from tokenbook_ledger.storage.database import Database

TABLE = "alert_silence_records"
_COLUMNS = ", ".join(Silence.model_fields)
_UNEXPIRED_SQL = f"""
SELECT {_COLUMNS} FROM {TABLE}
WHERE action = 'create' AND expires_at > {{now:DateTime64(6, 'UTC')}}
    AND id NOT IN (SELECT id FROM {TABLE} WHERE action = 'end')
ORDER BY expires_at DESC, id
"""
_RECORDS_SQL = f"SELECT action, {_COLUMNS} FROM {TABLE} ORDER BY at DESC, action DESC LIMIT {{limit:UInt32}}"


def load_unexpired(db: Database, now: datetime) -> list[Silence]:
    """Return the latest expiry first. The alert of an acknowledgement may have escalated or resolved."""
    return [Silence(**row) for row in db.query_rows(_UNEXPIRED_SQL, {"now": now})]


def list_records(db: Database, limit: int) -> list[SilenceRecord]:
    """Return the audit log, newest first."""
    return [SilenceRecord(**row) for row in db.query_rows(_RECORDS_SQL, {"limit": limit})]


def append_record(db: Database, action: Literal["create", "end"], silence: Silence) -> None:
    db.insert_rows(TABLE, [dict(silence) | {"action": action}])


def find_silence(silences: Iterable[Silence], alert: Alert) -> Silence | None:
    """No silence matches a test alert, because a test must show whether a channel works."""
    return next((item for item in silences if alert.kind != "test" and _matches_subject(item, alert)), None)


def find_acknowledgement(silences: Iterable[Silence], alert: Alert) -> Silence | None:
    level_key = alert.compute_level_key()
    return next((item for item in silences if item.level_key == level_key), None)


def _matches_subject(silence: Silence, alert: Alert) -> bool:
    has_rule = silence.kind == "silence" and silence.rule in ("", alert.rule)
    return has_rule and silence.labels.items() <= alert.labels.items()
