"""The prices of spans that the real emitters cannot be made to send in a test."""

import json
from decimal import Decimal

import pytest

from tests.console.otlp.spans import (
    CALL_ATTRIBUTES,
    CHAT_ATTRIBUTES,
    build_export_request,
    build_span_event,
    convert_request,
    quote_events,
)
from tests.support.ledger import DEFAULT_COST, make_usage_event, query_ledger_totals, store_usage_events

CLAUDE = CHAT_ATTRIBUTES | {"gen_ai.provider.name": "anthropic", "gen_ai.request.model": "claude-sonnet-4-5"}
ADVISOR = {"gen_ai.usage.details.advisor_input_tokens": 2000, "gen_ai.usage.details.advisor_output_tokens": 100}
BROADCAST = {"trace.metadata.openrouter.provider_name": "OpenAI", "gen_ai.usage.total_cost": 0.5}


def quote_span(attributes, **options):
    return quote_events(convert_request(build_export_request(attributes, **options)))


@pytest.mark.parametrize("scope", ["another", "pydantic-ai", "gen_ai"])
@pytest.mark.parametrize("name", ["gen_ai.usage.video_seconds", "gen_ai.usage.details.new_tokens", "llm.token_count.x"])
def test_an_unknown_usage_attribute_flags_the_price_unless_it_is_zero(scope, name):
    event = build_span_event(CHAT_ATTRIBUTES | {name: 3}, scope=scope)
    assert (event.billed_units, "unknown_field" in quote_events([event])[1]) == ({f"unknown.{name}": 3}, True)
    assert build_span_event(CHAT_ATTRIBUTES | {name: 0}, scope=scope).billed_units == {}


def test_many_unknown_attributes_give_a_valid_partial_event():
    event = build_span_event(CALL_ATTRIBUTES | {f"gen_ai.usage.n{index}": "1.5" for index in range(200)})
    assert (event.usage_state, sum(event.billed_units.values())) == ("partial", 300)


def test_an_unknown_operation_with_usage_is_partial():
    event = build_span_event(CHAT_ATTRIBUTES | {"gen_ai.operation.name": "generate_video"})
    assert (event.operation, event.usage_state, event.usage_flag) == ("generate_video", "partial", "unknown_endpoint")


def test_a_cache_write_of_claude_is_flagged_without_its_lifetime():
    attributes = CLAUDE | {"gen_ai.usage.cache_write.input_tokens": 600}
    assert build_span_event(attributes).price_context == "cache_lifetime=unknown"
    assert quote_span(attributes | {"anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 600})[1] == set()


def test_a_claude_response_without_output_may_be_a_free_refusal():
    attributes = CLAUDE | {"gen_ai.usage.output_tokens": 0}
    assert "context_fallback" in quote_span(attributes)[1]
    assert quote_span(attributes | {"anthropic.message.stop_details.category": "cyber"}) == (0, set())


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gen_ai.usage.cost": 0.0035}, (DEFAULT_COST, set())),
        ({"gen_ai.usage.cost": 0.5}, (DEFAULT_COST, {"context_fallback"})),
        ({"gen_ai.usage.cost": 0.5, "gen_ai.request.model": "unlisted"}, (Decimal("0.5"), {"unconfirmed_rate"})),
        ({"gen_ai.usage.cost": -1.0}, (DEFAULT_COST, set())),
        (BROADCAST, (Decimal("0.5"), set())),
    ],
)
def test_only_the_billers_cost_overrides_the_card(attributes, expected):
    assert quote_span(CHAT_ATTRIBUTES | attributes) == expected


def test_openrouter_bills_its_broadcast_spans():
    assert build_span_event(CHAT_ATTRIBUTES | BROADCAST).provider == "openrouter"
    assert build_span_event(CHAT_ATTRIBUTES | BROADCAST | {"span.type": "span"}) is None


@pytest.mark.parametrize(
    ("provider", "metadata", "expected_cost"),
    [
        ("gateway", {"gateway": {"cost": "0.25"}}, "0.25"),
        (
            "openrouter",
            {"openrouter": {"usage": {"cost": 0.25, "costDetails": {"upstreamInferenceCost": 0.25}}}},
            "0.25",
        ),
        ("openrouter", {"openrouter": {"usage": {"cost": 0.05, "costDetails": {"upstreamInferenceCost": 1}}}}, "1.05"),
    ],
)
def test_the_ai_sdks_metadata_has_a_gateways_own_cost(provider, metadata, expected_cost):
    attributes = {"gen_ai.provider.name": provider, "ai.response.providerMetadata": json.dumps(metadata)}
    assert quote_span(CHAT_ATTRIBUTES | attributes, scope="gen_ai") == (Decimal(expected_cost), set())


def test_the_ai_sdks_metadata_has_geminis_usage_and_searches():
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 40, "thoughtsTokenCount": 60}
    metadata = {"google": {"usageMetadata": usage, "groundingMetadata": {"webSearchQueries": ["a", "b"]}}}
    attributes = {"gen_ai.request.model": "gemini-3.5-flash", "ai.response.providerMetadata": json.dumps(metadata)}
    event = build_span_event(CHAT_ATTRIBUTES | attributes, scope="gen_ai")
    assert (event.model, event.billed_reasoning_tokens) == ("gemini-3.5-flash", 60)
    assert event.billed_units == {"web_searches": 2}


def test_declared_dimensions_make_an_ai_sdk_price_exact():
    resource = {"tokenbook.service_tier": "default", "tokenbook.no_hosted_tools": "False"}
    assert quote_span(CHAT_ATTRIBUTES, scope="gen_ai", resource=resource) == (DEFAULT_COST, {"context_fallback"})
    resource["tokenbook.no_hosted_tools"] = True
    assert quote_span(CHAT_ATTRIBUTES, scope="gen_ai", resource=resource) == (DEFAULT_COST, set())


def test_an_ai_sdk_span_keeps_its_conventional_tier():
    attributes = CHAT_ATTRIBUTES | {"openai.response.service_tier": "priority"}
    assert build_span_event(attributes, scope="gen_ai").service_tier == "priority"


def test_a_model_invocation_is_not_an_aggregate_operation():
    assert build_span_event(CHAT_ATTRIBUTES | {"gen_ai.operation.name": "invoke_model"}).usage_state == "partial"


@pytest.mark.parametrize("scope", ["pydantic-ai", ""])
def test_pydantic_ais_details_suffice_without_the_conventional_attributes(scope):
    details = {"cache_read_tokens": 300, "cache_write_tokens": 600, "ephemeral_1h_input_tokens": 600}
    attributes = {f"gen_ai.usage.details.{name}": count for name, count in (details | {"thinking_tokens": 9}).items()}
    attributes |= CLAUDE | ADVISOR | {"gen_ai.provider.name": "aws.bedrock"}
    event, part = convert_request(build_export_request(attributes, scope=scope))
    counts = (event.billed_input_tokens, event.billed_cache_read_tokens, event.billed_cache_write_tokens)
    assert (*counts, event.billed_output_tokens, event.billed_reasoning_tokens) == (1000, 300, 600, 100, 9)
    assert (event.billed_units, part.billed_input_tokens) == ({"cache_write_1h_tokens": 600}, 2000)


@pytest.mark.parametrize("call_type", [{"llm.request.type": "completion"}, {"gen_ai.operation.name": "acompletion"}])
def test_a_litellm_span_needs_neither_its_scope_nor_a_call_id(call_type):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
    attributes = CHAT_ATTRIBUTES | call_type | {"metadata.usage_object": str(usage)}
    assert quote_span(attributes, scope="", name="litellm_request") == (Decimal("0.0025"), set())


def test_a_litellm_span_without_a_call_type_has_its_cache_hit_and_cost():
    assert quote_span(CHAT_ATTRIBUTES | {"litellm.cache_hit": True})[0] == 0
    assert quote_span(CHAT_ATTRIBUTES | {"litellm.cost.total": 0.007}) == (DEFAULT_COST, {"context_fallback"})


def test_an_advisor_of_an_unknown_model_is_unpriced():
    _, part = convert_request(build_export_request(CLAUDE | ADVISOR, scope="pydantic-ai"))
    assert (part.part, part.billed_input_tokens, quote_events([part])[0]) == (1, 2000, None)


def test_the_taps_events_supersede_a_span_and_its_part(db):
    tools = {
        "model_request_parameters": json.dumps({"native_tools": [{"kind": "advisor", "model": "claude-opus-4-6"}]})
    }
    response_id = "msg_0123456789abcdef"
    request = build_export_request(CLAUDE | ADVISOR | tools | {"gen_ai.response.id": response_id}, scope="pydantic-ai")
    store_usage_events(db, convert_request(request))
    assert query_ledger_totals(db) == (1, Decimal("0.017"))
    call = {"provider": "anthropic", "response_id": response_id, "call_id": "call-1"}
    part = make_usage_event(**call, model="claude-opus-4-6", part=1, billed_input_tokens=2000)
    store_usage_events(db, [make_usage_event(**call, model="claude-sonnet-4-5"), part])
    assert query_ledger_totals(db) == (1, Decimal("0.017"))


@pytest.mark.parametrize(
    ("call_type", "expected_flag"),
    [
        *((name, None) for name in ("acompletion", "atext_completion", "arerank", "agenerate_content")),
        *((name, "unknown_endpoint") for name in ("aimage_generation", "aspeech", "acreate_batch", "a_new_api")),
    ],
)
def test_a_litellm_call_of_any_billed_type_is_an_event(call_type, expected_flag):
    event = build_span_event(CALL_ATTRIBUTES | {"llm.request.type": call_type}, scope="litellm")
    assert (event.usage_state, event.usage_flag) == ("missing", expected_flag)


@pytest.mark.parametrize("call_type", ["aget_responses", "amoderation", "afile_content", "aretrieve_batch"])
def test_a_free_litellm_call_is_ignored(call_type):
    assert build_span_event(CHAT_ATTRIBUTES | {"litellm.call_type": call_type}, scope="litellm") is None


@pytest.mark.parametrize(
    "usage_object", ["Usage(prompt_tokens=1000)", "{" * 99, "{'prompt_tokens': 1" + " " * 20_000 + "}"]
)
def test_litellms_totals_are_flagged_if_its_usage_object_is_unreadable(usage_object):
    attributes = CHAT_ATTRIBUTES | {"llm.request.type": "acompletion", "metadata.usage_object": usage_object}
    assert quote_span(attributes, scope="litellm") == (DEFAULT_COST, {"context_fallback"})


def test_a_claude_subscription_behind_litellm_is_not_api_spend():
    attributes = {"litellm.call_type": "anthropic_messages", "litellm.used_client_oauth_token": True}
    assert quote_span(CLAUDE | attributes | {"litellm.cost.total": 0.0045}, scope="litellm") == (
        None,
        {"unknown_provider"},
    )


def test_a_span_of_the_application_that_litellm_annotated_is_partial():
    usage_object = str({"prompt_tokens": 1000, "completion_tokens": 100})
    attributes = {"llm.request.type": "completion", "litellm.call_id": "1", "metadata.usage_object": usage_object}
    assert build_span_event(CHAT_ATTRIBUTES | attributes, scope="app").usage_state == "partial"
    assert build_span_event(CHAT_ATTRIBUTES | attributes, scope="litellm").usage_state == "complete"
