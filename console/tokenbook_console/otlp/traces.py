"""Converts the spans of one request to events, and to the nodes with which the worker completes their labels."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from tokenbook.dialects.values import EventFields
from tokenbook_console.otlp import labels, limits
from tokenbook_console.otlp.emitters import ai_sdk, anthropic_sdk, pydantic_ai
from tokenbook_console.otlp.segments import select_segments
from tokenbook_console.otlp.spans import VALID_IDS_PATTERN, convert_span, select_span_labels
from tokenbook_console.otlp.wire import Attributes, Span
from tokenbook_ledger.ingestion.lineage.resolver import SpanKey, get_key, get_parent_key, resolve_labels
from tokenbook_schemas.notices import RankedLabels, SpanNode

_PARENT_ID_PATTERN = re.compile(r"(?!0{16})[0-9a-f]{16}")
_LABEL_OVERHEAD_BYTES = 200  # the memory of a label's objects, apart from their text


class ConvertedSpans(NamedTuple):
    events: Iterator[EventFields]
    """They have the labels of their ancestors in the same request."""
    nodes: Iterable[SpanNode]


class _Call(NamedTuple):
    node: SpanNode
    scope: str
    events: bytes
    """JSON, which is compact and whose size can be limited."""
    response_key: tuple[object, ...] | None
    """The response id and the output token count, if the span has usage."""


def convert_spans(spans: Iterable[Span]) -> ConvertedSpans:
    """Raises `RequestTooLarge`."""
    nodes: dict[SpanKey, SpanNode] = {}
    calls: list[_Call] = []
    stored_bytes = limits.create_event_quota()
    resource: Attributes | None = None
    resource_labels: RankedLabels = {}
    for span in spans:
        if span.resource is not resource:
            resource, resource_labels = span.resource, labels.select_labels(span.resource)
            stored_bytes.consume_items(_measure_labels(resource_labels))
        node = _build_node(span)
        stored_bytes.consume_items(_measure_labels(node.labels) + sum(len(name) for _, name, _ in node.segments))
        if events := convert_span(span):
            node = node._replace(start_us=span.start_ns // 1000, resource_labels=resource_labels)
            calls.append(_Call(node, span.scope, msgspec.json.encode(events), _get_response_key(events[0])))
            stored_bytes.consume_items(len(calls[-1].events))
        can_affect_labels = events or node.parent_id or node.labels or node.segments
        if can_affect_labels and VALID_IDS_PATTERN.fullmatch(f"{span.trace_id}/{span.span_id}"):
            nodes[get_key(node)] = node
    return ConvertedSpans(_iter_labelled_events(calls, nodes), nodes.values())


def _build_node(span: Span) -> SpanNode:
    span_labels = select_span_labels(span)
    parent_id = span.parent_id if _PARENT_ID_PATTERN.fullmatch(span.parent_id) else ""
    return SpanNode(span.trace_id, span.span_id, parent_id, 0, select_segments(span, span_labels), span_labels, {})


def _measure_labels(ranked_labels: RankedLabels) -> int:
    return sum(len(name) + len(value) + _LABEL_OVERHEAD_BYTES for name, (_, value) in ranked_labels.items())


def _get_response_key(event: EventFields) -> tuple[object, ...] | None:
    return (event.get("response_id"), event["billed_output_tokens"]) if "billed_output_tokens" in event else None


def _iter_labelled_events(calls: list[_Call], nodes: dict[SpanKey, SpanNode]) -> Iterator[EventFields]:
    repeated_keys = set(_find_repeated_calls(calls))
    for call in calls:
        if get_key(call.node) not in repeated_keys:
            call_labels = resolve_labels(call.node, nodes)
            yield from (labels.apply_labels(event, call_labels) for event in msgspec.json.decode(call.events))


def _find_repeated_calls(calls: list[_Call]) -> Iterator[SpanKey]:
    """Yield the spans whose call is recorded in more detail by their parent or by their child."""
    calls_by_key = {get_key(call.node): call for call in calls}
    for call in calls:
        parent = calls_by_key.get(get_parent_key(call.node))
        if not parent or parent is call:
            continue
        if call.scope == parent.scope == ai_sdk.SCOPE and not parent.response_key:
            yield get_key(parent.node)  # the root span of `embed` or `rerank` has the same operation as its calls
        is_sdk_inside_framework = (
            call.scope.startswith(anthropic_sdk.SCOPE_PREFIX) and parent.scope == pydantic_ai.SCOPE
        )
        if is_sdk_inside_framework and call.response_key and call.response_key == parent.response_key:
            yield get_key(call.node)  # the ledger would keep the SDK's span, which lacks searches and advisors
