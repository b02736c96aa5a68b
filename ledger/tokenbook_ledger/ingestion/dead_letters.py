"""Records that the worker rejected. Each makes totals partial until it is replayed or discarded."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.ingestion.conflicts import remove_conflicting_copies
from tokenbook_ledger.ingestion.dead_letter_queries import SELECTION_CONDITION, DeadLetterFilter
from tokenbook_ledger.ingestion.decode import MAX_CLOCK_SKEW, decode_records
from tokenbook_ledger.ingestion.results import DiscardResult, ReplayResult
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.records import InvalidRecord

_PAGE_ROWS = 5000
_PAGE_BYTES = 32 * 1024 * 1024

type Publish = Callable[[list[bytes]], object]
"""Produces records to the usage topic, and returns once Kafka has acknowledged all of them."""


def replay_records(
    db: Database, publish: Publish, selection: DeadLetterFilter, actor: str, reason: str = ""
) -> ReplayResult:
    """Publish the records that have become valid, after an upgrade or as the clock advanced."""
    replayed = still_invalid = 0
    for page in _iter_pages(db, selection):
        errors = _find_invalid_records(db, list(page.values()))
        valid = {letter_id: page[letter_id] for index, letter_id in enumerate(page) if index not in errors}
        _publish_and_resolve(db, publish, valid, actor, reason)
        replayed += len(valid)
        still_invalid += len(errors)
    return ReplayResult(replayed=replayed, still_invalid=still_invalid)


def replay_corrected_record(
    db: Database, publish: Publish, letter_id: str, record: bytes, actor: str, reason: str = ""
) -> ReplayResult:
    _require_open(db, [letter_id])
    if errors := _find_invalid_records(db, [record], reject_misnamed_fields=True):
        raise UserError(f"The corrected record is also invalid: {errors[0]}")
    _publish_and_resolve(db, publish, {letter_id: record}, actor, reason)
    return ReplayResult(replayed=1, still_invalid=0)


def discard_records(db: Database, selection: DeadLetterFilter, actor: str, reason: str = "") -> DiscardResult:
    _require_open(db, selection.ids)
    source = f"FROM dead_letters WHERE {SELECTION_CONDITION}"
    params = selection.build_params() | {"actor": actor, "reason": reason}
    count = db.query_value(f"SELECT count() {source}", params)
    # One `at` for all rows makes them one entry of the audit log.
    resolutions = f"SELECT id, 'discarded', {{actor:String}}, {{reason:String}}, now64(3) {source}"
    db.insert_select(f"INSERT INTO dead_letter_resolutions (id, action, actor, reason, at) {resolutions}", params)
    return DiscardResult(discarded=count)


def _find_invalid_records(
    db: Database, records: list[bytes], *, reject_misnamed_fields: bool = False
) -> dict[int, InvalidRecord]:
    earliest, latest = retention.load_retention_cutoff(db), datetime.now(UTC) + MAX_CLOCK_SKEW
    batch = decode_records(records, earliest, latest, reject_misnamed_fields=reject_misnamed_fields)
    return batch.rejected | remove_conflicting_copies(db, batch)


def _publish_and_resolve(db: Database, publish: Publish, records: dict[str, bytes], actor: str, reason: str) -> None:
    """Resolve only after Kafka's acknowledgement. A crash in between causes duplicates, which are counted once."""
    if records:
        publish(list(records.values()))
        resolution = {"action": "replayed", "actor": actor, "reason": reason}
        db.insert_rows("dead_letter_resolutions", [resolution | {"id": letter_id} for letter_id in records])


def _iter_pages(db: Database, selection: DeadLetterFilter) -> Iterator[dict[str, bytes]]:
    """Yield the selected records by dead letter id, in pages bounded by `_PAGE_ROWS` and `_PAGE_BYTES`."""
    _require_open(db, selection.ids)
    params = selection.build_params() | {"after": ""}
    while rows := db.query_rows(
        "SELECT id, hex(payload) AS bytes FROM (SELECT id, payload FROM dead_letters"
        f"   WHERE {SELECTION_CONDITION} AND id > {{after:String}} ORDER BY id LIMIT {_PAGE_ROWS})"
        f" QUALIFY sum(length(ifNull(payload, ''))) OVER (ORDER BY id) < {_PAGE_BYTES} ORDER BY id",
        params,
    ):
        yield {row["id"]: bytes.fromhex(row["bytes"] or "") for row in rows}
        params["after"] = rows[-1]["id"]


def _require_open(db: Database, ids: Sequence[str] | None) -> None:
    rows = db.query_rows("SELECT id FROM dead_letters WHERE id IN {ids:Array(String)}", {"ids": list(ids or ())})
    if unknown_ids := set(ids or ()) - {row["id"] for row in rows}:
        raise NotFound(f"No open dead letter has the id {min(unknown_ids)!r}.")
