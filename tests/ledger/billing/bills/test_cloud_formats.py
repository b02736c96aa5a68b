"""The cloud readers, on synthetic rows with the columns that each specification defines."""

import json
from collections import Counter
from datetime import date
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import build_csv, parse_bill

CUR_HEADER = (
    "line_item_usage_start_date,line_item_line_item_type,line_item_product_code,product,line_item_usage_type"
    ",line_item_unblended_cost"
)
AZURE_HEADER = "Date,ChargeType,MeterCategory,MeterSubCategory,MeterName,ProductName,PublisherName,Cost,BillingCurrency"
GOOGLE_HEADER = "usage_start_time,service.description,sku.description,cost_type,cost,currency"
FOCUS_HEADER = "ChargePeriodStart,ProviderName,ServiceName,ChargeCategory,ChargeDescription,BilledCost,EffectiveCost"
DAY = "2026-12-02"
NOVA_USAGE = (DAY, "Usage", "AmazonBedrock", "", "USE1-NovaLite-input-tokens")


def sum_costs(bill, *fields):
    totals = Counter()
    for line in bill.lines:
        totals[tuple(getattr(line, field) for field in fields)] += line.cost_usd
    return {key: usd for key, usd in totals.items() if usd}


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("discount_total_discount", [[*NOVA_USAGE, 100, -20]]),
        ("line_item_net_unblended_cost", [[*NOVA_USAGE, 100, 80]]),
        ("line_item_net_unblended_cost", [[*NOVA_USAGE, 60, 40], [*NOVA_USAGE, 40, ""]]),
        ("line_item_net_unblended_cost,discount_total_discount", [[*NOVA_USAGE, 100, 80, -20]]),
        (
            "lineItem/NetUnblendedCost,discount/TotalDiscount",
            [[*NOVA_USAGE, 100, 80, -20], [DAY, "EdpDiscount", *NOVA_USAGE[2:], -20, 0, ""]],
        ),
    ],
)
def test_aws_discount_columns_apply_once(columns, rows):
    bill = parse_bill(build_csv(f"{CUR_HEADER},{columns}", rows))
    assert (sum_costs(bill, "charge"), bill.file_total_usd) == ({("usage",): 80}, 80)


def test_aws_discount_row_without_discount_columns_is_a_credit():
    bill = parse_bill(build_csv(CUR_HEADER, [[*NOVA_USAGE, 100], [DAY, "EdpDiscount", *NOVA_USAGE[2:], -20]]))
    assert sum_costs(bill, "charge") == {("usage",): 100, ("credit",): -20}


@pytest.mark.parametrize(
    "format_product", [str, lambda name: json.dumps({"product_name": name}), lambda name: f"{{product_name={name}}}"]
)
def test_aws_claude_platform_is_imported_and_other_services_are_listed(format_product):
    charges = [
        ("abc123", "Claude Platform on AWS", "MP:ccu-Units", 40),
        ("AmazonBedrockAgentCore", "Amazon Bedrock AgentCore", "USE1-Runtime:Consumption-based:vCPU", 7),
        ("AmazonBedrock", "Amazon Bedrock", "USE1-DataAutomation-Standard-PagesProcessed", 3),
        ("def456", "Example Firewall", "MP:Hours", 2),
    ]
    rows = [[DAY, "Usage", code, format_product(name), usage_type, usd] for code, name, usage_type, usd in charges]
    bill = parse_bill(build_csv(CUR_HEADER, rows))
    assert sum_costs(bill, "provider", "model", "token_class") == {("anthropic-aws", "", ""): 40}
    assert bill.omitted_usd_by_service == {"Amazon Bedrock AgentCore": 7, "Amazon Bedrock": 3, "Example Firewall": 2}


def test_azure_marketplace_rows_with_blank_meter_columns():
    charges = [
        ("", "", "", "Claude in Microsoft Foundry - ccu-plan", "Anthropic", 30),
        ("Unassigned", "", "Unassigned", "Sonnet 4.5 - plan", "Anthropic", 20),
        ("SaaS", "Command R7B", "paygo-inference-output-tokens", "Cohere Command R7B - plan", "Cohere", 10),
        ("", "", "", "Mail Service - plan", "Example Inc", 5),
        ("Virtual Machine Licenses", "Llama on Ubuntu", "4 vCPU", "Llama on Ubuntu", "Example Inc", 4),
    ]
    bill = parse_bill(build_csv(AZURE_HEADER, [[DAY, "Usage", *charge, "USD"] for charge in charges]))
    assert sum_costs(bill, "model", "token_class") == {
        ("", ""): 30,
        ("Sonnet 4.5", ""): 20,
        ("Cohere Command R7B", "output"): 10,
    }
    assert bill.omitted_usd_by_service == {"Example Inc": 5, "Virtual Machine Licenses": 4}


@pytest.mark.parametrize(
    ("service", "sku", "is_imported"),
    [
        ("Vertex AI", "Vertex AI: Training/Pipelines on NVIDIA A100 GPU running in Americas", False),
        ("Vertex AI", "Vector Search Index Serving e2-standard-16 in Iowa", False),
        ("Vertex AI", "Vertex AI: Online/Batch Prediction N1 Predefined Instance Ram running in Americas", False),
        ("Agent Platform", "Agent Platform Memory", False),
        ("Gemini Code Assist", "Gemini Code Assist Standard monthly", False),
        ("Vertex AI", "Gemini 2.5 Computer Use Text Input - Predictions", True),
        ("Vertex AI", "Veo 3 Video Generation", True),
        ("Vertex AI", "An unknown SKU", True),
        ("Mistral Medium 3", "Mistral Medium 3 Input Tokens", True),
    ],
)
@pytest.mark.parametrize("is_focus", [False, True])
def test_google_infrastructure_is_not_model_usage(service, sku, is_imported, is_focus):
    content = build_csv(GOOGLE_HEADER, [[DAY, service, sku, "regular", 9, "USD"]])
    bill = parse_bill(build_csv(FOCUS_HEADER, [[DAY, "Google", service, "Usage", sku, 9, 9]]) if is_focus else content)
    expected = ({("usage",): 9}, {}) if is_imported else ({}, {service: 9})
    assert (sum_costs(bill, "charge"), bill.omitted_usd_by_service) == expected


@pytest.mark.parametrize(
    ("service_provider", "issuer", "service", "expected"),
    [
        ("OpenAI", "A Reseller", "API", "openai"),
        ("Amazon Web Services", "A Reseller", "Amazon Bedrock", "aws"),
        ("Anthropic", "A Reseller", "Claude Haiku 4.5 (Amazon Bedrock Edition)", "aws"),
        ("Anthropic", "Microsoft", "SaaS", "azure"),
        ("Anthropic", "Amazon Web Services, Inc.", "Claude Platform on AWS", "anthropic-aws"),
    ],
)
def test_focus_service_provider_takes_precedence_over_a_reseller(service_provider, issuer, service, expected):
    header = "ChargePeriodStart,BilledCost,ChargeDescription,InvoiceIssuerName,ServiceProviderName,ServiceName"
    bill = parse_bill(build_csv(header, [[DAY, 1, "Input tokens", issuer, service_provider, service]]))
    assert sum_costs(bill, "provider") == {(expected,): 1}


def test_focus_prepayment_counts_once_on_the_days_of_its_usage():
    rows = [
        ["2026-12-01", "OpenAI", "API", "Purchase", "Prepaid credits", 1000, 0],
        ["2026-12-01", "OpenAI", "API", "Purchase", "Support plan", 50, 50],
        [DAY, "OpenAI", "API", "Usage", "gpt-4o input tokens", 0, 30],
        [DAY, "OpenAI", "API", "Usage", "gpt-4o input tokens", 4, 0],
        [DAY, "OpenAI", "API", "Usage", "gpt-4o input tokens", 1, ""],
    ]
    bill = parse_bill(build_csv(FOCUS_HEADER, rows))
    assert sum_costs(bill, "model", "token_class") == {("gpt-4o", "input"): 35, ("Support plan", "fee"): 50}
    assert (bill.omitted_usd_by_service, bill.file_total_usd) == ({"API (prepayments minus prepaid usage)": 970}, 1055)


@pytest.mark.parametrize(("usd", "expected"), [(5, ("usage", "fee")), (-5, ("credit", ""))])
def test_an_adjustment_is_a_fee_or_a_credit_by_its_sign(usd, expected):
    for content in (
        build_csv(FOCUS_HEADER, [[DAY, "OpenAI", "API", "Adjustment", "Correction of a rate", usd, usd]]),
        build_csv(GOOGLE_HEADER, [[DAY, "Gemini API", "Billing modification", "adjustment", usd, "USD"]]),
        build_csv(AZURE_HEADER, [[DAY, "RoundingAdjustment", "Foundry Models", "", "", "", "", usd, "USD"]]),
    ):
        assert sum_costs(parse_bill(content), "charge", "token_class") == {expected: usd}


def build_focus_row(day, service):
    return [day, "AWS", service, "Usage", "NovaLite-input-tokens", 3, 3]


def build_cur_row(day, service):
    return [day, "Usage", service, "", "USE1-NovaLite-input-tokens", 3]


def build_azure_row(day, service):
    return [day, "Usage", service, "", "5 Inp Gl", "", "", 3, "USD"]


def build_google_row(day, service):
    return [day, service, "Text Input", "regular", 3, "USD"]


@pytest.mark.parametrize(
    ("header", "build_row", "service", "own_value", "late_value"),
    [
        (f"{FOCUS_HEADER},ChargeClass", build_focus_row, "Amazon Bedrock", "NULL", "Correction"),
        (f"{FOCUS_HEADER},BillingPeriodStart", build_focus_row, "Amazon Bedrock", *["2026-12-01T00:00:00Z"] * 2),
        (f"{CUR_HEADER},bill/BillingPeriodStartDate", build_cur_row, "AmazonBedrock", *["2026-12-01T00:00:00Z"] * 2),
        (f"{AZURE_HEADER},BillingPeriodStartDate", build_azure_row, "Foundry Models", *["12/01/2026"] * 2),
        (f"{AZURE_HEADER},BillingPeriodStartDate", build_azure_row, "Foundry Models", *["01/12/2026"] * 2),
        (f"{GOOGLE_HEADER},invoice.month", build_google_row, "Gemini API", "202612", "202612"),
    ],
)
def test_a_row_of_an_earlier_period_is_a_correction_and_covers_no_day(
    header, build_row, service, own_value, late_value
):
    rows = [
        [*build_row("2026-11-03", "Storage"), late_value],
        [*build_row("2026-11-10", service), late_value],
        [*build_row("2026-12-01", service), own_value],
        [*build_row("2026-12-02", service), own_value],
    ]
    bill = parse_bill(build_csv(header, rows))
    corrections = [(line.day, line.billing_month) for line in bill.lines if line.is_correction]
    assert corrections == [(date(2026, 11, 10), None if late_value == "Correction" else date(2026, 12, 1))]
    assert (str(bill.days), bill.omitted_usd_by_service) == ("2026-12-01 to 2026-12-02", {"Storage": 3})


def test_googles_invoice_month_starts_at_midnight_pacific_time():
    rows = [
        [
            *build_google_row(f"2026-12-01 {hour:02}:00:00 UTC", "Gemini API"),
            f"2026-12-01 {hour + 1:02}:00:00 UTC",
            month,
        ]
        for hour, month in ((0, 202612), (6, 202611), (7, 202612), (8, 202612))
    ]
    bill = parse_bill(build_csv(f"{GOOGLE_HEADER},usage_end_time,invoice.month", rows))
    assert sorted(line.hour for line in bill.lines if line.is_correction) == [0, 7]


def test_a_file_of_one_month_long_correction_is_accepted():
    row = [*build_focus_row("2026-11-01", "Amazon Bedrock"), "2026-12-01", "Correction"]
    bill = parse_bill(build_csv(f"{FOCUS_HEADER},ChargePeriodEnd,ChargeClass", [row]))
    assert (sum_costs(bill, "is_correction"), bill.days) == ({(True,): Decimal(3)}, None)
