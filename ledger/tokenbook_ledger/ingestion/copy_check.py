"""Predicts which posted lines the worker will not apply, so that the response can tell their sender."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import polars as pl
from clickhouse_connect.driver.exceptions import DatabaseError

from tokenbook_ledger.ingestion.conflicts import CORRECTION_HINT, UnappliedCopy, find_unapplied_copies
from tokenbook_ledger.ingestion.decode import DecodedBatch
from tokenbook_ledger.ingestion.event_times import RESEND_WINDOW
from tokenbook_ledger.ingestion.resends import CORRECTION_WINDOW, IS_CORRECTED, MAY_CHANGE_TS, query_nearby_copies
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database

log = logging.getLogger("tokenbook.ingest")

CHECK_TIMEOUT_SECONDS = 3.0
_MAX_SCANNED_ROWS = 2_000_000  # for a warning about an uncorrected copy; a larger scan would slow every request
_KEY_COLUMNS = ("event_id", "ts", "event_revision", "record_index")
_executor = ThreadPoolExecutor(4, "tokenbook-copy-check")


def check_copies(db: Database, batch: DecodedBatch) -> list[UnappliedCopy]:
    """Return nothing if the ledger fails or times out: events are accepted while it is down. The worker checks too."""
    future = _executor.submit(_list_unapplied_copies, db, batch)
    try:
        return future.result(CHECK_TIMEOUT_SECONDS)
    except (TimeoutError, *DATABASE_ERRORS) as error:
        future.cancel()
        log.debug("Could not compare the posted events with the stored ones: %r", error)
        return []


def _list_unapplied_copies(db: Database, batch: DecodedBatch) -> list[UnappliedCopy]:
    events = batch.events.with_columns(record_index=batch.record_indexes)
    copies = [*_iter_resent_copies(db, events), *_iter_ineffective_corrections(db, events)]
    copies += find_unapplied_copies(db, batch, is_checked=pl.lit(True))
    return sorted({copy.record_index: copy for copy in copies}.values())


def _iter_resent_copies(db: Database, events: pl.DataFrame) -> Iterator[UnappliedCopy]:
    """Yield the uncorrected copies whose id has another `ts` too. Their sender may have meant them as corrections."""
    if (keys := events.filter(MAY_CHANGE_TS, ~IS_CORRECTED).select(_KEY_COLUMNS)).is_empty():
        return
    try:
        stored = query_nearby_copies(db, keys, RESEND_WINDOW, {"max_rows_to_read": _MAX_SCANNED_ROWS})
    except DatabaseError as error:
        if "TOO_MANY_ROWS" not in str(error):
            raise
        return
    cause = f"a stored copy has another ts, so this line is a retry or a separate call. {CORRECTION_HINT}"
    for record_index in _find_copies_with_other_ts(keys, stored):
        yield UnappliedCopy(record_index, "ts", cause, "outranked")


def _iter_ineffective_corrections(db: Database, events: pl.DataFrame) -> Iterator[UnappliedCopy]:
    """Yield the corrected copies that have nothing to replace, or that a copy with another `ts` may outrank."""
    if (keys := events.filter(IS_CORRECTED).select(_KEY_COLUMNS)).is_empty():
        return
    stored = query_nearby_copies(db, keys, CORRECTION_WINDOW)
    known_ids = pl.concat([stored["event_id"], events.filter(~IS_CORRECTED)["event_id"]])
    cause = "no stored event within one day of ts has this event_id, so this copy may count as a new event"
    for record_index in keys.filter(~pl.col("event_id").is_in(known_ids.implode()))["record_index"]:
        yield UnappliedCopy(record_index, "event_revision", cause, "outranked")
    cause = "a stored copy with another ts has the same event_revision or a higher one, and only one copy counts"
    for record_index in _find_copies_with_other_ts(keys, stored):
        yield UnappliedCopy(record_index, "event_revision", cause, "outranked")


def _find_copies_with_other_ts(keys: pl.DataFrame, stored: pl.DataFrame) -> pl.Series:
    """Return the `record_index` of each of `keys` whose id is stored with another `ts` and no lower revision."""
    ranges = stored.group_by("event_id", "highest_revision").agg(first=pl.min("ts"), last=pl.max("ts"))
    has_other_ts = (pl.col("first") != pl.col("ts")) | (pl.col("last") != pl.col("ts"))
    pairs = keys.join(ranges, on="event_id").filter(
        has_other_ts, pl.col("highest_revision") >= pl.col("event_revision")
    )
    return pairs["record_index"].unique()
