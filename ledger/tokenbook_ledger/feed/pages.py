"""Answers one request of a consumer. Its cost depends on the sizes of the page and of one batch."""

from dataclasses import replace
from datetime import datetime
from itertools import accumulate

import msgspec

from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.errors import Gone, Unavailable, UserError
from tokenbook_ledger.feed.batches import MAX_LISTED_BATCHES, Batch, find_batch_number, list_batches
from tokenbook_ledger.feed.cursor import START_CURSOR, Cursor
from tokenbook_ledger.feed.entries import parse_entry_position, query_entries
from tokenbook_ledger.feed.publishing import find_changed_hours, publish_batch
from tokenbook_ledger.feed.results import FeedPosition
from tokenbook_ledger.periods import MIN_TIMESTAMP, Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.filters import parse_filter_key
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.reporting.visibility import list_visible_fields
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.measures import HOURLY_FIELDS
from tokenbook_ledger.storage.migrate import load_ledger_id

DEFAULT_PAGE_SIZE = 1000
MAX_PAGE_SIZE = 10_000
# An erasure changes published entries, so a filter on what it clears would miss their retractions.
FILTER_FIELDS = (*HOURLY_FIELDS, "workflow", "service", "environment", "status")
_MAX_SCANNED_ENTRIES = 100_000
_PERMISSION_ERROR_MARKERS = ("ACCESS_DENIED", "READONLY", "is readonly")  # the driver raises the last, for a setting
_RESTART_HINT = f"Read again from `cursor={START_CURSOR}`, and replace the events that you have stored."


def read_page(db: Database, query: UsageQuery, cursor_text: str) -> bytes:
    """Return a `FeedPage` as JSON. Raise `Gone` if the ledger cannot continue from the cursor."""
    _validate_query(db, query)
    try:
        return _build_page(db, query, cursor_text)
    except DATABASE_ERRORS as error:
        if not any(marker in str(error) for marker in _PERMISSION_ERROR_MARKERS):
            raise
        raise Unavailable(
            "Reading the event feed writes to the ledger, but the console's ClickHouse user is read-only or lacks a"
            " grant. Use a console with the role `tokenbook_service` of docs/clickhouse.md."
        ) from error


def _build_page(db: Database, query: UsageQuery, cursor_text: str) -> bytes:
    cursor, first_number = _open_cursor(db, query, cursor_text)
    period = Period(max(query.period.start, cursor.retention_cutoff), query.period.end)
    expired = Period(period.start, min(period.end, retention.load_expiry_cutoff(db)))
    if expired.start < expired.end and find_changed_hours(db, expired):
        raise _build_expiry_error(expired.end)
    has_unpublished_changes = None
    if not (batches := list_batches(db, first_number, query.tenant)):
        has_unpublished_changes = publish_batch(db, Period(max(period.start, expired.end), period.end))
        batches = list_batches(db, first_number, query.tenant)
    scanned = _limit_scan(batches)
    _require_unexpired(scanned, cursor, expired)

    limit = query.limit or DEFAULT_PAGE_SIZE
    entries = query_entries(db, replace(query, period=period), scanned, cursor.last_key, limit + 1) if scanned else []
    has_more = len(entries) > limit or len(scanned) < len(batches) or len(batches) == MAX_LISTED_BATCHES
    if len(entries) > limit:
        batch_id, last_key = parse_entry_position(entries[limit - 1])
        cursor = msgspec.structs.replace(cursor, batch_id=batch_id, last_key=last_key)
    elif scanned:
        cursor = msgspec.structs.replace(cursor, batch_id=scanned[-1].batch_id, last_key=None)
    if not has_more:
        has_more = bool(find_changed_hours(db, period)) if has_unpublished_changes is None else has_unpublished_changes
    return _serialize_page(entries[:limit], cursor, has_more)


def _validate_query(db: Database, query: UsageQuery) -> None:
    if (query.limit or 0) > MAX_PAGE_SIZE:
        raise UserError(f"`limit` is {query.limit:,}, but a page has at most {MAX_PAGE_SIZE:,} entries.")
    unsupported_keys = (key for key in query.filters if parse_filter_key(key).name not in FILTER_FIELDS)
    if name := next(unsupported_keys, "group_by" if query.group_by else ""):
        names = ", ".join(list_visible_fields(FILTER_FIELDS, query.tenant))
        raise UserError(f"`cursor` cannot be combined with {name!r}. The feed's filters are {names}.")
    QueryBinder(db, query.tenant).build_filter_condition(query.filters)


def _open_cursor(db: Database, query: UsageQuery, text: str) -> tuple[Cursor, int]:
    """Return the cursor, and the number of the first batch that may have unread entries."""
    filters = sorted((name, sorted(set(values))) for name, values in query.filters.items())
    selection_digest = compute_digest(query.tenant, filters, str(query.period.start), str(query.period.end))[:16]
    ledger_id = load_ledger_id(db)
    if text == START_CURSOR:
        cutoff = retention.load_retention_cutoff(db)
        if cutoff > retention.NO_RETENTION_CUTOFF and (
            MIN_TIMESTAMP < query.period.start < cutoff or query.period.end <= cutoff
        ):
            raise Gone(f"Events before {cutoff:%FT%TZ} have expired. Set `from` to that time or later.")
        return Cursor(ledger_id, selection_digest, cutoff), 1
    cursor = Cursor.decode(text)
    if cursor.ledger_id != ledger_id:
        raise Gone(f"The cursor is from another ledger than this one, {ledger_id}. {_RESTART_HINT}")
    if cursor.selection_digest != selection_digest:
        raise UserError(
            "The cursor was issued for other filters, another `from` or `to`, or a token of another tenant. "
            f"Repeat the parameters of its first request, or begin with `cursor={START_CURSOR}`."
        )
    if not cursor.batch_id:
        return cursor, 1
    if (number := find_batch_number(db, cursor.batch_id)) is None:
        raise Gone(f"The ledger was restored from a backup that is older than the cursor. {_RESTART_HINT}")
    return cursor, number if cursor.last_key else number + 1


def _limit_scan(batches: list[Batch]) -> list[Batch]:
    """Return the first batch, and those after it that fit in `_MAX_SCANNED_ENTRIES`."""
    totals = accumulate(batch.entry_count for batch in batches)
    return batches[: max(1, sum(total <= _MAX_SCANNED_ENTRIES for total in totals))]


def _require_unexpired(batches: list[Batch], cursor: Cursor, expired: Period) -> None:
    for batch in batches:
        is_partly_read = cursor.last_key and batch.batch_id == cursor.batch_id
        first_ts = max(expired.start, cursor.last_key.ts if cursor.last_key and is_partly_read else batch.first_ts)
        if first_ts < expired.end and first_ts <= batch.last_ts:
            raise _build_expiry_error(expired.end)


def _build_expiry_error(cutoff: datetime) -> Gone:
    return Gone(f"Events before {cutoff:%FT%TZ} expired before this cursor had read their changes. {_RESTART_HINT}")


def _serialize_page(entries: list[bytes], cursor: Cursor, has_more: bool) -> bytes:
    retained_from = cursor.retention_cutoff if cursor.retention_cutoff > retention.NO_RETENTION_CUTOFF else None
    position = FeedPosition(next_cursor=cursor.encode(), has_more=has_more, retained_from=retained_from)
    return msgspec.json.encode({"events": list(map(msgspec.Raw, entries))} | position.model_dump(mode="json"))
