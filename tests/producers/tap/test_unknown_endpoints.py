import asyncio

import aiohttp
import httpx2
import openai
import pytest
import requests

import tokenbook
from tests.ledger.pricing.cards import build_card
from tests.producers.dialects.replay import OPENAI, replay_response, replay_single_event
from tests.producers.tap.server import MockResponse
from tokenbook import tap
from tokenbook.tap import unknown_endpoints
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import Timeline

URL = f"{OPENAI}/holograms"


@pytest.fixture(autouse=True)
def _reset_state(monkeypatch):
    for name, value in {"_declarations": (), "_operations": set(), "_logged_operations": set()}.items():
        monkeypatch.setattr(unknown_endpoints, name, value)


@pytest.fixture
def gateway_url(server):
    server.set_responses(MockResponse([b'{"id":"ftjob-1"}']))
    tap.configure_gateways({server.url: "openai"})
    return f"{server.url}/v1"


def test_an_sdk_call_is_flagged_with_its_model_tags_and_retries(server, gateway_url, events):
    server.set_responses(MockResponse([b"{}"], status=429), MockResponse([b'{"id":"ftjob-1"}']))
    with openai.OpenAI(base_url=gateway_url, api_key="dummy") as client, tokenbook.tags(tenant="acme"):
        assert client.fine_tuning.jobs.create(model="gpt-4o", training_file="file-1").id == "ftjob-1"
        client.fine_tuning.jobs.retrieve("ftjob-1")
        client.fine_tuning.jobs.cancel("ftjob-1")
    assert [(event.attempt, event.http_status) for event in events] == [(1, 429), (2, 200)]
    assert {(event.provider, event.operation, event.model, event.tenant, event.usage_flag) for event in events} == {
        ("openai", "POST /fine_tuning/jobs", "gpt-4o", "acme", "unknown_endpoint")
    }


def test_each_transport_and_a_websocket_handshake_produce_one_event(gateway_url, events):
    async def send_with_aiohttp():
        async with aiohttp.ClientSession() as session:
            await (await session.post(f"{gateway_url}/holograms", json={})).read()
            with pytest.raises(aiohttp.WSServerHandshakeError):
                await session.ws_connect(f"{gateway_url}/holograms")

    asyncio.run(send_with_aiohttp())
    requests.post(f"{gateway_url}/holograms", data=b"\x89PNG", timeout=60)
    assert [event.operation for event in events] == ["POST /holograms", "GET /holograms", "POST /holograms"]
    assert {event.usage_flag for event in events} == {"unknown_endpoint"}


def test_a_client_wrapped_for_every_host_flags_only_what_looks_like_a_model_call(events):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json={"usage": {"total_tokens": 3}}))
    client = tokenbook.wrap(httpx2.Client(transport=transport), provider="openai")
    client.post("https://shop.example.test/v1/orders", json={"item": 1})
    assert events == []
    client.post("https://llm.example.test/v1/holograms", json={"model": "gpt-4o"})
    client.post("https://llm.example.test/v1/holograms", headers={"user-agent": "OpenAI/Python"})
    assert len(events) == 2


def test_a_call_without_a_readable_model_is_recorded_on_a_shared_host():
    event = replay_single_event("https://acme.azure-api.net/openai/v1/responses", {}, request={}, status=500)
    assert (event.operation, event.http_status) == ("responses", 500)


@pytest.mark.usefixtures("budget")
def test_a_spent_budget_refuses_only_a_request_that_names_a_model_and_does_not_stop_work():
    with tokenbook.tags(tenant="acme"):
        with pytest.raises(tokenbook.BudgetExceeded):
            replay_response(URL, {}, request={"model": "m"})
        assert replay_response(URL, {}, request={"name": "a"})
        assert replay_response(URL, {}, request={"model": "m"}, method="DELETE")
        for action in ("/cancel", ":cancel", "/batchDelete", "/stop/now"):
            assert replay_response(f"{URL}/h_1{action}", {}, request={"model": "m"})


def test_the_ledger_charges_nothing_for_a_rejected_request_and_has_no_usage_for_an_accepted_one():
    frame = build_event_frame([replay_single_event(URL, {}, status=status) for status in (404, 200)])
    prices = price_events(frame, Timeline.from_card(build_card()))
    assert [basis.partition(":")[0] for basis in prices["price_basis"]] == ["no_charge", "no_usage"]


def test_the_log_names_each_accepted_endpoint_once_with_an_entry_that_declares_it_free(get_log_messages):
    assert replay_single_event(f"{OPENAI}/typos", {}, status=404).error_type == "http_404"
    for index in range(3):
        replay_response(f"{URL}/h_{index}:render?key=secret", {})
    (message,) = get_log_messages()
    entry = message.split('"')[1]
    assert entry == "openai POST /holograms/*:render"
    tap.configure_free_endpoints([entry])
    assert replay_response(f"{URL}/h_4:render", {}) == []


def test_the_number_of_operation_names_is_bounded(monkeypatch):
    monkeypatch.setattr(unknown_endpoints, "_MAX_OPERATIONS", 2)
    operations = [replay_single_event(f"{OPENAI}/{name}", {}).operation for name in "abca"]
    assert operations == ["POST /a", "POST /b", "other", "POST /a"]


@pytest.mark.parametrize(
    ("entry", "is_free"),
    [
        *(
            (entry, True)
            for entry in ("/holograms/*/list", "post /v1/holograms/**", "OpenAI /**", "/holograms/*/list/")
        ),
        *((entry, False) for entry in ("/holograms", "/holograms/*", "GET /holograms/**", "azure POST /**")),
    ],
)
def test_a_declaration_matches_by_provider_method_and_whole_path(entry, is_free, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_FREE_ENDPOINTS", f"GET /quota, {entry},")
    tap.configure_free_endpoints()
    assert (replay_response(f"{URL}/h_1/list", {}) == []) == is_free
    assert replay_response(f"{OPENAI}/chat/completions", {})


@pytest.mark.parametrize(
    "entries",
    [
        *("/a", {"/a": True}, 3, [3], [""], ["holograms"], ["PSOT /a"], ["openai post put /a"], ["/a/{id}"]),
        *(["https://api.openai.com/v1/a"], ["/a?key=secret"]),
    ],
)
def test_init_rejects_an_invalid_declaration_without_quoting_it(entries):
    with pytest.raises(ValueError, match="free_endpoints must be") as error_info:
        tokenbook.init(free_endpoints=entries)
    assert "secret" not in str(error_info.value)
