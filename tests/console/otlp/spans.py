"""Builds OTLP export requests."""

import base64
import json
import secrets
from functools import cache

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.ledger import DEFAULT_TIMESTAMP, store_raw_records
from tokenbook_console.otlp import wire
from tokenbook_console.otlp.requests import convert_log_request, convert_trace_request
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.list_prices import ListPrices
from tokenbook_ledger.pricing.quote import build_quotes
from tokenbook_schemas.event import UsageEvent

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
CALL_ATTRIBUTES = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-4o"}
CHAT_ATTRIBUTES = CALL_ATTRIBUTES | {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}


def _encode_attributes(attributes):
    field_by_type = {str: "stringValue", int: "intValue", float: "doubleValue", bool: "boolValue"}
    return [
        {"key": key, "value": {field_by_type[type(value)]: str(value) if type(value) is int else value}}
        for key, value in attributes.items()
    ]


def build_export_request(
    attributes=CHAT_ATTRIBUTES,
    *,
    scope="instrumentation.openai",
    resource=None,
    start_time=DEFAULT_TIMESTAMP,
    duration_seconds=2,
    **fields,
):
    """Return an OTLP JSON request with one span. `fields` override the span's fields."""
    start = round(start_time.timestamp() * 1e6) * 1000
    span = {
        "traceId": TRACE_ID,
        "spanId": secrets.token_hex(8),
        "name": "chat",
        "startTimeUnixNano": str(start),
        "endTimeUnixNano": start + int(duration_seconds * 1e9),
        "attributes": _encode_attributes(attributes),
    }
    scope_spans = {"scope": {"name": scope}, "spans": [span | fields]}
    return {
        "resourceSpans": [{"resource": {"attributes": _encode_attributes(resource or {})}, "scopeSpans": [scope_spans]}]
    }


def merge_requests(*requests):
    (key,) = requests[0]
    return {key: [group for request in requests for group in request[key]]}


def build_log_request(attributes, *, scope="", resource=None, **fields):
    """Return an OTLP JSON request with one log record. `fields` are the record's other fields."""
    scope_logs = {"scope": {"name": scope}, "logRecords": [{"attributes": _encode_attributes(attributes), **fields}]}
    return {
        "resourceLogs": [{"resource": {"attributes": _encode_attributes(resource or {})}, "scopeLogs": [scope_logs]}]
    }


def encode_request(request, media_type):
    if media_type == wire.JSON:
        return json.dumps(request).encode()
    message = ExportLogsServiceRequest() if "resourceLogs" in request else ExportTraceServiceRequest()
    request = json.loads(json.dumps(request), object_hook=_convert_ids_to_base64)
    return ParseDict(request, message, ignore_unknown_fields=True).SerializeToString()


def _convert_ids_to_base64(fields):
    names = {"traceId", "spanId", "parentSpanId"} & set(fields)
    return fields | {name: base64.urlsafe_b64encode(bytes.fromhex(fields[name])).decode() for name in names}


def convert_request(request):
    """Return the events of a trace or log request, after checking that both encodings produce the same events."""
    convert = convert_log_request if "resourceLogs" in request else convert_trace_request
    json_records, protobuf_records = (
        convert(encode_request(request, media_type), media_type).records for media_type in (wire.JSON, wire.PROTOBUF)
    )
    assert json_records == protobuf_records
    return [UsageEvent.model_validate_json(record) for record in json_records]


def store_requests(db, converted_requests):
    """Store the records of `converted_requests` in one batch."""
    store_raw_records(db, [record for request in converted_requests for record in request.notices + request.records])


def build_span_event(*arguments, **options):
    """Return the event of one span, or None."""
    return next(iter(convert_request(build_export_request(*arguments, **options))), None)


def quote_events(events):
    """Return the total list price of `events`, or None if none has a price, and the set of their price flags."""
    quotes = build_quotes(build_event_frame(events), _load_card())
    costs = [quote.billed_cost_usd for quote in quotes if quote.billed_cost_usd is not None]
    flags = {flag for quote in quotes for flag in quote.price_basis.partition(":")[2].split(",") if flag}
    return sum(costs) if costs else None, flags


@cache
def _load_card():
    return Card(ListPrices.load_installed())
