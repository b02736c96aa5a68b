"""Converts the log records of Claude Code and Codex to usage events. Every other record is ignored."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from uuid import uuid5

from tokenbook import attribution
from tokenbook.dialects.values import EventFields, to_optional_count
from tokenbook_console.otlp import labels
from tokenbook_console.otlp.attributes import get_string, is_true
from tokenbook_console.otlp.calls import UNKNOWN, Call
from tokenbook_console.otlp.emitters import claude_code, codex
from tokenbook_console.otlp.spans import EPOCH, EVENT_ID_NAMESPACE
from tokenbook_console.otlp.statuses import extract_error_fields
from tokenbook_console.otlp.wire import LogRecord
from tokenbook_ledger.ingestion.spans import SCOPE_TAG
from tokenbook_schemas.limits import MAX_DURATION_MS

_TRACE_ID_PATTERN = re.compile(r"(?!0{32})[0-9a-f]{32}")
# Together with the time, these identify a call. A request id alone does not: a proxy may repeat it.
_IDENTITY_NAMES = (
    *("session.id", "conversation.id", "event.sequence", "request_id", "auth.request_id", "model", "attempt"),
    *("input_tokens", "output_tokens", "input_token_count", "output_token_count"),
)


def convert_log_record(record: LogRecord) -> EventFields | None:
    """Return None if `record` is not the result of a model call, or is already metered. The event is not validated."""
    update_call: Callable[[Call, LogRecord], None]
    user_names: tuple[str, ...]
    if status := claude_code.find_log_status(record):
        update_call, user_names, scope = claude_code.update_call, claude_code.USER_NAMES, "claude_code"
    elif status := codex.find_log_status(record):
        update_call, user_names, scope = codex.update_call, codex.USER_NAMES, "codex"
    else:
        return None
    attributes = record.resource | record.attributes
    if is_true(attributes, "tokenbook.metered"):
        return None
    ended_at = _find_end_time(record)
    identity = (
        scope,
        status,
        ended_at.isoformat(),
        *(attribution.to_label_text(attributes.get(name, "")) for name in _IDENTITY_NAMES),
    )
    event_id = uuid5(EVENT_ID_NAMESPACE, ascii(identity))
    latency_ms = _get_milliseconds(record, "duration_ms")
    event: EventFields = {
        "event_id": str(event_id),
        "ts": ended_at - timedelta(milliseconds=latency_ms or 0),
        "from_span": event_id.hex[:16],
        "provider": UNKNOWN,
        "model": "",
        "latency_ms": latency_ms,
        "ttft_ms": _get_milliseconds(record, "ttft_ms"),
        "trace_id": record.trace_id if _TRACE_ID_PATTERN.fullmatch(record.trace_id) else None,
        **attribution.normalize_labels({SCOPE_TAG: record.scope or scope}),
        **({"status": "ok"} if status == "ok" else extract_error_fields(record.attributes)),
    }
    call = Call(event, attributes)
    update_call(call, record)
    standard_names = {
        "user.id": get_string(attributes, *user_names),
        "session.id": get_string(attributes, "session.id", "conversation.id"),
        "deployment.environment": get_string(attributes, "deployment.environment", "env"),
    }
    label_attributes = attributes | {name: value for name, value in standard_names.items() if value}
    values = {name: value for name, (_, value) in labels.select_labels(label_attributes).items()}
    if agent := get_string(record.attributes, claude_code.AGENT_NAME):
        values.setdefault("agent", attribution.to_label_text(agent))
    return labels.apply_labels(call.build_events()[0], values)


def _find_end_time(record: LogRecord) -> datetime:
    """Prefer the emitter's attribute, because a collector may set the record's observed time."""
    with suppress(ValueError, OverflowError):
        timestamp = datetime.fromisoformat(get_string(record.attributes, "event.timestamp") or "")
        if timestamp.tzinfo and timestamp > EPOCH:
            return timestamp.astimezone(EPOCH.tzinfo)
    return EPOCH + timedelta(microseconds=record.time_ns // 1000)


def _get_milliseconds(record: LogRecord, name: str) -> int | None:
    duration_ms = to_optional_count(record.attributes.get(name))
    return None if duration_ms is None else min(duration_ms, MAX_DURATION_MS)
