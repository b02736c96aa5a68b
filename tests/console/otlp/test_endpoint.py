import gzip

import pytest
from google.protobuf.json_format import Parse
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.console.otlp.spans import CHAT_ATTRIBUTES, build_export_request, encode_request, merge_requests
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_COST, query_ledger_totals
from tokenbook_console import publisher
from tokenbook_console.local.ports import find_free_port
from tokenbook_console.otlp import limits
from tokenbook_console.otlp.wire import JSON, PROTOBUF


@pytest.fixture
def post(api):
    """A function that returns the status code and the response message, decoded in the request's encoding."""

    def post_traces(body, media_type, headers=None):
        content = body if isinstance(body, bytes) else encode_request(body, media_type)
        response = api.post("/v1/traces", content=content, headers={"Content-Type": media_type} | (headers or {}))
        assert response.headers["content-type"] == media_type
        message_type = ExportTraceServiceResponse if response.status_code == 200 else Status
        if media_type == JSON:
            return response.status_code, Parse(response.content, message_type())
        return response.status_code, message_type.FromString(response.content)

    return post_traces


def test_a_span_sent_again_in_any_encoding_counts_once(post, drain_topic, db):
    request = build_export_request(futureField={"a": 1})
    for media_type in (JSON, PROTOBUF):
        compressed = gzip.compress(encode_request(request, media_type))
        assert post(compressed, media_type, {"Content-Encoding": "gzip"}) == (200, ExportTraceServiceResponse())
        assert post({"resourceSpans": []}, media_type) == (200, ExportTraceServiceResponse())
    assert sum(b"from_span" in record for record in drain_topic()) == 2
    assert query_ledger_totals(db) == (1, DEFAULT_COST)


def test_invalid_spans_are_reported_and_become_dead_letters_and_the_rest_count(post, drain_topic, db):
    negative = build_export_request(CHAT_ATTRIBUTES | {"gen_ai.usage.output_tokens": -1}, spanId="ab" * 8)
    request = merge_requests(
        negative, build_export_request(), build_export_request(traceId=""), build_export_request(startTimeUnixNano="0")
    )
    for media_type in (JSON, PROTOBUF):
        status, response = post(request, media_type)
        assert (status, response.partial_success.rejected_spans) == (200, 3)
        assert response.partial_success.error_message.startswith("span abababababababab: billed_output_tokens")
    drain_topic()
    assert query_ledger_totals(db) == (1, DEFAULT_COST)
    assert db.query_value("SELECT count() FROM dead_letters") == 6


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF])
def test_every_error_response_is_a_status_message(post, services, monkeypatch, media_type):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_RECORDS", 1)
    reader = services.tokens.create_token("reader", "read", None, "test")
    cases = [
        (400, "not an OTLP", b"\xff{", {}),
        (401, "not valid", build_export_request(), build_auth_headers("wrong")),
        (403, "ingest scope", build_export_request(), build_auth_headers(reader)),
        (413, "larger than", gzip.compress(b" " * (2**20 + 1)), {"Content-Encoding": "gzip"}),
        (413, "more than 1 spans", merge_requests(build_export_request(), build_export_request()), {}),
    ]
    for expected_status, expected_text, body, headers in cases:
        status, response = post(body, media_type, headers)
        assert status == expected_status
        assert expected_text in response.message


def test_an_unsupported_content_type_is_rejected(api):
    response = api.post("/v1/traces", content=b"{}", headers={"Content-Type": "text/plain"})
    assert (response.status_code, PROTOBUF in response.json()["message"]) == (415, True)


def test_the_status_is_503_when_kafka_is_unavailable(post, services, monkeypatch):
    monkeypatch.setattr(publisher, "_TIMEOUT_S", 1)
    services.publisher.kafka = {"bootstrap.servers": f"127.0.0.1:{find_free_port()}"}
    status, response = post(build_export_request(), PROTOBUF)
    assert (status, "Kafka" in response.message) == (503, True)
