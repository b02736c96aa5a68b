"""The first request to a URL takes the general code. A later one is deferred, and must give the same event."""

import asyncio
import json
from collections import Counter
from contextlib import suppress

import httpx2
import pytest

import tokenbook
from tests.producers.tap import mock_responses
from tests.producers.tap.server import MockResponse
from tokenbook import budgets, delivery, estimates, tap
from tokenbook.tap import admission, httpx_deferral, nesting

PATH = "/v1/chat/completions"
REQUEST = {"messages": [{"role": "user", "content": "PROMPT"}], "model": "gpt-4o", "metadata": {"step": "draft"}}
RESPONSE = mock_responses.CHAT.json_body
VARYING_FIELDS = {"event_id", "call_id", "ts", "latency_ms"}


def build_response(headers=None, **members):
    return MockResponse([json.dumps(RESPONSE | members, indent=2).encode()], headers=headers or {})


@pytest.fixture
def url(server, monkeypatch):
    monkeypatch.setattr(budgets, "enforcing", False)
    monkeypatch.setattr(estimates, "in_use", False)
    tap.configure_gateways({server.url: "openai"})
    server.set_responses(build_response())
    return server.url + PATH


@pytest.fixture
def excerpts(monkeypatch):
    """The excerpt of each response that was left to the shipper."""
    emitted = []

    def emit_deferred_event(*arguments):
        emitted.append(arguments[-2])
        delivery.emit_deferred_event(*arguments)

    monkeypatch.setattr(httpx_deferral, "emit_deferred_event", emit_deferred_event)
    return emitted


def send_request(url):
    with suppress(httpx2.TransportError):
        httpx2.post(url, json=REQUEST, headers={"authorization": "Bearer KEY"}, trust_env=False, verify=False)


def send_async_request(url):
    async def send():
        async with httpx2.AsyncClient(trust_env=False, verify=False) as client:
            with suppress(httpx2.TransportError):
                await client.post(url, json=REQUEST)

    asyncio.run(send())


@pytest.mark.parametrize("send", [send_request, send_async_request])
@pytest.mark.parametrize(
    ("response", "is_deferred"),
    [
        (build_response({"x-request-id": "a\té"}, service_tier="flex"), True),
        (build_response(usage=mock_responses.CHAT_USAGE | {"new_tokens": 3}), True),
        (build_response(usage=None), False),
        (build_response(choices=[{"finish_reason": "error"}]), False),
        (build_response({"helicone-cache": "HIT"}), False),
        (mock_responses.build_error_response(400), False),
        (MockResponse([], status=None), False),
    ],
    ids=["ok", "unknown field", "no usage", "error choice", "cache hit", "rejected", "disconnected"],
)
def test_a_deferred_call_has_the_event_of_any_other(send, response, is_deferred, url, server, events, excerpts):
    server.set_responses(response)
    with tokenbook.tags(tenant='a "b"', team="c"):
        for _ in range(2):
            with nesting.latest_attempt.set(None):  # otherwise the second request is a retry of a failure
                send(url)
    first, second = (event.model_dump(exclude=VARYING_FIELDS) for event in events)
    assert (second, len(excerpts)) == (first, is_deferred)
    assert events[1].latency_ms > 0


def test_each_deferred_call_has_its_own_labels(url, events, excerpts):
    labels = [{"team": "a"}, {"team": "a"}, {"team": "b"}, {}, {"team": "b"}]
    for tags in labels:
        with tokenbook.tags(**tags):
            send_request(url)
    assert ([event.tags for event in events], len(excerpts)) == (labels, 4)
    assert len({event.event_id for event in events}) == 5


def test_the_retry_of_a_deferred_call_has_its_call_id(url, server, events):
    server.set_responses(build_response(), mock_responses.build_error_response(500), build_response())
    for _ in range(3):
        send_request(url)
    assert [(event.call_id, event.attempt) for event in events[1:]] == [(events[1].call_id, 1), (events[1].call_id, 2)]


def test_a_new_gateway_mapping_applies_to_a_known_url(url, server, events):
    send_request(url)
    tap.configure_gateways({server.url: "deepseek"})
    send_request(url)
    assert [event.provider for event in events] == ["openai", "deepseek"]


def test_limits_and_budgets_apply_to_a_known_url(url, events, request):
    send_request(url)
    with pytest.raises(tokenbook.RunLimitExceeded), tokenbook.limit_run(max_calls=1):
        list(map(send_request, [url, url]))
    estimates.in_use = False
    request.getfixturevalue("budget")
    with tokenbook.tags(tenant="acme"), pytest.raises(tokenbook.BudgetExceeded):
        send_request(url)
    assert [event.status for event in events] == ["ok", "ok", "refused", "refused"]


def test_a_call_that_is_reported_at_exit_has_no_second_event(url, server, events):
    send_request(url)
    server.set_responses(lambda _: admission._abandon_unfinished_attempts() or build_response())
    send_request(url)
    assert [event.error_type for event in events] == [None, "process_died"]


def test_deferred_calls_survive_sigkill_and_leave_no_text_in_the_journal(url, processes, events_api, journal):
    events_api.status = 503
    code = f"""
        import httpx2
        tokenbook.init(hosts={{{url!r}: "openai"}})
        for hooks in ([], [], [lambda _: kill_self()]):
            client = httpx2.Client(event_hooks={{"request": hooks}}, trust_env=False, verify=False)
            client.post({url!r}, json={REQUEST!r}, headers={{"authorization": "Bearer KEY"}})
    """
    processes.run_script(code, status=-9)
    journal_bytes = b"".join(path.read_bytes() for path in journal.glob("*/*.log"))
    assert journal_bytes.count(b"\t=") == 1
    assert not [text for text in (b"PROMPT", b"Danube", b"KEY") if text in journal_bytes]
    events_api.status = 200
    tokenbook.init()
    assert tokenbook.flush(60)
    outcomes = [(event.step, event.billed_input_tokens, event.error_type) for event in events_api.get_records()]
    assert Counter(outcomes) == {("draft", 11, None): 2, ("draft", None, "process_died"): 1}
