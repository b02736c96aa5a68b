"""Erases users from the silences and acknowledgements of alerts."""

from tokenbook_ledger.corrections.erasure.documents import redact_text
from tokenbook_ledger.corrections.erasure.mutations import run_mutation
from tokenbook_ledger.corrections.history import ERASED_VALUE
from tokenbook_ledger.ingestion.corrections.timeline import CorrectionTimeline
from tokenbook_ledger.storage.database import Database

_RECORDS_SQL = """
SELECT id, action, rule, reason, labels['tenant'] AS tenant, labels['user_id'] AS user_id,
    min(at) OVER (PARTITION BY id) AS created_at
FROM alert_silence_records
"""
_END_SQL = f"""
INSERT INTO alert_silence_records (id, action, kind, at, expires_at, actor, reason, rule, labels, level_key)
SELECT id, 'end', kind, now64(6), now64(6), 'erasure', 'The user was erased', {{rule:String}},
    mapUpdate(labels, map('user_id', '{ERASED_VALUE}')), level_key
FROM alert_silence_records WHERE id = {{id:String}} AND expires_at > now64(6)
    AND id NOT IN (SELECT id FROM alert_silence_records WHERE action = 'end')
"""
_UPDATE = (
    f"UPDATE labels = mapUpdate(labels, map('user_id', '{ERASED_VALUE}')), rule = {{rule:String}},"
    " reason = {reason:String} WHERE id = {id:String} AND action = {action:String}"
)


def erase_silences(db: Database, erasures: CorrectionTimeline) -> None:
    """End each one first, because a silence of the label `erased` would match the alerts of every erased user."""
    condition, params = erasures.build_user_condition("user_id")
    for row in db.query_rows(f"{_RECORDS_SQL} WHERE {condition}", params):
        if erasures.is_user_erased(row["tenant"], row["user_id"], row["created_at"]):
            values = {name: redact_text(row[name], row["user_id"]) for name in ("rule", "reason")}
            values |= {"id": row["id"], "action": row["action"]}
            db.insert_select(_END_SQL, values)
            run_mutation(db, "alert_silence_records", _UPDATE, values)
