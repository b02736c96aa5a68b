"""On every transport, a call that has waited for its budget starts or is refused as if it had just been made."""

import asyncio
import gc
import json
import urllib.request

import aiohttp
import httpx
import pytest
import requests
from urllib3 import Retry

import tokenbook
from tests.producers.tap import mock_responses, sdks
from tests.producers.tap.server import MockResponse
from tokenbook import delivery
from tokenbook.tap import attempt, refusals

REQUEST = {"model": sdks.MODEL, "messages": sdks.MESSAGES}
ASYNC_SDKS = [sdk for sdk in sdks.SDKS if "async" in sdk.name]


@pytest.mark.parametrize("sdk", sdks.SDKS, ids=lambda sdk: sdk.name)
def test_a_call_starts_or_is_refused_after_its_waits(sdk, server, events, budget):
    server.set_responses(sdk.responses.build_response())
    budget.waits_per_call = 2

    async def scenario(client):
        with tokenbook.tags(tenant="acme"), pytest.raises(tokenbook.BudgetExceeded) as error_info:
            await sdks.await_if_awaitable(sdk.call(client, False))
        assert error_info.value.__context__ is None
        await sdks.await_if_awaitable(sdk.call(client, False))

    sdks.run_scenario(sdk, server.url, scenario, retries=3)
    assert [(event.status, event.attempt) for event in events] == [("refused", 1), ("ok", 1)]
    assert budget.waits == ["async" if sdk in ASYNC_SDKS else "sync"] * 4
    assert (budget.list_settlements(), len(server.requests)) == ([["ok"]], 1)


def test_the_wait_is_not_part_of_the_call(server, events, budget, monkeypatch):
    clock, times = attempt.perf_counter, iter(["2027-01-01T00:00:00.000Z", "2027-01-01T01:00:00.000Z"])
    monkeypatch.setattr(delivery, "format_current_time", lambda: next(times))
    budget.on_wait = lambda: monkeypatch.setattr(attempt, "perf_counter", lambda: clock() + 3600)
    budget.waits_per_call = 1
    server.set_responses(mock_responses.CHAT.build_response())
    headers = {"User-Agent": "openai"}
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", json.dumps(REQUEST).encode(), headers)
    urllib.request.urlopen(request, timeout=60).read()
    assert [(event.ts.hour, event.latency_ms < 3_600_000) for event in events] == [(1, True)]


@pytest.mark.parametrize("sdk", ASYNC_SDKS, ids=lambda sdk: sdk.name)
def test_a_cancelled_wait_leaves_no_event_and_no_reservation(sdk, server, events, budget):
    budget.waits_per_call, budget.blocks_waits = 1, True

    async def scenario(client):
        task = asyncio.ensure_future(sdk.call(client, False))
        budget.on_wait = lambda: asyncio.get_running_loop().call_soon(task.cancel)
        with pytest.raises(asyncio.CancelledError):
            await task

    sdks.run_scenario(sdk, server.url, scenario)
    assert (budget.is_wait_cancelled.is_set(), events, budget.reservations, server.requests) == (True, [], [], [])


def test_each_ending_settles_the_reservation_once(server, events, budget, monkeypatch):
    sdk = sdks.SDKS_BY_NAME["anthropic"]
    client = sdk.connect(server.url)
    server.set_responses(mock_responses.build_error_response(400))
    with pytest.raises(Exception, match="400"):
        sdk.call(client, False)
    server.set_responses(sdk.responses.build_stream())
    sdk.call(client, True).close()
    sdk.call(client, True)
    gc.collect()
    with pytest.raises(tokenbook.RunLimitExceeded), tokenbook.limit_run(max_calls=0):
        sdk.call(client, False)
    monkeypatch.setattr(attempt, "build_attempt_events", None)
    list(sdk.call(client, True))
    assert budget.list_settlements() == [["error"], ["cancelled"], ["cancelled"], [], []]


def test_a_retry_by_urllib3_waits_and_can_be_refused(server, events, budget):
    server.set_responses(mock_responses.build_error_response(500))
    budget.waits_per_call = 1
    budget.on_wait = lambda: server.requests and budget.spent_tenants.add("globex")
    with requests.Session() as session, tokenbook.tags(tenant="globex"), pytest.raises(tokenbook.BudgetExceeded):  # noqa: PT012
        retry = Retry(3, allowed_methods=None, status_forcelist=[500])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.post(f"{server.url}/v1/chat/completions", json=REQUEST)
    assert [event.status for event in events] == ["error", "refused"]
    assert budget.list_settlements() == [["error"]]


def test_a_request_has_missing_usage_if_another_request_of_its_transport_is_refused(server, events, budget):
    """The transport may have sent the original request through a library that is not metered."""

    class FallbackTransport(httpx.HTTPTransport):
        def handle_request(self, request):
            budget.spent_tenants.add("globex")
            return super().handle_request(httpx.Request("POST", request.url, json=REQUEST | {"seed": 1}))

    client = httpx.Client(transport=FallbackTransport(verify=sdks.TLS_CONTEXT))
    send_request = refusals.unwrap_refusals(client.post)  # as below an SDK's `request` method
    with tokenbook.tags(tenant="globex"), pytest.raises(tokenbook.BudgetExceeded):
        send_request(f"{server.url}/v1/chat/completions", json=REQUEST)
    assert [(event.status, event.error_type, event.usage_state) for event in events] == [
        ("refused", "budget_spent", "complete"),
        ("error", "BudgetExceeded", "missing"),
    ]
    assert budget.list_settlements() == [["error"]]


def test_a_retry_by_an_aiohttp_middleware_waits(server, events, budget):
    server.set_responses(mock_responses.build_error_response(500), mock_responses.CHAT.build_response())
    budget.waits_per_call = 1

    async def send_twice(request, handler):
        await (await handler(request)).read()
        return await handler(request)

    async def post_request():
        async with aiohttp.ClientSession(middlewares=[send_twice]) as session:
            await (await session.post(f"{server.url}/v1/chat/completions", json=REQUEST)).read()

    asyncio.run(post_request())
    assert [(event.status, event.attempt) for event in events] == [("error", 1), ("ok", 2)]
    assert (budget.waits, budget.list_settlements()) == (["async"] * 2, [["error"], ["ok"]])


def test_a_call_that_only_its_response_identifies_counts_without_a_reservation(server, events, budget):
    usage = {"model": sdks.MODEL, "done": True, "prompt_eval_count": 3, "eval_count": 2}
    server.set_responses(MockResponse([json.dumps(usage).encode()]))
    requests.post(f"{server.url}/api/chat", json={"model": sdks.MODEL}, timeout=60)
    assert (budget.reservations, [event["status"] for event in budget.unreserved_events]) == ([], ["ok"])
