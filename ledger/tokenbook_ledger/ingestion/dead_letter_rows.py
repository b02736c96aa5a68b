"""Converts rejected records to rows of `dead_letter_records`."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any

from pydantic import TypeAdapter

from tokenbook_ledger.ingestion.conflicts import TenantConflict
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_schemas.event import Name
from tokenbook_schemas.limits import MAX_RECORD_BYTES, SCHEMA_VERSION
from tokenbook_schemas.notices import NOTICE_KEY
from tokenbook_schemas.records import InvalidRecord, extract_record_timestamp

# A correction may replace another tenant's event. A job's result and a span take labels from other records.
_AMBIGUOUS_FIELDS = ("event_revision", "job_id", "from_span", NOTICE_KEY)
_name_adapter: TypeAdapter[str] = TypeAdapter(Name)


def build_dead_letter_rows(
    fetches: Sequence[Fetch], rejected: dict[int, InvalidRecord], latest: datetime
) -> list[dict[str, Any]]:
    """`rejected` is keyed by index in the concatenated values of `fetches`."""
    start_indexes = [0, *accumulate(len(fetch.values) for fetch in fetches)]
    rows = []
    for batch_index, error in rejected.items():
        fetch_index = bisect_right(start_indexes, batch_index) - 1
        fetch, record_index = fetches[fetch_index], batch_index - start_indexes[fetch_index]
        offset, payload = fetch.offsets[record_index], fetch.values[record_index]
        # The id includes the payload because a re-created topic reuses offsets.
        digest = hashlib.sha256(f"{fetch.topic}/{fetch.partition}/{offset}/".encode() + (payload or b""))
        ts = extract_record_timestamp(payload)
        tenant = None if isinstance(error, TenantConflict) else extract_record_tenant(payload)
        row = {"id": digest.hexdigest()[:16], "topic": fetch.topic, "partition": fetch.partition, "offset": offset}
        row |= {"ts": ts if ts and ts < latest else None, "field": error.field, "reason": error.cause}
        rows.append(row | {"tenant": tenant, "payload": payload})
    return rows


def extract_record_tenant(payload: bytes | None) -> str | None:
    """Return the only tenant whose totals can lack the rejected record, or None if that is not certain."""
    if payload is None or len(payload) > MAX_RECORD_BYTES:
        return None
    try:
        fields = json.loads(payload, object_pairs_hook=_reject_duplicate_keys)
        if not isinstance(fields, dict) or fields.get("schema_version", SCHEMA_VERSION) != SCHEMA_VERSION:
            return None
        return None if any(map(fields.get, _AMBIGUOUS_FIELDS)) else _name_adapter.validate_python(fields.get("tenant"))
    except ValueError, RecursionError:
        return None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a JSON object has a duplicate key")
    return fields
