import json
import socket
import urllib.request
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse, IncompleteRead
from io import BufferedReader, BytesIO, TextIOWrapper
from types import SimpleNamespace

import pytest
import urllib3

import tokenbook
from tests.producers.dialects.replay import SSE, encode_sse
from tests.producers.tap.scripted_budget import list_refusals
from tests.producers.tap.server import MockResponse, reserve_closed_port_url
from tokenbook import settings, tap
from tokenbook.delivery.to_api import ApiSink

PATH = "/v1/chat/completions"
REQUEST = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}).encode()
BODY = json.dumps({"model": "gpt-4o", "usage": {"prompt_tokens": 7, "completion_tokens": 2}}, indent=1).encode()
READERS = {
    "read": lambda response: response.read(),
    "blocks": lambda response: b"".join(iter(lambda: response.read(7), b"")),
    "read1": lambda response: b"".join(iter(response.read1, b"")),
    "lines": lambda response: b"".join(response),
    "readinto": lambda response: BufferedReader(response, 16).read(len(BODY) + 1),
    "text": lambda response: TextIOWrapper(response).read().encode(),
}


def summarise_events(events):
    return [(event.status, event.error_type, event.billed_input_tokens) for event in events]


def send_to_mock_socket(raw_response, tunnel_host=None, request=REQUEST):
    connection = HTTPConnection("proxy.example.test" if tunnel_host else "api.openai.com")
    if tunnel_host:
        connection.set_tunnel(tunnel_host, 443)
    file = BufferedReader(BytesIO(raw_response))
    connection.sock = SimpleNamespace(sendall=len, makefile=lambda *_: file, close=lambda: None)
    connection.request("POST", PATH, request)
    return connection.getresponse()


@pytest.fixture
def opener():
    return urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "framing",
    [
        b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY),
        b"connection: close\r\n\r\n%b" % BODY,
        b"transfer-encoding: chunked\r\n\r\n9;a=b\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (BODY[:9], len(BODY) - 9, BODY[9:]),
    ],
    ids=["length", "close", "chunked"],
)
def test_every_way_of_reading_yields_the_body_and_its_usage(framing, reader, events):
    response = send_to_mock_socket(b"HTTP/1.1 200 OK\r\n" + framing)
    assert type(response) is HTTPResponse
    assert READERS[reader](response) == BODY
    assert summarise_events(events) == [("ok", None, 7)]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("has_length", [False, True])
def test_an_unchunked_stream_is_filtered(has_length, reader, events):
    expected = encode_sse({"choices": [{"delta": {"content": "a"}}]}) + b"data: [DONE]"
    body = expected.replace(b"data: [DONE]", encode_sse(json.loads(BODY)) + b"data: [DONE]")
    framing = b"content-length: %d" % len(body) if has_length else b"connection: close"
    raw_response = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n%b\r\n\r\n%b" % (framing, body)
    response = send_to_mock_socket(raw_response, request=b'{"model": "m", "stream": true}')
    assert (READERS[reader](response), response.headers["content-length"]) == (expected, None)
    assert summarise_events(events) == [("ok", None, 7)]


def test_a_truncated_or_unread_body_is_not_ok(events):
    with pytest.raises(IncompleteRead):
        send_to_mock_socket(b"HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\n{").read()
    send_to_mock_socket(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}", tunnel_host="api.openai.com").close()
    assert summarise_events(events) == [("error", "IncompleteRead", None), ("cancelled", None, None)]
    assert {event.provider for event in events} == {"openai"}


def test_urllib_and_urllib3_produce_one_event_for_each_attempt(server, events, opener):
    stream = encode_sse({"choices": [{"delta": {"content": "a"}}]}, json.loads(BODY), "[DONE]")
    server.set_responses(
        MockResponse([BODY]),
        MockResponse([b"{}"], status=503),
        MockResponse([BODY], compress=True),
        MockResponse([stream[:40], stream[40:]], SSE),
    )
    assert opener.open(server.url + PATH, REQUEST).read() == BODY
    with urllib3.PoolManager(retries=urllib3.Retry(status_forcelist=[503], allowed_methods=None)) as pool:
        assert pool.request("POST", server.url + PATH, body=REQUEST).data == BODY
        assert b"".join(pool.request("POST", server.url + PATH, body=REQUEST, preload_content=False).stream()) == stream
    assert summarise_events(events) == [("ok", None, 7), ("error", "http_503", None), *[("ok", None, 7)] * 2]
    assert events[1].call_id == events[2].call_id


def test_a_request_through_a_proxy_has_the_provider_of_its_url(server, events):
    server.set_responses(MockResponse([BODY]))
    with closing(HTTPConnection("127.0.0.1", server.server_port)) as connection:
        connection.request("POST", "http://api.openai.com/v1/holograms", body=REQUEST)
        connection.getresponse().read()
    assert [(event.provider, event.usage_flag) for event in events] == [("openai", "unknown_endpoint")]


def test_a_refused_connection_is_not_sent(events, opener):
    with socket.socket() as port_socket, pytest.raises(urllib.error.URLError):
        opener.open(reserve_closed_port_url(port_socket) + PATH, REQUEST)
    assert summarise_events(events) == [("error", "not_sent", None)]


@pytest.mark.usefixtures("budget")
def test_a_spent_budget_refuses_the_call(server, events, opener):
    with tokenbook.tags(tenant="acme"):
        with pytest.raises(tokenbook.BudgetExceeded):
            opener.open(server.url + PATH, REQUEST)
        with pytest.raises(tokenbook.BudgetExceeded):
            urllib3.request("POST", server.url + PATH, body=REQUEST)
    assert (server.requests, list_refusals(events)) == ([], [("budget_spent", "each")] * 2)


def test_delivery_to_a_gateway_address_is_not_metered(server, events):
    server.set_responses(MockResponse([b"{}"]))
    tap.configure_gateways({server.url: "openai"})
    with closing(ApiSink(settings.resolve_settings(url=server.url))) as sink:
        sink.send([(None, b"{}")], lambda _: None)
    assert (len(server.requests), events) == (1, [])
