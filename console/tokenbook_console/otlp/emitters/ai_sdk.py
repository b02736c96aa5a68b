"""The spans of Vercel's AI SDK 7. They have only token totals, unless the `providerMetadata` option is on."""

import re

from tokenbook.dialects import hosts
from tokenbook.dialects.providers import anthropic, gemini
from tokenbook.dialects.providers.openai_usage import extract_reported_cost
from tokenbook.dialects.values import Json, as_dict, as_dict_list, to_label
from tokenbook_console.otlp import calls
from tokenbook_console.otlp.attributes import get_string, parse_json_attribute
from tokenbook_console.otlp.calls import Call
from tokenbook_console.otlp.wire import Span

SCOPE = "gen_ai"
# The operations that have no span of their own for the model call are named like the SDK's functions.
OPERATIONS = frozendict(
    {"ai.generateSpeech": "speech", "ai.transcribe": "transcription", "ai.streamTranscribe": "transcription"}
    | {"decide": "decisions", "extract": "extract"}
)
_MULTIMODAL_MODEL = re.compile(r"audio|realtime|image|tts|gemini")
# These tools are free, or the provider's usage object counts them.
_REPORTED_TOOLS = ("web_search", "web_fetch", "advisor", "tool_search", "google_search", "url_context")


def update_call(call: Call, span: Span) -> None:
    attributes, event = span.attributes, call.event
    if event["provider"] == "gateway":
        call.set_provider(hosts.VERCEL)
    if event["operation"] != "chat":
        return
    if "gen_ai.client.operation.time_to_first_chunk" in attributes:
        event["streamed"] = True
    has_result = "billed_input_tokens" in event or "gen_ai.response.finish_reasons" in attributes
    if event["status"] == "ok" and not has_result:
        event["status"] = "cancelled"
    metadata = as_dict(parse_json_attribute(attributes, "ai.response.providerMetadata"))
    has_provider_usage = _apply_provider_usage(call, metadata)
    if not has_provider_usage:
        _add_unknown_dimensions(call, metadata)
    if _can_use_hosted_tools(span, _REPORTED_TOOLS if has_provider_usage else ()):
        call.unknown_dimensions.add(calls.HOSTED_TOOLS)
    _read_gateway_cost(call, metadata)


def _can_use_hosted_tools(span: Span, ignored_tools: tuple[str, ...]) -> bool:
    """With `recordInputs: false`, a span has neither the messages nor the tools of its call."""
    if "gen_ai.tool.definitions" not in span.attributes:
        return "gen_ai.input.messages" not in span.attributes
    tools = parse_json_attribute(span.attributes, "gen_ai.tool.definitions")
    hosted_tools = (tool for tool in as_dict_list(tools) if tool.get("type") != "function")
    return tools is None or any(tool.get("name") not in ignored_tools for tool in hosted_tools)


def _apply_provider_usage(call: Call, metadata: Json) -> bool:
    """Anthropic's and Google's metadata have the provider's own usage object. Return false if there is none."""
    state = call.create_response_state()
    google = as_dict(metadata.get("google") or metadata.get("vertex") or metadata.get("googleVertex"))
    if usage := as_dict(as_dict(metadata.get("anthropic")).get("usage")):
        anthropic.parse_frame(state, {"model": state.model, "usage": usage})
    elif google:
        candidate = {key: google.get(key) for key in ("groundingMetadata", "urlContextMetadata")}
        gemini.parse_frame(state, {"usageMetadata": google.get("usageMetadata"), "candidates": [candidate]})
        state.service_tier = state.service_tier or to_label(google.get("serviceTier"))
    return call.apply_response_state(state)


def _add_unknown_dimensions(call: Call, metadata: Json) -> None:
    event = call.event
    tiers = (get_string(values, "serviceTier") for values in as_dict_list(list(metadata.values())))
    event["service_tier"] = next(filter(None, tiers), event["service_tier"])
    if not event["service_tier"]:
        call.unknown_dimensions.add(calls.SERVICE_TIER)
    if event["provider"] == "anthropic":
        call.unknown_dimensions.add(calls.INFERENCE_GEO)
    if _MULTIMODAL_MODEL.search(event["model"]):
        call.unknown_dimensions.add(calls.MODALITIES)


def _read_gateway_cost(call: Call, metadata: Json) -> None:
    provider = call.event["provider"]
    if cost := as_dict(metadata.get("gateway")).get("cost"):
        call.cost, call.is_billers_cost = cost, provider == hosts.VERCEL
    elif usage := as_dict(as_dict(metadata.get("openrouter")).get("usage")):
        # The metadata omits `is_byok`. With the user's own key, the upstream cost exceeds OpenRouter's fee.
        cost, upstream = usage.get("cost"), as_dict(usage.get("costDetails")).get("upstreamInferenceCost")
        is_byok = isinstance(cost, int | float) and isinstance(upstream, int | float) and upstream > 2 * cost
        raw = {"cost": cost, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": upstream}}
        call.cost, call.is_billers_cost = extract_reported_cost(raw, provider), provider == "openrouter"
