"""The month's page over HTTP. test_month_browser.py follows a whole month in Chromium."""

import re
from decimal import Decimal

import pytest

from tests.console.dashboard.html_text import parse_csv
from tests.ledger.billing.sample_bills import build_sheet, make_call, run_reconciliation
from tests.support.console import build_auth_headers
from tests.support.ledger import store_usage_events
from tokenbook_ledger.billing.closing.store import list_closed_months

MONTH_PATH = "/months/2026-03"


@pytest.fixture(autouse=True)
def march_calls(db):
    store_usage_events(db, [make_call(1, 30, tenant="=Müller"), make_call(1, 10, tenant="")])


def get_digest(page):
    return re.search(r'name="digest" value="(\w+)"', page)[1]


def get_field_errors(page):
    return dict(re.findall(r'<small id="field-(\S+)-note" class="bad" role="alert">([^<]+)', page))


@pytest.mark.slow
def test_errors_are_beside_their_fields_and_entries_are_kept(api):
    fields = {"step": "preview", "invoice-openai": "$1,234.50", "tax-openai": "12%"}
    page = api.post(MONTH_PATH, data=fields, files={"revenue": ("revenue.csv", b"name\nacme\n")}).text
    assert get_field_errors(page).keys() == {"tax-openai", "revenue"}
    assert 'value="$1,234.50"' in page
    assert 'value="12%"' in page
    assert "Close the month" not in page
    page = api.post(MONTH_PATH, data=fields | {"tax-openai": "2000"}).text
    assert "less than its tax" in get_field_errors(page)["invoice-openai"]


def test_close_stops_if_the_preview_changed_or_a_blocker_is_not_acknowledged(api, db):
    stale_digest = get_digest(api.post(MONTH_PATH, data={"step": "preview"}).text)
    store_usage_events(db, [make_call(2, 1, tenant="globex", model="in-house")])
    fields = {"step": "confirm", "reason": "Agreed", "acknowledge-unpriced": "true"}
    page = api.post(MONTH_PATH, data=fields | {"digest": stale_digest}).text
    assert "changed after the preview" in page
    assert " checked" not in page
    fields["digest"] = get_digest(page)
    assert "acknowledge each blocker" in api.post(MONTH_PATH, data=fields | {"acknowledge-unpriced": ""}).text
    assert list_closed_months(db) == []
    assert api.post(MONTH_PATH, data=fields).json()["location"] == MONTH_PATH
    rows = parse_csv(api.get(f"{MONTH_PATH}/statement.csv"))
    assert {row["status"] for row in rows} == {"closed with acknowledged blockers: unpriced"}


def test_reader_sees_the_month_without_controls_and_with_its_period_in_the_menu(api, services):
    reader = build_auth_headers(services.tokens.create_token("finance", "read", None, "test"))
    page = api.get(f"{MONTH_PATH}?provider=openai", headers=reader).text
    assert "No bill is stored for openai" in page
    assert "<form" not in page
    assert 'href="/rates?from=2026-03&amp;to=2026-04&amp;provider=openai"' in page
    assert f'href="{MONTH_PATH}?provider=openai" aria-current="page"' in page


@pytest.mark.slow
def test_downloads_and_tables_have_the_adjustments_and_their_totals(api, db):
    api.post("/v1/statements/2026-03?tax=4").raise_for_status()
    revenue_file = ("revenue.csv", "tenant,revenue\n=Müller,50\n".encode())
    assert "stored" in api.post(MONTH_PATH, data={"step": "revenue"}, files={"revenue": revenue_file}).json()["message"]
    store_usage_events(db, [make_call(2, "0.004", tenant="=Müller"), make_call(2, "1.004", tenant="")])
    run_reconciliation(db, build_sheet((1, 39)))

    rows = parse_csv(api.get(f"{MONTH_PATH}/statement.csv"))
    expected_sums = {"total_usd": 44, "ledger_adjustment_usd": Decimal("1.008"), "bill_adjustment_usd": -1}
    assert {name: sum(Decimal(row[name] or 0) for row in rows) for name in expected_sums} == expected_sums
    assert rows[0]["margin_usd"] == "17"
    assert re.findall(r'"n">([-+]\$[\d.]+)<', api.get(MONTH_PATH).text) == [
        *("+$1.004", "+$0.004", "+$1.008"),
        *("-$1.00", "-$1.00"),
    ]
    for tenant, cell, total_usd in [("=Müller", "'=Müller", "33"), ("", "", "11")]:
        rows = parse_csv(api.get(f"{MONTH_PATH}/statement.csv", params={"tenant": tenant}))
        expected_rows = [(cell, total_usd, ""), (cell, "", "late events")]
        assert [(row["tenant"], row["total_usd"], row["cause"]) for row in rows] == expected_rows
        assert "margin_usd" not in rows[0]
