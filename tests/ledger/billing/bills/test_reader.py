import gzip
import io
import json
from datetime import date
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import build_csv, parse_bill
from tokenbook_ledger.billing.bills.files import aggregation
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.files.unpacking import MAX_LINE_CHARS
from tokenbook_ledger.billing.bills.formats.registry import LAYOUTS
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.billing.bills.reader import read_bill
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateFilter

SHEET_HEADER = "date,provider,model,cost\n"


def to_fullwidth(text):
    return "".join(chr(ord(letter) + 0xFEE0) for letter in text)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffMarch bill\n\nDate,Provider,Model,Cost (USD)\r\n,,,\r\n"
        '2026-03-14,OpenAI,gpt-4o,"$1,234.50"\r\nTotal,,,1234.5\n',
        "sep=;\nDATE;PROVIDER;MODEL;COST\n14.03.2026;openai;gpt-4o;1.234,50\n\nGenerated 2026-04-01 by finance\n",
        "cost\tmodel\tprovider\tdate\tnote\n1234.5\tgpt-4o\topenai\t3/14/26\n",
        to_fullwidth("date") + ",provider,model,cost\n" + to_fullwidth("2026-03-14") + ",openai,m,1234.5",
        SHEET_HEADER + '"Mar 14, 2026",openai,gpt-4o,1.2345E3\n',
        SHEET_HEADER + "14-Mar-26,openai,gpt-4o,1300\n" + SHEET_HEADER + "46095,openai,gpt-4o,(65.50)",
        SHEET_HEADER + "2026-03-13T20:00:00-08:00,openai,gpt-4o,1234.5\n",
    ],
)
def test_spreadsheet_variants_are_parsed(content):
    [line] = parse_bill(content).lines
    assert (line.provider, line.day, line.cost_usd) == ("openai", date(2026, 3, 14), Decimal("1234.5"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHEET_HEADER + "03/04/2026,openai,m,1\n", r"'03/04/2026' \(line 2, column 'date'\) is ambiguous"),
        (SHEET_HEADER.replace(",", ";") + "2026-03-04;openai;m;1,234\n", "'1,234' .* is ambiguous"),
        (SHEET_HEADER + "2026-03-04,openai,m,1,25\n", "has 5 cells"),
        (SHEET_HEADER + '2026-03-04,openai,m,"1,25"\n2026-03-04,openai,m,1.25\n', "decimal comma"),
        (SHEET_HEADER + "2026-03-04,openai,m,NaN\n", "not a number"),
        (SHEET_HEADER + "2026-03-04,openai,m,1e99\n", "too large"),
        (SHEET_HEADER + "2026-03-04,openai,m\n", "no cost"),
        (SHEET_HEADER + "2026-03,openai,m,1\n", "not a date"),
        (SHEET_HEADER + ",openai,m,1\n", "has no date"),
        (SHEET_HEADER + "2026-03-04,openai,m,1\n2026-03-04,openai,Subtotal,1\n", "is a total"),
        ("invoice.month,sku.description,cost\n202603,Gemini Input,1\n", "monthly rows"),
        (SHEET_HEADER, "no rows"),
        ("start_time,amount_value,amount_currency\n1773446400,,usd\n", "no cost"),
        pytest.param(SHEET_HEADER + "2026-03-04,openai,m,1" + "," * 5000, "got 5004", id="too-many-cells"),
        ("name,age\nx,1\n", "no bill format"),
        (bytes(range(128)), "no bill format"),
        (
            "date,provider,model,Cost (€)\n2026-03-04,openai,m,1\n".encode("cp1252"),
            "not UTF-8: the byte 0x80.*CSV UTF-8",
        ),
        (SHEET_HEADER.encode("utf-16"), "not UTF-8"),
        (b"\xd0\xcf\x11\xe0", r"\.xls format"),
        ("", "empty"),
        ('{"data": [', "truncated"),
        ('{"data": [], "has_more": true}', "has_more"),
        (gzip.compress(SHEET_HEADER.encode() * 99)[:-9], "truncated"),
    ],
)
def test_errors_name_the_file_and_the_cause(content, message):
    with pytest.raises(UserError, match=f"bill.csv: .*{message}"):
        parse_bill(content)


def test_unknown_format_error_lists_every_layout():
    with pytest.raises(UserError) as raised:
        parse_bill("name,age\nx,1\n")
    assert [layout.name for layout in LAYOUTS if layout.name not in str(raised.value)] == []


def test_json_with_too_many_fields_is_rejected():
    with pytest.raises(UserError, match="more than 2,000 field names"):
        parse_bill(json.dumps({f"field_{index}": 1 for index in range(2001)}))


def test_invalid_utf8_after_the_first_block_is_rejected():
    rows = "2026-03-04,openai,m,1\n" * (MAX_LINE_CHARS // 20) + "2026-03-04,openai,é,1\n"
    with pytest.raises(UserError, match="not UTF-8: the byte 0xE9"):
        parse_bill((SHEET_HEADER + rows).encode("cp1252"))


@pytest.mark.parametrize("prefix", [b"", SHEET_HEADER.encode()])
@pytest.mark.parametrize("is_gzipped", [False, True])
def test_long_line_is_rejected_before_the_rest_of_the_file_is_read(prefix, is_gzipped):
    blocks = [prefix, *[b"a," * (MAX_LINE_CHARS // 2)] * 8]
    file = io.BytesIO(b"".join(gzip.compress(block, 0) if is_gzipped else block for block in blocks))
    with pytest.raises(UserError, match="A line is longer than 1,048,576 characters"):
        read_bill(Upload("bill.csv", file), ReadOptions())
    assert file.tell() < 2 * MAX_LINE_CHARS


def test_rows_are_intact_across_block_boundaries():
    row_count = MAX_LINE_CHARS // 100
    bill = parse_bill("date,provider,model,cost,note\r\n" + f"2026-03-04,openai,m,1,{'é' * 200}\r\n" * row_count)
    assert bill.file_total_usd == row_count


def test_date_filter_disambiguates_a_date():
    bill = parse_bill(SHEET_HEADER + "03/04/2026,openai,m,1\n", date_filter=DateFilter.parse("2026-04", "2026-05"))
    assert bill.days.start == date(2026, 4, 3)


def test_a_credit_is_negative_however_it_is_signed():
    rows = [["2026-03-01", "openai", name, cost, "Credit"] for name, cost in (("a", 5), ("b", -2))]
    assert [line.cost_usd for line in parse_bill(build_csv("date,provider,model,cost,charge", rows)).lines] == [-5, -2]


PERIOD_HEADERS = {
    "lineItem/UsageStartDate,lineItem/UsageEndDate,lineItem/UnblendedCost,lineItem/ProductCode": "AmazonBedrock",
    "ChargePeriodStart,ChargePeriodEnd,BilledCost,ProviderName": "OpenAI",
    "usage_start_time,usage_end_time,cost,sku.description": "Gemini 2.5 Pro Input",
    "starting_at,ending_at,amount,model": "claude-haiku-4-5",
    "start_time_iso,end_time_iso,amount_value,line_item": "whisper",
}


@pytest.mark.parametrize(("header", "label"), PERIOD_HEADERS.items())
def test_monthly_rows_are_rejected(header, label):
    assert len(parse_bill(build_csv(header, [["2026-03-01T00:00:00Z", "2026-03-02T00:00:00Z", 1, label]])).lines) == 1
    with pytest.raises(UserError, match="Export daily or hourly rows"):
        parse_bill(build_csv(header, [["2026-03-01T00:00:00Z", "2026-04-01T00:00:00Z", 1, label]]))


def test_tax_and_other_services_may_span_the_month():
    rows = [["2026-03-01", "2026-04-01", 1, *kind] for kind in (("AmazonBedrock", "Tax"), ("AmazonS3", "Usage"))]
    bill = parse_bill(build_csv(f"{next(iter(PERIOD_HEADERS))},lineItem/LineItemType", rows))
    assert ([line.charge for line in bill.lines], bill.file_total_usd) == (["tax"], 2)


def test_other_cloud_services_do_not_count_towards_max_groups(monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_GROUPS", 6)
    rows = [
        ["2026-03-01", 1, product, f"type-{index}"] for product in ("AmazonBedrock", "AmazonEC2") for index in range(4)
    ]
    header = "lineItem/UsageStartDate,lineItem/UnblendedCost,lineItem/ProductCode,lineItem/UsageType"
    bill = parse_bill(build_csv(header, rows))
    assert (len(bill.lines), bill.row_count, bill.file_total_usd) == (4, 8, 8)
    with pytest.raises(UserError, match="more than 6 distinct lines"):
        parse_bill(build_csv(header, rows).replace("EC2", "Bedrock2"))


def test_each_other_service_is_one_group_for_all_hours(monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_GROUPS", 20)
    rows = [[f"2026-03-{day:02}T05:00Z", 1, f"Service{index}"] for day in range(1, 11) for index in range(10)]
    bill = parse_bill(build_csv("lineItem/UsageStartDate,lineItem/UnblendedCost,lineItem/ProductCode", rows))
    assert bill.omitted_usd_by_service == {f"Service{index}": 10 for index in range(10)}
    assert (bill.row_count, len(list(bill.days))) == (100, 10)


@pytest.mark.parametrize(("header", "label"), PERIOD_HEADERS.items())
def test_missing_cost_is_rejected_even_in_a_group_with_a_cost(header, label):
    header, label = (f"{header},ServiceName", [label, "API"]) if "Billed" in header else (header, [label])
    with pytest.raises(UserError, match="2026-03-01 has no cost"):
        parse_bill(build_csv(header, [["2026-03-01", "2026-03-02", cost, *label] for cost in (1, "n/a")]))
