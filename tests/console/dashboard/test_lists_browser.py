"""The controls of a list, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.console.dashboard.conftest import open_admin_page
from tests.ledger.billing.sample_bills import make_call
from tests.support.ledger import store_usage_events


@pytest.mark.slow
def test_a_list_in_a_preview_keeps_the_preview_and_a_download_gets_its_name(browser, url, db):
    store_usage_events(db, [make_call(1, index + 1, tenant=f"東京-{index:02}") for index in range(53)])
    with open_admin_page(browser, url, "/months/2026-03") as page:
        page.get_by_label("Tax of openai").fill("100")
        page.get_by_role("button", name="Preview").click()
        tenants = page.locator("#preview [data-list=tenants]")
        tenants.locator("#tenants-next-bottom").click()
        expect(tenants).to_contain_text("51 to 53 of 53 tenants")
        expect(tenants.locator("#tenants-next-top")).to_be_in_viewport()
        tenants.get_by_role("searchbox").fill("-07")
        tenants.get_by_role("searchbox").press("Enter")
        expect(tenants).to_have_attribute("data-row-count", "1")
        expect(page.locator("#invoiced")).to_contain_text("$1,531.00")

        page.get_by_role("button", name="Close the month").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV of 東京-52").click()
        assert download.value.suggested_filename == "tokenbook-statement-2026-03_tenant-東京-52.csv"

        page.get_by_role("link", name="Download CSV").evaluate("link => link.href = '/months/2026-01/statement.csv'")
        page.get_by_role("link", name="Download CSV").click()
        expect(page.locator("#error-toast")).to_have_text("The download failed. 2026-01 is not closed.")
        assert "404" in page.errors.pop()
