"""Each kind of entry in the installed supplement, beside calls that it must not change."""

import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.ledger.pricing.cards import assert_prices, build_card, compute_prices, load_plain_list
from tests.support.ledger import make_usage_event
from tokenbook_ledger.pricing.card import to_epoch_us
from tokenbook_ledger.pricing.meter import compute_call_cost
from tokenbook_ledger.pricing.quote import quote_call
from tokenbook_ledger.pricing.tariff import TariffKey

# Unless a case says otherwise, a call has 1,000 input and 100 output tokens.
DECEMBER = datetime(2026, 12, 15, 12, tzinfo=UTC)
NO_TOKENS = {"billed_input_tokens": None, "billed_output_tokens": None}
GPT = {"model": "gpt-5.4-mini"}
CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-4-6"}
VERTEX_CLAUDE = CLAUDE | {"provider": "google"}
GEMINI_2 = {"provider": "google", "model": "gemini-2.5-flash"}
GEMINI_3 = {"provider": "google", "model": "gemini-3-flash-preview"}
FLASH_LITE = {"provider": "google", "model": "gemini-3.1-flash-lite"}
LLAMA = {"provider": "aws", "model": "meta.llama3-70b-instruct-v1:0"}
ROUTER = {"provider": "azure", "requested_model": "model-router"}
REFUSAL = CLAUDE | {"billed_output_tokens": 0}
SEARCH_INPUT = {"billed_units": {"input_tool_tokens": 800}, "price_context": "tool_input=search"}
FINE_TUNE = {"model": "ft:gpt-4o-mini-2024-07-18:demo::a1", "billed_cache_read_tokens": 800}
QWEN = {"provider": "dashscope-intl.aliyuncs.com", "model": "qwen3.7-max", "billed_cache_read_tokens": 800}
VOICE_UNITS = {"audio_seconds": 30, "input_audio_tokens": 500, "output_audio_tokens": 90}
RERANK_ARN = "arn:aws:bedrock:us-west-2::foundation-model/amazon.rerank-v1:0"


def build_unit_call(provider, model, **units):
    return NO_TOKENS | {"provider": provider, "model": model, "billed_units": units}


def build_deepseek_call(model, timestamp):
    return {"provider": "deepseek", "model": f"deepseek-{model}", "ts": datetime.fromisoformat(f"{timestamp}Z")}


CASES_BY_KIND = {
    "mantle_ids": [
        ({"provider": "aws", "model": "openai.gpt-oss-120b"}, "0.00021", "list"),
        ({"provider": "aws", "model": "openai.gpt-oss-120b-1:0"}, "0.00021", "list"),
    ],
    "request_fees": [
        ({"model": "gpt-4o-mini-search-preview-2025-03-11"}, "0.02521", "list"),
        ({"model": "gpt-4o-mini-search-preview", "part": 1}, "0.00021", "list"),
        ({"model": "gpt-4o-mini"}, "0.00021", "list"),
        ({"model": "gpt-4o-search-preview"}, "0.0285", "list"),
        ({"model": "gpt-5-search-api-2025-10-14"}, "0.01225", "list"),
        ({"model": "gpt-5-search-api", "usage_state": "missing", "http_status": 429}, None, "no_charge"),
        ({"provider": "azure", "model": "gpt-5-search-api"}, "0.00225", "list:unconfirmed_rate"),
        ({"provider": "perplexity", "model": "sonar"}, "0.0061", "list"),
        ({"provider": "perplexity", "model": "sonar", "price_context": "search_context_size=medium"}, "0.0091", "list"),
        ({"provider": "perplexity", "model": "sonar", "price_context": "search_context_size=high"}, "0.0131", "list"),
    ],
    "tool_fees": [
        (GEMINI_2, "0.00055", "list"),
        (GEMINI_2 | {"billed_units": {"maps_searches": 1}}, "0.02555", "list"),
        (GEMINI_3 | {"billed_units": {"maps_searches": 2, "web_searches": 1}}, "0.0428", "list"),
        (GEMINI_3 | {"billed_units": {"retrieval_calls": 1}}, "0.0033", "list:unconfirmed_rate"),
        (GEMINI_3 | {"billed_units": {"teleport_calls": 1}}, "0.0008", "list:unpriced_unit"),
        (GEMINI_3, "0.0008", "list"),
        (build_unit_call("x-ai", "grok-4.3", web_searches=2, code_executions=1), "0.015", "list"),
        (build_unit_call("x-ai", "grok-4.3", social_searches=1), None, "unpriced:unpriced_unit"),
        (CLAUDE | {"billed_units": {"agent_active_seconds": 1800}}, "0.0445", "list"),
    ],
    "router": [
        (ROUTER, "0.00364", "list"),
        (ROUTER | {"billed_cache_read_tokens": 800}, "0.00264", "list"),
        (ROUTER | {"requested_model": "prod"}, "0.0035", "list"),
        (ROUTER | {"provider": "openai"}, "0.0035", "list"),
    ],
    "spend_without_a_model": [
        (build_unit_call("openai", "", container_4g_sessions=2), "0.24", "list:unconfirmed_rate"),
        (build_unit_call("azure", "", container_1g_sessions=1), "0.033", "list:unconfirmed_rate"),
        (build_unit_call("azure", "", container_4g_sessions=1), None, "unpriced:unknown_model"),
        (build_unit_call("aws", "", guardrail_topic_policy_units=2) | {"region": "us-east-1"}, "0.0003", "list"),
        (
            build_unit_call("aws", "", guardrail_topic_policy_units=2, guardrail_new_units=1),
            "0.0003",
            "list:unpriced_unit",
        ),
        (build_unit_call("openai", "", requests=3), None, "unpriced:unknown_model"),
        ({"model": ""}, None, "unpriced:unknown_model"),
        (CLAUDE | {"model": ""}, None, "unpriced:unknown_model"),
    ],
    "added_models": [
        (build_unit_call("aws", RERANK_ARN, rerank_searches=1), "0.001", "list"),
        (build_unit_call("cohere", "rerank-v3.5", rerank_searches=3), "0.006", "list"),
        (build_unit_call("cohere", "parse-v5.0", input_document_pages=10), "0.015", "list"),
        (build_unit_call("cohere", "parse-v9", input_document_pages=10), None, "unpriced:unknown_model"),
        (
            build_unit_call("openai", "gpt-live-1.2", audio_seconds=60, video_seconds=60, paused_seconds=30),
            "0.08",
            "list",
        ),
        (build_unit_call("openai", "gpt-live-1", audio_seconds=60, video_seconds=60), "0.05", "list:unpriced_unit"),
    ],
    "anthropic_regions": [
        (CLAUDE | {"region": "us"}, "0.00495", "list"),
        (CLAUDE | {"region": "us", "provider": "anthropic-aws"}, "0.00495", "list"),
        (CLAUDE | {"region": "us", "billed_units": {"web_searches": 1}}, "0.01495", "list"),
        (CLAUDE | {"region": "us", "service_tier": "batch"}, "0.002475", "list"),
        (CLAUDE | {"region": "global"}, "0.0045", "list"),
        (CLAUDE | {"region": "eu"}, "0.0045", "list:region_fallback"),
    ],
    "vertex_regions": [
        (VERTEX_CLAUDE | {"region": "us-east5"}, "0.00495", "list"),
        (VERTEX_CLAUDE | {"region": "global"}, "0.0045", "list"),
        (VERTEX_CLAUDE | {"region": "us-east5", "model": "claude-sonnet-4@20250514"}, "0.0045", "list"),
        (
            VERTEX_CLAUDE | {"region": "eu", "model": "claude-sonnet-4-5@20250929", "billed_input_tokens": 300_000},
            "1.982475",
            "list",
        ),
        (FLASH_LITE | {"region": "eu"}, "0.00044", "list"),
        (FLASH_LITE | {"region": "eu", "ts": datetime(2026, 6, 30, 23, 59, tzinfo=UTC)}, "0.0004", "list"),
        (GEMINI_2 | {"region": "us-central1"}, "0.00055", "list"),
        (GEMINI_2 | {"region": "us-central1", "model": "gemini-2.0-flash"}, "0.00021", "list"),
    ],
    "openai_regions": [
        (GPT, "0.0012", "list"),
        (GPT | {"region": "eu"}, "0.00132", "list"),
        (GPT | {"region": "mars"}, "0.0012", "list:region_fallback"),
        ({"region": "eu"}, "0.0035", "list"),
        ({"region": "gov"}, "0.00385", "list:unconfirmed_rate"),
    ],
    "bedrock_regions": [
        (LLAMA | {"region": "us-east-1"}, "0.003", "list"),
        (LLAMA | {"region": "eu-west-1"}, "0.003", "list:region_fallback"),
        (LLAMA | {"region": "eu-west-1", "model": "eu.anthropic.claude-sonnet-4-6"}, "0.00495", "list"),
        (LLAMA | {"region": "us-gov-west-1"}, "0.003", "list:region_fallback"),
    ],
    "peak_hours": [
        (build_deepseek_call("v4-pro", "2026-12-14T00:59:59.999999"), "0.000858", "list"),
        (build_deepseek_call("v4-pro", "2026-12-14T01:00"), "0.001716", "list"),
        (build_deepseek_call("v4-pro", "2026-12-11T09:59"), "0.001716", "list"),
        (build_deepseek_call("v4-pro", "2026-12-12T02:00"), "0.000858", "list"),
        (build_deepseek_call("v4-pro", "2026-12-13T07:00"), "0.000858", "list"),
        (build_deepseek_call("v4-pro", "2026-08-14T02:00"), "0.000522", "list"),
        (build_deepseek_call("v4-pro", "2026-08-22T02:00"), "0.001716", "list"),
        (build_deepseek_call("v4-pro", "2026-08-23T02:00"), "0.000858", "list"),
        (build_deepseek_call("v4-flash", "2026-08-14T02:00"), "0.000168", "list"),
        (build_deepseek_call("v4-flash", "2026-09-01T02:00"), "0.000572", "list"),
        (build_deepseek_call("v4-flash", "2026-09-05T02:00"), "0.000286", "list"),
        (build_deepseek_call("v4-flash", "2026-09-12T02:00"), "0.00021", "list"),
        (build_deepseek_call("flash", "2026-10-07T02:00"), "0.00021", "list"),
        (build_deepseek_call("flash", "2026-10-08T02:00"), "0.00042", "list"),
        (build_deepseek_call("flash", "2028-01-04T02:00"), "0.00042", "list:unconfirmed_rate"),
        (build_deepseek_call("flash", "2028-01-04T12:00"), "0.00021", "list"),
    ],
    "completion_windows": [
        (GPT | {"price_context": "completion_window=2h"}, "0.00084", "list"),
        (GPT | {"price_context": "completion_window=8h", "service_tier": "default"}, "0.00072", "list"),
        (GPT | {"price_context": "completion_window=8h", "region": "eu"}, "0.000792", "list"),
        (GPT | {"price_context": "completion_window=2h", "billed_units": {"web_searches": 1}}, "0.01084", "list"),
        (GPT | {"price_context": "completion_window=4h"}, "0.0012", "list:context_fallback"),
        (GPT | {"price_context": "completion_window=2h", "service_tier": "flex"}, "0.0006", "list:context_fallback"),
    ],
    "cache_rates": [
        (FINE_TUNE, "0.0003", "list"),
        (FINE_TUNE | {"service_tier": "batch"}, "0.00015", "list"),
        (
            FINE_TUNE | {"service_tier": "batch", "ts": datetime(2026, 3, 1, tzinfo=UTC)},
            "0.00015",
            "list:tier_fallback",
        ),
        (FINE_TUNE | {"model": "ft:gpt-4.1-mini-2025-04-14:demo::a1"}, "0.00064", "list"),
        (FINE_TUNE | {"model": "ft:gpt-4.1-mini-2025-04-14:demo::a1", "service_tier": "batch"}, "0.00032", "list"),
        (FINE_TUNE | {"model": "gpt-4o-mini"}, "0.00015", "list"),
        (QWEN, "0.00165", "list"),
        (QWEN | {"price_context": "cache_type=ephemeral"}, "0.00145", "list"),
    ],
    "refusals": [
        (REFUSAL | {"price_context": "refusal=cyber"}, "0", "list"),
        (REFUSAL | {"price_context": "refusal=none", "provider": "aws", "region": "us-gov-west-1"}, "0", "list"),
        (REFUSAL | {"price_context": "refusal=none", "model": "claude-next"}, "0", "list"),
        (REFUSAL | {"price_context": "refusal=bio"}, "0.003", "list"),
        (REFUSAL | {"price_context": "refusal=new_category"}, "0.003", "list:context_fallback"),
        (REFUSAL, "0.003", "list"),
    ],
    "unbilled_tokens": [
        (GEMINI_3 | SEARCH_INPUT, "0.0004", "list"),
        (GEMINI_3 | SEARCH_INPUT | {"service_tier": "batch"}, "0.0002", "list"),
        (GEMINI_3 | SEARCH_INPUT | {"price_context": None}, "0.0008", "list"),
        (GEMINI_2 | SEARCH_INPUT, "0.00031", "list:unconfirmed_rate"),
        ({"provider": "x-ai", "model": "grok-voice-think-fast-2.0", "billed_units": VOICE_UNITS}, "0.04", "list"),
    ],
    "resale": [
        ({"provider": "cloudflare", "model": "openai/gpt-5.4-mini"}, "0.0012", "list"),
        ({"provider": "cloudflare", "model": "gpt-5.4-mini"}, None, "unpriced:unknown_model"),
    ],
    "gateways": [
        (
            {"billed_input_tokens": 0, "billed_output_tokens": 0, "price_context": "gateway_cache=hit"},
            "0",
            "no_charge",
        ),
        ({"reported_cost_usd": 1, "price_context": "cost_source=gateway"}, "0.0035", "list"),
        (
            {"reported_cost_usd": 1, "price_context": "cost_source=gateway", "provider": "proxy.example"},
            "1",
            "reported:unconfirmed_rate",
        ),
    ],
    "usage_flags": [
        ({"usage_flag": "attempts_not_reported"}, "0.0035", "list:unreported_detail"),
        ({"usage_flag": "aggregated_requests"}, "0.0035", "list:inconsistent_counts"),
        ({"billed_units": {"unknown.beam_tokens": 3}}, "0.0035", "list:unpriced_unit,unknown_field"),
    ],
}
ALL_CALLS = [{"ts": DECEMBER} | fields for cases in CASES_BY_KIND.values() for fields, _, _ in cases]


@pytest.mark.parametrize("kind", CASES_BY_KIND)
def test_each_kind_changes_only_its_calls(kind):
    assert_prices(CASES_BY_KIND[kind], ts=DECEMBER)


def test_a_card_without_a_supplement_keeps_its_prices():
    cases = [
        ({"model": "gpt-4o-mini-search-preview"}, "0.00021", "list"),
        (ROUTER, "0.0035", "list"),
        (VERTEX_CLAUDE | {"region": "us-east5"}, "0.0045", "list"),
        (LLAMA | {"region": "us-gov-west-1"}, "0.003", "list"),
        (LLAMA | {"region": "eu-west-1", "model": "profile"}, "0.0045", "list"),
        (CLAUDE | {"region": "us"}, "0.0045", "list:region_fallback"),
        (CLAUDE | {"provider": "anthropic-aws"}, "0.0045", "list"),
        (build_deepseek_call("v4-pro", "2026-12-12T02:00"), "0.001716", "list"),
        (build_unit_call("openai", "", container_4g_sessions=2), None, "unpriced:unknown_model"),
        (FINE_TUNE, "0.00042", "list:parent_rate"),
        # A newer producer's context is flagged.
        (GPT | {"price_context": "completion_window=2h"}, "0.0012", "list:context_fallback"),
    ]
    alias = '[[alias]]\nprovider = "aws"\nmodel = "profile"\nto = "claude-sonnet-4-6"\nto_provider = "anthropic"'
    assert_prices(cases, alias, load_plain_list(), ts=DECEMBER)


def test_one_call_has_the_same_price_as_in_a_frame():
    rng, card = random.Random(16), build_card()
    start = datetime(2026, 6, 1, tzinfo=UTC)
    calls = [fields | {"ts": start + timedelta(hours=rng.randrange(6000))} for fields in ALL_CALLS * 3] + ALL_CALLS
    events = [make_usage_event(**fields) for fields in calls]
    compared_count = 0
    for event, (cost, basis) in zip(events, compute_prices(events), strict=True):
        if basis.startswith("list"):
            fields = event.model_dump(exclude_none=True)
            key = TariffKey._make(fields.get(name, "") for name in TariffKey._fields)
            tariff = card.resolve_tariff_at(key, to_epoch_us(event.ts), event.billed_input_tokens or 0)
            assert compute_call_cost(fields, tariff, card.units) == cost, fields
            compared_count += 1
    assert compared_count > 300


def test_an_estimate_has_the_adjusted_rates():
    fields = {"usage_state": "missing", "estimated_input_tokens": 1000, "region": "eu", "status": "cancelled"}
    assert quote_call(build_card(), "openai", "gpt-5.4-mini", **fields).estimated_cost_usd == Decimal("0.000825")


def test_a_quote_cites_only_the_entries_that_the_call_used():
    def list_notes(**fields):
        return quote_call(build_card(), **FLASH_LITE, billed_input_tokens=10, **fields).notes

    assert list_notes() == []
    premium, fee = list_notes(region="eu", billed_units={"maps_searches": 1})
    assert "10% more for Gemini 3 and later. Source: cloud.google.com" in premium
    assert fee.startswith("Maps grounding")
    assert list_notes(price_context="lane=slow") == ["The card has no entry for lane=slow."]
