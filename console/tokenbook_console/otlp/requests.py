"""Converts the body of an export request to the records of the usage topic."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import batched
from uuid import uuid4

import msgspec

from tokenbook.dialects.values import EventFields
from tokenbook_console.otlp import limits, wire
from tokenbook_console.otlp.cost_check import check_emitter_costs
from tokenbook_console.otlp.logs import convert_log_record
from tokenbook_console.otlp.traces import convert_spans
from tokenbook_ledger.ingestion.decode import MAX_CLOCK_SKEW, decode_records
from tokenbook_schemas.limits import MAX_RECORD_BYTES
from tokenbook_schemas.notices import NOTICE_KEY, SpanNode

_EVENTS_PER_CHUNK = 1000
_MAX_NOTICE_BYTES = MAX_RECORD_BYTES // 4


@dataclass
class ConvertedRequest:
    records: list[bytes] = field(default_factory=list)
    """Includes the invalid events, which become dead letters: an exporter never resends a rejected record."""
    notices: list[bytes] = field(default_factory=list)
    rejected_count: int = 0
    first_error: str = ""


def convert_trace_request(body: bytes, media_type: str) -> ConvertedRequest:
    return encode_spans(wire.read_spans(body, media_type))


def convert_log_request(body: bytes, media_type: str) -> ConvertedRequest:
    return _encode_events(filter(None, map(convert_log_record, wire.read_log_records(body, media_type))), "log record")


def encode_spans(spans: Iterable[wire.Span]) -> ConvertedRequest:
    events, nodes = convert_spans(spans)
    request = _encode_events(events, "span")
    stored_bytes = limits.create_event_quota()
    stored_bytes.consume_items(sum(map(len, request.records)))
    for chunk in _iter_node_chunks(nodes):
        notice = {NOTICE_KEY: "spans", "event_id": uuid4(), "ts": datetime.now(UTC), "nodes": chunk}
        request.notices.append(msgspec.json.encode(notice))
        stored_bytes.consume_items(len(request.notices[-1]))
    return request


def _iter_node_chunks(nodes: Iterable[SpanNode]) -> Iterator[list[msgspec.Raw]]:
    chunk: list[msgspec.Raw] = []
    byte_count = 0
    for encoded in map(msgspec.json.encode, nodes):
        if chunk and byte_count + len(encoded) > _MAX_NOTICE_BYTES:
            yield chunk
            chunk, byte_count = [], 0
        chunk.append(msgspec.Raw(encoded))
        byte_count += len(encoded)
    if chunk:
        yield chunk


def _encode_events(events: Iterable[EventFields], record_kind: str) -> ConvertedRequest:
    """`record_kind` names the source of an event in `first_error`."""
    request = ConvertedRequest()
    event_bytes = limits.create_event_quota()
    for chunk in map(list, batched(events, _EVENTS_PER_CHUNK, strict=False)):
        check_emitter_costs(chunk)
        records = [msgspec.json.encode(event) for event in chunk]
        event_bytes.consume_items(sum(map(len, records)))
        request.records += records
        rejected = decode_records(records, latest=datetime.now(UTC) + MAX_CLOCK_SKEW).rejected
        for index, error in rejected.items():
            if not chunk[index].get("part"):
                request.rejected_count += 1
            if not request.first_error:
                has_invalid_ids = error.field == "event_id"
                problem = f"{record_kind} {chunk[index]['from_span']}: {error}"
                request.first_error = "a span's trace id or span id is not valid" if has_invalid_ids else problem
    return request
