"""Appends corrections to their timeline, and reads it as an audit trail."""

import secrets
from dataclasses import asdict
from datetime import date, datetime
from decimal import Decimal
from typing import NamedTuple

from tokenbook_ledger.corrections.results import CorrectionList, CorrectionRecord, RetagMovement
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.corrections.progress import load_unfinished
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline, load_corrections
from tokenbook_ledger.periods import MIN_TIMESTAMP
from tokenbook_ledger.pricing.timeline import query_server_time
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.revisions import append_revision

ERASED_VALUE = "erased"
STALE_PREVIEW_MESSAGE = "The corrections or the rates changed after the preview, so nothing was written. Preview again."
_RECORDS_SQL = """
SELECT c.revision AS revision, kind, recorded_at, actor, reason, start, end, conditions AS `where`, labels AS `set`,
    event_count AS events, cost_usd, change_usd, toBool(p.reached >= end) AS is_finished,
    if(p.expired > start, p.expired, NULL) AS expired_before
FROM corrections AS c LEFT JOIN (
    SELECT revision, max(through) AS reached, max(expired_before) AS expired FROM correction_progress GROUP BY revision
) AS p ON c.revision = p.revision
WHERE {revision:UInt32} IN (0, c.revision)
ORDER BY revision DESC LIMIT {limit:UInt32} OFFSET {offset:UInt32}
"""
_MOVEMENTS_SQL = """
SELECT revision, recorded_at, actor, reason, m.* EXCEPT claim
FROM retag_movements AS m JOIN corrections AS c ON m.claim = c.claim
WHERE toStartOfMonth(day) = {month:Date} AND recorded_at > {after:DateTime64(6, 'UTC')}
ORDER BY revision, day, provider, old_tenant, old_account
"""


class AuditFields(NamedTuple):
    claim: str
    """A new random id."""
    actor: str
    reason: str
    event_count: int
    cost_usd: Decimal
    change_usd: Decimal = Decimal(0)


def load_appendable_timeline(db: Database) -> CorrectionTimeline:
    """Raise `UserError` while a correction is unfinished, because the next one selects rows by its result."""
    timeline = load_corrections(db)
    if unfinished := load_unfinished(db):
        raise UserError(f"Correction {min(unfinished)} is still being written. Finish it: tokenbook corrections resume")
    return timeline if timeline.entries else CorrectionTimeline(hash_key=secrets.token_hex(32))


def append_correction(db: Database, timeline: CorrectionTimeline, entry: Correction, audit: AuditFields) -> None:
    """Raise `UserError` if another writer has appended to `timeline`."""
    row = asdict(entry) | audit._asdict() | {"hash_key": timeline.hash_key, "recorded_at": query_server_time(db)}
    if not append_revision(db, "corrections", row):
        raise UserError(STALE_PREVIEW_MESSAGE)


def query_corrections(db: Database, limit: int = 100, offset: int = 0) -> CorrectionList:
    rows = db.query_rows(_RECORDS_SQL, {"revision": 0, "limit": limit + 1, "offset": offset})
    return CorrectionList(rows=[CorrectionRecord(**row) for row in rows[:limit]], truncated=len(rows) > limit)


def query_correction(db: Database, revision: int) -> CorrectionRecord:
    return CorrectionRecord(**db.query_rows(_RECORDS_SQL, {"revision": revision, "limit": 1, "offset": 0})[0])


def query_retag_movements(db: Database, month: date, after: datetime | None = None) -> list[RetagMovement]:
    """Return the spend of the month that starts on `month` which the retags recorded after `after` have moved."""
    rows = db.query_rows(_MOVEMENTS_SQL, {"month": month, "after": after or MIN_TIMESTAMP})
    return [RetagMovement(**row) for row in rows]
