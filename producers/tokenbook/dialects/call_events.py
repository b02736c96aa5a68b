"""Builds the events of a call from its parsed response."""

from tokenbook.dialects import gateways, jobs, token_heuristics
from tokenbook.dialects.base import Dialect, ResponseState
from tokenbook.dialects.bodies import BodyReader
from tokenbook.dialects.providers import bedrock_guardrails, gemini, openai_containers
from tokenbook.dialects.providers.openai_responses import RESPONSES
from tokenbook.dialects.routes import Route
from tokenbook.dialects.streams import LineStreamReader
from tokenbook.dialects.usage import add_price_context, build_part_fields, merge_fields
from tokenbook.dialects.values import EventFields
from tokenbook_schemas.limits import CONTEXT_RESULT_REGION, ERROR_NOT_SENT, MAX_COUNT, UNKNOWN_WINDOW

_MAX_PARTS = 1000
_PROVIDERS_WITH_WINDOWS = ("openai", "azure")


def build_call_events(
    event: EventFields, dialect: Dialect, role: str, state: ResponseState, reader: BodyReader | None, body: bytes
) -> list[EventFields]:
    """Return `event`, followed by one event for each separately billed part."""
    if dialect.is_bedrock:
        state.model = None  # only the id in the URL has the regional prefix, which changes the price
    elif dialect is gemini.GENERATE:
        gemini.apply_search_vendor(state, body)
    event.update(state.get_response_fields())
    if state.is_gateway_cache_hit:
        return [gateways.mark_cache_hit(event)]
    container_events = _build_container_events(event, state) if state.containers else ()
    if state.job_id:
        return [*_build_submission_events(event, role, state), *container_events]

    is_final = state.usage_is_final or event["status"] == "ok"
    reported_state = "complete" if is_final else "partial"
    event["usage_state"] = "missing" if state.usage is None else reported_state
    if bedrock_guardrails.SETTING_KEY in state.request and event.get("http_status", 300) < 300:
        bedrock_guardrails.add_missing_part(state)
    part_events = _build_part_events(event, state.parts) if state.parts else ()
    if state.usage:
        merge_fields(event, state.usage)
    if event["usage_state"] != "complete":
        if not is_final:
            event.pop("reported_cost_usd", None)  # a stream reports a cost of 0 until its last frame
        is_rejected = event.get("http_status", 0) >= 300 or (state.error and not isinstance(reader, LineStreamReader))
        if not is_rejected and event.get("error_type") != ERROR_NOT_SENT and role == "call":
            _estimate_missing_tokens(event, reader, body, output_is_known=is_final and state.usage is not None)
    return [event, *part_events, *container_events]


def _build_part_events(event: EventFields, parts: tuple[EventFields, ...]) -> list[EventFields]:
    base_fields = _drop_timing_fields(event)
    return [
        build_part_fields(
            base_fields, {**usage, "part": part, "event_id": jobs.derive_event_id(event["event_id"], part)}
        )
        for part, usage in enumerate(parts[:_MAX_PARTS], 1)
    ]


def _build_container_events(event: EventFields, state: ResponseState) -> list[EventFields]:
    """Each container is a job. Its snapshot gets the tags of the earliest call that submits it."""
    submission = {"operation": openai_containers.OPERATION, "job_role": "submission", "usage_state": "complete"}
    submission.update(model="", requested_model="", service_tier="")
    parts = (*state.parts, *({**submission, "job_id": container_id} for container_id in state.containers))
    return _build_part_events(event, parts)[len(state.parts) :] + openai_containers.build_tool_snapshots(state, event)


def _build_submission_events(event: EventFields, role: str, state: ResponseState) -> list[EventFields]:
    event.update(job_id=state.job_id, job_role="submission", usage_state="complete")
    base_fields = _drop_timing_fields(event)
    base_fields.pop("error_type", None)
    if "region" in event:
        add_price_context(event, CONTEXT_RESULT_REGION, event["region"])
    return [event] if role == "submit" else [event, *jobs.build_background_events(state, base_fields)]


def build_fetch_events(route: Route, state: ResponseState) -> list[EventFields]:
    """Return the events of a finished background job. Fetching any other stored response is free."""
    if not (state.job_id and state.job_status):
        return []
    base_fields = {"provider": route.provider, "model": "", "operation": route.operation}
    if route.region:
        base_fields["region"] = route.region
    if route.dialect is RESPONSES and route.provider in _PROVIDERS_WITH_WINDOWS:
        base_fields["price_context"] = UNKNOWN_WINDOW
    events = jobs.build_background_events(state, base_fields)
    notices = [
        jobs.build_output_notice(route.provider, state.job_id, container_id, state.job_created)
        for container_id in state.containers
    ]
    return [*events, *notices, *openai_containers.build_tool_snapshots(state, events[0])]


def _drop_timing_fields(event: EventFields) -> EventFields:
    return {name: value for name, value in event.items() if name not in ("latency_ms", "ttft_ms")}


def _estimate_missing_tokens(event: EventFields, reader: BodyReader | None, body: bytes, output_is_known: bool) -> None:
    if not event.get("billed_input_tokens") and (estimate := token_heuristics.estimate_input_tokens(body)):
        event["estimated_input_tokens"] = min(estimate, MAX_COUNT)
    if isinstance(reader, LineStreamReader) and not output_is_known:
        unreported_tokens = reader.estimate_output_tokens() - event.get("billed_output_tokens", 0)
        event["estimated_output_tokens"] = max(0, unreported_tokens)
