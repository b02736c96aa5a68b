import json
import socket
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.producers.dialects.websocket.frames import CREATE, REALTIME_TURN, build_created, encode_frame
from tests.producers.gateway.harness import encode_response
from tests.producers.gateway.test_http_relay import list_outcomes
from tests.producers.tap.websocket_server import Close, ScriptedServer, connect_sync, play_client


@pytest.fixture
def server(gateway):
    scripted_server = ScriptedServer()
    gateway.add_upstream("openai", f"http://{scripted_server.address}")
    yield scripted_server
    scripted_server.stop()


@pytest.fixture
def url(gateway):
    return f"ws://127.0.0.1:{gateway.port}/openai/v1/realtime?model=gpt-realtime"


def test_a_turn_is_metered(server, url, events):
    server.script = REALTIME_TURN
    play_client(connect_sync, url, server.script)
    assert list_outcomes(events) == [("ok", None, "complete")]
    assert (events[0].provider, events[0].billed_input_tokens) == ("openai", 1000)
    assert server.paths == ["/v1/realtime?model=gpt-realtime"]


def test_headers_subprotocol_messages_pings_and_the_close_frame_pass(gateway, url):
    seen, has_closed = {}, threading.Event()

    def echo_messages(websocket):
        seen.update(websocket.request.headers)
        try:
            while True:
                websocket.send(websocket.recv())
        except ConnectionClosed as closed:
            seen["close"] = closed.rcvd.code, closed.rcvd.reason
            has_closed.set()

    options = {"subprotocols": ["realtime"], "max_size": None}
    with serve(echo_messages, "127.0.0.1", 0, server_header="upstream", **options) as upstream_server:
        threading.Thread(target=upstream_server.serve_forever, daemon=True).start()
        gateway.add_upstream("openai", f"http://127.0.0.1:{upstream_server.socket.getsockname()[1]}")
        headers = {"Authorization": "Bearer dummy", "X-Tokenbook-Tenant": "acme"}
        with connect(url, proxy=None, additional_headers=headers, **options) as client:
            assert (client.subprotocol, client.response.headers["Server"]) == ("realtime", "upstream")
            for message in ("é", b"\xff", "x" * 5_000_000):
                client.send(message)
                assert client.recv(60) == message
            assert client.ping().wait(60)
            client.close(4001, "done")
        assert has_closed.wait(60)
    assert (seen["authorization"], seen["close"], client.close_code) == ("Bearer dummy", (4001, "done"), 4001)
    assert "x-tokenbook-tenant" not in seen


def test_a_key_in_an_unmatched_subprotocol_is_not_logged(server, url, caplog):
    with connect(url, proxy=None, subprotocols=["realtime", "openai-insecure-api-key.dummy"]) as client:
        assert client.subprotocol is None
    assert "dummy" not in caplog.text


@pytest.mark.parametrize(
    ("ending", "expected_code", "expected_outcome"),
    [(Close(1011), 1011, ("cancelled", "close_1011", "missing")), (Close(None), 1006, ("cancelled", None, "missing"))],
)
def test_the_upstreams_close_reaches_the_client(ending, expected_code, expected_outcome, server, url, events):
    server.script = (CREATE, build_created(), ending)
    with connect(url, proxy=None) as client:
        client.send(encode_frame(CREATE.frame))
        client.recv(60)
        with pytest.raises(ConnectionClosed):
            client.recv(60)
    assert client.close_code == expected_code
    assert list_outcomes(events) == [expected_outcome]


@pytest.mark.parametrize("is_abrupt", [False, True])
def test_a_client_that_leaves_mid_response_is_cancelled(is_abrupt, server, url, events):
    server.script = (CREATE, build_created())
    with connect(url, proxy=None, additional_headers={"X-Tokenbook-Tenant": "acme"}) as client:
        client.send(encode_frame(CREATE.frame))
        client.recv(60)
        if is_abrupt:
            client.socket.shutdown(socket.SHUT_RDWR)
    assert list_outcomes(events) == [("cancelled", None, "missing")]
    assert events[0].tenant == "acme"


@pytest.mark.parametrize("status", [401, 307])
def test_a_rejected_handshake_passes_unchanged(status, upstream, url, events, gateway):
    upstream.scripts = [encode_response(b'{"error": {}}', status, f"Location: {upstream.url}/elsewhere")]
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "A" * 22 + "=="}
    response = gateway.send_request("/openai/v1/realtime", None, headers, method="GET")
    assert (response.status, response.body, len(upstream.requests)) == (status, b'{"error": {}}', 1)
    assert [(event.status, event.error_type) for event in events] == [("error", f"http_{status}")]


def test_a_spent_budget_refuses_the_handshake(upstream, url, budget):
    with (
        pytest.raises(InvalidStatus) as error,
        connect(url, proxy=None, additional_headers={"X-Tokenbook-Tenant": "acme"}),
    ):
        pass
    assert json.loads(bytes(error.value.response.body))["error"]["code"] == "insufficient_quota"
    assert upstream.requests == []
