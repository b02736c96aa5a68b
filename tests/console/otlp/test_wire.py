import json
import math

import pytest

from tests.console.otlp.spans import TRACE_ID, build_export_request
from tokenbook_console.otlp.wire import JSON, read_spans
from tokenbook_ledger.errors import UserError


def read_span(**fields):
    (span,) = read_spans(json.dumps(build_export_request(**fields)).encode(), JSON)
    return span


def read_attribute(value_json):
    body = json.dumps(build_export_request({"name": "placeholder"})).encode()
    (span,) = read_spans(body.replace(b'{"stringValue": "placeholder"}', value_json), JSON)
    return span.attributes.get("name")


def test_ids_are_lower_cased_and_a_malformed_id_does_not_reject_the_request():
    span = read_span(traceId=TRACE_ID.upper(), spanId="not hex", parentSpanId=None)
    assert (span.trace_id, span.span_id, span.parent_id) == (TRACE_ID, "not hex", "")


def test_unused_fields_are_not_validated():
    span = read_span(kind={}, links=5, futureField=[None], start_time_unix_nano="x", status={"code": 2, "message": 7})
    assert span.failed


@pytest.mark.parametrize(
    ("value_json", "expected"),
    [
        (b"null", None),
        (b'{"intValue": "7"}', 7),
        (b'{"doubleValue": "inf"}', math.inf),
        (b'{"boolValue": "true"}', True),
        (b'{"boolValue": true, "intValue": 3}', 3),
        (b'{"kvlistValue": 5}', None),
        (b'{"arrayValue": {"values": [{"stringValue": "a"}, {"stringValue": "b"}]}}', "a"),
        pytest.param(b'{"arrayValue": {"values": [' * 200 + b'{"intValue": 1}' + b"]}}" * 200, 1, id="nested"),
    ],
)
def test_valid_attribute_values(value_json, expected):
    assert read_attribute(value_json) == expected


def test_an_integer_beyond_64_bits_keeps_its_digits():
    assert str(read_attribute(b'{"intValue": 18446744073709551616}')) == str(2**64)


@pytest.mark.parametrize(
    "value_json",
    [
        b"[]",
        b'{"intValue": 1.5}',
        b'{"doubleValue": NaN}',
        b'{"stringValue": "\xff"}',
        b'{"arrayValue": {"values": [{}, null]}}',
        pytest.param(b'{"unknown": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", id="too deep"),
    ],
)
def test_invalid_attribute_values_reject_the_request(value_json):
    with pytest.raises(UserError, match="not an OTLP trace export"):
        read_attribute(value_json)


@pytest.mark.parametrize(
    "fields", [{"name": None}, {"traceId": 1}, {"events": None}, {"status": []}, {"endTimeUnixNano": 2**63}], ids=str
)
def test_invalid_span_fields_reject_the_request(fields):
    with pytest.raises(UserError, match="not an OTLP trace export"):
        read_span(**fields)
