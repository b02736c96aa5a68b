"""The rates pages, the audit log and the menu in real Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.console.dashboard.test_browser import assert_heading, parse_query
from tests.support.ledger import make_usage_event, store_usage_events

LONG_MODEL = "house-" + "x" * 190
LONG_REASON = "Quote-" + "7" * 300


def assert_fits_viewport(page):
    overflows = "nodes => nodes.map(node => node.scrollWidth - node.clientWidth)"
    assert not any(page.locator("html, .scroll").evaluate_all(overflows))


@pytest.mark.slow
def test_an_admin_prices_a_model_in_a_closed_month(admin_page, db, sample_ledger):
    page, month = admin_page, sample_ledger.closed_month
    store_usage_events(db, [make_usage_event(model=LONG_MODEL, ts=f"{month}-02T00:00:00Z")])
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"/rates?from={month}&models.search=house&back=/alerts")
    page.get_by_role("link", name="Set a price").click()
    page.get_by_label("Input").fill("2,5")
    page.get_by_label("Output").fill("10")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_label("Input")).to_have_accessible_description(
        "Write the number with a decimal point and no comma, as in 1234.50."
    )
    expect(page.get_by_label("Input")).to_be_focused()
    page.get_by_label("Input").fill("25")
    page.keyboard.press("Enter")
    expect(page.locator("#preview")).to_contain_text("input_mtok")
    page.get_by_label("Input").fill("2.5")
    expect(page.locator("#preview")).to_have_count(0)
    page.keyboard.press("Enter")
    page.get_by_label("Reason").fill(LONG_REASON)
    assert_fits_viewport(page)
    page.keyboard.press("Enter")

    expect(page.locator("#change")).to_have_text("+$0.0035")
    expect(page.locator("#preview")).to_contain_text("This changes a closed month")
    with page.expect_download() as download:
        page.get_by_role("link", name="download the card").click()
    assert "input_mtok = 2.5\n" in Path(download.value.path()).read_text()
    page.get_by_label("Reason").fill("Price the month")
    page.get_by_role("button", name="Re-price").click()
    page.get_by_role("link", name="Continue").click()
    assert_heading(page, "Alerts")

    page.get_by_role("link", name="Audit log").click()
    expect(page.locator("#audit li").first).to_contain_text("Recorded cost: +$0.0035")
    expect(page.locator("#audit")).to_contain_text(LONG_REASON)
    assert_fits_viewport(page)
    page.get_by_role("navigation").get_by_role("link", name="Rates").click()
    expect(page.locator("#models tr", has_text=LONG_MODEL)).to_contain_text("$2.50")
    assert parse_query(page) == {"from": [month], "provider": ["openai"]}
    assert_fits_viewport(page)


@pytest.mark.slow
def test_the_period_and_the_provider_survive_every_page_of_the_menu(admin_page, sample_ledger):
    page, expected_query = admin_page, {"from": [str(sample_ledger.day)], "provider": ["openai"]}
    page.goto(f"/explore?from={sample_ledger.day}&provider=openai")
    for label in ("Reconciliation", "Budgets", "Rates", "Pipeline", "Audit log", "Runs", "Overview"):
        link = page.get_by_role("navigation").get_by_role("link", name=label, exact=True)
        link.click()
        expect(link).to_have_attribute("aria-current", "page")
        if label not in ("Budgets", "Pipeline", "Audit log"):
            assert parse_query(page) == expected_query, label
