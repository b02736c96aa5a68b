"""The Budgets page in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.console.dashboard.sample_ledger import SCRIPT_MARKUP


@pytest.mark.slow
def test_an_admin_adds_finds_edits_and_removes_a_budget(admin_page, db):
    page = admin_page
    page.get_by_role("link", name="Budgets", exact=True).click()
    page.get_by_role("link", name="Add a budget").click()
    page.get_by_label("Name").fill("team a/b")
    page.get_by_label("Tenant").fill(SCRIPT_MARKUP)
    page.get_by_label("Limit in USD").fill("five")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert").first).to_contain_text("limit_usd: write a plain number")
    page.get_by_label("Limit in USD").fill("5")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("status")).to_contain_text(f"$5.00 per month for tenant {SCRIPT_MARKUP}")
    assert page.url.endswith("/budgets")

    page.goto("/budgets?definitions.search=TEAM")
    expect(page.locator("#definitions .list-length")).to_have_text("1 definition")
    page.locator("#definitions").get_by_role("link", name="team a/b").click()
    page.get_by_label("Limit in USD").fill("7")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("#history")).to_contain_text("limit_usd: 5 → 7")
    assert db.query_rows("SELECT tenant, limit_usd FROM stored_budgets") == [{"tenant": SCRIPT_MARKUP, "limit_usd": 7}]

    page.locator("#definitions").get_by_role("link", name="team a/b").click()
    page.get_by_text("Remove this budget").click()
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_role("status")).to_contain_text("Removed team a/b")
    assert db.query_rows("SELECT name FROM stored_budgets") == []
