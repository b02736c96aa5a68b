"""The journal's format, and the records that report lost events.

A frame is RS, the event id, a tab, the JSON and a newline. `?` before the JSON marks a call that has only started.
A frame without JSON withdraws that marker. `=` marks a finished call whose response is not parsed yet: see `deferred`.
JSON escapes all three control characters, so a truncated frame can never corrupt the next one.
"""

import json
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenbook.delivery.event_identity import format_current_time, generate_id
from tokenbook_schemas.limits import ERROR_PROCESS_DIED, STATUS_REFUSED

type Record = tuple[bytes, bytes]
"""A Kafka key and value."""

_REFUSAL_PREFIX = b'{"status":"%b"' % STATUS_REFUSED.encode()
# `json.dumps` rebuilds this encoder on each call, which takes as long as encoding an event.
_encode = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, str, json.encoder.encode_basestring, None, ":", ",", False, False, True
)


class ScanResult(NamedTuple):
    records: list[Record]
    truncated_frames: list[bytes]
    """The partial frame of each truncated event that has no marker, and may have had spend."""


def encode_json(fields: Mapping[str, Any]) -> str:
    return "".join(_encode(fields, 0))


def encode_event_frame(event: Mapping[str, Any]) -> bytes:
    return f"\x1e{event['event_id']}\t{encode_json(event)}\n".encode("utf-8", "replace")


def encode_marker_frame(event: Mapping[str, Any], event_json: str | None = None) -> bytes:
    """`event_json` is `event`, if the caller has encoded it."""
    return f"\x1e{event['event_id']}\t?{event_json or encode_json(event)}\n".encode("utf-8", "replace")


def encode_cancellation_frame(event: Mapping[str, Any]) -> bytes:
    return f"\x1e{event['event_id']}\t\n".encode()


def encode_marker_frames(in_flight: Mapping[bytes, bytes]) -> bytes:
    return b"".join(b"\x1e%s\t%s\n" % marker for marker in in_flight.items())


def parse_frame(frame: bytes) -> Record:
    key, _, value = frame[1:-1].partition(b"\t")
    return key, value


def scan_frames(data: bytes, in_flight: dict[bytes, bytes]) -> ScanResult:
    """Split `data` into records. Adds each marker to `in_flight`, and removes it when its event follows."""
    records = []
    truncated_frames = []
    for frame in data.split(b"\x1e")[1:]:
        key, _, rest = frame.partition(b"\t")
        value, terminator, _ = rest.partition(b"\n")
        if value[:1] == b"?":
            if terminator:
                in_flight[key] = value
        elif terminator:
            in_flight.pop(key, None)
            if value:
                records.append((key, value))
        elif value and key not in in_flight and not value.startswith(_REFUSAL_PREFIX):
            truncated_frames.append(frame)
    return ScanResult(records, truncated_frames)


def build_placeholder_record(key: bytes, marker: bytes) -> Record:
    """Build the `process_died` event for a call that never finished."""
    try:
        failure_fields = {"status": "error", "error_type": ERROR_PROCESS_DIED, "usage_state": "missing"}
        return parse_frame(encode_event_frame({"model": "", **json.loads(marker[1:]), **failure_fields}))
    except ValueError, TypeError, KeyError:
        return build_drop_record(key + marker, "journal_damaged")


def encode_drop_frame(event_id: str, since: str, until: str, count: int, reason: str, service: str | None) -> bytes:
    fields = {"ts": since, "until": until, "count": count, "reason": reason, "service": service}
    return encode_event_frame({"tokenbook_notice": "drop", "event_id": event_id, **fields})


def build_drop_record(fragment: bytes, reason: str) -> Record:
    """Build a drop notice for one event. Its id and time derive from `fragment`, so a replay counts once."""
    event_id = str(uuid.uuid5(uuid.NAMESPACE_OID, fragment[:1024].hex()))
    ts = coerce_timestamp(fragment.partition(b'"ts":"')[2][:24].decode(errors="replace"))
    return parse_frame(encode_drop_frame(event_id, ts, ts, 1, reason, None))


def build_probe_record(probe_id: str | None = None) -> Record:
    notice = {"tokenbook_notice": "probe", "event_id": probe_id or generate_id(), "ts": format_current_time()}
    return parse_frame(encode_event_frame(notice))


def coerce_timestamp(ts: object) -> str:
    """Return `ts` if it has the format of `format_current_time`, which sorts chronologically; else the current time."""
    is_valid = isinstance(ts, str) and len(ts) == 24 and ts.startswith("20") and ts.endswith("Z")
    return str(ts) if is_valid else format_current_time()
