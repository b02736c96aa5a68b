"""Normalizes a span's token counts, so that input includes the cache and output includes reasoning."""

from collections.abc import Container, Iterable

from tokenbook.dialects.providers.gemini_tools import ToolUse
from tokenbook.dialects.unknown_usage import add_unknown_fields
from tokenbook.dialects.usage import add_units, build_token_fields, merge_fields
from tokenbook.dialects.values import EventFields, as_dict
from tokenbook_console.otlp.attributes import get_int, get_string, parse_json_attribute
from tokenbook_console.otlp.wire import Attributes, Span

_USAGE_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "ai.usage.", "anthropic.usage.")
_MAX_NAME_SEGMENTS = 8


def _build_names(conventional: str, open_inference: str, vercel: str, *others: str) -> tuple[str, ...]:
    groups = {"gen_ai.usage.": conventional, "llm.token_count.": open_inference, "ai.usage.": vercel}
    return (*(prefix + name for prefix, names in groups.items() for name in names.split()), *others)


INPUT_NAMES = _build_names("input_tokens prompt_tokens", "prompt", "inputTokens promptTokens tokens")
OUTPUT_NAMES = _build_names("output_tokens completion_tokens", "completion", "outputTokens completionTokens")
_TOTAL_NAMES = _build_names("total_tokens", "total", "totalTokens", "llm.usage.total_tokens")
_CACHE_READ_NAMES = _build_names(
    "cache_read.input_tokens cache_read_input_tokens input_tokens.cached details.cache_read_tokens"
    " details.cache_read_input_tokens details.cached_content_tokens details.prompt_cache_hit_tokens",
    "prompt_details.cache_read",
    "inputTokenDetails.cacheReadTokens cachedInputTokens",
)
_CACHE_WRITE_NAMES = _build_names(
    "cache_write.input_tokens cache_creation.input_tokens cache_creation_input_tokens cache_write_input_tokens"
    " input_tokens.cache_write input_tokens.cache_creation details.cache_write_tokens"
    " details.cache_creation_input_tokens",
    "prompt_details.cache_write",
    "inputTokenDetails.cacheWriteTokens",
)
_REASONING_NAMES = _build_names(
    "reasoning.output_tokens reasoning_tokens output_tokens.reasoning"
    " details.reasoning_tokens details.thinking_tokens details.thoughts_tokens",
    "completion_details.reasoning",
    "outputTokenDetails.reasoningTokens reasoningTokens",
    "llm.usage.reasoning_tokens",
)
_UNIT_NAMES = frozendict(
    input_audio_tokens=_build_names("audio.input_tokens", "prompt_details.audio", ""),
    output_audio_tokens=_build_names("audio.output_tokens", "completion_details.audio", ""),
    cache_write_5m_tokens=("anthropic.usage.cache_creation.ephemeral_5m_input_tokens", "ephemeral_5m_input_tokens"),
    cache_write_1h_tokens=("anthropic.usage.cache_creation.ephemeral_1h_input_tokens", "ephemeral_1h_input_tokens"),
)
COST_NAMES = ("gen_ai.usage.total_cost", "gen_ai.usage.cost", "llm.cost.total", "operation.cost")
# Subsets of a total that have no rate of their own, and the components of a cost.
_FREE_NAMES = _build_names(
    "text.input_tokens text.output_tokens input_cost output_cost",
    "prompt_details.cache_input",
    "inputTokenDetails.noCacheTokens outputTokenDetails.textTokens",
)
_KNOWN_NAMES = frozenset(INPUT_NAMES).union(
    *(OUTPUT_NAMES, _TOTAL_NAMES, _CACHE_READ_NAMES, _CACHE_WRITE_NAMES, _REASONING_NAMES, *_UNIT_NAMES.values()),
    *(COST_NAMES, _FREE_NAMES),
)
_OPENLLMETRY_BEDROCK_SCOPES = ("opentelemetry.instrumentation.bedrock", "@traceloop/instrumentation-bedrock")


def extract_token_counts(span: Span, vendor: str, *, has_output: bool) -> EventFields:
    """Return no fields if the span reports no usage. `vendor` is the provider whose API the span names."""
    attributes, input_excludes_cache = _normalize_usage(span)
    input, output, total = (get_int(attributes, *names) for names in (INPUT_NAMES, OUTPUT_NAMES, _TOTAL_NAMES))
    if not has_output:
        input, output = input or total, output or 0
    if not (input or output or get_int(attributes, *_CACHE_READ_NAMES, *_CACHE_WRITE_NAMES)):
        return {}  # several emitters write zeros when the provider reported no usage
    read = get_int(attributes, *_CACHE_READ_NAMES) or 0
    write = get_int(attributes, *_CACHE_WRITE_NAMES) or 0
    reasoning = get_int(attributes, *_REASONING_NAMES) or 0
    raw_usage = {"input": input, "output": output, "cache_read": read, "cache_write": write, "reasoning": reasoning}

    cached = read + write
    if input is not None and (input_excludes_cache or cached > input or total == input + (output or 0) + cached):
        input += cached
    if input is not None and output is not None:
        surplus = (total or 0) - input - output
        if vendor == "google" and not reasoning and surplus > 0:
            reasoning = surplus  # OpenLLMetry reports Gemini's reasoning tokens only as part of the total
        if reasoning > output or surplus >= reasoning:
            output += reasoning
    units = {unit: get_int(attributes, *names) or 0 for unit, names in _UNIT_NAMES.items()}
    return add_units(build_token_fields(raw_usage, input, output, read, write, reasoning), units)


def add_searches(event: EventFields, query_count: int) -> None:
    """Add the billed searches. The Gemini dialect knows which models bill a prompt instead of each query."""
    usage: EventFields = {"billed_units": event.setdefault("billed_units", {})}
    raw = {"grounding_tool_count": [{"type": "google_search", "count": query_count}]}
    ToolUse().add_interaction_units(usage, raw, event["model"])
    merge_fields(event, usage)


def list_unknown_names(attributes: Attributes, known_names: Container[str] = ()) -> list[str]:
    """Return the usage attributes that neither this module nor `known_names` lists."""
    names = (name for name in attributes if name.startswith(_USAGE_PREFIXES))
    return [name for name in names if name not in _KNOWN_NAMES and name not in known_names]


def add_unknown_attributes(event: EventFields, attributes: Attributes, names: Iterable[str]) -> None:
    """Add each non-zero number of `names` as an `unknown.` unit, which flags the price."""
    for name in names:
        value = attributes[name]
        for segment in reversed(name.split(".", _MAX_NAME_SEGMENTS)):
            value = {segment: value}
        add_unknown_fields(event, value, {})
    if "billed_units" in event and "billed_input_tokens" not in event:
        event["usage_state"] = "partial"


def _normalize_usage(span: Span) -> tuple[Attributes, bool]:
    """Return the attributes under their standard names, and whether the input count excludes the cache."""
    attributes = span.attributes
    if api := get_string(attributes, "ai.model.provider"):
        return _normalize_vercel_usage(attributes, api)
    return attributes, span.scope in _OPENLLMETRY_BEDROCK_SCOPES


def _normalize_vercel_usage(attributes: Attributes, api: str) -> tuple[Attributes, bool]:
    """Before version 6, which added `inputTokenDetails`, some counts are only in `providerMetadata`."""
    metadata = as_dict(parse_json_attribute(attributes, "ai.response.providerMetadata"))
    anthropic = as_dict(metadata.get("anthropic"))
    usage = as_dict(anthropic.get("usage"))
    attributes = attributes | as_dict(usage.get("cache_creation"))
    if any(name.startswith("ai.usage.inputTokenDetails.") for name in attributes):
        return attributes, False
    bedrock_usage = as_dict(as_dict(metadata.get("bedrock")).get("usage"))
    provider_usage = bedrock_usage | as_dict(metadata.get("openai")) | anthropic | usage
    read = get_int(provider_usage, "cache_read_input_tokens", "cacheReadInputTokens", "cachedPromptTokens")
    write = get_int(provider_usage, "cacheCreationInputTokens", "cache_creation_input_tokens", "cacheWriteInputTokens")
    counts = {INPUT_NAMES[0]: get_int(usage, "input_tokens"), _CACHE_READ_NAMES[0]: read, _CACHE_WRITE_NAMES[0]: write}
    attributes |= {name: count for name, count in counts.items() if count is not None}
    return attributes, bool(usage) or "anthropic" in api or "bedrock" in api
