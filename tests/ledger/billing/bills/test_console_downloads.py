import json
from datetime import date
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import make_timestamp, parse_bill, run_reconciliation, to_unix_seconds
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.billing.bills.coverage import generate_coverage
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateFilter, DateRange

COST_EXPLORER = """\
"Service","Claude Haiku 4.5 ( Bedrock Edition)($)","Bedrock($)","Lambda($)","Total costs($)"
"Service total","6.5","0.25","12","18.75"
"2026-03-09","2","","4","6"
"2026-03-10","4.5","0.25","8","12.75"
"2026-03-11","","","","0"
"""
GOOGLE_REPORT = """\
Date,Service description,SKU description,Usage amount,Usage unit,List cost ($),Negotiated savings ($),\
Savings programs ($),Other savings ($),Unrounded subtotal ($),Subtotal ($)
2026-03-09,Vertex AI,Gemini 2.5 Flash Text Input - Predictions,"20,000,000",count,6.00,-0.50,0.00,-2.00,3.504000,3.50
2026-03-09,Cloud Run,CPU Allocation Time,50,second,1.00,0.00,0.00,0.00,1.000000,1.00
,,,,,,,,Subtotal,4.504000,4.50
,,,,,,,,Tax,0.450000,0.45
,,,,,,,,Filtered total,4.954000,4.95
"""
GOOGLE_COST_TABLE = """\
Invoice number,42,
Currency,AUD,
Currency exchange rate,1.6,
Total amount due,$88.00,
Service description,SKU description,Credit type,Cost type,Usage start date,Usage end date,Unrounded cost ($),Cost ($)
Vertex AI,Gemini 2.5 Flash Text Input - Predictions,,Usage,2026-03-09,2026-03-09,80.000000,80.00
,,,Tax,,,8.000000,8.00
,,,Rounding error,,,0.000000,0.00
,,,Total,,,88.000000,88.00
"""
AZURE_USAGE = """\
SubscriptionName,Date,ServiceName,ServiceType,ServiceRegion,ServiceResource,Quantity,Cost
Main,03/09/2026,Foundry Models,Azure OpenAI,All,GPT 5 Mini Inpt Glbl 1M Tokens,10,2.500000
Main,03/10/2026,Storage,Tables,All,Batch Write Operations,2E-04,0.400000
"""


def test_cost_explorer_has_a_line_for_each_model_service_and_day():
    bill = parse_bill(COST_EXPLORER)
    lines = sorted((line.day.day, line.model, line.cost_usd) for line in bill.lines)
    assert lines == [(9, "Claude Haiku 4.5", 2), (10, "", 0.25), (10, "Claude Haiku 4.5", 4.5)]
    assert (bill.file_total_usd, dict(bill.omitted_usd_by_service)) == (18.75, {"Lambda": 12})
    assert bill.days == DateRange(date(2026, 3, 9), date(2026, 3, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COST_EXPLORER.replace('"Service', '"Usage type'), "set Dimension to Service"),
        ('"Service","Total costs($)"\n"2026-03-09","6"\n', "only totals"),
        (COST_EXPLORER.replace("03-10", "04-01").replace("03-11", "05-01"), "set Granularity to Daily"),
        (COST_EXPLORER.replace("($)", "(€)"), "are in EUR"),
        (GOOGLE_REPORT.replace("Date,", "Project,"), "group by Date > SKU"),
        (GOOGLE_REPORT.replace("($)", "(₩)"), "are in KRW"),
        (GOOGLE_COST_TABLE.replace("09,80", "10,80"), "runs from 2026-03-09 .* group by Date > SKU"),
        (GOOGLE_COST_TABLE.replace("Currency exchange rate,1.6,\n", ""), "are in AUD, and the file has no rate"),
        (GOOGLE_COST_TABLE.replace("Currency,AUD,\n", ""), "have no currency"),
        (GOOGLE_COST_TABLE.replace("1.6", '"1,600"'), "exchange rate '1,600' above the header is ambiguous"),
    ],
)
def test_unusable_download_is_rejected_with_the_setting_to_change(content, message):
    with pytest.raises(UserError, match=message):
        parse_bill(content)


def test_cost_explorer_agrees_with_a_marketplace_model_and_an_amazon_model(db):
    usage = {"provider": "aws", "ts": make_timestamp(10), "billed_input_tokens": 0, "billed_output_tokens": 100_000}
    costs = {"anthropic.claude-haiku-4-5-20251001-v1:0": "0.55", "amazon.nova-pro-v1:0": "0.32"}
    store_usage_events(
        db, [make_usage_event(model=model, reported_cost_usd=usd, **usage) for model, usd in costs.items()]
    )
    header = "Service,Claude Haiku 4.5 ( Bedrock Edition)($),Bedrock($),Bedrock AgentCore($),Total costs($)"
    report = run_reconciliation(db, f"{header}\n2026-03-10,0.55,0.32,5,5.87\n2026-03-11,,,,0\n")
    assert (report.invoiced_usd, report.disputed_usd) == (Decimal("0.87"), 0)


def test_single_cost_explorer_row_needs_its_day_as_the_period():
    content = '"Service","Bedrock($)","Total costs($)"\n"2026-03-01","6","6"\n'
    with pytest.raises(UserError, match="add --from 2026-03-01 --to 2026-03-02"):
        parse_bill(content)
    assert parse_bill(content, date_filter=DateFilter.parse("2026-03-01", "2026-03-02")).file_total_usd == 6


def test_google_report_separates_credits_and_states_the_omitted_tax():
    bill = parse_bill(GOOGLE_REPORT)
    lines = [(line.charge, line.cost_usd, line.tokens) for line in bill.lines]
    assert lines == [("usage", Decimal("5.504"), 20_000_000), ("credit", -2, None)]
    assert bill.file_total_usd == Decimal("4.954")
    assert bill.omitted_usd_by_service == {"Cloud Run": 1, "Tax": Decimal("0.45")}
    assert "US dollars were assumed" in bill.notes[-1]


def test_google_cost_table_in_australian_dollars_is_converted_at_its_own_rate():
    bill = parse_bill(GOOGLE_COST_TABLE)
    assert [(line.cost_usd, line.currency, line.original_cost) for line in bill.lines] == [(50, "AUD", 80)]
    assert bill.notes[-1].endswith("Converted 88.00 AUD to 55.00 USD at the file's rate of 1 USD = 1.6 AUD.")
    assert (bill.file_total_usd, bill.omitted_usd_by_service) == (55, {"Tax": 5})


def test_azure_usage_download_states_the_assumed_currency():
    bill = parse_bill(AZURE_USAGE)
    assert [(line.day, line.model, line.cost_usd) for line in bill.lines] == [(date(2026, 3, 9), "gpt-5-mini", 2.5)]
    assert "US dollars were assumed" in bill.notes[0]
    assert parse_bill(AZURE_USAGE, currency="USD").notes == ()
    assert parse_bill(AZURE_USAGE, currency="GBP", exchange_rate="1 GBP = 1.2 USD").lines[0].cost_usd == 3


@pytest.mark.parametrize("dates", [("03/09/2026", "03/09/2026"), ("09/03/2026", "10/03/2026")])
def test_azure_dates_are_not_assumed_to_be_month_first_without_evidence(dates):
    content = AZURE_USAGE.replace("03/09/2026", dates[0]).replace("03/10/2026", dates[1])
    with pytest.raises(UserError, match="is ambiguous"):
        parse_bill(content)
    assert parse_bill(content, date_filter=DateFilter.parse("2026-03", "2026-04")).lines[0].day == date(2026, 3, 9)


def test_openai_images_usage_reports_its_counts_and_covers_no_day():
    results = [{"images": 4, "num_model_requests": 2}, {"images": 3, "num_model_requests": 3}]
    bucket = {"start_time": to_unix_seconds(9), "end_time": to_unix_seconds(10), "results": results}
    bill = parse_bill(json.dumps({"data": [bucket]}))
    assert (bill.lines, bill.file_total_usd, list(generate_coverage(bill))) == ([], None, [])
    assert "Images: 7. Requests: 5." in bill.notes[0]
