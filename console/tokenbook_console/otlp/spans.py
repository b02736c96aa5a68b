"""Converts a model call's span to usage events. Reads only the listed attributes, so no prompt text is stored."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from uuid import UUID, uuid5

from tokenbook import attribution
from tokenbook.dialects.values import EventFields
from tokenbook_console.otlp import billers, counters, labels
from tokenbook_console.otlp.attributes import get_int, get_string, is_true
from tokenbook_console.otlp.calls import UNKNOWN, Call
from tokenbook_console.otlp.emitters import ai_sdk, anthropic_sdk, claude_code, litellm, openrouter, pydantic_ai
from tokenbook_console.otlp.statuses import extract_error_fields
from tokenbook_console.otlp.wire import Span
from tokenbook_ledger.ingestion.spans import PARENT_TAG, SCOPE_TAG
from tokenbook_ledger.providers import normalize_span_provider
from tokenbook_schemas.limits import MAX_DURATION_MS
from tokenbook_schemas.notices import RankedLabels

EVENT_ID_NAMESPACE = UUID("5d0f6c1e-8a57-4c0b-9b3e-2f6f1c7a4e90")
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
VALID_IDS_PATTERN = re.compile(r"(?!0{32})[0-9a-f]{32}/(?!0{16})[0-9a-f]{16}")

_OPERATIONS = frozendict(
    dict.fromkeys(("chat", "llm", "dogenerate", "dostream"), "chat")
    | dict.fromkeys(("text_completion", "completion"), "completions")
    | dict.fromkeys(("embeddings", "embedding", "doembed"), "embeddings")
    | {name: name for name in ("generate_content", "responses", "rerank")}
)
_KNOWN_OPERATIONS = frozenset((*_OPERATIONS.values(), "messages"))
# These operations repeat the usage of their child spans, or of an earlier call.
_AGGREGATE_OPERATION = re.compile(
    r"agent|workflow|chain|pipeline|task|step|plan|tool|fetch|retriev|invoke(?!_?model)|run"
)
_OPERATION_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_REQUESTED_MODEL_NAMES = ("gen_ai.request.model", "ai.model.id", "llm.request.model_name")
_RESPONSE_MODEL_NAMES = ("gen_ai.response.model", "ai.response.model", "llm.model_name", "embedding.model_name")
_MODEL_NAMES = (*_RESPONSE_MODEL_NAMES, *_REQUESTED_MODEL_NAMES)
_STRING_FIELD_NAMES = frozendict(
    requested_model=_REQUESTED_MODEL_NAMES,
    request_id=("anthropic.request.id",),
    response_id=("gen_ai.response.id", "ai.response.id"),
    service_tier=tuple(f"{prefix}.response.service_tier" for prefix in ("openai", "gen_ai.openai", "anthropic")),
    effort=("gen_ai.request.reasoning.level", "gen_ai.request.reasoning_effort"),
)
_STREAMED_NAMES = ("gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming", "litellm.request.streaming")
_FINISH_REASON_NAMES = (
    "gen_ai.response.finish_reasons",
    "gen_ai.completion.0.finish_reason",
    "ai.response.finishReason",
)
_OPEN_INFERENCE_ID_PATTERN = re.compile(r'\{"id": ?"((?:chatcmpl-|resp_|msg_)[\w-]{1,128})"')
_normalize_vendor = lru_cache(maxsize=256)(normalize_span_provider)


def convert_span(span: Span) -> list[EventFields]:
    """Return the event of the span's call and those of its parts, without labels. They are not validated.

    The list is empty if the span is not a model call, or is already metered.
    """
    if not (operation := _detect_operation(span)):
        return []
    attributes = span.resource | span.attributes
    if is_true(attributes, "tokenbook.metered"):
        return []
    vendor = _normalize_vendor(get_string(attributes, *billers.PROVIDER_NAMES) or "")  # often only the SDK's
    ids = f"{span.trace_id}/{span.span_id}"
    event: EventFields = {
        "event_id": str(uuid5(EVENT_ID_NAMESPACE, ids)) if VALID_IDS_PATTERN.fullmatch(ids) else None,
        "ts": EPOCH + timedelta(microseconds=span.start_ns // 1000),
        "from_span": span.span_id[:16],
        "operation": operation,
        "streamed": span.name.endswith(".doStream") or is_true(attributes, *_STREAMED_NAMES),
        "model": get_string(attributes, *_MODEL_NAMES) or "",
        **{field: get_string(attributes, *names) for field, names in _STRING_FIELD_NAMES.items()},
        **billers.resolve_biller(attributes, vendor or UNKNOWN),
        **counters.extract_token_counts(span, vendor, has_output=operation not in ("embeddings", "rerank")),
        **attribution.normalize_labels({SCOPE_TAG: span.scope, PARENT_TAG: span.parent_id}),
        "trace_id": span.trace_id[:32],
    }
    if not event["response_id"] and (match := _OPEN_INFERENCE_ID_PATTERN.match(str(attributes.get("output.value")))):
        event["response_id"] = match[1]
    if span.end_ns >= span.start_ns:
        event["latency_ms"] = min((span.end_ns - span.start_ns) / 1e6, MAX_DURATION_MS)
    event |= _extract_status_fields(span, event)
    call = Call(event, attributes, cost=next(filter(None, map(span.attributes.get, counters.COST_NAMES)), None))
    update_call = _find_emitter(span)
    if update_call:
        update_call(call, span)
    if not is_true(span.attributes, "litellm.cache_hit"):
        known_names = pydantic_ai.KNOWN_NAMES if update_call is pydantic_ai.update_call else ()
        counters.add_unknown_attributes(
            event, span.attributes, counters.list_unknown_names(span.attributes, known_names)
        )
        if operation not in _KNOWN_OPERATIONS:
            call.mark_unknown_endpoint()
    return call.build_events()


def select_span_labels(span: Span) -> RankedLabels:
    """Return the labels of `span`, which its descendants inherit."""
    attributes = span.attributes
    if span.scope == ai_sdk.SCOPE and "gen_ai.agent.name" in attributes:
        attributes = {labels.FUNCTION_ID: attributes["gen_ai.agent.name"]} | attributes
    elif span.name.startswith(claude_code.SPAN_PREFIX) and (user := get_string(attributes, *claude_code.USER_NAMES)):
        attributes = attributes | {"user.id": user}
    return labels.select_labels(attributes)


def _find_emitter(span: Span) -> Callable[[Call, Span], None] | None:
    """Return the function that applies the emitter's own attributes."""
    if span.name == claude_code.SPAN_NAME:
        return claude_code.update_call
    if litellm.is_litellm_span(span):
        return litellm.update_call
    if span.scope == ai_sdk.SCOPE:
        return ai_sdk.update_call
    if span.scope.startswith(anthropic_sdk.SCOPE_PREFIX):
        return anthropic_sdk.update_call
    if pydantic_ai.is_pydantic_ai_span(span):
        return pydantic_ai.update_call
    return openrouter.update_call if openrouter.is_broadcast_span(span) else None


def _detect_operation(span: Span) -> str | None:
    """Return None for a span that is not a billed call. An unknown operation counts if it reports usage."""
    attributes = span.attributes
    if span.name == claude_code.SPAN_NAME:
        return "messages"
    if call_type := litellm.get_call_type(span):
        return litellm.find_operation(call_type) if _OPERATION_NAME.fullmatch(call_type) else "other"
    if span.scope == ai_sdk.SCOPE and (operation := ai_sdk.OPERATIONS.get(attributes.get("gen_ai.operation.name", ""))):
        return operation
    if attributes.get("span.type") == "span" and openrouter.is_broadcast_span(span):
        return None  # one upstream attempt of a generation
    vercel_id = get_string(attributes, "ai.operationId") or (span.name if span.name.startswith("ai.") else "")
    if kind := vercel_id.rpartition(".")[2] or get_string(attributes, "openinference.span.kind"):
        return _OPERATIONS.get(kind.lower())
    kind = (get_string(attributes, "gen_ai.operation.name", "llm.request.type") or "").lower()
    if kind in _OPERATIONS:
        return _OPERATIONS[kind]
    if (
        _AGGREGATE_OPERATION.search(kind)
        or "traceloop.span.kind" in attributes
        or not get_string(attributes, *_MODEL_NAMES)
    ):
        return None
    if get_int(attributes, *counters.INPUT_NAMES, *counters.OUTPUT_NAMES) is None and not counters.list_unknown_names(
        attributes
    ):
        return None
    return kind if _OPERATION_NAME.fullmatch(kind) else "other" if kind else "chat"


def _extract_status_fields(span: Span, event: EventFields) -> EventFields:
    attributes = span.attributes
    if span.failed or "error.type" in attributes or attributes.get("success") in (False, "false"):
        return extract_error_fields(attributes)
    # A stream that the client closed has no usage, and its finish reason is absent or the placeholder "error".
    is_finished = get_string(attributes, *_FINISH_REASON_NAMES) not in (None, "error")
    has_usage = "billed_input_tokens" in event or "input_tokens" in attributes
    return {"status": "cancelled" if event["streamed"] and not has_usage and not is_finished else "ok"}
