"""Reads the spans and log records of an export request, and encodes responses, in protobuf and in JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from tokenbook_console.otlp import limits
from tokenbook_console.otlp.decoding import json_messages, protobuf_messages
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.limits import MAX_LABEL_CHARS

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
_ERROR_STATUS_CODES = (2, "STATUS_CODE_ERROR")

type Attributes = dict[str, Any]
"""Scalar values. An array is reduced to its first item."""


class Span(NamedTuple):
    trace_id: str
    """Ids are lower-case hex."""
    span_id: str
    parent_id: str
    name: str
    scope: str
    start_ns: int
    end_ns: int
    failed: bool
    attributes: Attributes
    """For a failed span, includes `exception.type`."""
    resource: Attributes
    """Shared by the records of one resource. Its strings are truncated to the length of a label."""


class LogRecord(NamedTuple):
    trace_id: str
    names: tuple[str, ...]
    """The values that emitters use for an event's name: `event.name`, the body and `event_name`."""
    scope: str
    time_ns: int
    attributes: Attributes
    resource: Attributes


class _RequestReader:
    """Decodes one request lazily. Iteration raises `RequestTooLarge`, or `UserError` if the body is invalid."""

    def __init__(self, media_type: str, record_description: str) -> None:
        self._media_type = media_type
        self._quotas = limits.RequestQuotas(record_description)
        self.read_value = json_messages.read_value if media_type == JSON else protobuf_messages.read_value

    def iter_records(self, body: bytes, signal: str) -> Iterator[tuple[Attributes, str, Any]]:
        """Yield the resource's attributes, the scope's name and the message of each record."""
        decoder = json_messages if self._media_type == JSON else protobuf_messages
        try:
            for resource, scopes in decoder.iter_resources(body, signal, self._quotas):
                resource_attributes = self._read_resource(resource) if resource else {}
                for scope, messages in scopes:
                    scope_name = scope.name[:MAX_LABEL_CHARS] if scope else ""
                    for message in messages:
                        yield resource_attributes, scope_name, message
        except (DecodeError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = "invalid UTF-8" if isinstance(error, UnicodeDecodeError) else error  # its message quotes a byte
            raise UserError(f"The body is not an OTLP {signal} export in {self._media_type}: {cause}") from error

    def read_attributes(self, message: Any, max_chars: int = limits.MAX_VALUE_CHARS) -> Attributes:
        pairs, read_value = message.attributes, self.read_value
        limits.create_record_quota().consume_items(len(pairs))
        self._quotas.fields.consume_items(len(pairs))
        return {
            key[:MAX_LABEL_CHARS]: value[:max_chars] if type(value) is str else value
            for pair in pairs
            if (key := pair.key) and (value := read_value(pair.value)) not in (None, "")
        }

    def read_exception_type(self, events: Any) -> Attributes:
        self._quotas.fields.consume_items(len(events))
        result = {}
        for event in events:
            if event.attributes and (name := self.read_attributes(event).get("exception.type")):
                result["exception.type"] = name
        return result

    def _read_resource(self, resource: Any) -> Attributes:
        """A resource is read again for each of its records, so it has lower limits than they do."""
        if len(resource.attributes) > limits.MAX_RESOURCE_ATTRIBUTES:
            raise limits.RequestTooLarge(limits.MAX_RESOURCE_ATTRIBUTES, "attributes in one resource")
        return self.read_attributes(resource, MAX_LABEL_CHARS)


def read_spans(body: bytes, media_type: str) -> Iterator[Span]:
    reader = _RequestReader(media_type, "spans")
    for resource, scope, span in reader.iter_records(body, "trace"):
        attributes = reader.read_attributes(span)
        if failed := bool(span.status) and span.status.code in _ERROR_STATUS_CODES:
            attributes |= reader.read_exception_type(span.events)
        trace_id, span_id, parent_id = map(_format_id, (span.trace_id, span.span_id, span.parent_span_id))
        start, end = span.start_time_unix_nano, span.end_time_unix_nano
        yield Span(trace_id, span_id, parent_id, span.name, scope, start, end, failed, attributes, resource)


def read_log_records(body: bytes, media_type: str) -> Iterator[LogRecord]:
    reader = _RequestReader(media_type, "log records")
    for resource, scope, record in reader.iter_records(body, "log"):
        attributes = reader.read_attributes(record)
        values = attributes.get("event.name"), reader.read_value(record.body), record.event_name
        names = tuple(value[:MAX_LABEL_CHARS] for value in values if isinstance(value, str))
        time_ns = record.time_unix_nano or record.observed_time_unix_nano
        yield LogRecord(_format_id(record.trace_id), names, scope, time_ns, attributes, resource)


def _format_id(value: str | bytes | None) -> str:
    """A longer id is invalid whether or not it is truncated."""
    return value[:32].hex() if isinstance(value, bytes) else (value or "")[:64].lower()


def encode_message(message: Message, media_type: str) -> bytes:
    return MessageToJson(message, indent=None).encode() if media_type == JSON else message.SerializeToString()


def encode_status(message: str, media_type: str) -> bytes:
    """Encode a `google.rpc.Status` without its package: `ExportTracePartialSuccess` also has its text in field 2."""
    if media_type == JSON:
        return msgspec.json.encode({"message": message})
    return trace_service_pb2.ExportTracePartialSuccess(error_message=message).SerializeToString()
