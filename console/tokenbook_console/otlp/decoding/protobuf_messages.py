"""OTLP's protobuf encoding. The protobuf parser has no memory limit, so it receives one bounded record at a time."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tokenbook_console.otlp import limits

_RECORD_TYPES: frozendict[str, type[Message]] = frozendict(trace=Span, log=LogRecord)
# Traces and logs use the same field numbers: in a request, and in a group of one resource or one scope.
_RESOURCE_GROUPS, _GROUP_HEADER, _GROUP_MEMBERS = 1, 1, 2
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = frozendict({1: 8, 5: 4})
_MAX_UNCHECKED_BYTES = 64 * 1024  # at most 32,768 fields
_MAX_DEPTH = 100
_SCALAR_KINDS = frozenset(("string_value", "int_value", "double_value", "bool_value"))


def iter_resources(body: bytes, signal: str, quotas: limits.RequestQuotas) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield each resource with its `(scope, records)` pairs. `signal` is `trace` or `log`."""
    fields = quotas.fields

    def iter_scopes(scope_groups: list[memoryview]) -> Iterator[tuple[Message, Iterator[Message]]]:
        for group in scope_groups:
            scope, payloads = _split_group(group, _GROUP_MEMBERS, quotas.records, fields)
            records = (_parse_message(payload, _RECORD_TYPES[signal], fields) for payload in payloads)
            yield _parse_message(scope, InstrumentationScope, fields), records

    for group in _split_group(memoryview(body), _RESOURCE_GROUPS, quotas.groups, fields)[1]:
        resource, scope_groups = _split_group(group, _GROUP_MEMBERS, quotas.groups, fields)
        yield _parse_message(resource, Resource, fields), iter_scopes(scope_groups)


def read_value(value: Any) -> object:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return next(map(read_value, value.array_value.values), None)
    return getattr(value, kind) if kind in _SCALAR_KINDS else None


def _split_group(
    group: memoryview, member_number: int, member_quota: limits.Quota, fields: limits.Quota
) -> tuple[memoryview, list[memoryview]]:
    """Return the payload of the group's resource or scope, and those of its repeated field `member_number`."""
    header, members = group[:0], []
    for number, payload in _iter_length_delimited(group, fields):
        if number == member_number:
            member_quota.consume_items()
            members.append(payload)
        elif number == _GROUP_HEADER:
            header = payload
    return header, members


def _parse_message(payload: memoryview, message_type: type[Message], fields: limits.Quota) -> Message:
    if len(payload) > _MAX_UNCHECKED_BYTES:
        record_fields = limits.create_record_quota()
        _count_nested_fields(payload, message_type.DESCRIPTOR, record_fields, 0)
        fields.consume_items(limits.MAX_RECORD_FIELDS - record_fields.remaining)
    return message_type.FromString(bytes(payload))


def _count_nested_fields(message: memoryview, descriptor: Any, fields: limits.Quota, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise DecodeError(f"messages are nested more than {_MAX_DEPTH} levels deep")
    for number, payload in _iter_length_delimited(message, fields):
        if (field := descriptor.fields_by_number.get(number)) and field.message_type:
            _count_nested_fields(payload, field.message_type, fields, depth + 1)


def _iter_length_delimited(message: memoryview, fields: limits.Quota) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the payload of each length-delimited field, and skip the others."""
    offset = 0
    while offset < len(message):
        fields.consume_items()
        tag, offset = _read_varint(message, offset)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            length, offset = _read_varint(message, offset)
        elif wire_type == _VARINT:
            length = _read_varint(message, offset)[1] - offset
        else:
            length = _FIXED_WIDTHS.get(wire_type, -1)
        if not number or not 0 <= length <= len(message) - offset:
            raise DecodeError("a field has an invalid tag or is truncated")
        offset += length
        if wire_type == _LENGTH_DELIMITED:
            yield number, message[offset - length : offset]


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the value and the offset after it."""
    if offset < len(message) and (value := message[offset]) < 0x80:
        return value, offset + 1
    value = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise DecodeError("a varint is truncated or too long")
