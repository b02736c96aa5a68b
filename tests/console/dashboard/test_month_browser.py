"""A finance user's whole month in Chromium, from a bill with a gap to a downloaded statement."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.console.dashboard.test_browser import assert_amount, assert_heading, download_csv
from tests.ledger.billing.sample_bills import build_sheet, make_call
from tests.support.console import ADMIN_TOKEN
from tests.support.ledger import store_usage_events
from tokenbook_console.dashboard.session import build_sign_in_link

pytestmark = pytest.mark.slow


def choose_file(page, label, content):
    page.get_by_label(label).set_input_files({"name": "march.csv", "mimeType": "text/csv", "buffer": content.encode()})


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def confirm_preview(page, button_name):
    page.get_by_label("Reason").fill("The contract's rate")
    click_button(page, button_name)


def test_admin_goes_from_a_bill_with_a_gap_to_a_downloaded_statement(page, url, db):
    """Globex's call has 100,000 output tokens of a model without a list price, for which the bill charges $42."""
    store_usage_events(db, [make_call(2, 100, tenant="acme"), make_call(2, 1, tenant="globex", model="in-house")])
    page.goto(build_sign_in_link(url, ADMIN_TOKEN).replace("/#", "/reconciliation#"))

    choose_file(page, "Upload a bill", build_sheet((2, 100), (2, 42, "in-house")))
    click_button(page, "Preview the import")
    click_button(page, "Confirm the import")
    expect(page.locator("#bills")).to_contain_text("march.csv")
    assert_amount(page.locator("#gap"), Decimal(42))
    expect(page.locator("#causes")).to_contain_text("Unpriced")

    page.get_by_role("link", name="Statement for March 2026").click()
    blocker = page.locator("#checklist li", has_text="Blocks the close")
    expect(blocker).to_contain_text("There is no price for openai in-house, in 1 call of globex")
    blocker.get_by_role("link").click()
    page.get_by_label("Input", exact=True).fill("100")
    page.get_by_label("Output", exact=True).fill("420")
    click_button(page, "Preview")
    confirm_preview(page, "Add to the card")
    expect(page.locator("#change")).to_have_text("+$42.00")
    confirm_preview(page, "Re-price")
    page.get_by_role("status").get_by_role("link", name="Continue").click()

    expect(page.locator("#checklist")).to_contain_text("Nothing blocks the close")
    page.get_by_label("Invoice total of openai").fill("$153.36")
    page.get_by_label("Credits of openai").fill("(14.20)")
    page.get_by_label("Tax of openai").fill("25,56")
    choose_file(page, "Revenue file", "tenant,revenue\nacme,200\nglobex,40\n")
    click_button(page, "Preview")
    assert_amount(page.locator("#preview #invoiced"), Decimal("153.36"))
    click_button(page, "Close the month")
    assert_heading(page, "Statement for March 2026")

    rows = download_csv(page, page.get_by_role("link", name="Download CSV").click)
    parts = {"metered_usd": "142", "unexplained_usd": "0", "credits_usd": "-14.20", "tax_usd": "25.56"}
    for name, total in (parts | {"total_usd": "153.36"}).items():
        assert sum(Decimal(row[name]) for row in rows) == Decimal(total), name
    assert [sum(Decimal(row[name]) for name in parts) for row in rows] == [Decimal(row["total_usd"]) for row in rows]
    assert [(row["tenant"], row["total_usd"], row["margin_usd"], row["status"]) for row in rows] == [
        ("acme", "108", "92", "closed"),
        ("globex", "45.36", "-5.36", "closed"),
    ]
    [row] = download_csv(page, page.get_by_role("link", name="CSV of globex").click)
    assert (row["tenant"], row["metered_usd"], row["total_usd"]) == ("globex", "42", "45.36")
