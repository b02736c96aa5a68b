"""Requests and WebSocket turns that must wait for their budget at the gateway."""

import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.producers.dialects.websocket.frames import CREATE, encode_frame
from tests.producers.gateway.test_websocket_relay import server, url  # noqa: F401
from tests.producers.tap.scripted_budget import TIMEOUT_SECONDS
from tests.producers.tap.test_websocket_refusals import build_turns
from tokenbook import budgets


def test_a_request_is_forwarded_or_refused_after_its_waits(gateway, upstream, events, budget):
    budget.waits_per_call = 2
    statuses = [gateway.send_request(headers={"X-Tokenbook-Tenant": tenant}).status for tenant in ("acme", "globex")]
    assert (statuses, budget.waits, len(upstream.requests)) == ([402, 200], ["async"] * 4, 1)
    assert [(event.status, event.tenant) for event in events] == [("refused", "acme"), ("ok", "globex")]


def test_other_requests_are_served_during_a_wait_and_a_disconnect_ends_it(gateway, upstream, events, budget):
    is_waiting = threading.Event()
    budget.waits_per_call, budget.blocks_waits, budget.on_wait = 1, True, is_waiting.set
    connection = gateway.open_request()
    assert is_waiting.wait(TIMEOUT_SECONDS)
    budget.waits_per_call = 0
    assert gateway.send_request().status == 200
    connection.close()
    assert budget.is_wait_cancelled.wait(TIMEOUT_SECONDS)
    assert ([event.status for event in events], budget.list_settlements()) == (["ok"], [["ok"]])


def test_an_unconfirmed_budget_is_a_temporary_error(gateway, events, budget, monkeypatch):
    def refuse_call(*_):
        raise budgets.BudgetExceeded(budgets.BudgetStatus(allowed=False, known=False), "unconfirmed")

    monkeypatch.setattr(budgets, "admit_call", refuse_call)
    assert gateway.send_request().status == 503
    assert [(event.error_type, event.tags.get("refused_by")) for event in events] == [("budget_unconfirmed", None)]


def test_a_budget_that_is_spent_during_a_session_closes_it(server, url, events, budget):  # noqa: F811
    server.script, budget.waits_per_call = build_turns(3, CREATE), 1
    with connect(url, proxy=None, additional_headers={"X-Tokenbook-Tenant": "globex"}) as client:
        for _ in range(2):
            client.send(encode_frame(CREATE.frame))
            client.recv(TIMEOUT_SECONDS)
            client.recv(TIMEOUT_SECONDS)
        budget.spent_tenants.add("globex")
        client.send(encode_frame(CREATE.frame))
        with pytest.raises(ConnectionClosed, match=r"1008.*budget"):
            client.recv(TIMEOUT_SECONDS)
    assert [(event.status, event.tenant) for event in events] == [("ok", "globex")] * 2 + [("refused", "globex")]
    assert (budget.waits, len(budget.unreserved_events)) == (["async"] * 3, 2)
