"""Attribution labels: the tenant, feature and other tags that are active in the current thread or task."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, Protocol

from tokenbook import faults, settings
from tokenbook_schemas.call_paths import SEPARATOR, SegmentKind, append_segment
from tokenbook_schemas.limits import (
    AGENT_LABELS,
    ATTRIBUTION_FIELDS,
    MAX_KEY_CHARS,
    MAX_LABEL_CHARS,
    MAX_TAGS,
    REPEATED_TOOL_TAG,
    TOOL_REPEATS_TAG,
)

LABEL_FIELDS = frozenset((*ATTRIBUTION_FIELDS, "account"))
LABEL_NAMES = LABEL_FIELDS.union(AGENT_LABELS)
"""Includes the labels that an event carries in its `tags`."""
_RESERVED_TAGS = frozenset((*AGENT_LABELS, REPEATED_TOOL_TAG, TOOL_REPEATS_TAG))

type Labels = dict[str, Any]
"""A string for each name in `LABEL_FIELDS`, and a `tags` dict of all other keys. Never mutated after creation."""
type Segments = tuple[tuple[SegmentKind, str], ...]


class Scope(NamedTuple):
    """One open `tags` block. The chain is stored in a context variable, so threads can share a block object."""

    labels: Labels
    added_labels: Labels
    owner: object
    parent: Scope | None
    segments: Segments = ()
    """The `agent` and `tool` of each open block, outermost first."""
    has_explicit_path: bool = False
    """Whether an open block sets `call_path` itself."""

    def create_child(self, added_labels: Labels, owner: object = None) -> Scope:
        labels = merge_labels(self.labels, added_labels)
        added_tags = added_labels.get("tags")
        if not added_tags or _RESERVED_TAGS.isdisjoint(added_tags):
            return Scope(labels, added_labels, owner, self, self.segments, self.has_explicit_path)
        kinds: tuple[SegmentKind, ...] = ("agent", "tool")
        added_segments = tuple((kind, added_tags[kind]) for kind in kinds if kind in added_tags)
        is_explicit = "call_path" in added_tags
        if added_segments and not is_explicit and (self.segments or self.has_explicit_path):
            outer_path = self.labels["tags"].get("call_path") or extend_call_path("", self.segments)
            labels["tags"] = truncate_tags(labels["tags"] | {"call_path": extend_call_path(outer_path, added_segments)})
        return Scope(
            labels, added_labels, owner, self, self.segments + added_segments, self.has_explicit_path or is_explicit
        )

    def iter_owners(self) -> Iterator[object]:
        """Yield the owner of each open block, innermost first."""
        current: Scope | None = self
        while current:
            yield current.owner
            current = current.parent

    def remove_owner(self, owner: object) -> Scope:
        """Remove only the innermost block of `owner`: interleaved generators close their blocks out of order."""
        if self.parent is None:
            return self
        if self.owner is owner:
            return self.parent
        return self.parent.remove_owner(owner).create_child(self.added_labels, self.owner)


class RunTracker(Protocol):
    """Knows the agent framework's run that encloses the current code."""

    def add_labels(self, fields: Labels, current_scope: Scope, is_model_call: bool) -> None: ...

    def bind_scope(self, current_scope: Scope) -> Callable[[], Scope]: ...


run_tracker: RunTracker | None = None
"""None until the process imports an agent framework, or receives a task from a run."""
ROOT_SCOPE = Scope({}, {}, None, None)
scope: ContextVar[Scope] = ContextVar("tokenbook_scope", default=ROOT_SCOPE)
fixed_labels: ContextVar[frozenset[str]] = ContextVar("tokenbook_fixed_labels", default=frozenset())
"""The names of the labels that a request's metadata cannot override: those of the gateway's headers and token."""
_default_labels: Labels = {}


def get_current_labels(metadata: Mapping[str, Any] | None = None, is_model_call: bool = True) -> dict[str, Any]:
    """Return a new dict of valid event fields. `LABEL_FIELDS` in a request's `metadata` override the active tags."""
    fields = {**_default_labels, **scope.get().labels}
    if "tags" in fields:
        fields["tags"] = fields["tags"].copy()
    if metadata and isinstance(metadata, Mapping):
        for name in LABEL_FIELDS.intersection(metadata) - fixed_labels.get():
            value = metadata[name]
            if isinstance(value, str | int) and value != "":
                fields[name] = to_label_text(value)
    if run_tracker:
        run_tracker.add_labels(fields, scope.get(), is_model_call)
    if "trace_id" not in fields and "opentelemetry.trace" in sys.modules and (trace_id := get_otel_trace_id()):
        fields["trace_id"] = trace_id
    return fields


def get_propagated_labels() -> tuple[Labels, dict[str, str]]:
    """Return the labels to send to another process: those that were set, and the `AGENT_LABELS` that were derived.

    They exclude the defaults, since that process has its own.
    """
    current_scope, fields = scope.get(), get_current_labels(is_model_call=False)
    labels = dict(current_scope.labels)
    if trace_id := fields.get("trace_id"):
        labels["trace_id"] = trace_id
    own_tags = labels.get("tags", {})
    if "call_path" in own_tags and not current_scope.has_explicit_path:
        labels["tags"] = own_tags = {name: value for name, value in own_tags.items() if name != "call_path"}
    tags = fields.get("tags", {})
    return labels, {name: tags[name] for name in AGENT_LABELS if name in tags and name not in own_tags}


def extend_call_path(call_path: str, segments: Segments) -> str:
    """A segment that equals the path's last one is omitted, as when a block and a framework name the same agent."""
    for kind, name in segments:
        if call_path.rpartition(SEPARATOR)[2] != append_segment("", kind, name):
            call_path = append_segment(call_path, kind, name)
    return call_path


def set_default_labels(service: str | None = None, environment: str | None = None, account: str | None = None) -> None:
    """Set the labels for every call of the process. Each argument defaults to its `TOKENBOOK_*` variable."""
    global _default_labels
    arguments = {"service": service, "environment": environment, "account": account}
    labels = {name: value or settings.read_variable(name.upper()) for name, value in arguments.items()}
    _default_labels = normalize_labels(labels)


def normalize_labels(values: Mapping[str, object]) -> Labels:
    """Convert arbitrary `values` to labels. Omits None and empty values, and flattens a nested `tags` mapping."""
    labels: Labels = {}
    custom_tags: dict[str, str] = {}
    nested_tags = values.get("tags")
    if nested_tags is not None and isinstance(nested_tags, Mapping):
        values = {**nested_tags, **values, "tags": nested_tags.get("tags")}
    for key, value in values.items():
        if type(value) is not str and key in ("agent", "tool"):
            value = _get_object_name(value)
        if value is None or not (text := to_label_text(value)):
            continue
        if key in LABEL_FIELDS:
            labels[key] = text
        elif name := to_label_text(key)[:MAX_KEY_CHARS]:
            custom_tags[name] = text
    if custom_tags:
        labels["tags"] = truncate_tags(custom_tags)
    return labels


def merge_labels(outer: Labels, inner: Labels) -> Labels:
    labels = {**outer, **inner}
    if "tags" in outer and "tags" in inner:
        labels["tags"] = truncate_tags({**outer["tags"], **inner["tags"]})
    return labels


def to_label_text(value: object) -> str:
    if type(value) is not str:
        try:
            value = value.value if isinstance(value, Enum) else value
            value = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        except Exception:
            faults.report_exception("tags")
            return ""
    text = value[:MAX_LABEL_CHARS]
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON cannot hold a lone surrogate


def _get_object_name(value: Any) -> object:
    """The `str` of a framework's agent or tool holds its instructions, which must not leave the process."""
    try:
        if isinstance(value, Enum):
            return value
        if hasattr(value, "name"):
            return value.name or type(value).__name__
        return getattr(value, "__name__", value)
    except Exception:
        faults.report_exception("tags")
        return None


def truncate_tags(tags: dict[str, str]) -> dict[str, str]:
    """Drop the last custom tags beyond `MAX_TAGS`, but never an agent's labels."""
    if len(tags) <= MAX_TAGS:
        return tags
    custom_names = [name for name in tags if name not in _RESERVED_TAGS]
    kept_count = len(custom_names) - (len(tags) - MAX_TAGS)
    faults.log_warning("tag count", "%d custom tags are set; only the first %d are kept", len(custom_names), kept_count)
    dropped_names = set(custom_names[kept_count:])
    return {name: value for name, value in tags.items() if name not in dropped_names}


def get_otel_trace_id() -> str | None:
    try:
        trace_id = sys.modules["opentelemetry.trace"].get_current_span().get_span_context().trace_id
        return f"{trace_id:032x}" if trace_id else None
    except Exception:
        faults.report_exception("the OpenTelemetry trace id")
        return None


set_default_labels()
