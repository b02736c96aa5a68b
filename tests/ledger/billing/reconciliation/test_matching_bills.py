"""Bills that agree with the ledger. Their amounts are computed by hand from list prices."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import (
    ANTHROPIC_COST_HEADER,
    OPENAI_COST_HEADER,
    build_csv,
    get_cause_amounts,
    make_upload,
    run_reconciliation,
)
from tests.support.ledger import make_usage_event, store_usage_events
from tests.support.prerequisites import require_shared_file

DAY = "2026-12-02"
MILLION = 1_000_000
CUR_HEADER = "line_item_usage_start_date,product_product_name,line_item_usage_type,line_item_unblended_cost"
AZURE_HEADER = "Date,MeterCategory,MeterName,Cost,BillingCurrency"
GOOGLE_HEADER = "usage_start_time,service.description,sku.description,cost,currency"
OPENROUTER_HEADER = "created_at,model_permaslug,cost_total,byok_usage_inference,tokens_prompt,tokens_completion"


def make_event(provider, model, input_tokens=0, output_tokens=0, day=DAY, **fields):
    timestamp = datetime.fromisoformat(day).replace(hour=12, tzinfo=UTC)
    tokens = {"billed_input_tokens": input_tokens, "billed_output_tokens": output_tokens}
    return make_usage_event(ts=timestamp, provider=provider, model=model, **tokens, **fields)


def build_openai_bill(costs):
    start = int(datetime.fromisoformat(DAY).replace(tzinfo=UTC).timestamp())
    return build_csv(OPENAI_COST_HEADER, [[start, "", usd, "usd", "", "", item] for item, usd in costs.items()])


def test_tool_fees_agree_on_every_provider(db):
    openai_units = {"web_searches": 100, "storage_searches": 200, "container_1g_sessions": 10}
    events = [
        make_event("openai", "gpt-5", 100_000, billed_units=openai_units),
        make_event("openai", "gpt-4o-search-preview", 100_000),
        make_event("anthropic", "claude-haiku-4-5", 100_000, billed_units={"web_searches": 100}),
        make_event("anthropic", "claude-haiku-4-5", billed_units={"agent_active_seconds": 36_000}),
        make_event("anthropic-aws", "claude-haiku-4-5", 100_000, billed_units={"web_searches": 100}),
        make_event("google", "gemini-3-flash-preview", 100_000, billed_units={"web_searches": 100}),
        make_event("google", "gemini-3-flash-preview", billed_units={"maps_searches": 50, "retrieval_calls": 200}),
        make_event("azure", "gpt-5", 100_000, billed_units={"container_1g_sessions": 10}),
        make_event("azure", "claude-haiku-4-5", 100_000),
        make_event("aws", "amazon.nova-lite-v1:0", MILLION),
        make_event("aws", "", operation="guardrail", billed_units={"guardrail_topic_policy_units": 2000}),
    ]
    store_usage_events(db, events)
    openai_costs = {
        "gpt-5, input": "0.125",
        "gpt-4o-search-preview, input": "0.25",
        "web search tool calls": "1.025",
        "file search tool calls": "0.5",
        "code interpreter sessions": "0.3",
    }
    anthropic_rows = [
        [DAY, "Claude Haiku 4.5", "", "", "", "input_no_cache", "0.10", "token"],
        [DAY, "", "", "", "", "", "1.00", "web_search"],
        [DAY, "", "", "", "", "", "0.80", "session_usage"],
    ]
    google_costs = {
        "Gemini 3 Flash Text Input - Predictions": "0.05",
        "Grounding with Google Search on Gemini 3": "1.4",
        "Grounding with Google Maps on Gemini 3": "0.7",
        "Grounding with your data": "0.5",
    }
    azure_costs = {
        "5 Inp NewScope 1M Tokens": "0.125",
        "Code-Interpreter-global Session": "0.33",
        "Claude Consumption Unit": "0.1",
    }
    aws_rows = [
        [DAY, "Amazon Bedrock", "USE1-NovaLite-newendpoint-input-tokens", "0.06"],
        [DAY, "Amazon Bedrock", "USE1-Guardrail-TopicPolicyUnitsConsumed", "0.3"],
        [DAY, "Claude Platform on AWS", "MP:ccu-Units", "1.1"],
    ]
    report = run_reconciliation(
        db,
        build_openai_bill(openai_costs),
        build_csv(ANTHROPIC_COST_HEADER, anthropic_rows),
        build_csv(GOOGLE_HEADER, [[DAY, "Vertex AI", sku, usd, "USD"] for sku, usd in google_costs.items()]),
        build_csv(AZURE_HEADER, [[DAY, "Foundry Models", name, usd, "USD"] for name, usd in azure_costs.items()]),
        build_csv(CUR_HEADER, aws_rows),
    )
    assert [row for row in report.rows if row.gap_usd] == []
    assert (report.invoiced_usd, len(report.accounts), report.within_tolerance) == (Decimal("8.765"), 6, True)
    assert [row.model for row in report.rows if row.provider == "aws"] == ["amazon.nova-lite-v1:0", "guardrails"]


@pytest.mark.slow
def test_an_unmetered_variant_and_an_unpriced_tool_are_not_hidden(db):
    store_usage_events(db, [make_event("aws", "amazon.nova-lite-v1:0", MILLION, billed_units={"web_searches": 10})])
    costs = {"NovaLite-input-tokens": "0.06", "NovaLite-mini-input-tokens": 2, "NovaLite-nova-grounding": "0.3"}
    rows = [[DAY, "Amazon Bedrock", f"USE1-{name}", usd] for name, usd in costs.items()]
    assert get_cause_amounts(run_reconciliation(db, build_csv(CUR_HEADER, rows))) == {
        ("unmetered", "nova-lite-mini"): 2,
        ("unpriced", "web_search"): Decimal("0.3"),
    }


@pytest.mark.parametrize(("metered_usd", "is_within_tolerance"), [("10.5", True), ("5", False)])
def test_openrouter_own_key_usage_is_compared_but_not_invoiced(db, metered_usd, is_within_tolerance):
    store_usage_events(db, [make_event("openrouter", "openai/gpt-5", 1000, 100, reported_cost_usd=metered_usd)])
    report = run_reconciliation(db, build_csv(OPENROUTER_HEADER, [[DAY, "openai/gpt-5", "0.5", 10, 1000, 100]]))
    assert (report.invoiced_usd, report.within_tolerance) == (Decimal("0.5"), is_within_tolerance)
    assert get_cause_amounts(report)["own_key", "(own key)"] == -10
    assert db.query_value("SELECT invoiced_usd FROM reconciliation_gaps") == Decimal("10.5")


def test_constructed_cloud_bills_agree(db):
    names = "azure_shortco_agrees", "azure_priority_meter", "google_pro_and_pro_image", "aws_mantle_and_runtime"
    paths = [require_shared_file(f"cases/bills/{name}.csv") for name in names]
    image_units = {"output_image_tokens": 5600}
    events = [
        make_event("azure", "gpt-5.6-sol", 100_000, 1000, "2026-07-24"),
        make_event("azure", "gpt-5-mini", MILLION, 0, "2026-12-03"),
        make_event("azure", "gpt-5-mini", MILLION, 0, "2026-12-03", service_tier="priority"),
        make_event("google", "gemini-3-pro-preview", 0, 10_000, "2026-02-10"),
        make_event("google", "gemini-3-pro-image-preview", 0, 5600, "2026-02-10", billed_units=image_units),
        make_event("aws", "openai.gpt-oss-120b-1:0", MILLION, 0, "2026-12-04"),
        make_event("aws", "openai.gpt-oss-120b", 2 * MILLION, 0, "2026-12-04"),
    ]
    store_usage_events(db, events)
    report = run_reconciliation(db, *(make_upload(path.read_bytes(), path.name) for path in paths))
    assert [row for row in report.rows if row.gap_tokens] == []
    # The price list has no priority rate for Azure.
    assert get_cause_amounts(report) == {("wrong_rate", "gpt-5-mini"): Decimal("0.2")}
    assert "The bill's priority rate is $0.45 per million input tokens." in report.causes[0].detail
    assert sorted({row.model for row in report.rows}) == [
        "gemini-3-pro-image-preview",
        "gemini-3-pro-preview",
        "gpt-5-mini",
        "gpt-5.6-sol",
        "openai.gpt-oss-120b",
    ]
