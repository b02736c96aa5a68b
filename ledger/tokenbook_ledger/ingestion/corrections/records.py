"""Finds erased users in the records that are not stored as events."""

from collections.abc import Iterable

from pydantic_core import from_json

from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_schemas.event import EARLIEST_TS
from tokenbook_schemas.limits import MAX_RECORD_BYTES
from tokenbook_schemas.notices import Spans
from tokenbook_schemas.records import extract_record_timestamp


def is_payload_erased(payload: bytes | None, timeline: CorrectionTimeline) -> bool:
    """Return whether a dead letter is an erased user's. It may be truncated, and its ids may be numbers."""
    if not (payload and timeline.erasures_by_hash):
        return False
    try:
        record = from_json(payload[:MAX_RECORD_BYTES], allow_partial=True)
    except ValueError:
        return False
    if not isinstance(record, dict):
        return False
    tenant, user_id = ("" if record.get(name) is None else str(record[name]) for name in ("tenant", "user_id"))
    return timeline.is_user_erased(tenant, user_id, extract_record_timestamp(payload) or EARLIEST_TS)


def find_span_erasures(notices: Iterable[Spans], timeline: CorrectionTimeline) -> list[tuple[Correction, str]]:
    """Return each erasure of a user id that the spans have, in any tenant, with that id."""
    user_ids = {
        labels["user_id"][1]
        for notice in notices
        if notice.ts < timeline.end
        for node in notice.nodes
        for labels in (node.labels, node.resource_labels)
        if "user_id" in labels
    }
    return timeline.find_erasures(user_ids)
