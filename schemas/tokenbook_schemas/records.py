"""Parses and validates one record. Every ingestion path uses it."""

from datetime import datetime

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

from tokenbook_schemas.event import REFUSAL_WITH_USAGE_CAUSE, Timestamp, UsageEvent
from tokenbook_schemas.limits import (
    FLAG_UNKNOWN_FIELD,
    MAX_LABEL_CHARS,
    MAX_RECORD_BYTES,
    SCHEMA_VERSION,
    STATUS_REFUSED,
)
from tokenbook_schemas.notices import NOTICE_KEY, Notice
from tokenbook_schemas.unknown_fields import find_misnamed_fields
from tokenbook_schemas.validation_errors import describe_validation_error

_MAP_FIELDS = ("tags", "billed_units", "nodes")
_MAX_REPORTED_FIELDS = 10
_notice_adapter: TypeAdapter[Notice] = TypeAdapter(Notice)


class InvalidRecord(ValueError):
    """Names the first invalid field (empty for the whole record) and the cause, but not the value."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(f"{field}: {cause}" if field else cause)
        self.field = field
        self.cause = cause


def parse_record(raw: bytes | None, *, reject_misnamed_fields: bool = False) -> UsageEvent | Notice:
    """Raises `InvalidRecord`.

    An unknown field that looks like usage or cost makes the event partial, or invalid with `reject_misnamed_fields`.
    """
    if raw is None:
        raise InvalidRecord("", "the record is null")
    if len(raw) > MAX_RECORD_BYTES:
        raise InvalidRecord("", f"the record has {len(raw):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
    try:
        fields = from_json(raw)
    except ValueError as error:
        raise InvalidRecord("", f"invalid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRecord("", "the record is not a JSON object")
    version = fields.get("schema_version")
    if type(version) is int and version > SCHEMA_VERSION:
        raise InvalidRecord("schema_version", f"newer than {SCHEMA_VERSION}; upgrade Tokenbook, then replay the record")
    try:
        if NOTICE_KEY in fields:
            return _notice_adapter.validate_json(raw, strict=True)
        event = UsageEvent.model_validate_json(raw, strict=True)
    except ValidationError as error:
        raise InvalidRecord(*describe_validation_error(error.errors()[0], _MAP_FIELDS)) from None
    if misnamed := find_misnamed_fields(fields):
        if event.status == STATUS_REFUSED:
            raise InvalidRecord(next(iter(misnamed)), REFUSAL_WITH_USAGE_CAUSE)
        if reject_misnamed_fields:
            (name, correct_field), *others = list(misnamed.items())[:_MAX_REPORTED_FIELDS]
            other_hints = "".join(f"; for {other_name}, use {other_field}" for other_name, other_field in others)
            cause = f"unknown field that looks like usage or cost; use {correct_field}, or move it to tags"
            raise InvalidRecord(name, cause + other_hints)
        event.usage_state = "partial"
        event.usage_flag = f"{FLAG_UNKNOWN_FIELD}:{','.join(misnamed)}"[:MAX_LABEL_CHARS]
    return event


class _TimestampedRecord(BaseModel):
    ts: Timestamp


def extract_record_timestamp(raw: bytes | None) -> datetime | None:
    """Return the `ts` of a rejected record if it is valid, to identify the totals that lack the record."""
    try:
        return _TimestampedRecord.model_validate_json((raw or b"")[:MAX_RECORD_BYTES], strict=True).ts
    except ValidationError:
        return None
