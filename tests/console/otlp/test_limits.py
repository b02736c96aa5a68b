import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.console.otlp import oversized_requests
from tests.console.otlp.oversized_requests import CASES, build_shared_resource, encode_field
from tests.console.otlp.spans import CHAT_ATTRIBUTES, build_export_request, encode_request, merge_requests
from tokenbook_console.otlp import limits
from tokenbook_console.otlp.requests import convert_trace_request
from tokenbook_console.otlp.wire import JSON, PROTOBUF, read_spans
from tokenbook_ledger.errors import UserError

PROTOBUF_REQUEST = encode_request(merge_requests(build_export_request(), build_export_request()), PROTOBUF)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux applies RLIMIT_DATA to every allocation")
@pytest.mark.slow
def test_requests_that_decode_to_gigabytes_are_refused_quickly_under_a_memory_cap():
    command = [sys.executable, oversized_requests.__file__, str(12 * 2**20)]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    statuses = {name: result["status"] for name, result in results.items()}
    assert statuses == {name: 200 if name.startswith("metrics") else 413 for name in CASES}
    assert max(result["cpu_seconds"] for result in results.values()) < 10


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF])
def test_the_attributes_of_all_spans_share_one_limit(monkeypatch, media_type):
    monkeypatch.setattr(limits, "MAX_FIELDS", 250)
    request = build_export_request({f"name{index}": index for index in range(100)})
    assert len(list(read_spans(encode_request(merge_requests(request, request), media_type), media_type))) == 2
    with pytest.raises(limits.RequestTooLarge, match="more than 250 attributes"):
        list(read_spans(encode_request(merge_requests(request, request, request), media_type), media_type))


def test_the_resource_labels_that_each_event_repeats_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_EVENT_BYTES", 2**20)
    media_type, body = build_shared_resource(64, 40)
    assert len(body) < 2**16
    with pytest.raises(limits.RequestTooLarge, match="bytes of events"):
        convert_trace_request(body, media_type)


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF])
def test_a_large_batch_and_long_prompts_are_accepted(media_type):
    prompt = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Name three rivers."}]}] * 2000)
    large_span = encode_request(build_export_request(CHAT_ATTRIBUTES | {"gen_ai.input.messages": prompt}), media_type)
    small_span = encode_request(build_export_request(), media_type)
    groups = [large_span] * 100 + [small_span] * 1948
    if media_type == JSON:
        inner_groups = (group.removeprefix(b'{"resourceSpans": [').removesuffix(b"]}") for group in groups)
        body = b'{"resourceSpans": [%b]}' % b",".join(inner_groups)
    else:
        body = b"".join(groups)
    converted = convert_trace_request(body, media_type)
    assert (len(converted.records), converted.rejected_count) == (2048, 0)


@pytest.mark.parametrize("media_type", [JSON, PROTOBUF])
def test_long_names_and_strings_are_truncated(media_type):
    text = "x" * (limits.MAX_VALUE_CHARS + 1)
    request = build_export_request({text: text}, resource={"name": text})
    [span] = read_spans(encode_request(request, media_type), media_type)
    assert (span.attributes, span.resource) == ({text[:512]: text[:-1]}, {"name": text[:512]})


@pytest.mark.parametrize("string_length", [1, 100_000])
def test_deeply_nested_protobuf_values_are_rejected(string_length):
    value = encode_field(1, b"x" * string_length)
    for _ in range(2000):
        value = encode_field(5, encode_field(1, value))
    body = encode_field(1, encode_field(2, encode_field(2, encode_field(9, encode_field(2, value)))))
    with pytest.raises(UserError, match="not an OTLP trace export"):
        list(read_spans(body, PROTOBUF))


def test_the_resource_may_follow_its_spans_and_unknown_fields_are_skipped():
    [group] = ExportTraceServiceRequest.FromString(
        encode_request(build_export_request(resource={"service.name": "api"}), PROTOBUF)
    ).resource_spans
    unknown_fields = b"\x78\xff\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + encode_field(15, b"text")
    scope_spans, resource = group.scope_spans[0].SerializeToString(), group.resource.SerializeToString()
    body = unknown_fields + encode_field(1, encode_field(2, scope_spans) + unknown_fields + encode_field(1, resource))
    [span] = read_spans(body, PROTOBUF)
    assert (span.resource, span.attributes) == ({"service.name": "api"}, CHAT_ATTRIBUTES)


@given(st.integers(0, len(PROTOBUF_REQUEST) - 1), st.binary(max_size=3))
def test_a_damaged_protobuf_body_is_rejected_or_has_the_spans_that_the_reference_parser_finds(offset, replacement):
    body = PROTOBUF_REQUEST[:offset] + replacement + PROTOBUF_REQUEST[offset + 1 :]
    try:
        span_count = len(list(read_spans(body, PROTOBUF)))
    except UserError:
        return
    groups = ExportTraceServiceRequest.FromString(body).resource_spans
    assert span_count == sum(len(scope.spans) for group in groups for scope in group.scope_spans)
