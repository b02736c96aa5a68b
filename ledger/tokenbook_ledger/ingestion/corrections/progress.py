"""Records which corrections still have to be applied to stored rows."""

from collections.abc import Collection
from datetime import datetime, timedelta

from tokenbook_ledger.pricing.timeline import query_server_time
from tokenbook_ledger.storage.database import Database

_UNFINISHED_SQL = """
SELECT c.revision AS revision, greatest(c.start, max(p.through)) AS reached
FROM unfinished_corrections AS c LEFT JOIN correction_progress AS p ON c.revision = p.revision
GROUP BY c.revision, c.start ORDER BY revision
"""
_INTERRUPTED_SQL = """
SELECT revision FROM correction_progress WHERE revision IN {revisions:Array(UInt32)} GROUP BY revision
HAVING max(checked_at) < max(started_at)
"""
_DUE_RECHECKS_SQL = """
SELECT revision FROM correction_progress GROUP BY revision
HAVING max(checked_at) < max(recheck_at) AND max(recheck_at) <= now64(6)
"""


def load_unfinished(db: Database) -> dict[int, datetime]:
    """Map each unfinished revision, in order, to the timestamp that it has reached."""
    return {row["revision"]: row["reached"] for row in db.query_rows(_UNFINISHED_SQL)}


def save_progress(db: Database, revisions: Collection[int], **columns: datetime) -> None:
    """Each of `columns` keeps the highest value that was ever saved."""
    db.insert_rows("correction_progress", [{"revision": revision, **columns} for revision in revisions])


def request_rechecks(db: Database, revisions: Collection[int], delay: timedelta = timedelta()) -> None:
    """Have a worker run these erasures again. Call after writing a record that may hold their users' identifiers."""
    if revisions:
        save_progress(db, revisions, recheck_at=query_server_time(db) + delay)


def is_run_interrupted(db: Database, revisions: list[int]) -> bool:
    """Return whether the last run of one of these erasures has started but not ended."""
    return bool(db.query_rows(_INTERRUPTED_SQL, {"revisions": revisions}))


def load_due_rechecks(db: Database) -> list[int]:
    return [row["revision"] for row in db.query_rows(_DUE_RECHECKS_SQL)]
