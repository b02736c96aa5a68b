"""Decodes the values of Kafka records into an event frame.

The fast path accepts a subset of what `UsageEvent` accepts, with checks derived from that model. pydantic validates
every other record, so it produces every rejection, and an invalid record does not slow down the rest of its batch.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import polars as pl

from tokenbook_ledger import frames
from tokenbook_ledger.ingestion.column_buffers import NULL_NUMBER, SeparatorError, create_buffer
from tokenbook_schemas.event import EARLIEST_TS, LATEST_TS, REPORTED_FIELDS, UsageEvent
from tokenbook_schemas.limits import MAX_COST_USD, MAX_RECORD_BYTES, STATUS_REFUSED
from tokenbook_schemas.notices import NOTICE_KEY, Notice
from tokenbook_schemas.records import InvalidRecord, parse_record
from tokenbook_schemas.unknown_fields import suggest_usage_field

MAX_CLOCK_SKEW = timedelta(days=1)
"""How far in the future an event's `ts` may be."""

# Strings that are parsed by column. The fast path accepts only these formats.
_CANONICAL_PATTERNS = frozendict(
    event_id=r"^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$",
    ts=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-5][0-9](\.[0-9]{1,6})?(Z|\+00:00)$",
    reported_cost_usd=r"^([0-9]{1,12}(\.[0-9]{1,12})?)?$",  # empty if absent
)
_MSGSPEC_CONSTRAINTS = frozendict(minimum="ge", maximum="le", minLength="min_length", maxLength="max_length")
_SCALAR_TYPES = frozendict(string=str, integer=int, number=float, boolean=bool, null=None)
_ROWS_PER_CHUNK = 192  # keeps the rows that are being transposed in the CPU's cache
_FIELD_SAMPLE_SIZE = 400  # a field that the sample misses is rare, so few records fall back to pydantic for it
_MAX_UNKNOWN_FIELDS = 16
_SIMPLE_KEY_PATTERN = re.compile(r"[\w.@-]{1,64}")
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def _build_msgspec_type(schema: dict[str, Any]) -> Any:
    """Return the msgspec type for a JSON Schema. An unsupported keyword raises `KeyError` at import."""
    keywords = {key: value for key, value in schema.items() if key not in ("title", "description", "default")}
    if "anyOf" in keywords:
        value_schema, null_schema = keywords["anyOf"]
        return _build_msgspec_type(value_schema) | _build_msgspec_type(null_schema)
    if "enum" in keywords:
        return Literal[tuple(keywords["enum"])]
    if (json_type := keywords.pop("type")) == "object":
        key_type = _build_msgspec_type({"type": "string"} | keywords["propertyNames"])
        value_type = _build_msgspec_type(keywords["additionalProperties"])
        return Annotated[dict[key_type, value_type], msgspec.Meta(max_length=keywords["maxProperties"])]  # type: ignore[valid-type]
    bounds = {_MSGSPEC_CONSTRAINTS[key]: value for key, value in keywords.items()}
    return Annotated[_SCALAR_TYPES[json_type], msgspec.Meta(**bounds)] if bounds else _SCALAR_TYPES[json_type]


def _build_field_spec(name: str, schema: dict[str, Any]) -> tuple[Any, ...]:
    """Return the `(name, type)` or `(name, type, default)` that `msgspec.defstruct` takes."""
    model_field = UsageEvent.model_fields[name]
    field_type = str if name in _CANONICAL_PATTERNS else _build_msgspec_type(schema)
    if model_field.is_required():
        return name, field_type
    if name in _CANONICAL_PATTERNS:
        return name, Annotated[str, msgspec.Meta(min_length=1)] | None, ""
    if model_field.default is None:
        return name, field_type, "" if frames.SCHEMA[name] == pl.String else NULL_NUMBER
    # msgspec would allocate a dict for each absent map.
    return name, field_type, () if model_field.default == {} else model_field.default


_EVENT_SCHEMA = UsageEvent.model_json_schema()
_FIELD_SPECS = {name: _build_field_spec(name, schema) for name, schema in _EVENT_SCHEMA["properties"].items()}
_ALWAYS_DECODED_FIELDS = frozenset({*_CANONICAL_PATTERNS, *_EVENT_SCHEMA["required"]})
_MAP_FIELDS = frozenset(name for name, dtype in frames.SCHEMA.items() if isinstance(dtype, pl.Map))
_SAMPLED_FIELDS = _FIELD_SPECS.keys() - _ALWAYS_DECODED_FIELDS
_DEFAULTS = {name: frames.build_column(name, [UsageEvent.model_fields[name].default]) for name in _SAMPLED_FIELDS}
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_PARSE_EXPRESSIONS = (
    pl.col("ts")
    .str.strip_suffix("Z")
    .str.strip_suffix("+00:00")
    .str.pad_end(20, ".")
    .str.pad_end(26, "0")  # polars has a fast parser for a fixed width
    .str.to_datetime("%Y-%m-%dT%H:%M:%S.%6f", time_unit="us", time_zone="UTC", strict=False, cache=False),
    pl.col("reported_cost_usd").cast(frames.MONEY, strict=False),
)
_IS_CANONICAL = pl.all_horizontal(pl.col(name).str.contains(pattern) for name, pattern in _CANONICAL_PATTERNS.items())
_IS_COST_VALID = (pl.col("reported_cost_usd") <= MAX_COST_USD).fill_null(True)
_IS_SENT = pl.col("status") != STATUS_REFUSED  # only `UsageEvent` checks that a refusal has no usage
_REPORTS_USAGE = pl.any_horizontal(
    pl.col(name).map.len() > 0 if name in _MAP_FIELDS else pl.col(name).is_not_null() for name in REPORTED_FIELDS
)
_USAGE_STATE = (
    pl.when(pl.col("usage_state") != "")
    .then("usage_state")
    .when(_REPORTS_USAGE)
    .then(pl.lit("complete"))
    .otherwise(pl.lit("missing"))
)


@dataclass
class DecodedBatch:
    events: pl.DataFrame
    record_indexes: pl.Series
    """The index in the input of each row of `events`."""
    notices: list[Notice] = field(default_factory=list)
    rejected: dict[int, InvalidRecord] = field(default_factory=dict)
    """Keyed by index in the input."""


def decode_records(
    values: Sequence[bytes | None],
    earliest: datetime = EARLIEST_TS,
    latest: datetime = LATEST_TS,
    *,
    reject_misnamed_fields: bool = False,
) -> DecodedBatch:
    """Decode `values`, and reject events unless `earliest <= ts < latest`. The order of events is not preserved."""
    rows = _decode_fast_path(values).with_columns(*_PARSE_EXPRESSIONS, is_canonical=_IS_CANONICAL)
    is_ts_valid = pl.col("ts").is_between(max(earliest, EARLIEST_TS), min(latest, LATEST_TS), closed="left")
    is_valid = pl.col("is_canonical") & is_ts_valid & _IS_COST_VALID & _IS_SENT
    is_accepted = rows.select(is_valid.fill_null(False)).to_series()
    batch = DecodedBatch(_add_defaults(rows if is_accepted.all() else rows.filter(is_accepted)), is_accepted.arg_true())

    slow_path_events = {}
    for index in (~is_accepted).arg_true():
        try:
            record = parse_record(values[index], reject_misnamed_fields=reject_misnamed_fields)
            if isinstance(record, UsageEvent):
                _validate_timestamp(record.ts, earliest, latest)
                slow_path_events[index] = record
            else:
                batch.notices.append(record)
        except InvalidRecord as error:
            # Store a copy. The traceback of `error` would keep the whole batch alive until a garbage collection.
            batch.rejected[index] = InvalidRecord(error.field, error.cause)
    if slow_path_events:
        batch.events = pl.concat([batch.events, frames.build_event_frame(slow_path_events.values())])
        batch.record_indexes.append(pl.Series(list(slow_path_events), dtype=batch.record_indexes.dtype))
    return batch


def _add_defaults(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the columns of `frames.SCHEMA`."""
    decoded, row_count = rows.to_dict(), rows.height
    events = pl.DataFrame(
        [decoded[name] if name in decoded else _DEFAULTS[name].new_from_index(0, row_count) for name in frames.SCHEMA]
    )
    return events.with_columns(usage_state=_USAGE_STATE) if (events["usage_state"] == "").any() else events


def _validate_timestamp(ts: datetime, earliest: datetime, latest: datetime) -> None:
    if ts >= latest:
        raise InvalidRecord("ts", "too far in the future; check the sender's clock")
    if ts < earliest:
        raise InvalidRecord("ts", "older than the ledger keeps raw events")


def _decode_fast_path(values: Sequence[bytes | None]) -> pl.DataFrame:
    """Most fields are absent from most batches, so decode only the fields that occur in a sample."""
    decoder = _build_decoder(_ALWAYS_DECODED_FIELDS | _sample_field_names(values))
    try:
        return _decode_columns(values, decoder)
    except SeparatorError:
        return _decode_columns([None if value and b"\\u0000" in value else value for value in values], decoder)


def _replace_unreadable_records(values: Sequence[bytes | None]) -> list[bytes]:
    return [value if value and len(value) <= MAX_RECORD_BYTES else b"" for value in values]


def _sample_field_names(values: Sequence[bytes | None]) -> set[str]:
    """Omit the unknown names that look like usage or cost, so that `parse_record` reads every record that has one."""
    keys: set[str] = set()
    sample = values if len(values) <= _FIELD_SAMPLE_SIZE else random.choices(values, k=_FIELD_SAMPLE_SIZE)
    for record in _replace_unreadable_records(sample):
        try:
            keys.update(_decode_keys(record))
        except _DECODE_ERRORS:
            continue
    unknown = sorted(keys - _FIELD_SPECS.keys() - {NOTICE_KEY})[:_MAX_UNKNOWN_FIELDS]
    ignored = {name for name in unknown if _SIMPLE_KEY_PATTERN.fullmatch(name) and not suggest_usage_field(name)}
    return keys & _FIELD_SPECS.keys() | ignored


@lru_cache(maxsize=64)
def _build_decoder(names: frozenset[str]) -> msgspec.json.Decoder[Any]:
    """Unknown fields are decoded too, as scalars: msgspec would otherwise skip bytes that pydantic rejects."""
    unknown = {f"unknown_{index}": name for index, name in enumerate(names - _FIELD_SPECS.keys())}
    fields = [spec for name, spec in _FIELD_SPECS.items() if name in names]
    fields += [(name, str | float | bool | None, None) for name in unknown]
    struct = msgspec.defstruct("FastPathEvent", fields, rename=unknown, forbid_unknown_fields=True, gc=False)
    return msgspec.json.Decoder(struct)


def _decode_columns(values: Sequence[bytes | None], decoder: msgspec.json.Decoder[Any]) -> pl.DataFrame:
    names = [name for name in decoder.type.__struct_fields__ if name in _FIELD_SPECS]
    buffers = [create_buffer(pl.String if name in _CANONICAL_PATTERNS else frames.SCHEMA[name]) for name in names]
    for start in range(0, len(values), _ROWS_PER_CHUNK):
        rows = _decode_rows(_replace_unreadable_records(values[start : start + _ROWS_PER_CHUNK]), decoder)
        for buffer, cells in zip(buffers, zip(*rows, strict=True), strict=False):  # unknown fields are last
            buffer.extend(cells)
    return pl.DataFrame([buffer.build_series(name) for name, buffer in zip(names, buffers, strict=True)])


def _decode_rows(records: list[bytes], decoder: msgspec.json.Decoder[Any]) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = []
    remaining_rows = map(msgspec.structs.astuple, map(decoder.decode, records))
    while len(rows) < len(records):
        try:
            rows += remaining_rows  # resumes after an invalid record
        except _DECODE_ERRORS:
            # A placeholder row preserves the indexes. It fails `_CANONICAL_PATTERNS`, so pydantic reads the record.
            rows.append(msgspec.structs.astuple(decoder.type("", "", "", "", "ok")))
    return rows
