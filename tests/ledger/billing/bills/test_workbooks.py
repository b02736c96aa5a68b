import io
from datetime import date, datetime, time
from decimal import Decimal
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from tests.ledger.billing.sample_bills import parse_bill
from tests.ledger.billing.sample_workbooks import build_workbook
from tokenbook_ledger.billing.bills.files import workbooks
from tokenbook_ledger.errors import UserError

HEADER = ["Date", "Provider", "Model", "Cost"]
SHEET_PART = "xl/worksheets/sheet1.xml"


def build_rows(*costs):
    return [HEADER, *([date(2026, 3, 4), "openai", f"model-{index}", cost] for index, cost in enumerate(costs))]


def replace_in_sheet(old, new):
    """Return a workbook of one cost of 5, with `old` replaced by `new` in the XML of its worksheet."""
    output = io.BytesIO()
    with ZipFile(io.BytesIO(build_workbook({"Bill": build_rows(5)}))) as source, ZipFile(output, "w") as target:
        assert old in source.read(SHEET_PART)
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content.replace(old, new) if name == SHEET_PART else content, ZIP_DEFLATED)
    return output.getvalue()


def test_date_and_number_cells_are_read_below_a_title():
    rows = [
        ["AI spend"],
        [],
        [None, *HEADER],
        [None, date(2026, 3, 4), "openai", "a", 1.234, "a remark outside the table"],
        [None, datetime.combine(date(2026, 3, 5), time(13, 30)), "openai", "b", 0.1 + 0.2],
        [None, "2026-03-06", "openai", "c", "1,000.50"],
        [None, "Total", None, None, 1002.034],
    ]
    bill = parse_bill(build_workbook({"Bill": rows}))
    lines = [(line.day.day, line.hour, line.cost_usd) for line in bill.lines]
    assert (lines, bill.notes) == ([(4, 0, Decimal("1.234")), (5, 13, Decimal("0.3")), (6, 0, Decimal("1000.5"))], ())


def test_only_the_visible_worksheet_with_a_bill_is_read():
    sheets = {"Empty": [], "Notes": [["Prepared by finance"]], "Draft": build_rows(9), "Bill": build_rows(5)}
    bill = parse_bill(build_workbook(sheets, hidden_sheets=["Draft"]))
    assert (bill.file_total_usd, bill.notes) == (5, ("bill.csv: Only the worksheet 'Bill' was read.",))


def test_several_bills_need_a_sheet_name():
    content = build_workbook({"March": build_rows(5), "Copy": build_rows(7)})
    with pytest.raises(UserError, match=r"'March', 'Copy'.*--sheet"):
        parse_bill(content)
    with pytest.raises(UserError, match=r"no worksheet 'April'. It has: 'March', 'Copy'"):
        parse_bill(content, sheet="April")
    assert parse_bill(content, sheet="Copy").file_total_usd == 7


@pytest.mark.parametrize(
    "number_format",
    ["#,##0.00", "0.00E+00", '"$"#,##0.00_);[Red]("$"#,##0.00)', "[$$-409]0.00", '_("$"* #,##0.00_)', "[$USD] 0.00"],
)
def test_dollar_formats_are_not_converted(number_format):
    assert parse_bill(build_workbook({"Bill": build_rows(5)}, number_format)).file_total_usd == 5


@pytest.mark.parametrize(
    ("number_format", "message"),
    [
        ('#,##0.00\\ "€"', "are in EUR"),
        ("#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", "are in EUR"),
        ("\\£#,##0.00", "are in GBP"),
        ("[$CHF-807] 0.00", "are in CHF"),
        ("[$$-C09]#,##0.00", "are in AUD"),
        ("[$$-en-CA]#,##0.00", "are in CAD"),
        ('0.00 "zł"', "'zł', which is not known to be US dollars"),
    ],
)
def test_currency_of_a_number_format_is_not_read_as_dollars(number_format, message):
    with pytest.raises(UserError, match=message):
        parse_bill(build_workbook({"Bill": build_rows(5)}, number_format))


def test_rows_outside_the_declared_range_are_read():
    assert parse_bill(replace_in_sheet(b'ref="A1:D2"', b'ref="A1:A1"')).file_total_usd == 5


@pytest.mark.parametrize(
    ("build_content", "message"),
    [
        (lambda: build_workbook({"Bill": build_rows(1.234, "1,25")}), "decimal comma"),
        (lambda: build_workbook({"Bill": build_rows("#REF!")}), r"'#REF!' \(line 2, column 'Cost'\) is not a number"),
        (lambda: build_workbook({"Bill": build_rows("=1+1")}), "has no cost"),
        (lambda: build_workbook({"Bill": []}), "empty"),
        (lambda: build_workbook({"Bill": [["name", "age"]]}), "no bill format"),
        (lambda: build_workbook({"Bill": build_rows(5)})[:-40], "corrupt or truncated"),
        (lambda: replace_in_sheet(b"</sheetData>", b""), "corrupt or truncated"),
        (lambda: replace_in_sheet(b"<worksheet", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet'), "corrupt"),
        (lambda: replace_in_sheet(b"<sheetData>", b"<sheetData>" + b" " * 2**21), "compression ratio is above 100"),
    ],
)
def test_invalid_workbook_is_rejected(build_content, message):
    with pytest.raises(UserError, match=message):
        parse_bill(build_content())


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_CELLS", "spans over 100 cells"),
        ("MAX_WORKBOOK_BYTES", "after decompression"),
        ("_MAX_ROW_BYTES", "oversized row"),
    ],
)
def test_workbook_size_is_limited(monkeypatch, limit, message):
    monkeypatch.setattr(workbooks, limit, 100)
    with pytest.raises(UserError, match=message):
        parse_bill(replace_in_sheet(b'<row r="2"', b'<row r="2000000000"'))


def test_other_zip_archive_is_rejected():
    output = io.BytesIO()
    with ZipFile(output, "w") as archive:
        archive.writestr("bill.csv", "date,provider,model,cost\n")
    with pytest.raises(UserError, match=r"not an \.xlsx workbook"):
        parse_bill(output.getvalue())
