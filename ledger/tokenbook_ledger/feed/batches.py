"""Commits and finds the batches of the feed. Their numbers are consecutive from 1, and their ids are random."""

import secrets
from datetime import datetime
from typing import Any, NamedTuple, Self

from tokenbook_ledger.periods import MIN_TIMESTAMP
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.revisions import insert_unless_claimed

BATCH_ID_CHARS = 16
MAX_LISTED_BATCHES = 1000

_INDEX_ROWS_SQL = """
SELECT entry_index.1 AS index_name, entry_index.2 AS index_key, count() AS entry_count,
    min(ts) AS first_ts, max(ts) AS last_ts
FROM feed_entries
ARRAY JOIN [('all', ''), ('tenant', tenant), ('hour', toString(toStartOfHour(ts)))] AS entry_index
WHERE number = {number:UInt64} AND batch_id = {batch_id:String}
GROUP BY index_name, index_key ORDER BY index_name
"""
_ALL_BATCHES_SQL = "FROM feed_batches WHERE index_name = 'all' AND index_key = ''"
BATCHES_OF_HOURS_SQL = """
SELECT number, batch_id FROM feed_batches
WHERE index_name = 'hour' AND index_key IN arrayMap(start -> toString(start), {hours:Array(DateTime('UTC'))})
"""


class BatchKey(NamedTuple):
    number: int
    batch_id: str

    @classmethod
    def create_next(cls, db: Database) -> Self:
        """Return a key with the first number that is not committed."""
        rows = db.query_rows(f"SELECT number {_ALL_BATCHES_SQL} ORDER BY number DESC LIMIT 1")
        return cls(rows[0]["number"] + 1 if rows else 1, secrets.token_hex(BATCH_ID_CHARS // 2))


class Batch(NamedTuple):
    number: int
    batch_id: str
    entry_count: int
    first_ts: datetime
    last_ts: datetime


def commit_batch(db: Database, key: BatchKey) -> bool:
    """Make the entries that are stored under `key` visible. Return False if another writer took its number."""
    empty_row = {"index_name": "all", "index_key": "", "entry_count": 0}
    rows: list[dict[str, Any]] = db.query_rows(_INDEX_ROWS_SQL, key._asdict())
    rows = rows or [empty_row | dict.fromkeys(("first_ts", "last_ts"), MIN_TIMESTAMP)]
    rows.append(rows[0] | {"index_name": "id", "index_key": key.batch_id})
    rows = [row | key._asdict() | {"entry_count": rows[0]["entry_count"]} for row in rows]
    claim_sql = f"SELECT batch_id AS claim {_ALL_BATCHES_SQL} AND number = {{revision:UInt64}}"
    return insert_unless_claimed(db, "feed_batches", rows, key.number, claim_sql) == key.batch_id


def abort_pending_batches(db: Database) -> None:
    """Take the next number, so that no batch that is being computed can be committed after this call."""
    commit_batch(db, BatchKey.create_next(db))


def find_batch_number(db: Database, batch_id: str) -> int | None:
    sql = "SELECT number FROM feed_batches WHERE index_name = 'id' AND index_key = {batch_id:String}"
    return next((row["number"] for row in db.query_rows(sql, {"batch_id": batch_id})), None)


def list_batches(db: Database, first_number: int, tenant: str | None) -> list[Batch]:
    """Return up to `MAX_LISTED_BATCHES` batches that have entries, of `tenant` unless that is None."""
    sql = f"""
    SELECT {", ".join(Batch._fields)} FROM feed_batches
    WHERE index_name = {{name:String}} AND index_key = {{key:String}} AND number >= {{first:UInt64}} AND entry_count > 0
    ORDER BY number LIMIT {MAX_LISTED_BATCHES}"""
    params = {"name": "all" if tenant is None else "tenant", "key": tenant or "", "first": first_number}
    return [Batch(**row) for row in db.query_rows(sql, params)]
