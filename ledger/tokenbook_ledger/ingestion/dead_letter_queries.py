"""Lists the open dead letters, and the operations that resolved the others."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from tokenbook_ledger.errors import NotFound
from tokenbook_ledger.ingestion.results import DeadLetter, DeadLetterCause, DeadLetterList
from tokenbook_ledger.storage.database import Database

SORT_COLUMNS = frozendict(received="received_at", tenant="tenant", reason="(field, reason)")
SELECTION_CONDITION = (
    "({all:Bool} OR id IN {ids:Array(String)})"
    " AND ifNull(received_at <= {until:Nullable(DateTime64(3, 'UTC'))}, true)"
    " AND ({search:String} = '' OR positionCaseInsensitiveUTF8("
    "concatWithSeparator(' ', id, ifNull(tenant, ''), field, reason), {search:String}) > 0)"
)
_PREVIEW_BYTES = 200
_FROM_SELECTION = f"FROM dead_letters WHERE {SELECTION_CONDITION}"
_RESOLUTIONS_SQL = """
SELECT at, actor, action, reason, count() AS record_count, groupArraySorted(3)(id) AS first_ids
FROM dead_letter_resolutions GROUP BY at, actor, action, reason ORDER BY at DESC LIMIT {limit:UInt64}
"""


class DeadLetterFilter(NamedTuple):
    """The default selects every open dead letter."""

    ids: Sequence[str] | None = None
    search: str = ""
    """A substring of the id, the tenant, the field or the reason."""
    until: datetime | None = None
    """The latest `received_at`. It keeps an operation to the records that a preview showed."""

    def build_params(self) -> dict[str, Any]:
        return {"all": self.ids is None, "ids": list(self.ids or ()), "search": self.search, "until": self.until}


class DeadLetterCount(NamedTuple):
    record_count: int
    last_received_at: datetime | None


class Resolution(NamedTuple):
    """One replay or discard."""

    at: datetime
    actor: str
    action: Literal["replayed", "discarded"]
    reason: str
    record_count: int
    first_ids: list[str]


def query_dead_letters(db: Database, limit: int = 100) -> DeadLetterList:
    selection = DeadLetterFilter()
    return DeadLetterList(
        open=count_dead_letters(db, selection).record_count,
        causes=list_top_causes(db, selection),
        rows=list_dead_letters(db, selection, limit),
    )


def count_dead_letters(db: Database, selection: DeadLetterFilter) -> DeadLetterCount:
    sql = f"SELECT count() AS record_count, maxOrNull(received_at) AS last_received_at {_FROM_SELECTION}"
    return DeadLetterCount(**db.query_rows(sql, selection.build_params())[0])


def list_top_causes(db: Database, selection: DeadLetterFilter) -> list[DeadLetterCause]:
    sql = f"SELECT field, reason, count() AS records {_FROM_SELECTION} GROUP BY ALL ORDER BY 3 DESC LIMIT 20"
    return [DeadLetterCause(**row) for row in db.query_rows(sql, selection.build_params())]


def list_dead_letters(
    db: Database, selection: DeadLetterFilter, limit: int, offset: int = 0, sort: str = "-received"
) -> list[DeadLetter]:
    """`sort` is a key of `SORT_COLUMNS`, with a leading minus sign for descending order."""
    preview = f"toValidUTF8(substring(payload, 1, {_PREVIEW_BYTES})) AS preview"
    order = f"{SORT_COLUMNS[sort.removeprefix('-')]} {'DESC' if sort.startswith('-') else 'ASC'}, id"
    sql = (
        f"SELECT id, received_at, topic, partition, offset, ts, tenant, field, reason, {preview} {_FROM_SELECTION}"
        f" ORDER BY {order} LIMIT {limit:d} OFFSET {offset:d}"
    )
    return [DeadLetter(**row) for row in db.query_rows(sql, selection.build_params())]


def load_payload(db: Database, letter_id: str) -> bytes:
    """Return the record's bytes. They are retained after the dead letter is replayed or discarded."""
    sql = "SELECT hex(payload) AS bytes FROM dead_letter_records WHERE id = {id:String}"
    if not (rows := db.query_rows(sql, {"id": letter_id})):
        raise NotFound(f"No dead letter has the id {letter_id!r}.")
    return bytes.fromhex(rows[0]["bytes"] or "")


def list_resolutions(db: Database, limit: int) -> list[Resolution]:
    """Latest first."""
    return [Resolution(**row) for row in db.query_rows(_RESOLUTIONS_SQL, {"limit": limit})]
