"""An exhausted budget or a limit stops a call on every SDK and transport, and the caller gets the refusal itself."""

import asyncio
import json

import aiohttp
import httpx
import httpx2
import pytest
import requests

import tokenbook
from tests.producers.tap import mock_responses, sdks
from tests.producers.tap.scripted_budget import list_refusals
from tests.producers.tap.server import MockResponse
from tokenbook import budgets

REQUEST = {"model": sdks.MODEL, "messages": sdks.MESSAGES}


@pytest.mark.parametrize("sdk", sdks.SDKS, ids=lambda sdk: sdk.name)
def test_a_refusal_is_raised_once_unwrapped_and_sends_nothing(sdk, server, events, budget):
    server.set_responses(sdk.responses.build_response())

    async def assert_refused(client, stream, error_type, expected_cause):
        events.clear()
        budget.checks.clear()
        with pytest.raises(error_type) as error_info:
            await anext(sdks.iter_stream(await sdks.await_if_awaitable(sdk.call(client, stream))))
        assert (len(budget.checks), error_info.value.__cause__, server.requests) == (1, None, [])
        assert list_refusals(events) == [expected_cause]
        assert (events[0].usage_state, events[0].attempt, bool(events[0].model)) == ("complete", 1, True)

    async def scenario(client):
        for stream in (False, True):
            with tokenbook.tags(tenant="acme"):
                await assert_refused(client, stream, tokenbook.BudgetExceeded, ("budget_spent", "each"))
                assert events[0].tenant == "acme"
            with tokenbook.limit(input_tokens=3):
                await assert_refused(client, stream, tokenbook.LimitExceeded, ("request_limit", "input_tokens"))
        events.clear()
        with tokenbook.tags(tenant="globex"), tokenbook.limit(input_tokens=100):
            await sdks.await_if_awaitable(sdk.call(client, False))

    sdks.run_scenario(sdk, server.url, scenario, retries=3)
    assert [(event.tenant, event.attempt, event.status) for event in events] == [("globex", 1, "ok")]
    assert budget.list_settlements() == [[], [], ["ok"]]


def test_direct_http_calls_and_gemini_interactions_are_refused(server, events, budget):
    url, google = f"{server.url}/v1/chat/completions", sdks.SDKS_BY_NAME["google-async"].connect(server.url, retries=3)

    async def post_with_aiohttp():
        async with aiohttp.ClientSession() as session:
            await session.post(url, json=REQUEST)

    calls = [
        *(
            lambda library=library: library.Client(verify=sdks.TLS_CONTEXT).post(url, json=REQUEST)
            for library in (httpx, httpx2)
        ),
        lambda: requests.post(url, json=REQUEST, timeout=30),
        lambda: asyncio.run(post_with_aiohttp()),
        lambda: google.interactions.create(model=sdks.MODEL, input="Hello"),
        lambda: asyncio.run(google.aio.interactions.create(model=sdks.MODEL, input="Hello")),
    ]
    for call in calls:
        with tokenbook.tags(tenant="acme"), pytest.raises(tokenbook.BudgetExceeded):
            call()
    assert (len(budget.checks), server.requests, len(list_refusals(events))) == (len(calls), [], len(calls))


def test_an_exhausted_budget_refuses_a_new_batch_but_not_free_requests_or_other_services(server, events, budget):
    server.set_responses(MockResponse([json.dumps({"id": "x", "object": "response"}).encode()]))
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url)
    with tokenbook.tags(tenant="acme"):
        client.responses.retrieve("resp_1")
        client.batches.retrieve("batch_1")
        client.files.content("file_1")
        requests.post(f"{server.url}/api/chat", json={"model": "sedan"}, timeout=30)
        with pytest.raises(tokenbook.BudgetExceeded):
            client.batches.create(completion_window="24h", endpoint="/v1/chat/completions", input_file_id="file_1")
    assert len(server.requests) == 4


def test_a_tenant_from_request_metadata_is_refused(server, events, budget):
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url)
    with pytest.raises(tokenbook.BudgetExceeded, match="'each' is spent"):
        client.chat.completions.create(**REQUEST, metadata={"tenant": "acme"})


def test_a_fault_in_a_check_stops_neither_the_call_nor_its_event(server, events, budget, get_log_messages, monkeypatch):
    def raise_key_error(*_):
        raise KeyError

    monkeypatch.setattr(budgets, "admit_call", raise_key_error)
    server.set_responses(mock_responses.MESSAGES.build_response())
    client = sdks.SDKS_BY_NAME["anthropic"].connect(server.url)
    with tokenbook.tags(tenant="acme"), tokenbook.limit(cost_usd=0, pricer=raise_key_error):
        sdks.call_messages(client, False)
        monkeypatch.setattr("tokenbook.estimates.preflight.split_prompt", raise_key_error)
        sdks.call_messages(client, False)
    assert [event.billed_output_tokens for event in events] == [7, 7]
    for subject in ("budgets", "a pricer", "an estimate"):
        assert any(f"failed in {subject}" in message for message in get_log_messages())
