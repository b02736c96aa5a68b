import gzip
import http.client
import json
import socket
import threading
from compression import zstd

import brotli
import pytest

from tests.producers.gateway.harness import (
    CHAT_BODY,
    CHAT_PATH,
    CHAT_REQUEST,
    DONE_CHUNK,
    FINISH_CHUNK,
    LAST_CHUNK,
    STREAM_REQUEST,
    TEXT_CHUNK,
    USAGE_CHUNK,
    encode_chat_chunk,
    encode_chunk,
    encode_head,
    encode_response,
    encode_stream,
)
from tests.support.processes import wait_until
from tokenbook.gateway import request_bodies

COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress, "br": brotli.compress}
PLAIN_STREAM_REQUEST = CHAT_REQUEST | {"stream": True}


def list_outcomes(events):
    return [(event.status, event.error_type, event.usage_state) for event in wait_until(lambda: events)]


def test_request_and_response_pass_unchanged_except_for_attribution_and_hop_headers(gateway, upstream, events):
    kept = [("Authorization", "Bearer dummy"), ("x-repeated", "1"), ("x-repeated", "2"), ("X-Text", "Ã¼")]
    removed = [("X-Tokenbook-Tenant", "acme"), ("Connection", "x-hop"), ("X-Hop", "1"), ("Proxy-Authorization", "x")]
    response_headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Length", str(len(CHAT_BODY)))]
    upstream.scripts = [encode_head(201, *map(": ".join, response_headers), "Keep-Alive: timeout=5") + CHAT_BODY]
    body = b'{ "model" : "gpt-4o",\n"messages": [] }'

    response = gateway.send_request(f"{CHAT_PATH}?a=%2F%7e+b&a=", body, kept + removed)
    gateway.send_request()

    request, next_request = upstream.requests
    assert (request.line, request.body) == ("POST /v1/chat/completions?a=%2F%7e+b&a= HTTP/1.1", body)
    assert request.headers == [("Host", upstream.url[7:]), *kept, ("Content-Length", str(len(body)))]
    assert (response.status, response.reason, response.body) == (201, "Reason", CHAT_BODY)
    assert response.getheaders() == response_headers
    assert [name for name, _ in next_request.headers] == ["Host", "Content-Length"]
    assert [(event.provider, event.tenant, event.billed_input_tokens) for event in events] == [
        ("openai", "acme", 12),
        ("openai", None, 12),
    ]
    assert "dummy" not in events[0].model_dump_json()


def test_headers_and_each_chunk_reach_the_client_before_the_upstream_sends_the_next(gateway, upstream, events):
    chunks = [TEXT_CHUNK[:9], TEXT_CHUNK[9:], FINISH_CHUNK, USAGE_CHUNK, DONE_CHUNK]
    barriers = [threading.Event() for _ in chunks]
    steps = [step for barrier, chunk in zip(barriers, chunks, strict=True) for step in (barrier, encode_chunk(chunk))]
    upstream.scripts = [[encode_stream(), *steps, LAST_CHUNK]]
    response = gateway.open_request(body=STREAM_REQUEST).getresponse()
    for barrier, chunk in zip(barriers, chunks, strict=True):
        barrier.set()
        assert response.read1() == chunk
    assert response.read() == b""
    assert list_outcomes(events) == [("ok", None, "complete")]
    assert events[0].ttft_ms is not None


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_response_is_metered_and_stays_compressed(encoding, gateway, upstream, events):
    body = COMPRESSORS[encoding](CHAT_BODY)
    upstream.scripts = [encode_response(body, 200, f"Content-Encoding: {encoding}")]
    response = gateway.send_request()
    assert (response.body, response.headers["content-encoding"]) == (body, encoding)
    assert events[0].billed_output_tokens == 5


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_compressed_request_is_read_and_stays_compressed(encoding, gateway, upstream, events):
    body = COMPRESSORS[encoding](json.dumps(CHAT_REQUEST | {"reasoning_effort": "low"}).encode())
    gateway.send_request(body=body, headers={"Content-Encoding": encoding})
    assert upstream.requests[0].body == body
    assert (events[0].requested_model, events[0].effort) == ("gpt-4o", "low")


def test_a_request_that_cannot_be_parsed_is_still_metered(gateway, events):
    gateway.send_request(body=b"\x01\x02", headers={"Content-Encoding": "br"})
    assert (events[0].model, events[0].billed_output_tokens) == ("gpt-4o", 5)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_include_usage_is_added_and_hidden(compress, gateway, upstream, events):
    stream = compress(TEXT_CHUNK + FINISH_CHUNK + USAGE_CHUNK + DONE_CHUNK)
    headers = [] if compress is bytes else ["Content-Encoding: gzip"]
    upstream.scripts = [encode_response(stream, 200, *headers, content_type="text/event-stream")]
    response = gateway.send_request(body=PLAIN_STREAM_REQUEST)
    assert json.loads(upstream.requests[0].body) == STREAM_REQUEST
    assert (response.body, response.headers["content-encoding"]) == (TEXT_CHUNK + FINISH_CHUNK + DONE_CHUNK, None)
    assert list_outcomes(events) == [("ok", None, "complete")]


def test_the_original_request_is_resent_only_if_include_usage_is_rejected(gateway, upstream, events):
    other_error = b'{"error": {"code": "context_length_exceeded"}}'
    rejection = encode_response(gzip.compress(b'{"error": "unknown stream_options"}'), 400, "Content-Encoding: gzip")
    stream = encode_stream(TEXT_CHUNK, FINISH_CHUNK, DONE_CHUNK) + LAST_CHUNK
    upstream.scripts = [encode_response(other_error, 400), rejection, stream]
    responses = [gateway.send_request(body=PLAIN_STREAM_REQUEST) for _ in range(2)]
    assert [response.body for response in responses] == [other_error, TEXT_CHUNK + FINISH_CHUNK + DONE_CHUNK]
    assert json.loads(upstream.requests[2].body) == PLAIN_STREAM_REQUEST
    assert list_outcomes(events) == [("error", "context_length_exceeded", "missing"), ("ok", None, "missing")]


@pytest.mark.parametrize("sent", [b"", encode_stream(TEXT_CHUNK)], ids=["before the response", "mid-stream"])
def test_a_disconnect_closes_the_upstream_and_is_cancelled(sent, gateway, upstream, events):
    upstream.scripts = [sent]
    connection = gateway.open_request(body=STREAM_REQUEST)
    wait_until(lambda: upstream.requests)
    if sent:
        assert connection.getresponse().read1() == TEXT_CHUNK
    connection.close()
    assert upstream.disconnected.wait(60)
    assert list_outcomes(events) == [("cancelled", None, "missing")]
    assert events[0].estimated_input_tokens > 0
    assert events[0].estimated_output_tokens == (1 if sent else None)


def test_a_client_that_leaves_at_the_finish_reason_is_billed_in_full(gateway, upstream, events):
    has_left = threading.Event()
    upstream.scripts = [[encode_stream(TEXT_CHUNK, FINISH_CHUNK), has_left, encode_chunk(USAGE_CHUNK + DONE_CHUNK)]]
    connection = gateway.open_request(body=STREAM_REQUEST)
    connection.getresponse().read(len(TEXT_CHUNK + FINISH_CHUNK))
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(1) == b""
    has_left.set()
    assert list_outcomes(events) == [("ok", None, "complete")]


def test_a_long_stream_is_counted_although_its_buffers_are_released(gateway, upstream, events):
    upstream.scripts = [encode_stream(*[TEXT_CHUNK] * 3000, FINISH_CHUNK, USAGE_CHUNK, DONE_CHUNK) + LAST_CHUNK]
    upstream.scripts.append(encode_stream(*[TEXT_CHUNK] * 3000) + LAST_CHUNK)
    for _ in range(2):
        assert gateway.send_request(body=STREAM_REQUEST).body.count(TEXT_CHUNK) == 3000
    assert [(event.billed_output_tokens, event.estimated_output_tokens) for event in events] == [
        (5, None),
        (None, 3000),
    ]


@pytest.mark.parametrize("last_step", [None, b"zz\r\n"], ids=["closed", "invalid chunk size"])
def test_a_broken_upstream_stream_is_broken_for_the_client(last_step, gateway, upstream, events):
    was_received = threading.Event()
    upstream.scripts = [[encode_stream(TEXT_CHUNK), was_received, last_step]]
    response = gateway.open_request(body=STREAM_REQUEST).getresponse()
    assert response.read1() == TEXT_CHUNK
    was_received.set()
    with pytest.raises(http.client.IncompleteRead):
        response.read()
    assert list_outcomes(events) == [("error", "ClientPayloadError", "missing")]


def test_a_slow_client_gets_the_bytes_that_arrived_before_the_upstream_broke(small_buffer_gateway, upstream, events):
    text, tail = encode_chat_chunk("x" * 100_000), FINISH_CHUNK + USAGE_CHUNK
    is_blocked = threading.Event()
    upstream.scripts = [[encode_stream(text), is_blocked, encode_chunk(tail) + b"zz\r\n"]]
    response = small_buffer_gateway.open_slow_request(STREAM_REQUEST).getresponse()
    is_blocked.set()
    assert upstream.disconnected.wait(60)
    with pytest.raises(http.client.IncompleteRead) as error:
        response.read()
    assert error.value.partial == text + tail
    assert [event.billed_output_tokens for event in events] == [5]


def test_a_stream_that_cannot_be_decompressed_is_an_error(gateway, upstream, events):
    upstream.scripts = [encode_stream(TEXT_CHUNK, headers=["Content-Encoding: gzip"]) + LAST_CHUNK]
    with pytest.raises(http.client.IncompleteRead):
        gateway.send_request(body=PLAIN_STREAM_REQUEST)
    assert list_outcomes(events) == [("error", "ClientPayloadError", "missing")]


def test_a_client_that_leaves_during_a_json_response_is_billed_in_full(gateway, upstream, events):
    has_left, response = threading.Event(), encode_response()
    upstream.scripts = [[response[:-50], has_left, response[-50:]]]
    connection = gateway.open_request()
    connection.getresponse().read(len(CHAT_BODY) - 50)
    connection.sock.shutdown(socket.SHUT_WR)
    assert connection.sock.recv(1) == b""
    has_left.set()
    assert list_outcomes(events) == [("ok", None, "complete")]


def test_a_repeated_header_passes_although_its_names_differ_in_case(gateway, upstream):
    gateway.send_request(headers=[("anthropic-beta", "a"), ("Anthropic-Beta", "b")])
    assert upstream.requests[0].headers[1:3] == [("anthropic-beta", "a"), ("anthropic-beta", "b")]


def test_a_stream_to_an_http_1_0_client_ends_with_the_connection(gateway, upstream):
    upstream.scripts = [encode_stream(TEXT_CHUNK) + LAST_CHUNK]
    with socket.create_connection(("127.0.0.1", gateway.port), 60) as client, client.makefile("rb") as reader:
        client.sendall(b"GET /openai/v1/models HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        assert reader.read().endswith(TEXT_CHUNK)


def test_an_unreachable_upstream_gives_502_and_a_costless_event(gateway, events, closed_port_address):
    gateway.add_upstream("google", f"http://{closed_port_address}")
    response = gateway.send_request("/google/v1beta/models/gemini-2.5-flash:generateContent?key=dummy", {})
    assert (response.status, json.loads(response.body)["error"]["status"]) == (502, "UNAVAILABLE")
    assert b"dummy" not in response.body
    assert list_outcomes(events) == [("error", "not_sent", "missing")]


def test_an_upstream_that_closes_without_a_response_may_have_billed(gateway, upstream, events):
    upstream.scripts = [[None]]
    assert gateway.send_request().status == 502
    assert len(upstream.requests) == 1
    assert list_outcomes(events) == [("error", "ServerDisconnectedError", "missing")]


def test_a_redirect_is_returned_and_not_followed(gateway, upstream):
    upstream.scripts = [encode_response(b"", 307, f"Location: {upstream.url}/elsewhere")]
    assert gateway.send_request().headers["location"] == f"{upstream.url}/elsewhere"
    assert len(upstream.requests) == 1


def test_free_endpoints_pass_without_events_and_an_unknown_one_is_flagged(gateway, upstream, events, monkeypatch):
    monkeypatch.setattr(request_bodies, "MAX_BODY_BYTES", 1000)
    upload = bytes(range(256)) * 20_000
    upstream.scripts = [encode_response(), encode_head(200, "Content-Length: 7"), encode_head(204)]
    gateway.send_request("/openai/v1/files", upload)
    assert gateway.send_request("/openai/v1/models", None, method="HEAD").headers["content-length"] == "7"
    assert gateway.send_request("/openai/v1/files/file-1", None, method="DELETE").status == 204
    assert (upstream.requests[0].body, events) == (upload, [])
    gateway.send_request("/openai/v1/widgets")
    assert (events[0].operation, events[0].usage_flag) == ("POST /widgets", "unknown_endpoint")


@pytest.mark.parametrize(
    "headers",
    [
        b"Transfer-Encoding: chunked\r\nExpect: 100-continue",
        b"Content-Length: 19\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA",
    ],
    ids=["curl's upload", "Java's HttpClient"],
)
def test_request_framings_of_other_clients(headers, gateway, upstream, events):
    body = b'{"model": "gpt-4o"}'
    with socket.create_connection(("127.0.0.1", gateway.port), 60) as client:
        client.sendall(b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n" % (CHAT_PATH.encode(), headers))
        if b"Expect" in headers:
            assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(encode_chunk(body) + LAST_CHUNK if b"chunked" in headers else body)
        assert client.recv(12) == b"HTTP/1.1 200"
    assert upstream.requests[0][1:] == ([("Host", upstream.url[7:]), ("Content-Length", "19")], body)
    assert events[0].requested_model == "gpt-4o"


def test_an_oversized_body_is_refused_before_it_is_read(gateway, upstream, events):
    declared = gateway.send_request(body=None, headers={"Content-Length": 1 << 30})
    compressed = gateway.send_request(body=zstd.compress(bytes(65 << 20)), headers={"Content-Encoding": "zstd"})
    assert (declared.status, compressed.status, upstream.requests, events) == (413, 413, [], [])
    assert b"256 MiB" in declared.body


def test_retries_share_a_call_id_only_with_their_own_call(gateway, upstream, events):
    def send(status, tenant, retry_count=None):
        upstream.scripts = [encode_response(status=status)]
        retry_header = {} if retry_count is None else {"X-Stainless-Retry-Count": retry_count}
        gateway.send_request(headers={"X-Tokenbook-Tenant": tenant} | retry_header)

    send(429, "a", 0), send(500, "b"), send(500, "a", 1), send(200, "c"), send(200, "a", 0)
    send(200, "b"), send(200, "a", 2), send(200, "b"), send(400, "d"), send(200, "d")
    call_ids = [event.call_id for event in events]
    assert [call_ids.index(call_id) for call_id in call_ids] == [0, 1, 0, 3, 4, 1, 0, 7, 8, 9]
    assert [event.attempt for event in events] == [1, 1, 2, 1, 1, 2, 3, 1, 1, 1]
