"""Appends to a table of consecutive revisions. Of two writers that race for a number, exactly one succeeds."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.database import Database

_VISIBILITY_TIMEOUT_SECONDS = 20


def append_revision(db: Database, table: str, row: Mapping[str, Any]) -> bool:
    """Insert `row`, whose `claim` is a new random id. Return False if another writer claimed its `revision` first."""
    return bool(insert_unless_claimed(db, table, [row], row["revision"], _build_claim_sql(table)) == row["claim"])


def insert_unless_claimed(
    db: Database, table: str, rows: Sequence[Mapping[str, Any]], revision: int, claim_sql: str
) -> str:
    """Return the claim that holds `revision`. `claim_sql` selects it as `claim`, and has the parameter `revision`."""
    # A server crash can record the deduplication token but lose the row, so each attempt uses a new token.
    for attempt in range(3):
        if (stored_claim := _poll_claim(db, claim_sql, revision, timeout_seconds=0)) is None:
            db.insert_rows(table, rows, deduplication_token=f"revision-{revision}-{attempt}")
            stored_claim = _poll_claim(db, claim_sql, revision, _VISIBILITY_TIMEOUT_SECONDS)
        if stored_claim is not None:
            return stored_claim
    raise UserError(f"ClickHouse accepted revision {revision} of `{table}` but does not return it.")


def poll_revision_claim(db: Database, table: str, revision: int, timeout_seconds: float) -> str | None:
    return _poll_claim(db, _build_claim_sql(table), revision, timeout_seconds)


def _build_claim_sql(table: str) -> str:
    return f"SELECT claim FROM {table} WHERE revision = {{revision:UInt32}} ORDER BY recorded_at LIMIT 1"


def _poll_claim(db: Database, sql: str, revision: int, timeout_seconds: float) -> str | None:
    deadline = time.monotonic() + timeout_seconds
    while not (rows := db.query_rows(sql, {"revision": revision})) and time.monotonic() < deadline:
        time.sleep(0.05)
    return str(rows[0]["claim"]) if rows else None
