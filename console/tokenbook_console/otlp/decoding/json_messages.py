"""OTLP's JSON encoding. protobuf's `json_format` takes 20 times as long as msgspec, and reads hex ids as base64."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from tokenbook_console.otlp import limits

type _Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Message(msgspec.Struct, rename="camel", frozen=True, gc=False):
    """Subclasses have the field names of the protobuf messages. A field that they omit is skipped, not allocated."""


class _ArrayValue(_Message, frozen=True):
    values: tuple[AnyValue, ...] = ()


class AnyValue(_Message, frozen=True):
    string_value: str | None = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    array_value: _ArrayValue | None = None


class _KeyValue(_Message, frozen=True):
    key: str = ""
    value: AnyValue | None = None


class _MessageWithAttributes(_Message, frozen=True):
    attributes: tuple[_KeyValue, ...] = ()


class _Status(_Message, frozen=True):
    code: int | str = 0


class _Span(_MessageWithAttributes, frozen=True):
    trace_id: str = ""
    span_id: str = ""
    parent_span_id: str | None = None
    name: str = ""
    start_time_unix_nano: _Nanoseconds = 0
    end_time_unix_nano: _Nanoseconds = 0
    status: _Status | None = None
    events: tuple[_MessageWithAttributes, ...] = ()


class _LogRecord(_MessageWithAttributes, frozen=True):
    trace_id: str | None = None
    event_name: str | None = None
    time_unix_nano: _Nanoseconds = 0
    observed_time_unix_nano: _Nanoseconds = 0
    body: AnyValue | None = None


class _Scope(_Message, frozen=True):
    name: str = ""


class _ScopeSpans(_Message, frozen=True):
    scope: _Scope | None = None
    records: tuple[_Span, ...] = msgspec.field(default=(), name="spans")


class _ResourceSpans(_Message, frozen=True):
    resource: _MessageWithAttributes | None = None
    scopes: tuple[_ScopeSpans, ...] = msgspec.field(default=(), name="scopeSpans")


class _TraceRequest(_Message, frozen=True):
    resources: tuple[_ResourceSpans, ...] = msgspec.field(default=(), name="resourceSpans")


class _ScopeLogs(_Message, frozen=True):
    scope: _Scope | None = None
    records: tuple[_LogRecord, ...] = msgspec.field(default=(), name="logRecords")


class _ResourceLogs(_Message, frozen=True):
    resource: _MessageWithAttributes | None = None
    scopes: tuple[_ScopeLogs, ...] = msgspec.field(default=(), name="scopeLogs")


class _LogRequest(_Message, frozen=True):
    resources: tuple[_ResourceLogs, ...] = msgspec.field(default=(), name="resourceLogs")


_DECODERS: frozendict[str, msgspec.json.Decoder[Any]] = frozendict(
    trace=msgspec.json.Decoder(_TraceRequest, strict=False), log=msgspec.json.Decoder(_LogRequest, strict=False)
)


def iter_resources(body: bytes, signal: str, quotas: limits.RequestQuotas) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield each resource with its `(scope, records)` pairs. `signal` is `trace` or `log`."""
    # Only an object is allocated, so this bounds the result before it exists. Braces in strings count too.
    limits.Quota(limits.MAX_JSON_OBJECTS, "opening braces").consume_items(body.count(b"{"))
    groups = _DECODERS[signal].decode(body or b"{}").resources
    quotas.groups.consume_items(len(groups))
    quotas.groups.consume_items(sum(len(group.scopes) for group in groups))
    quotas.records.consume_items(sum(len(scope_group.records) for group in groups for scope_group in group.scopes))
    for group in groups:
        yield group.resource, ((scope_group.scope, scope_group.records) for scope_group in group.scopes)


def read_value(value: AnyValue | None) -> object:
    while value is not None and value.array_value:
        value = next(iter(value.array_value.values), None)
    if value is None:
        return None
    return value.string_value or next((item for item in msgspec.structs.astuple(value) if item is not None), None)
