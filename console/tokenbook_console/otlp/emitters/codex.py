"""Codex's log events. Its spans repeat their counts without a model, and are ignored."""

from tokenbook.dialects.providers.openai_usage import normalise_usage
from tokenbook.dialects.values import to_count
from tokenbook_console.otlp import calls, counters
from tokenbook_console.otlp.attributes import get_int, get_string
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import LogRecord
from tokenbook_schemas.limits import SUBSCRIPTION_SUFFIX

USER_NAMES = ("user.email", "user.account_id", "user.id")
_COUNT_SUFFIX = "_token_count"
# Despite its name, `tool_token_count` is the total.
_KNOWN_NAMES = frozenset(
    name + _COUNT_SUFFIX for name in ("input", "output", "cached", "cache_write", "reasoning", "tool")
)


def find_log_status(record: LogRecord) -> str | None:
    """Return None unless `record` is the result of a model call. A stream logs many frames, and one result."""
    attributes = record.attributes
    has_error = "error.message" in attributes or "error.type" in attributes
    match attributes.get("event.name"):
        case "codex.sse_event" if attributes.get("event.kind") == "response.completed":
            if any(name.endswith(_COUNT_SUFFIX) for name in attributes):
                return "ok"
            # A frame has a duration. A frame that fails is followed by a result with the same error.
            return "error" if has_error and "duration_ms" not in attributes else None
        case "codex.api_request" if "responses" in (get_string(attributes, "endpoint") or "responses"):
            return "error" if has_error or (get_int(attributes, "http.response.status_code") or 0) >= 400 else None
        case "codex.websocket_request" if has_error:
            return "error"
    return None


def update_call(call: Call, record: LogRecord) -> None:
    attributes, event = record.attributes, call.event
    event.update(operation="responses", streamed=True, model=get_string(attributes, "model", "slug") or "")
    event["request_id"] = get_string(attributes, "auth.request_id")
    event["service_tier"] = get_string(attributes, "service_tier")
    event["effort"] = get_string(attributes, "model_reasoning_effort")
    is_subscription = (get_string(attributes, "auth_mode") or "").lower().startswith("chatgpt")
    call.set_provider("openai" + SUBSCRIPTION_SUFFIX if is_subscription else "openai")
    if any(to_count(attributes.get(name)) for name in _KNOWN_NAMES):
        raw = {
            "input_tokens": attributes.get("input_token_count"),
            "output_tokens": attributes.get("output_token_count", ""),  # None would be read as 0
            "cache_read_input_tokens": attributes.get("cached_token_count"),
            "cache_creation_input_tokens": attributes.get("cache_write_token_count"),
            "reasoning_tokens": attributes.get("reasoning_token_count"),
        }
        call.replace_usage(normalise_usage(raw, "openai") or {})
    names = (name for name in attributes if name.endswith(_COUNT_SUFFIX))
    counters.add_unknown_attributes(event, attributes, (name for name in names if name not in _KNOWN_NAMES))
    call.unknown_dimensions.add(calls.HOSTED_TOOLS)
