import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from tests.producers.gateway.harness import CHAT_PATH, CHAT_REQUEST
from tokenbook import delivery

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_headers_become_labels(gateway, events):
    headers = {"x-tokenbook-tenant": "M%C3%BCller", "X-TOKENBOOK-FEATURE": "Möller".encode(), "X-Tokenbook-Step": ""}
    headers |= {"X-Tokenbook-User-Id": "100%", "X-Tokenbook-Prompt-Version": "v2", "X-Tokenbook-Tag-Cost-Center": "7"}
    headers |= {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "X-Claude-Code-Session-Id": "s1"}
    gateway.send_request(headers=headers)
    gateway.send_request(
        headers=headers | {"X-Tokenbook-Trace-Id": "own"}, body=CHAT_REQUEST | {"metadata": {"step": 2}}
    )
    first, second = events
    assert (first.tenant, first.feature, first.step, first.user_id) == ("Müller", "Möller", None, "100%")
    assert (first.prompt_version, first.tags) == ("v2", {"cost_center": "7", "session_id": "s1", "via": "gateway"})
    assert (first.trace_id, second.trace_id, second.step) == (TRACE_ID, "own", "2")


def test_agent_headers_become_tags_that_are_never_dropped(gateway, events):
    headers = {f"X-Tokenbook-Tag-K{index}": "v" for index in range(64)} | {"X-Claude-Code-Session-Id": "default"}
    headers |= {"X-Tokenbook-Agent": "reader", "X-Tokenbook-Tool": "search", "X-Tokenbook-Session-Id": "s1"}
    for call_path in ("", "triage/tool:search/reader", "triage%2Ftool%3Asearch%2Freader"):
        gateway.send_request(headers=headers | {"X-Tokenbook-Call-Path": call_path})
    labels = [[event.tags.get(name) for name in ("via", "agent", "tool", "session_id")] for event in events]
    assert labels == [["gateway", "reader", "search", "s1"]] * 3
    assert [event.tags.get("call_path") for event in events] == [None, *["triage/tool:search/reader"] * 2]


def test_claude_codes_user_is_its_account_or_device_unless_a_header_names_one(gateway, events):
    for account, headers in (("", {}), ("account", {}), ("account", {"X-Tokenbook-User-Id": "own"})):
        user_id = json.dumps({"device_id": "device", "account_uuid": account, "session_id": "s1"})
        gateway.send_request("/anthropic/v1/messages", CHAT_REQUEST | {"metadata": {"user_id": user_id}}, headers)
    assert [event.user_id for event in events] == ["device", "account", "own"]


def test_a_claude_subscription_is_not_api_spend(gateway, events, monkeypatch):
    marker_providers = []
    monkeypatch.setattr(delivery, "begin_call", lambda event, _: marker_providers.append(event["provider"]))
    for user_agent, betas in (
        ("claude-cli/2", "a,oauth-2025-04-20"),
        ("claude-cli/2", "a"),
        ("sdk", "oauth-2025-04-20"),
    ):
        gateway.send_request("/anthropic/v1/messages", headers={"User-Agent": user_agent, "anthropic-beta": betas})
    assert [event.provider for event in events] == ["anthropic-subscription", "anthropic", "anthropic"]
    assert marker_providers == [event.provider for event in events]  # a killed gateway reports the markers


def test_labels_do_not_outlast_their_request_on_one_connection(gateway, events):
    with httpx2.Client(base_url=gateway.url, trust_env=False) as client:
        for headers in ({"X-Tokenbook-Tenant": "acme"}, {}):
            client.post(CHAT_PATH, json=CHAT_REQUEST, headers=headers)
    assert [event.tenant for event in events] == ["acme", None]


def test_an_upstream_has_a_base_path_and_an_account(gateway, upstream, events):
    gateway.add_upstream("azure@East", f"{upstream.url}/openai/")
    gateway.send_request("/Azure%40east/deployments/chat/chat/completions", {"messages": []})
    assert upstream.requests[0].line == "POST /openai/deployments/chat/chat/completions HTTP/1.1"
    assert (events[0].provider, events[0].account, events[0].requested_model) == ("azure", "East", "chat")


@pytest.mark.parametrize(
    ("path", "headers", "status", "expected_text"),
    [
        ("/opneai/v1/chat/completions", {}, 404, "Did you mean openai?"),
        ("/v1/chat/completions", {}, 404, "as in /openai/v1"),
        ("{upstream}/openai/v1/chat/completions", {}, 404, "no upstream is named"),
        ("/openai/v1/files/../chat/completions", {}, 400, "`..` segment"),
        ("/openai/%2e%2E%2fv1/chat/completions", {}, 400, "`..` segment"),
        (CHAT_PATH, {"X-Tokenbook-Tennant": "a"}, 400, "Did you mean x-tokenbook-tenant?"),
        (CHAT_PATH, {"X-Tokenbook-Team": "a"}, 400, "send x-tokenbook-tag-team."),
        (CHAT_PATH, {"X-Tokenbook-Tenant": "Müller"}, 400, "Percent-encode it"),
        (CHAT_PATH, [("X-Tokenbook-Tenant", "a"), ("X-Tokenbook-Tenant", "b")], 400, "several values"),
        (CHAT_PATH, {"Origin": "https://localhost.example.com"}, 403, "web page"),
    ],
)
def test_an_invalid_request_is_explained_and_not_forwarded(path, headers, status, expected_text, gateway, upstream):
    response = gateway.send_request(path.format(upstream=upstream.url), headers=headers)
    assert (response.status, upstream.requests) == (status, [])
    assert expected_text in json.loads(response.body)["error"]["message"]


def test_a_path_cannot_change_the_upstream_host(gateway, upstream, closed_port_address):
    for rest in (f"//{closed_port_address}/x", f"/@{closed_port_address}/x", "", "?a=1"):
        assert gateway.send_request(f"/openai{rest}", None, method="GET").status == 200
    assert upstream.requests[0].line == f"GET //{closed_port_address}/x HTTP/1.1"
    assert upstream.requests[3].line == "GET /?a=1 HTTP/1.1"


def test_sdks_raise_their_own_error_for_a_spent_budget_and_do_not_retry(gateway, upstream, budget):
    headers = {"X-Tokenbook-Tenant": "acme"}
    options = {"api_key": "dummy", "default_headers": headers, "http_client": httpx2.Client(trust_env=False)}
    with pytest.raises(openai.APIStatusError, match=r"Budget 'each' is spent: \$10.5 of \$10") as openai_error:
        openai.OpenAI(base_url=f"{gateway.url}/openai/v1", **options).chat.completions.create(**CHAT_REQUEST)
    with pytest.raises(anthropic.APIStatusError) as anthropic_error:
        anthropic.Anthropic(base_url=f"{gateway.url}/anthropic", **options).messages.create(
            **CHAT_REQUEST, max_tokens=9
        )
    google_options = {"base_url": f"{gateway.url}/google", "headers": headers, "retry_options": {"attempts": 3}}
    with (
        genai.Client(api_key="dummy", http_options=google_options) as client,
        pytest.raises(genai.errors.ClientError) as google_error,
    ):
        client.models.generate_content(model="gemini-2.5-flash", contents="Hello")
    assert openai_error.value.code == "insufficient_quota"
    assert anthropic_error.value.body["error"]["type"] == "billing_error"
    assert google_error.value.status == "RESOURCE_EXHAUSTED"
    assert (len(budget.checks), upstream.requests) == (3, [])
    assert gateway.send_request(headers={"X-Tokenbook-Tenant": "other"}).status == 200
    assert gateway.send_request("/openai/v1/models", None, headers, method="GET").status == 200


@pytest.mark.parametrize(
    ("path", "expected_keys"),
    [
        ("/aws/model/amazon.nova-lite-v1:0/converse", {"message"}),
        ("/aws/openai/v1/chat/completions", {"error"}),
        ("/cohere/v2/chat", {"message"}),
        ("/deepseek/anthropic/v1/messages", {"type", "error"}),
        ("/mistral/v1/chat/completions", {"object", "message", "type", "param", "code"}),
    ],
)
def test_a_refusal_has_the_format_of_the_called_api(path, expected_keys, gateway, upstream, budget):
    gateway.add_upstream(path.split("/")[1], upstream.url)
    response = gateway.send_request(path, headers={"X-Tokenbook-Tenant": "acme"})
    assert (response.status, set(json.loads(response.body))) == (402, expected_keys)
