"""Finds the copies of an event that cannot be applied, because another copy with the same `event_id` and `ts` holds.

A copy's rank is its `event_revision`, then the completeness of its usage. Of the copies with the highest rank, the
first holds. `usage_raw` would keep the last, so a later one that differs must not be written.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import polars as pl

from tokenbook_ledger.frames import TIME
from tokenbook_ledger.ingestion.corrections.rows import ERASED_COLUMNS
from tokenbook_ledger.ingestion.decode import DecodedBatch
from tokenbook_ledger.ingestion.duplicates.merging import PROFILE_COLUMNS
from tokenbook_ledger.ingestion.duplicates.rows import load_linked_rows
from tokenbook_ledger.ingestion.event_ids import HAS_ID_BITS_SQL, HAS_SENDER_ID, ID_BITS
from tokenbook_ledger.ingestion.spans import LABEL_COLUMNS
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import STORED_FIELDS
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.parameters import pack_integers
from tokenbook_schemas.event import REPORTED_FIELDS
from tokenbook_schemas.limits import ERROR_PROCESS_DIED
from tokenbook_schemas.records import InvalidRecord

CORRECTION_HINT = "To correct the event, send all of it again with a higher event_revision"

_KEY = ("ts", "event_id")
_DETAIL_FIELDS = ("trace_id", "tags", "latency_ms", "ttft_ms", "raw_usage", "schema_version", *PROFILE_COLUMNS)
"""A retry may change these, and no price depends on them."""
_CONTENT_FIELDS = (*(name for name in STORED_FIELDS if name not in (*_KEY, *_DETAIL_FIELDS)), *_DETAIL_FIELDS)
_ATTRIBUTION_FIELDS = tuple(name for name in LABEL_COLUMNS if name not in _DETAIL_FIELDS)
_MERGED_FIELDS = (*LABEL_COLUMNS, "provider", "model", "region", "service_tier", "speed")
_DERIVED_BY_MERGE_FIELDS = ("tags", "price_context", "usage_flag", *PROFILE_COLUMNS)
_USAGE_RANK = pl.col("usage_state").replace_strict(
    {"complete": 3, "partial": 2}, default=pl.col("error_type") != ERROR_PROCESS_DIED, return_dtype=pl.Int8
)
# In the precision and the order that make a stored value equal to the one that was sent.
_COMPARABLE_COLUMNS = (
    pl.col("latency_ms", "ttft_ms").cast(pl.Float32),
    pl.col("tags", "billed_units").map.entries().list.sort(),
    _USAGE_RANK.alias("usage_rank"),
)
_STORED_TIMES_SQL = f"""
SELECT DISTINCT ts FROM usage_raw
WHERE ts BETWEEN {{first:DateTime64(6, 'UTC')}} AND {{last:DateTime64(6, 'UTC')}}
    AND toStartOfMinute(ts) IN {{minutes:Array(DateTime('UTC'))}} AND {HAS_ID_BITS_SQL}
"""

type _Row = dict[str, Any]


class UnappliedCopy(NamedTuple):
    record_index: int
    field: str
    cause: str
    kind: Literal["conflicting", "redundant", "outranked"]
    """`redundant`: it differs only in details. `outranked`: it has a lower rank, so writing it has no effect."""
    changes_tenant: bool = False


class TenantConflict(InvalidRecord):
    """A conflicting copy names another tenant than the copy that counts, so the totals of both may be wrong."""


def remove_conflicting_copies(db: Database, batch: DecodedBatch) -> dict[int, InvalidRecord]:
    """Remove the copies that would overwrite an earlier one. Return, by record index, the errors of the conflicting."""
    if batch.events["fixed_ts"].all() and not batch.events["event_revision"].max():
        return {}
    is_checked = ~pl.col("fixed_ts") | (pl.col("event_revision") > 0)
    if copies := [copy for copy in find_unapplied_copies(db, batch, is_checked) if copy.kind != "outranked"]:
        is_kept = ~batch.record_indexes.is_in([copy.record_index for copy in copies])
        batch.events, batch.record_indexes = batch.events.filter(is_kept), batch.record_indexes.filter(is_kept)
    return {
        copy.record_index: (TenantConflict if copy.changes_tenant else InvalidRecord)(copy.field, copy.cause)
        for copy in copies
        if copy.kind == "conflicting"
    }


def find_unapplied_copies(db: Database, batch: DecodedBatch, is_checked: pl.Expr) -> list[UnappliedCopy]:
    """Compare the events that match `is_checked` with each other, in order, and with the stored rows.

    An unchanged copy is not returned. Unless a key is stored, this costs one query.
    """
    keys = batch.events.select(*_KEY, is_checked=is_checked & HAS_SENDER_ID).with_row_index().filter("is_checked")
    if keys.is_empty():
        return []
    keys = keys.with_columns(id_bits=ID_BITS)
    stored_times = _query_stored_times(db, keys)
    is_repeated = pl.col("id_bits").is_duplicated() | pl.col("ts").is_in(stored_times.implode())
    if (row_indexes := keys.filter(is_repeated)["index"]).is_empty():
        return []
    copies = batch.events[row_indexes].with_columns(record_index=batch.record_indexes[row_indexes]).sort("record_index")
    stored = load_linked_rows(db, stored_times, []) if len(stored_times) else copies.clear()
    rows = pl.concat([stored, copies], how="diagonal").with_columns(_COMPARABLE_COLUMNS)
    duplicates = defaultdict(list)
    if "superseded_by_id" in rows:
        for row in rows.filter(pl.col("superseded_by_id") != "").select(*_MERGED_FIELDS, "superseded_by_id").to_dicts():
            duplicates[row["superseded_by_id"]].append(row)
    # Comparing whole rows first keeps the replay of a batch fast.
    content = pl.struct(_CONTENT_FIELDS)
    has_variants = (content != content.first()).any().over(_KEY)
    groups = defaultdict(list)
    for row in rows.filter(has_variants).to_dicts():
        groups[row["ts"], row["event_id"]].append(row)
    return sorted(
        copy for (_, event_id), group in groups.items() for copy in _compare_copies(group, duplicates[event_id])
    )


def _query_stored_times(db: Database, keys: pl.DataFrame) -> pl.Series:
    """Return at least the `ts` of each of `keys` that is stored."""
    params = {"first": keys["ts"].min(), "last": keys["ts"].max(), "ids": pack_integers(keys["id_bits"])}
    params["minutes"] = keys["ts"].dt.truncate("1m").unique().to_list()
    return db.query_frame(_STORED_TIMES_SQL, params, SINGLE_THREAD)["ts"].cast(TIME)


def _compare_copies(copies: Sequence[_Row], duplicates: Sequence[_Row]) -> Iterator[UnappliedCopy]:
    """`copies` have one key, and start with the stored row if there is one. `duplicates` are merged into that row."""
    holder = max(copies, key=lambda row: (row["event_revision"], row["usage_rank"]))
    stored = copies[0]
    if stored.get("superseded_by_id") and stored["event_revision"] == holder["event_revision"]:
        holder = stored  # a merged duplicate stays hidden, and a more complete copy supplies only its usage
    for copy in copies:
        if copy is holder or (record_index := copy["record_index"]) is None:
            continue
        if copy["event_revision"] < holder["event_revision"]:
            cause = f"not applied, because another copy has event_revision {holder['event_revision']}"
            yield UnappliedCopy(record_index, "event_revision", cause, "outranked")
        elif copy["usage_rank"] < holder["usage_rank"]:
            cause = f"not applied, because another copy has more complete usage. {CORRECTION_HINT}"
            yield UnappliedCopy(record_index, "usage_state", cause, "outranked")
        else:
            names = _list_compared_fields(copy, holder)
            if name := next((name for name in names if _is_changed(name, copy, holder, duplicates)), None):
                cause = f"differs from an earlier copy with this event_id and ts, which counts. {CORRECTION_HINT}"
                is_redundant = name in _DETAIL_FIELDS or (name == "call_id" and _is_other_observer(copy, holder))
                changes_tenant = copy["tenant"] != holder["tenant"]
                yield UnappliedCopy(
                    record_index, name, cause, "redundant" if is_redundant else "conflicting", changes_tenant
                )


def _list_compared_fields(copy: _Row, holder: _Row) -> Sequence[str]:
    """The first field that differs decides the outcome. The usage of `copy` is at least as complete as the holder's."""
    if copy["usage_rank"] > holder["usage_rank"]:
        return () if _is_other_observer(copy, holder) else _ATTRIBUTION_FIELDS
    if _is_other_observer(copy, holder):
        return (*REPORTED_FIELDS, "call_id") if copy["usage_state"] == "complete" else ("call_id",)
    return _CONTENT_FIELDS


def _is_other_observer(copy: _Row, holder: _Row) -> bool:
    """Two connections to one realtime session derive the same id for a response, and can give it the same `ts`."""
    is_same_response: bool = "" != copy["response_id"] == holder["response_id"]
    is_other_call: bool = "" != copy["call_id"] != holder["call_id"] != ""
    return is_same_response and is_other_call


def _is_changed(name: str, copy: _Row, holder: _Row, duplicates: Sequence[_Row]) -> bool:
    """Return whether the sender changed the field. An erasure or a merge may have changed it in `holder` instead."""
    if copy[name] == holder[name] or (holder.get("is_erased") and name in (*ERASED_COLUMNS, "tags")):
        return False
    if name in PROFILE_COLUMNS and bool(copy["prompt_profile"]) != bool(holder["prompt_profile"]):
        return False  # the segments of a prompt may arrive in a second copy, which outranks the first
    # Hiding a duplicate increments its `merge_version` too.
    if (holder.get("merge_version") or 0) <= bool(holder.get("superseded_by_id")):
        return True
    if name in _MERGED_FIELDS:
        return bool(copy[name]) and not copy["part"] and all(row[name] != holder[name] for row in duplicates)
    return name not in _DERIVED_BY_MERGE_FIELDS
