from decimal import Decimal

import pytest

from tests.producers.dialects.replay import OPENAI, encode_sse, replay_response, replay_single_event, sum_token_counters
from tokenbook.tap import coverage
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing.card_file import load_card
from tokenbook_ledger.pricing.pricer import price_by_card

GATEWAY = "http://gateway.example:4000"
CHAT_URL = f"{GATEWAY}/v1/chat/completions"
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
CHAT = {"id": "chatcmpl-1", "model": "gpt-4o", "choices": [{"finish_reason": "stop"}], "usage": USAGE}
COUNTS = {"input_tokens": 100, "output_tokens": 10}
BODIES_BY_PATH = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"id": "resp_1", "status": "completed", "usage": COUNTS},
    "/v1/messages": {"id": "msg_1", "type": "message", "stop_reason": "end_turn", "usage": COUNTS},
    "/v1beta/models/gemini-2.5-flash:generateContent": {
        "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10}
    },
    "/model/nova/converse": {"stopReason": "end_turn", "usage": {"inputTokens": 100, "outputTokens": 10}},
}
HIT = {"cf-aig-cache-status": "HIT"}
COST = {"x-litellm-call-id": "1", "x-litellm-response-cost": "5.4e-05"}


def test_litellms_call_id_is_the_request_id_unless_it_forwards_the_providers():
    events = [replay_single_event(CHAT_URL, CHAT, headers=COST | extra) for extra in ({}, {"x-request-id": "req_1"})]
    assert [event.request_id for event in events] == ["1", "req_1"]


def assert_is_cache_hit(event):
    assert (event.price_context, event.usage_state, event.response_id) == ("gateway_cache=hit", "complete", None)
    assert sum_token_counters(event) == (0, 0, 0, 0, 0)
    assert (event.billed_units, event.reported_cost_usd, event.estimated_input_tokens) == ({}, None, None)


@pytest.mark.parametrize(
    "headers",
    [
        HIT,
        {"x-litellm-cache-key": "abc", **COST},
        {"X-Portkey-Cache-Status": "SEMANTIC HIT"},
        {"Helicone-Cache": "MISS, HIT"},
        {"X-OpenRouter-Cache-Status": "HIT"},
    ],
)
def test_a_cache_hit_has_no_usage_in_any_api(headers):
    for path, body in BODIES_BY_PATH.items():
        assert_is_cache_hit(replay_single_event(GATEWAY + path, body, headers=headers))


def test_a_cached_stream_is_a_cache_hit_even_if_cancelled():
    chunks = (encode_sse({"id": "chatcmpl-1", "choices": [{"delta": {"content": "Rhine"}}]}),)
    assert_is_cache_hit(replay_single_event(CHAT_URL, chunks, headers=HIT, cancel=True))


def test_a_cached_response_repeats_no_job_and_no_container():
    output = [{"type": "code_interpreter_call", "container_id": "cntr_1"}]
    body = {**BODIES_BY_PATH["/v1/responses"], "background": True, "output": output}
    assert_is_cache_hit(replay_single_event(f"{GATEWAY}/v1/responses", body, headers=HIT))


@pytest.mark.parametrize(
    ("url", "headers"),
    [
        (CHAT_URL, {"cf-aig-cache-status": "MISS", "x-portkey-cache-status": "SEMANTIC MISS"}),
        (CHAT_URL, {"x-litellm-cache-key": ""}),
        (CHAT_URL, {"cf-cache-status": "HIT", "x-cache": "HIT", "x-vercel-cache": "HIT"}),
        (CHAT_URL, {"llm_provider-x-litellm-cache-key": "abc", "llm_provider-x-litellm-response-cost": "1"}),
        (f"{OPENAI}/chat/completions", HIT | COST),
        ("https://api.deepinfra.com/v1/openai/chat/completions", {"x-litellm-cache-key": "abc"}),
        ("https://openrouter.ai/api/v1/chat/completions", HIT | COST),
    ],
)
def test_a_miss_or_another_servers_header_changes_nothing(url, headers):
    event = replay_single_event(url, CHAT, headers=headers)
    assert (event.billed_input_tokens, event.price_context, event.reported_cost_usd) == (100, None, None)


def test_an_error_is_not_a_cache_hit():
    event = replay_single_event(CHAT_URL, {"error": {}}, headers=HIT, status=504)
    assert (event.usage_state, event.price_context) == ("missing", None)


def test_litellms_cost_is_read_in_any_api():
    for path, body in BODIES_BY_PATH.items():
        event = replay_single_event(GATEWAY + path, body, headers=COST)
        assert (event.reported_cost_usd, event.price_context) == (Decimal("0.000054"), "cost_source=gateway")


@pytest.mark.parametrize("cost", ["0", "0.0", "", "None", "nan", "inf", "-1", "1e40"])
def test_a_zero_or_invalid_cost_is_ignored(cost):
    event = replay_single_event(CHAT_URL, CHAT, headers={"x-litellm-response-cost": cost})
    assert (event.reported_cost_usd, event.price_context) == (None, None)


def test_a_streams_cost_comes_only_from_litellms_usage_object():
    assert replay_single_event(CHAT_URL, encode_sse(CHAT, "[DONE]"), headers=COST).reported_cost_usd is None
    stream = encode_sse({**CHAT, "usage": {**USAGE, "cost": 0.25}}, "[DONE]")
    assert replay_single_event(CHAT_URL, stream, headers=COST).reported_cost_usd == Decimal("0.25")
    assert replay_single_event(CHAT_URL, stream).reported_cost_usd is None


def test_the_billers_cost_has_precedence_over_the_gateways():
    event = replay_single_event(CHAT_URL, {**CHAT, "usage": {**USAGE, "cost_in_usd_ticks": 10**9}}, headers=COST)
    assert (event.reported_cost_usd, event.price_context) == (Decimal("0.1"), None)


def test_a_gateways_cost_is_not_added_to_that_of_a_part():
    body = {**BODIES_BY_PATH["/v1/responses"], "tool_usage": {"image_gen": COUNTS}}
    events = replay_response(f"{GATEWAY}/v1/responses", body, headers=COST)
    assert [event.reported_cost_usd for event in events] == [None, None]


@pytest.mark.parametrize(
    ("origin", "context"), [("https://ai-gateway.vercel.sh", None), (GATEWAY, "cost_source=gateway")]
)
def test_vercels_cost_is_the_billers_only_at_vercels_host(origin, context):
    body = {"usage": {"prompt_tokens": 4}, "providerMetadata": {"gateway": {"cost": "0.00000008"}}}
    event = replay_single_event(f"{origin}/v1/embeddings", body)
    assert (event.reported_cost_usd, event.price_context) == (Decimal("0.00000008"), context)
    usage = {**USAGE, "cost": 0, "gateway_cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}
    event = replay_single_event(f"{origin}/v1/chat/completions", {**CHAT, "usage": usage})
    assert (event.reported_cost_usd, event.price_context, event.billed_units) == (Decimal("0.5"), context, {})


@pytest.mark.parametrize(
    ("upstream", "region"),
    [
        ("https://eu.api.openai.com/v1", "eu"),
        ("https://api.openai.com", None),
        ("https://bedrock-runtime.us-east-1.amazonaws.com", None),
        ("http://[", None),
    ],
)
def test_litellms_upstream_sets_the_region_of_its_own_provider(upstream, region, monkeypatch):
    monkeypatch.setattr(coverage, "get_gateway_provider", lambda host, port: "openai")
    assert replay_single_event(CHAT_URL, CHAT, headers={"x-litellm-model-api-base": upstream}).region == region


def test_the_contexts_of_the_request_the_body_and_the_headers_are_merged():
    details = {"cached_tokens": 50, "cache_type": "ephemeral"}
    request = {"model": "m", "background_options": {"completion_window": "2h"}}
    body = {**CHAT, "usage": {**USAGE, "prompt_tokens_details": details}}
    event = replay_single_event(CHAT_URL, body, request=request, headers=COST)
    assert event.price_context == "cache_type=ephemeral,completion_window=2h,cost_source=gateway"


def test_a_cache_hit_costs_nothing_even_under_a_fee_for_each_request(tmp_path):
    card_file = tmp_path / "rates.toml"
    card_file.write_text('[[rate]]\nprovider = "gateway.example:4000"\nmodel = "gpt-4o"\nrequests_kcount = 1000\n')
    events = [replay_single_event(CHAT_URL, CHAT, headers=headers) for headers in (HIT, None)]
    prices = price_by_card(build_event_frame(events), load_card(card_file))
    assert prices.billed.to_list() == [0, 1]


def test_a_gateways_cost_is_read_from_the_body_of_anthropics_api():
    message = BODIES_BY_PATH["/v1/messages"]
    body = {**message, "provider_metadata": {"gateway": {"cost": "0.25"}}}
    assert replay_single_event("https://ai-gateway.vercel.sh/v1/messages", body).reported_cost_usd == Decimal("0.25")
    delta = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"cost": 0.25}}
    stream = encode_sse({"type": "message_start", "message": message}, delta, {"type": "message_stop"})
    event = replay_single_event(f"{GATEWAY}/v1/messages", stream, headers=COST)
    assert (event.reported_cost_usd, event.billed_units) == (Decimal("0.25"), {})
