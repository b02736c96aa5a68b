import socket
import threading
from contextlib import ExitStack, closing

import pytest

from tests.producers.gateway.harness import CHAT_REQUEST, GatewayThread, ScriptedUpstream, encode_response
from tests.support.console import ADMIN_TOKEN, build_auth_headers
from tokenbook.gateway import access
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import serve_in_background


@pytest.fixture
def console(services):
    """An exit stack that stops the console, with its `url`."""
    listener = socket.create_server(("127.0.0.1", 0))
    with ExitStack() as stack:
        stack.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        stack.enter_context(serve_in_background(create_app(services), listener))
        yield stack


@pytest.fixture
def send(console, events, upstream, monkeypatch):
    monkeypatch.setattr(access, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(access, "_REFRESH_TIMEOUT_SECONDS", 60)
    with closing(GatewayThread(access.TokenChecker(console.url, None), requires_token=True)) as gateway:
        gateway.add_upstream("openai", upstream.url)
        yield lambda token, headers=None, **options: gateway.send_request(
            headers={"X-Tokenbook-Token": token} | (headers or {}), **options
        )


def test_only_ingest_tokens_pass_until_revoked_and_outlast_the_console(send, services, console, upstream):
    revoked, kept, unused, reader = (
        services.tokens.create_token(name, "read" if name == "reader" else "ingest", None, "test")
        for name in ("revoked", "kept", "unused", "reader")
    )
    tokens = ["", "wrong", "ü", reader, revoked, kept, ADMIN_TOKEN]
    assert [send(token).status for token in tokens] == [401, 401, 401, 403, 200, 200, 200]
    assert [[name for name, _ in request.headers] for request in upstream.requests] == [["Host", "Content-Length"]] * 3
    services.tokens.revoke_token("revoked", "test")
    assert send(revoked).status == 401
    console.close()
    assert [send(token).status for token in (kept, kept, unused, revoked)] == [200, 200, 503, 503]


def test_a_token_fixes_the_tenant(send, services, api, events, budget):
    token, spent_token = (services.tokens.create_token(name, "ingest", name, "test") for name in ("globex", "acme"))
    headers = {"X-Tokenbook-Tenant": "other", "X-Tokenbook-Tag-Tenant": "other"}
    body = CHAT_REQUEST | {"metadata": {"tenant": "other", "feature": "search"}}
    send(token, headers)
    send(token, body=body)
    assert [(event.tenant, event.feature) for event in events] == [("globex", None), ("globex", "search")]
    refusal = send(spent_token, headers, body=body)
    assert (refusal.status, b"$" in refusal.body) == (402, False)
    for method, path in (
        ("POST", "/v1/events"),
        ("POST", "/v1/traces"),
        ("GET", "/v1/budgets"),
        ("GET", "/v1/usage"),
    ):
        assert api.request(method, path, headers=build_auth_headers(token)).status_code == 403


def test_without_a_console_only_the_gateways_own_token_passes(events, upstream):
    with closing(GatewayThread(access.TokenChecker(None, "dummy"), requires_token=True)) as gateway:
        gateway.add_upstream("openai", upstream.url)
        statuses = [gateway.send_request(headers={"X-Tokenbook-Token": token}).status for token in ("dummy", "other")]
        assert statuses == [200, 401]
        assert gateway.send_request("/healthz", None, method="GET").status == 200


def test_an_accepted_token_passes_while_the_console_hangs(events, upstream, monkeypatch):
    monkeypatch.setattr(access, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(access, "_REFRESH_TIMEOUT_SECONDS", 0.01)
    with ScriptedUpstream() as console, closing(GatewayThread(access.TokenChecker(console.url, None))) as gateway:
        console.scripts = [
            encode_response(b'{"scope": "ingest", "tenant": "acme"}'),
            [may_close := threading.Event(), None],
        ]
        gateway.add_upstream("openai", upstream.url)
        assert [gateway.send_request(headers={"X-Tokenbook-Token": "dummy"}).status for _ in range(3)] == [200] * 3
        may_close.set()
    assert [event.tenant for event in events] == ["acme"] * 3
