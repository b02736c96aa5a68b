import threading
from types import SimpleNamespace

import pytest

import tokenbook


@pytest.fixture(autouse=True)
def _ship_only_on_flush(events_api, monkeypatch):
    monkeypatch.setattr("tokenbook.delivery.shipper.SEND_INTERVAL_SECONDS", 8e9)  # only a flush sends
    monkeypatch.setattr("tokenbook.integrations.aws_lambda.FLUSH_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr("tokenbook.delivery.shipper.STALL_TIMEOUT_SECONDS", 600)
    tokenbook.init()
    assert tokenbook.flush(60)


@tokenbook.lambda_handler
def handle_event(event, context):
    tokenbook.record("pinecone")
    return event["answer"]


def test_events_are_delivered_before_the_handler_returns_or_raises(events_api):
    assert handle_event({"answer": 42}, None) == 42
    assert len(events_api.lines) == 1
    with pytest.raises(KeyError):
        handle_event({}, None)
    assert len(events_api.lines) == 2


def test_an_outage_does_not_block_the_handler_and_a_later_invocation_ships_its_events(events_api):
    events_api.status = 503
    assert handle_event({"answer": 42}, None) == 42
    events_api.status = 200
    # The first of these may still see the 503 of a retry that was in flight.
    for _ in range(2):
        handle_event({"answer": 42}, None)
    assert len(events_api.lines) == 3


def test_the_flush_ends_before_the_function_deadline(events_api):
    may_respond = threading.Event()
    events_api.status_override = lambda body: not may_respond.wait(200)
    assert handle_event({"answer": 42}, SimpleNamespace(get_remaining_time_in_millis=lambda: 300)) == 42
    assert events_api.lines == []
    may_respond.set()
