import gzip
import io
import json
import pkgutil
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.ledger.billing.sample_bills import (
    OPENAI_COST_HEADER,
    build_csv,
    build_openai_row,
    parse_bill,
    to_unix_seconds,
)
from tests.support.prerequisites import require_shared_file
from tokenbook_ledger.billing.bills import formats
from tokenbook_ledger.billing.bills.formats.registry import FORMAT_MODULES
from tokenbook_ledger.billing.reconciliation.model_names import build_model_key


def summarize_lines(bill):
    return {
        (build_model_key(line.model), line.token_class, line.charge, line.cost_usd, line.tokens) for line in bill.lines
    }


@pytest.mark.parametrize(
    ("name", "field", "total", "exit_code"),
    [
        ("anthropic_console_cost_2026-02.csv", "invoiced_usd", "19.97", 1),
        ("anthropic_console_usage_2026-07-03.csv", "invoiced_tokens", 192_873_393, 1),
        ("openai_dashboard_completions_usage_2026-04.json", "invoiced_tokens", 3215, 1),
        ("openrouter_activity_2026-08_excerpt.csv", "invoiced_usd", "0.033855", 1),
        ("focus_1.0_cloud_excerpt.csv", "invoiced_usd", "0", 0),
    ],
)
def test_real_exports_import_to_their_totals(cli, name, field, total, exit_code):
    result = cli("reconcile", require_shared_file(f"bills/{name}"), "--format", "json")
    assert (result.parse_json()[field], result.exit_code) == (total, exit_code)
    output = cli("reconcile", require_shared_file(f"bills/{name}")).stdout
    assert ("has no LLM rows" if "focus" in name else "NOT within") in output
    if "focus" in name:
        assert result.parse_json()["files"][0]["file_total_usd"] == "-0.65760763445"
        assert result.parse_json()["accounts"] == []


def test_openai_line_items():
    rows = [
        [to_unix_seconds(1), to_unix_seconds(2)],
        build_openai_row(2, "batch api | gpt-5_1-2025-11-13, cached input, long context", "0.25" + "0" * 32, "11512.0"),
        build_openai_row(2, "gpt-image-1 image, output", "1.5"),
        build_openai_row(2, "gpt-6.3-astra, cache writes", "0E-6176"),
        build_openai_row(2, "web search tool calls", "2"),
        build_openai_row(2, "something new", "3"),
    ]
    bill = parse_bill(build_csv(OPENAI_COST_HEADER, rows))
    assert summarize_lines(bill) == {
        ("gpt5.1", "cache_read", "usage", Decimal("0.25"), 11512),
        ("gptimage1", "output", "usage", Decimal("1.5"), None),
        ("gpt6.3astra", "cache_write", "usage", 0, None),
        ("", "web_search", "usage", 2, None),
        ("somethingnew", "", "usage", 3, None),
    }
    assert str(bill.days) == "2026-03-01 to 2026-03-02"


def test_openai_export_without_usage_covers_its_days():
    bill = parse_bill(
        build_csv("start_time,end_time", [[to_unix_seconds(1), to_unix_seconds(2)]]), "cost_2026-03-01_2026-03-03.csv"
    )
    assert (bill.lines, len(list(bill.days))) == ([], 3)


CUR = {
    "line_item_usage_start_date": ["2026-03-02T05:00:00Z"] * 4,
    "line_item_line_item_type": ["Usage", "Usage", "Tax", "Usage"],
    "line_item_product_code": ["abc123", "AmazonBedrock", "AmazonBedrock", "AmazonEC2"],
    "product": [{"product_name": name} for name in ("Claude Haiku 4.5 (Amazon Bedrock Edition)", "", "", "EC2")],
    "line_item_usage_type": [
        "USE1-MP:USE1_CacheWrite1hInputTokenCount_Global-Units",
        "USE1-NovaLite-output-tokens",
        "",
        "Box",
    ],
    "line_item_usage_amount": [2.0, 3.0, 1.0, 1.0],
    "pricing_unit": ["1M tokens", "1K tokens", "", "Hrs"],
    "line_item_unblended_cost": [4.0, 0.00072, 0.5, 99.0],
}


@pytest.mark.parametrize("file_format", ["csv.gz", "parquet"])
def test_aws_report(file_format):
    output = io.BytesIO()
    if file_format == "parquet":
        maps = pa.array(CUR["product"], pa.map_(pa.string(), pa.string()))
        pyarrow.parquet.write_table(pa.table(CUR | {"product": maps}), output)
    else:
        rows = zip(*(CUR | {"product": map(json.dumps, CUR["product"])}).values(), strict=True)
        output.write(gzip.compress(build_csv(",".join(CUR), rows).encode()))
    assert summarize_lines(parse_bill(output.getvalue())) == {
        ("claudehaiku4.5", "cache_write", "usage", 4, 2_000_000),
        ("novalite", "output", "usage", Decimal("0.00072"), 3000),
        ("", "", "tax", Decimal("0.5"), None),
    }


def test_azure_meters():
    meters = {
        "gpt-4o-0806-Inp-glbl Tokens": "1K",
        "GPT 5 Mini cchd Inpt Glbl 1M Tokens": "1M",
        "5.4 opt Gl 1M Tokens": "1M",
    }
    rows = [["03/22/2026", "Foundry Models", name, 2, unit, 1, "USD"] for name, unit in meters.items()]
    header = "date,meterCategory,meterName,quantity,unitOfMeasure,costInBillingCurrency,billingCurrency"
    bill = parse_bill(build_csv(header, [*rows, ["03/22/2026", "Entra ID", "M2M Tokens", 1, "1K", 9, "USD"]]))
    assert bill.days.start == date(2026, 3, 22)
    assert summarize_lines(bill) == {
        ("gpt4o", "input", "usage", 1, 2000),
        ("gpt5mini", "cache_read", "usage", 1, 2_000_000),
        ("gpt5.4", "output", "usage", 1, 2_000_000),
    }


def test_google_rows_as_json_lines():
    row = {"usage_start_time": "2026-03-02 05:00:00 UTC", "service": {"description": "Vertex AI"}, "cost": 0.3}
    skus = {
        "Gemini 2.5 Flash Text Input - Predictions": [{"amount": -0.1}, {"amount": -0.02}],
        "Generate content cached input token count gemini 3.8 flash text": [],
    }
    rows = [
        row | {"sku": {"description": sku}, "usage": {"amount": 1e6}, "credits": credits}
        for sku, credits in skus.items()
    ]
    assert summarize_lines(parse_bill("\n".join(map(json.dumps, rows)))) == {
        ("gemini2.5flash", "input", "usage", Decimal("0.3"), 1_000_000),
        ("gemini3.8flash", "cache_read", "usage", Decimal("0.3"), 1_000_000),
        ("", "", "credit", Decimal("-0.12"), None),
    }


def test_googles_cost_table():
    header = "Service description,SKU description,Credit type,Cost type,Usage start date,Unrounded Cost ($),Cost ($)"
    costs = {"": "2.004", "PROMOTION": "-1"}
    rows = [["Vertex AI", "Gemini 2.5 Pro Input", kind, "Usage", "2026-03-02", usd, 0] for kind, usd in costs.items()]
    assert summarize_lines(parse_bill(build_csv(header, rows))) == {
        ("gemini2.5pro", "input", "usage", Decimal("2.004"), None),
        ("", "", "credit", -1, None),
    }


def test_focus_row_is_attributed_to_the_billing_provider():
    sellers = [
        ("Anthropic", "Amazon Web Services, Inc.", "Claude Sonnet 4.5 (Amazon Bedrock Edition)"),
        ("Google Cloud", "A Reseller", "Vertex AI"),
        ("Mistral AI", "Mistral AI", "API"),
    ]
    header = "ChargePeriodStart,BilledCost,ChargeDescription,ProviderName,InvoiceIssuerName,ServiceName"
    bill = parse_bill(build_csv(header, [["2026-03-02", 1, "Input tokens", *seller] for seller in sellers]))
    assert sorted(line.provider for line in bill.lines) == ["aws", "google", "mistral"]


def test_every_format_module_is_registered():
    names = {module.name for module in pkgutil.iter_modules(formats.__path__)}
    assert names - {"layout", "meters", "registry"} == {module.__name__.rpartition(".")[2] for module in FORMAT_MODULES}
