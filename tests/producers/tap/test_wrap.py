import httpx2
import pytest

import tokenbook
from tests.producers.dialects.replay import replay_single_event, sum_token_counters
from tests.producers.tap import mock_responses
from tests.producers.tap.sdks import SDKS, SDKS_BY_NAME, await_if_awaitable, call_chat_completions, run_scenario
from tokenbook import tap
from tokenbook.tap import coverage


@pytest.mark.parametrize("sdk", SDKS, ids=lambda sdk: sdk.name)
@pytest.mark.parametrize("meter_all", [False, True], ids=["wrap only", "with init"])
def test_wrapping_twice_returns_the_same_client_and_produces_one_event(sdk, server, events, meter_all, monkeypatch):
    monkeypatch.setattr(coverage, "all_clients_metered", meter_all)
    server.set_responses(sdk.responses.build_response())

    async def scenario(client):
        assert tokenbook.wrap(tokenbook.wrap(client, provider="OpenAI"), account="prod") is client
        await await_if_awaitable(sdk.call(client, False))

    run_scenario(sdk, server.url, scenario)
    (event,) = events
    assert (event.provider, event.account) == ("openai", "prod")
    assert sum_token_counters(event) == mock_responses.BILLED_COUNTERS


def test_wrap_alone_leaves_other_clients_unmetered(server, events, monkeypatch):
    monkeypatch.setattr(coverage, "all_clients_metered", False)
    server.set_responses(mock_responses.CHAT.build_response())
    tokenbook.wrap(httpx2.Client())
    call_chat_completions(SDKS_BY_NAME["openai-chat"].connect(server.url), False)
    assert (len(server.requests), events) == (1, [])


def test_clients_that_share_a_connection_pool_keep_their_own_accounts(server, events):
    server.set_responses(mock_responses.CHAT.build_response())
    first = tokenbook.wrap(SDKS_BY_NAME["openai-chat"].connect(server.url), account="first")
    second = tokenbook.wrap(first.with_options(api_key="other-dummy-key"), account="second")
    for client in (first, second, tokenbook.wrap(first.with_options(timeout=20))):
        call_chat_completions(client, False)
    assert [event.account for event in events] == ["first", "second", "first"]


@pytest.mark.parametrize("value", [None, "client", httpx2.Client, object()])
def test_wrapping_an_unsupported_object_raises_type_error(value):
    with pytest.raises(TypeError, match=r"cannot meter \w+: wrap\(\) takes"):
        tokenbook.wrap(value)


def test_gateways_are_matched_by_host_and_port(server):
    tap.configure_gateways(
        {"LLM.internal": "openai", "llm.internal:8443": "azure", "https://other.internal:443/v1": "groq"}
    )
    base_urls = (
        "https://llm.internal",
        "http://llm.internal:81",
        "https://llm.internal:8443",
        "https://other.internal",
    )
    providers = [
        replay_single_event(f"{base_url}/chat/completions", mock_responses.CHAT.json_body).provider
        for base_url in base_urls
    ]
    assert providers == ["openai", "openai", "azure", "groq"]
    with pytest.raises(ValueError, match="hosts maps"):
        tap.configure_gateways({"": "openai"})
