"""Deferred frames: a finished call is journaled with an excerpt of its response, which the shipper parses.

Between two calls an SDK evicts the parser and the encoder from the CPU's caches, so they run several times faster in
the shipper's batch. The frame's value is `=` and four fields that tabs separate: the JSON of the call's marker, the
latency in milliseconds, the request id in hexadecimal, and the excerpt.
"""

import json
from collections.abc import Callable
from typing import Any

from tokenbook import faults
from tokenbook.delivery import forking, frames
from tokenbook.delivery.frames import Record

type Parser = Callable[[dict[str, Any], bytes], list[dict[str, Any]]]
"""The type of `build_excerpt_events`, which is too slow to import with this module."""

_PREFIX = ord("=")
_decode_json = json.JSONDecoder().raw_decode


def encode_deferred_frame(
    event_id: str, event_json: str, elapsed_seconds: float, request_id: bytes, excerpt: bytes
) -> bytes:
    head = f"\x1e{event_id}\t={event_json}\t{int(elapsed_seconds * 1000) + 1}\t{request_id.hex()}\t"
    return head.encode("utf-8", "replace") + excerpt + b"\n"


def build_deferred_events(value: bytes, parse: Parser) -> list[dict[str, Any]]:
    """Raises `ValueError` if the frame's `value` is damaged."""
    event_json, latency_ms, request_id, excerpt = value[1:].split(b"\t")
    event = _decode_json(event_json.decode())[0]
    event["latency_ms"], event["http_status"], event["status"] = int(latency_ms), 200, "ok"
    if request_id:
        event["request_id"] = bytes.fromhex(request_id).decode("latin-1")
    try:
        return parse(event, excerpt)
    except Exception:
        faults.report_exception("the response parser")
        return [event | {"usage_state": "missing", "usage_flag": "unreadable_reply"}]


def resolve_records(records: list[Record]) -> list[Record]:
    """Replace each deferred record with its events."""
    if not any(value[0] == _PREFIX for _, value in records):
        return records
    parse = load_parser()
    resolved = []
    for key, value in records:
        if value[0] != _PREFIX:
            resolved.append((key, value))
            continue
        try:
            for event in build_deferred_events(value, parse):
                resolved.append((event["event_id"].encode(), frames.encode_json(event).encode("utf-8", "replace")))
        except ValueError, TypeError, KeyError:
            resolved.append(frames.build_drop_record(key + value, "journal_damaged"))
    return resolved


def load_parser() -> Parser:
    """Import the dialects under the fork lock. A process may adopt a journal before it makes any call."""
    with forking.fork_lock:
        from tokenbook.dialects.excerpts import build_excerpt_events

        return build_excerpt_events
