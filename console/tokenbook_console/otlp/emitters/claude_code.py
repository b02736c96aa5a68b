"""Claude Code's log events and spans, which have the same attributes."""

from collections.abc import Iterator

from tokenbook.dialects.providers import anthropic_usage
from tokenbook_console.otlp import calls, counters
from tokenbook_console.otlp.attributes import get_int, get_string, is_true
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Attributes, LogRecord, Span
from tokenbook_schemas.notices import SpanSegment

SPAN_PREFIX = "claude_code."
SPAN_NAME = "claude_code.llm_request"
AGENT_NAME = "agent.name"
USER_NAMES = ("user.email", "user.account_uuid", "user.account_id", "user.id")
_TOOL_SPAN_NAME = "claude_code.tool"
_STATUS_BY_EVENT = frozendict({"claude_code.api_request": "ok", "claude_code.api_error": "error"})
_LOG_SCOPE_PREFIX = "com.anthropic.claude_code"
_SERVICE_NAME = "claude-code"
_MARKER_NAMES = ("session.id", "cache_creation_tokens")
_COUNTER_NAMES = frozendict(
    input_tokens="input_tokens",
    output_tokens="output_tokens",
    cache_read_input_tokens="cache_read_tokens",
    cache_creation_input_tokens="cache_creation_tokens",
)
_LIFETIME_NAMES = frozendict(
    ephemeral_5m_input_tokens="cache_creation_5m_tokens", ephemeral_1h_input_tokens="cache_creation_1h_tokens"
)
_KNOWN_NAMES = frozenset((*_COUNTER_NAMES.values(), *_LIFETIME_NAMES.values()))
_PROVIDERS = frozendict(
    firstParty="anthropic", bedrock="aws", mantle="aws", vertex="google", foundry="azure", anthropicAws="anthropic-aws"
)


def find_log_status(record: LogRecord) -> str | None:
    """Return None unless `record` is the result of a model call. `event.name` lacks the prefix that the body has."""
    is_claude_code = (
        record.scope.startswith(_LOG_SCOPE_PREFIX)
        or record.resource.get("service.name") == _SERVICE_NAME
        or ("model" in record.attributes and not record.attributes.keys().isdisjoint(_MARKER_NAMES))
    )
    prefix = "claude_code." if is_claude_code else ""
    names = (prefix + name.removeprefix(prefix) for name in record.names)
    return next(filter(None, map(_STATUS_BY_EVENT.get, names)), None)


def update_call(call: Call, record: Span | LogRecord) -> None:
    attributes, event = record.attributes, call.event
    event["operation"] = "messages"
    event["model"] = event["model"] or get_string(attributes, "model") or ""
    event["request_id"] = get_string(attributes, "request_id")
    event["effort"] = event.get("effort") or get_string(attributes, "effort")
    if (speed := get_string(attributes, "speed")) != "normal":
        event["speed"] = speed
    _set_biller(call, attributes)
    raw = {key: attributes.get(name) for key, name in _COUNTER_NAMES.items()}
    lifetimes = {key: attributes.get(name) for key, name in _LIFETIME_NAMES.items()}
    if any(raw.values()) and (usage := anthropic_usage.normalise_usage(raw | {"cache_creation": lifetimes})):
        call.replace_usage(usage)
    names = (name for name in attributes if name.endswith(("_tokens", "_requests")) and "." not in name)
    counters.add_unknown_attributes(event, attributes, (name for name in names if name not in _KNOWN_NAMES))
    # Its cost reflects searches, the region and cache lifetimes, so a comparison with the list price reveals them.
    call.cost = attributes.get("cost_usd") or (get_int(attributes, "cost_usd_micros") or 0) / 1e6
    call.cost_covers_lifetimes = True
    call.unknown_dimensions.add(calls.SERVICE_TIER)


def iter_segments(span: Span) -> Iterator[SpanSegment]:
    """A subagent has no span of its own. Its calls are descendants of the tool that started it."""
    if enclosing_agent := get_string(span.attributes, AGENT_NAME):
        yield "agent", enclosing_agent, False
    if span.name != _TOOL_SPAN_NAME:
        return
    if tool := get_string(span.attributes, "tool_name", "gen_ai.tool.name"):
        yield "tool", tool, True
    if subagent := get_string(span.attributes, "subagent_type"):
        yield "agent", subagent, True


def _set_biller(call: Call, attributes: Attributes) -> None:
    platform = get_string(attributes, "anthropic.provider")
    if platform or call.event["provider"] == calls.UNKNOWN:
        call.set_provider(_PROVIDERS.get(platform or "firstParty") or f"claude-code-{platform}".lower())
    if call.event["provider"] == "google":
        call.event["region"] = get_string(call.attributes, "tokenbook.region") or "global"
        call.unknown_dimensions.add(calls.REGION)
    if is_true(attributes, "anthropic.custom_base_url"):
        call.unknown_dimensions.add(calls.BILLER)
