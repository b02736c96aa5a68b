from datetime import date
from decimal import Decimal

import pytest

from tests.ledger.billing.sample_bills import make_upload
from tests.ledger.billing.sample_workbooks import build_workbook
from tokenbook_ledger.billing.closing.revenue import read_revenue
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange

MARCH = DateRange.parse_month("2026-03")


def test_revenue_of_other_months_is_ignored():
    rows = "month,customer,revenue\n2026-03,NULL,1\nMar-26,NULL,2\n2026-03-31,NULL,4\n04/2026,NULL,8\n"
    assert read_revenue(make_upload(rows), MARCH) == {"NULL": 7}


@pytest.mark.parametrize(
    ("rows", "revenue"),
    [
        ("2026-03,a,1\n2026-03,b,2\n2026-03,Total,3\n2026-04,a,4\n2026-04,Total,4\n,Grand total,7", {"a": 1, "b": 2}),
        ("2026-03,a,1\n2026-03,Total Energies,9\n,,10", {"a": 1, "Total Energies": 9}),
        ("2026-03,a,5\n2026-03,Total Energies,5", {"a": 5, "Total Energies": 5}),
    ],
)
def test_totals_rows_are_not_tenants(rows, revenue):
    assert read_revenue(make_upload(f"month,tenant,revenue\n{rows}"), MARCH) == revenue


@pytest.mark.parametrize("rows", ["a,1\nb,", "a,1\nb,n/a", "b,1\nb,", "b,1\nb,-"])
def test_a_row_without_an_amount_is_rejected(rows):
    with pytest.raises(UserError, match="A row of 'b' has no revenue"):
        read_revenue(make_upload(f"tenant,revenue\n{rows}"), MARCH)


@pytest.mark.parametrize(
    "content",
    ["tenant,revenue\na,1\nTotal,\nSource: ERP,", "month,tenant,revenue\n2026-03,a,1\n2026-04,a,n/a\nDraft,,"],
)
def test_footnotes_and_other_months_need_no_amount(content):
    assert read_revenue(make_upload(content), MARCH) == {"a": 1}


def test_day_and_month_order_is_detected_from_the_whole_file():
    assert read_revenue(make_upload("date,tenant,revenue\n03/01/2026,a,1\n15/03/2026,a,2\n"), MARCH) == {"a": 2}


def test_tenants_that_differ_in_one_letter_are_never_merged():
    content = "tenant,revenue\nMüller,100\nMöller,900\n"
    assert read_revenue(make_upload(content), MARCH) == {"Müller": 100, "Möller": 900}
    assert read_revenue(make_upload("tenant,revenue\nE2,1\nE²,2\n"), MARCH) == {"E2": 1, "E²": 2}
    with pytest.raises(UserError, match=r"not UTF-8: the byte 0xFC .* Windows-1252 .* save it as CSV UTF-8"):
        read_revenue(make_upload(content.encode("cp1252")), MARCH)
    with pytest.raises(UserError, match="damaged by a wrong encoding"):
        read_revenue(make_upload(content.encode("cp1252").decode(errors="replace")), MARCH)


@pytest.mark.parametrize(
    "content", ["tenant,Revenue (₪)\na,1", "tenant,revenue\na,1 zł", "tenant,revenue,currency\na,1,AUD"]
)
def test_revenue_in_another_currency_is_rejected(content):
    with pytest.raises(UserError, match="Add a column revenue_usd"):
        read_revenue(make_upload(content), MARCH)


def test_revenue_is_read_from_the_dollar_column():
    content = "tenant,revenue,currency,revenue_usd\na,100,EUR,108.01\nb,5,USD,5\n"
    assert read_revenue(make_upload(content), MARCH) == {"a": Decimal("108.01"), "b": 5}


def test_revenue_is_read_from_a_workbook():
    rows = [["Revenue"], ["Month", "Tenant", "Revenue"], [date(2026, 3, 1), 1001, 9.125], [date(2026, 4, 1), 1001, 1]]
    content = build_workbook({"Notes": [["Draft"]], "Revenue": rows})
    assert read_revenue(make_upload(content), MARCH) == {"1001": Decimal("9.125")}
