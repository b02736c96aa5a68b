"""pydantic-ai's spans, whose `gen_ai.usage.details.*` attributes have the provider's other counts."""

from tokenbook.dialects.providers import anthropic_usage
from tokenbook.dialects.usage import add_units, attach_model, build_token_fields
from tokenbook.dialects.values import EventFields, Json, as_dict, as_dict_list, to_count
from tokenbook_console.otlp import billers, calls, counters
from tokenbook_console.otlp.attributes import get_string, parse_json_attribute
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Span
from tokenbook_schemas.limits import TOKEN_COUNTERS

SCOPE = "pydantic-ai"
_PREFIX = "gen_ai.usage.details."
_HOUR_WRITES = "ephemeral_1h_input_tokens"
_SEARCHES = "web_search_requests"
_UNITS_BY_DETAIL = frozendict(
    input_audio_tokens="input_audio_tokens",
    output_audio_tokens="output_audio_tokens",
    cache_audio_read_tokens="cache_audio_read_tokens",
    tool_use_prompt_tokens="input_tool_tokens",
    search_units="rerank_searches",
    image_prompt_tokens="input_image_tokens",
    document_prompt_tokens="input_image_tokens",
    video_prompt_tokens="input_video_tokens",
    image_cache_tokens="cache_image_read_tokens",
    document_cache_tokens="cache_image_read_tokens",
    video_cache_tokens="cache_video_read_tokens",
    image_candidates_tokens="output_image_tokens",
    video_candidates_tokens="output_video_tokens",
)
# `counters` reads these, or they repeat another attribute, or are subsets of a total without a rate of their own.
_REDUNDANT_DETAILS = """
    cache_read_tokens cache_write_tokens cache_read_input_tokens cache_creation_input_tokens cached_content_tokens
    reasoning_tokens thinking_tokens thoughts_tokens accepted_prediction_tokens rejected_prediction_tokens
    prompt_cache_hit_tokens prompt_cache_miss_tokens message_iterations text_tokens audio_tokens
    text_prompt_tokens text_cache_tokens text_candidates_tokens text_tool_use_prompt_tokens
    audio_prompt_tokens audio_cache_tokens audio_candidates_tokens
"""
_ITERATION_KEYS = (*anthropic_usage.COUNTER_KEYS, _HOUR_WRITES, "iterations")
_ITERATION_DETAILS = (f"{kind}_{key}" for kind in ("advisor", "compaction") for key in _ITERATION_KEYS)
KNOWN_NAMES = frozenset(
    _PREFIX + name
    for name in (*_UNITS_BY_DETAIL, *_REDUNDANT_DETAILS.split(), *_ITERATION_DETAILS, _HOUR_WRITES, _SEARCHES)
)
# These tools are free, or the details count them.
_REPORTED_TOOLS = ("web_search", "web_fetch", "advisor", "memory", "computer", "mcp_server", "tool_search")


def is_pydantic_ai_span(span: Span) -> bool:
    return span.scope == SCOPE or not span.attributes.keys().isdisjoint(KNOWN_NAMES)


def update_call(call: Call, span: Span) -> None:
    event = call.event
    if "billed_input_tokens" not in event or event["operation"] == "embeddings":
        return
    details = {
        name.removeprefix(_PREFIX): to_count(span.attributes.get(name)) for name in span.attributes.keys() & KNOWN_NAMES
    }
    parameters = as_dict(parse_json_attribute(span.attributes, "model_request_parameters"))
    tools = as_dict_list(parameters.get("native_tools"))
    has_iterations = any(name.startswith(("advisor_", "compaction_")) for name in details)
    if has_iterations or get_string(span.attributes, *billers.PROVIDER_NAMES) == "anthropic":
        _split_anthropic_usage(call, details, tools)
    elif details.get(_HOUR_WRITES):
        add_units(event, {"cache_write_1h_tokens": details[_HOUR_WRITES]})
    for detail, unit in _UNITS_BY_DETAIL.items():
        if count := details.get(detail):
            add_units(event, {unit: event.get("billed_units", {}).get(unit, 0) + count})
    if search_count := details.get(_SEARCHES):
        counters.add_searches(event, search_count)
    # Its cost reflects the tier and the speed, but not the region that Anthropic reports.
    call.unknown_dimensions.add(calls.SERVICE_TIER)
    if event["provider"] == "anthropic":
        call.unknown_dimensions.add(calls.INFERENCE_GEO)
    if not parameters or any(tool.get("kind") not in _REPORTED_TOOLS for tool in tools):
        call.unknown_dimensions.add(calls.HOSTED_TOOLS)


def _split_anthropic_usage(call: Call, details: dict[str, int], tools: list[Json]) -> None:
    """The totals include compactions and exclude advisors. Like the tap, make each of them a part."""
    event = call.event
    if compaction := _build_iteration_usage(details, "compaction_"):
        counts = (max(event[name] - compaction.get(name, 0), 0) for name in TOKEN_COUNTERS)
        input_tokens, cache_read, cache_write, output_tokens, reasoning = counts
        event.update(build_token_fields({}, input_tokens, output_tokens, cache_read, cache_write, reasoning))
        call.parts.append(compaction)
    add_units(event, _count_lifetimes(event["billed_cache_write_tokens"], details.get(_HOUR_WRITES, 0)))
    if advisor := _build_iteration_usage(details, "advisor_"):
        models = [tool.get("model") for tool in tools if tool.get("kind") == "advisor"]
        if advisor["billed_cache_write_tokens"]:
            advisor["price_context"] = f"{calls.CACHE_LIFETIME}={calls.UNKNOWN}"
        # Without the advisor's model, the part is unpriced.
        call.parts.append(attach_model(advisor | {"model": "", "requested_model": ""}, len(models) == 1 and models[0]))


def _build_iteration_usage(details: dict[str, int], prefix: str) -> EventFields | None:
    raw = {key: details.get(prefix + key, 0) for key in anthropic_usage.COUNTER_KEYS}
    if not any(raw.values()) or not (usage := anthropic_usage.normalise_usage(raw)):
        return None
    return add_units(usage, _count_lifetimes(usage["billed_cache_write_tokens"], details.get(prefix + _HOUR_WRITES, 0)))


def _count_lifetimes(cache_writes: int, hour_writes: int) -> dict[str, float]:
    return {"cache_write_5m_tokens": max(cache_writes - hour_writes, 0), "cache_write_1h_tokens": hour_writes}
