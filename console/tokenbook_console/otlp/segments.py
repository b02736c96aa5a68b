"""Recognizes the spans of agents and tools, which become the segments of `call_path`."""

import re
from collections.abc import Iterator

from tokenbook import attribution
from tokenbook_console.otlp.attributes import get_string
from tokenbook_console.otlp.emitters import claude_code
from tokenbook_console.otlp.wire import Span
from tokenbook_schemas.call_paths import SegmentKind
from tokenbook_schemas.notices import RankedLabels, SpanSegment

_KIND_NAMES = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "ai.operationId")
_SEGMENT_KINDS: frozendict[str, SegmentKind] = frozendict(
    {"invoke_agent": "agent", "agent": "agent", "execute_tool": "tool", "tool": "tool", "ai.toolcall": "tool"}
)
_NAME_ATTRIBUTES = frozendict(
    agent=("gen_ai.agent.name", "agent.name", "agent_name", "traceloop.entity.name", "graph.node.id"),
    tool=("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name"),
)
_EXPLICIT_KINDS: tuple[SegmentKind, ...] = ("agent", "tool")
# A longer span name, or one with other punctuation, may quote a prompt.
_SPAN_NAME_PATTERN = re.compile(r"[\w.-]{1,64}(?: [\w.-]{1,32}){0,3}")


def select_segments(span: Span, labels: RankedLabels) -> tuple[SpanSegment, ...]:
    """Return the outermost segment first. `labels` are the span's own, which can name an agent or a tool explicitly."""
    segments = [(kind, attribution.to_label_text(name), is_start) for kind, name, is_start in _iter_segments(span)]
    return (*segments, *((kind, labels[kind][1], False) for kind in _EXPLICIT_KINDS if kind in labels))


def _iter_segments(span: Span) -> Iterator[SpanSegment]:
    attributes, kind = span.attributes, _detect_kind(span)
    if kind != "agent" and (enclosing_agent := get_string(attributes, "gen_ai.agent.name")):
        yield "agent", enclosing_agent, False
    if span.name.startswith(claude_code.SPAN_PREFIX):
        yield from claude_code.iter_segments(span)
    elif kind and (name := get_string(attributes, *_NAME_ATTRIBUTES[kind]) or _read_span_name(span)):
        yield kind, name, True


def _detect_kind(span: Span) -> SegmentKind | None:
    """Earlier formats of pydantic-ai have no operation."""
    attributes = span.attributes
    if kinds := [str(attributes[name]).lower() for name in _KIND_NAMES if name in attributes]:
        return next(filter(None, map(_SEGMENT_KINDS.get, kinds)), None)
    if "gen_ai.tool.name" in attributes:
        return "tool"
    return "agent" if span.name == "agent run" else None


def _read_span_name(span: Span) -> str | None:
    """Several OpenInference instrumentations have the name of an agent or tool only in that of its span."""
    is_name = "openinference.span.kind" in span.attributes and _SPAN_NAME_PATTERN.fullmatch(span.name)
    return span.name if is_name else None
