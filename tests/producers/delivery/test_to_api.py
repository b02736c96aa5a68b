import select
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenbook
from tests.producers.events import make_event
from tests.support.prerequisites import require_programs
from tests.support.processes import wait_until
from tokenbook import delivery


def test_requests_carry_the_token_and_are_not_metered(events_api):
    tokenbook.init(url=f"{events_api.url}/ledger/", token="dummy-token\n")
    tokenbook.record("pinecone")
    assert tokenbook.flush(60)
    assert tokenbook.flush(60)
    ((path, headers),) = events_api.requests
    assert (path, headers["Authorization"]) == ("/ledger/v1/events?invalid=dead_letter", "Bearer dummy-token")
    assert len(events_api.lines) == 1


@pytest.mark.parametrize("status", [202, 307, 400, 401, 404, 413, 422, 429, 503])
def test_no_event_is_lost_while_the_server_returns_an_error(events_api, caplog, status):
    tokenbook.init(token="dummy-token")
    events_api.status = status
    delivery.emit_event(make_event())
    assert not delivery.flush_events(60, retry_until_timeout=False)
    events_api.status = 200
    assert tokenbook.flush(60)
    assert [event.status for event in events_api.get_records()] == ["ok"]
    assert {path for path, _ in events_api.requests} == {"/v1/events?invalid=dead_letter"}
    assert f"HTTP {status}" in caplog.text
    assert "dummy-token" not in caplog.text


def test_a_proxy_with_a_small_body_limit_gets_smaller_batches(events_api):
    events_api.status_override = lambda body: len(body) > 3000 and 413
    for _ in range(200):
        delivery.emit_event(make_event())
    assert tokenbook.flush(60)
    assert len(events_api.lines) == 200


def test_a_second_init_leaves_earlier_events_with_their_destination(events_api, read_kafka_records, journal):
    events_api.status = 503
    tokenbook.init(url=events_api.url)
    tokenbook.record("first")
    tokenbook.init()
    tokenbook.record("second")
    assert tokenbook.flush(60)
    assert [b"second" in value for value in read_kafka_records()] == [True]
    events_api.status = 200
    tokenbook.init(url=events_api.url)
    wait_until(lambda: tokenbook.flush(60) and events_api.lines)
    assert [event.provider for event in events_api.get_records()] == ["first"]


def tunnel_once(listener, port):
    """Serve one CONNECT request by tunneling to `port` on loopback, and return the request."""
    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            request += client.recv(4096)
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        while (ready := select.select([client, server], [], [], 60)[0]) and (data := ready[0].recv(65536)):
            (server if ready[0] is client else client).sendall(data)
    return request


@pytest.fixture
def https_url(events_api, tmp_path):
    require_programs("openssl")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject_options = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{command} {subject_options}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    events_api.socket = context.wrap_socket(events_api.socket, server_side=True)
    return events_api.url.replace("http", "https")


def test_nothing_is_sent_to_a_server_with_an_untrusted_certificate(https_url, events_api, monkeypatch, caplog):
    monkeypatch.setenv("no_proxy", "*")
    tokenbook.init(url=https_url, token="dummy-token")
    delivery.emit_event(make_event())
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
    assert events_api.requests == []


def test_https_goes_through_a_proxy(https_url, events_api, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        request = pool.submit(tunnel_once, listener, events_api.server_port)
        monkeypatch.setenv("https_proxy", f"http://me:dummy@127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "elsewhere.test")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        tokenbook.init(url=https_url, token="dummy-token")
        delivery.emit_event(make_event())
        assert tokenbook.flush(20)
        delivery.stop_delivery()
    assert len(events_api.lines) == 1
    assert b"Proxy-Authorization: Basic bWU6ZHVtbXk=" in request.result()
    assert b"dummy-token" not in request.result()
