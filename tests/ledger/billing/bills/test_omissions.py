"""In every format, the imported and the omitted amounts sum to the total that was written to the file."""

import random
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import build_csv, parse_bill
from tokenbook_ledger.billing.bills.formats.registry import LAYOUTS
from tokenbook_ledger.billing.bills.lines import COST_FEED

AMOUNT, DECOY = object(), object()
"""Placeholders for a random amount that is part of the file's total, and for one that is not."""
ANY_COST = [AMOUNT]
GOOGLE_COLUMNS = {
    "Service description": ["Vertex AI", "Gemini API", "Cloud Run", ""],
    "SKU description": ["Gemini 2.5 Pro Input", "Vector Search Index Serving", "Grounding with Google Search"],
}
AZURE_COLUMNS = {
    "ServiceName": ["Foundry Models", "Storage", ""],
    "ChargeType": ["Usage", "Purchase", "Refund", "Tax", "RoundingAdjustment"],
    "PublisherName": ["Microsoft", "Anthropic", ""],
    "Cost": ANY_COST,
}
AZURE_METERS = ["5 Inp Gl 1M Tokens", "Hot LRS Data Stored", ""]
# By format: the date column, and the values from which each other column is drawn.
FORMATS = {
    "FOCUS file": (
        "ChargePeriodStart",
        {
            "ProviderName": ["AWS", "Microsoft", "Google", "OpenAI", "Oracle"],
            "ServiceName": ["Amazon Bedrock", "Vertex AI", "Azure OpenAI", "Compute"],
            "ChargeCategory": ["Usage", "Purchase", "Tax", "Credit", "Adjustment"],
            "ChargeClass": ["", "", "Correction"],
            "BilledCost": [AMOUNT, 0],
            "EffectiveCost": [DECOY, 0, ""],
        },
    ),
    "AWS Cost and Usage Report": (
        "line_item_usage_start_date",
        {
            "line_item_line_item_type": ["Usage", "Tax", "Credit", "Fee", "EdpDiscount"],
            "product_product_name": ["Amazon Bedrock", "Amazon Bedrock AgentCore", "Claude Platform", "Amazon S3"],
            "line_item_unblended_cost": [DECOY],
            "line_item_net_unblended_cost": ANY_COST,
        },
    ),
    "AWS Cost Explorer": ("Service", {"Bedrock($)": ANY_COST, "S3($)": [AMOUNT, ""], "Total costs($)": [DECOY]}),
    "Azure cost export": ("Date", AZURE_COLUMNS | {"MeterName": AZURE_METERS}),
    "Azure usage download": ("Date", AZURE_COLUMNS | {"ServiceResource": AZURE_METERS}),
    "Google Cloud billing export": (
        "usage_start_time",
        GOOGLE_COLUMNS | {"cost_type": ["regular", "tax", "adjustment"], "cost": ANY_COST, "credits": [AMOUNT, ""]},
    ),
    "Google Cloud report": (
        "Date",
        GOOGLE_COLUMNS | {"Other savings ($)": [DECOY, 0], "Unrounded subtotal ($)": ANY_COST},
    ),
    "Google Cloud cost table": (
        "Usage start date",
        GOOGLE_COLUMNS | {"Credit type": ["", "PROMOTION"], "Unrounded cost ($)": ANY_COST},
    ),
    "OpenAI cost export": ("start_time", {"line_item": ["gpt-4o, input", "storage", ""], "amount_value": ANY_COST}),
    "Anthropic cost export": ("usage_date_utc", {"cost_type": ["token", "web_search"], "cost_usd": ANY_COST}),
    "Anthropic cost report": ("starting_at", {"cost_type": ["tokens", "session_usage"], "amount": ANY_COST}),
    "OpenRouter activity": (
        "created_at",
        {"model_permaslug": ["openai/gpt-5"], "cost_total": ANY_COST, "byok_usage_inference": [DECOY, 0]},
    ),
    "plain sheet": (
        "date",
        {"provider": ["openai"], "account": ["a", "b"], "charge": ["usage", "fee", "tax"], "cost": ANY_COST},
    ),
}


def build_random_file(date_column, columns):
    """Return a CSV file and its total."""
    generator, rows, total = random.Random(1), [], Decimal(0)
    for _ in range(120):
        rows.append([f"2026-03-{generator.randint(2, 5):02}"])
        for choices in columns.values():
            value, amount = generator.choice(choices), Decimal(generator.randint(-(10**7), 10**8)).scaleb(-6)
            rows[-1].append(amount if value in (AMOUNT, DECOY) else value)
            total += amount if value is AMOUNT else 0
    return build_csv(",".join([date_column, *columns]), rows), total


@pytest.mark.parametrize("format_name", [layout.name for layout in LAYOUTS if layout.feed == COST_FEED])
def test_imported_and_omitted_amounts_sum_to_the_files_total(format_name):
    content, total = build_random_file(*FORMATS[format_name])
    bill = parse_bill(content, account="a")
    imported_usd = sum(line.cost_usd for line in bill.lines)
    expected_usd = total / 100 if bill.layout.cost_in_cents else total
    assert (bill.layout.name, bool(imported_usd)) == (format_name, True)
    assert imported_usd + sum(bill.omitted_usd_by_service.values()) == bill.file_total_usd == expected_usd
    assert bool(bill.omitted_usd_by_service) != bill.layout.has_only_model_rows


def test_a_credit_with_a_positive_amount_in_a_sheet_is_not_an_omission():
    bill = parse_bill("date,provider,charge,cost\n2026-03-02,openai,usage,10\n2026-03-02,openai,credit,4\n")
    assert (bill.file_total_usd, bill.omitted_usd_by_service) == (6, {})
