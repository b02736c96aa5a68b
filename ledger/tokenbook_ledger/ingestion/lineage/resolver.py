"""Computes a call's labels from its span and the known ancestors. The receiver and the worker both use it."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from tokenbook_ledger.ingestion.spans import ANCESTOR_COUNT_TAG, LABEL_COLUMNS, PARENT_TAG, SCOPE_TAG
from tokenbook_schemas.call_paths import ELLIPSIS, SegmentKind, append_segment
from tokenbook_schemas.limits import AGENT_LABELS, MAX_TAGS
from tokenbook_schemas.notices import SpanNode

MAX_ANCESTORS = 64

type SpanKey = tuple[str, str]
"""The trace id and the span id."""


def get_key(node: SpanNode) -> SpanKey:
    return node.trace_id, node.span_id


def get_parent_key(node: SpanNode) -> SpanKey:
    return node.trace_id, node.parent_id


def resolve_labels(node: SpanNode, nodes: Mapping[SpanKey, SpanNode]) -> dict[str, str]:
    """Return the labels and tags of the call of `node`. At equal rank the nearest span wins, and the resource loses."""
    lineage = _list_lineage(node, nodes)
    is_truncated = len(lineage) > MAX_ANCESTORS and bool(lineage[0].parent_id)
    labelled = [span for span in lineage if span.labels or span.segments or span is node]
    ranked = dict(node.resource_labels)
    for span in labelled:
        for name, entry in span.labels.items():
            if entry[0] <= ranked.get(name, entry)[0]:
                ranked[name] = entry
    labels = _build_agent_labels(labelled, ELLIPSIS if is_truncated else "")
    labels |= {name: value for name, (_, value) in ranked.items()}
    return labels | ({ANCESTOR_COUNT_TAG: str(len(labelled) - 1)} if len(labelled) > 1 else {})


def build_event_labels(labels: dict[str, str], event_tags: Mapping[str, str]) -> dict[str, Any]:
    """Convert `labels` to event fields. `MAX_TAGS` drops neither the receiver's own tags nor the agent labels."""
    tags = {key: event_tags[key] for key in (SCOPE_TAG, PARENT_TAG) if key in event_tags}
    tags |= {key: labels[key] for key in (*AGENT_LABELS, ANCESTOR_COUNT_TAG) if key in labels}
    tags |= {key: value for key, value in labels.items() if key not in LABEL_COLUMNS}
    fields = {name: labels[name] for name in LABEL_COLUMNS if name in labels}
    return fields | {"tags": dict(islice(tags.items(), MAX_TAGS))}


def _list_lineage(node: SpanNode, nodes: Mapping[SpanKey, SpanNode]) -> list[SpanNode]:
    """Return the outermost span first. A cycle ends before its first repeated span."""
    trace_id, lineage = node.trace_id, {node.span_id: node}
    for _ in range(MAX_ANCESTORS):
        if node.parent_id in lineage or not (parent := nodes.get((trace_id, node.parent_id))):
            break
        lineage[parent.span_id] = node = parent
    return list(reversed(lineage.values()))


def _build_agent_labels(lineage: Iterable[SpanNode], call_path: str) -> dict[str, str]:
    """Two instrumentations may each start a span for one agent or tool, so an immediate repetition is one segment."""
    labels: dict[str, str] = {}
    segments: list[tuple[SegmentKind, str]] = []
    for span in lineage:
        for kind, name, is_start in span.segments:
            if (kind, name) not in (segments[-1:] if is_start else segments):
                segments.append((kind, name))
                labels[kind] = name
                call_path = append_segment(call_path, kind, name)
    return labels | ({"call_path": call_path} if call_path else {})
