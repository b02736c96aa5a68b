"""LiteLLM's default spans, which have its whole usage object, and those of `LITELLM_OTEL_V2`, which have totals."""

import re
from base64 import b64decode
from contextlib import suppress

from tokenbook.dialects.providers import anthropic
from tokenbook.dialects.providers.anthropic_usage import COUNTER_KEYS, TTL_KEYS
from tokenbook.dialects.providers.openai_usage import normalise_usage
from tokenbook.dialects.usage import add_units
from tokenbook.dialects.values import Json, as_dict, as_dict_list, parse_json, to_count, to_label
from tokenbook_console.otlp import calls, counters
from tokenbook_console.otlp.attributes import get_string, is_true
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Span
from tokenbook_schemas.limits import SUBSCRIPTION_SUFFIX

_SCOPE, _SPAN_NAME = "litellm", "litellm_request"
_MARKER_NAMES = ("litellm.call_id", "litellm.cache_hit", "litellm.cost.total", "metadata.usage_object")
# LiteLLM prefixes the call type of an asynchronous call with `a`.
_OPERATIONS = frozendict(
    completion="chat",
    completion_with_retries="chat",
    text_completion="completions",
    embedding="embeddings",
    responses="responses",
    compact_responses="responses",
    anthropic_messages="messages",
    generate_content="generate_content",
    generate_content_stream="generate_content",
    rerank="rerank",
)
_FREE_CALL_TYPE = re.compile(
    r"a?(?:moderation|(?:get|list|retrieve|delete|cancel)_\w+|\w+_(?:list|retrieve|delete|content|update)|create_file"
    r"|create_skill|call_mcp_tool|send_message\w*|vector_store_(?:file_)?create|\w+_client_secret)"
)
_COST_NAMES = ("gen_ai.cost.original_cost", "litellm.cost.original", "gen_ai.cost.total_cost", "litellm.cost.total")
_MAX_USAGE_CHARS = 16 * 1024
_JSON_LITERALS = frozendict({"'": '"', ": None": ": null", ": True": ": true", ": False": ": false"})
_UNREPORTED_TOOL_CALL = re.compile(r'"id": "srvtoolu_\w{1,64}", "name": "(?!web_search|web_fetch|advisor|tool_search)')
_TOOL_NAME_ATTRIBUTE = re.compile(r"gen_ai\.tool\.\d+\.name")
_WRAPPED_RESPONSE_ID = re.compile(rb"litellm:.*;response_id:([\w-]+)")


def is_litellm_span(span: Span) -> bool:
    """The scope is configurable. Inside another span, LiteLLM annotates that one."""
    return span.scope == _SCOPE or span.name == _SPAN_NAME or not span.attributes.keys().isdisjoint(_MARKER_NAMES)


def get_call_type(span: Span) -> str | None:
    """Return None if the span is not LiteLLM's, or has no call type. `gen_ai.operation.name` may repeat that type."""
    if not is_litellm_span(span):
        return None
    operation = get_string(span.attributes, "gen_ai.operation.name") or ""
    is_call_type = operation in _OPERATIONS or operation.removeprefix("a") in _OPERATIONS
    return get_string(span.attributes, "litellm.call_type", "llm.request.type") or (operation if is_call_type else None)


def find_operation(call_type: str) -> str | None:
    """Return None for a call that is free, and `call_type` itself for one that has no known operation."""
    known = _OPERATIONS.get(call_type) or _OPERATIONS.get(call_type.removeprefix("a"))
    return known or (None if _FREE_CALL_TYPE.fullmatch(call_type) else call_type)


def update_call(call: Call, span: Span) -> None:
    attributes, event = span.attributes, call.event
    event["response_id"] = _unwrap_response_id(event["response_id"])
    event["request_id"] = get_string(attributes, "litellm.call_id")  # the proxy's callers receive it in a header
    if is_true(attributes, "litellm.used_client_oauth_token", "metadata.used_client_oauth_token"):
        call.set_provider("anthropic" + SUBSCRIPTION_SUFFIX)
    # The original cost excludes the discount and the margin in LiteLLM's configuration.
    call.cost = next((attributes[name] for name in _COST_NAMES if attributes.get(name)), None)
    raw = _parse_usage_object(attributes.get("metadata.usage_object"))
    if not _apply_usage_object(call, raw):
        call.cost_covers_lifetimes = True
        if event["operation"] not in ("embeddings", "rerank"):
            call.unknown_dimensions.add(calls.SERVICE_TIER)
    if _can_use_hosted_tools(call, span):
        call.unknown_dimensions.add(calls.HOSTED_TOOLS)
    # LiteLLM counts the tokens itself if a stream ends without usage. These providers' usage has a cache count.
    has_cache_count = raw.get("prompt_tokens_details") or "gen_ai.usage.cache_read.input_tokens" in attributes
    if event["streamed"] and event["provider"] in ("openai", "azure", "anthropic") and not has_cache_count:
        call.unknown_dimensions.add(calls.USAGE_SOURCE)
    if is_true(attributes, "litellm.cache_hit"):
        call.mark_cache_hit()
    # Each call inside a span of the application overwrites the attributes of the call before it.
    if raw and span.scope != _SCOPE and span.name != _SPAN_NAME:
        event.update(usage_state="partial", usage_flag="attempts_not_reported")


def _can_use_hosted_tools(call: Call, span: Span) -> bool:
    """Neither LiteLLM's usage nor its cost has containers and file searches. Spans show only Claude's hosted tools."""
    attributes = span.attributes
    if call.event["operation"] == "responses":
        return True
    if "claude" not in call.event["model"]:
        return False
    if "metadata.usage_object" in attributes:
        output = attributes.get("gen_ai.output.messages")
        is_complete = isinstance(output, str) and output.endswith("]")
        return not is_complete or _UNREPORTED_TOOL_CALL.search(str(output)) is not None
    names = [str(value) for name, value in attributes.items() if _TOOL_NAME_ATTRIBUTE.fullmatch(name)]
    is_list_truncated = to_count(attributes.get("litellm.request.tools.declared")) > len(names)
    return is_list_truncated or not {"code_execution", "web_search"}.isdisjoint(names)


def _unwrap_response_id(response_id: str | None) -> str | None:
    """LiteLLM encodes its routing and the provider's id in the id of a Responses object."""
    with suppress(ValueError):
        if response_id and (match := _WRAPPED_RESPONSE_ID.fullmatch(b64decode(response_id.removeprefix("resp_")))):
            return match[1].decode()
    return response_id


def _parse_usage_object(text: object) -> Json:
    """`text` is the `repr` of a dict. Its strings are identifiers, so replacing the literals makes it JSON."""
    if not isinstance(text, str) or len(text) > _MAX_USAGE_CHARS:
        return {}
    for python_literal, json_literal in _JSON_LITERALS.items():
        text = text.replace(python_literal, json_literal)
    return as_dict(parse_json(text.encode()))


def _apply_usage_object(call: Call, raw: Json) -> bool:
    """Return false if `raw` has no token count."""
    if not (raw.get("prompt_tokens") or raw.get("input_tokens") or raw.get("total_tokens")):
        return False
    if raw.get("iterations"):
        state = call.create_response_state()
        anthropic.parse_frame(state, {"model": state.model, "usage": _restore_anthropic_usage(raw)})
        return call.apply_response_state(state)
    # LiteLLM adds its own `cost` to a usage object that has none. OpenRouter's comes with `is_byok`.
    if "is_byok" not in raw and not isinstance(raw.get("cost"), dict):
        raw.pop("cost", None)
    tool_tokens = _move_tool_tokens_to_input(raw)
    if not (usage := normalise_usage(raw, call.event["provider"])):
        return False
    call.replace_usage(add_units(usage, {"input_tool_tokens": tool_tokens}))
    if search_count := usage.get("billed_units", {}).get("web_searches"):
        counters.add_searches(call.event, search_count)
    call.event["service_tier"] = call.event["service_tier"] or to_label(raw.get("service_tier"))
    return True


def _move_tool_tokens_to_input(raw: Json) -> int:
    """Remove Gemini's `tool_use_tokens` from `raw` and return it. After a search, LiteLLM's input excludes it."""
    tool_tokens = to_count(as_dict(raw.get("prompt_tokens_details")).pop("tool_use_tokens", None))
    input_tokens = to_count(raw.get("prompt_tokens")) + tool_tokens
    if tool_tokens and input_tokens + to_count(raw.get("completion_tokens")) == raw.get("total_tokens"):
        raw["prompt_tokens"] = input_tokens
    return tool_tokens


def _restore_anthropic_usage(raw: Json) -> Json:
    """LiteLLM's totals include compactions. Anthropic's cover only the iterations of the model that answered."""
    entries = [
        entry for entry in as_dict_list(raw["iterations"]) if entry.get("type") in ("message", "fallback_message")
    ]
    served = [entry for entry in entries if entry.get("model") == entries[-1].get("model")]
    usage = {key: raw.get(key) for key in ("iterations", "server_tool_use", "speed", "inference_geo", "service_tier")}
    lifetimes = [as_dict(entry.get("cache_creation")) for entry in served]
    usage["cache_creation"] = {key: sum(to_count(counts.get(key)) for counts in lifetimes) for key in TTL_KEYS}
    return usage | {key: sum(to_count(entry.get(key)) for entry in served) for key in COUNTER_KEYS}
