"""The dashboard in real Chromium. The `page` fixture fails each test on a console error or a dialog."""

import csv
import re
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect

from tests.console.dashboard.conftest import open_path, serve_on_loopback
from tests.console.dashboard.sample_ledger import IMAGE_MARKUP, SCRIPT_MARKUP, SQL_METACHARACTERS, build_bill_csv
from tests.support.console import ADMIN_TOKEN
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.cli.roles import print_next_steps
from tokenbook_console.dashboard.filters import format_date_range
from tokenbook_console.local.data_directory import StackAddresses
from tokenbook_console.local.stack import LocalStack
from tokenbook_ledger.formatting import format_amount
from tokenbook_ledger.periods import DAY

pytestmark = pytest.mark.slow


def query_sum(db, column="billed_cost_usd", days=30, **fields):
    where = "".join(f" AND toString({name}) = {{{name}:String}}" for name in fields)
    return db.query_value(
        f"SELECT sum({column}) FROM usage_events WHERE ts > now() - INTERVAL {days} DAY{where}", fields
    )


def assert_amount(locator, amount, prefix="(≥ )?"):
    """Check the displayed text and the exact `value` attribute. `prefix` is a regular expression."""
    figure = locator.locator("data").first
    expect(figure).to_have_text(re.compile(f"^{prefix}{re.escape(format_amount(amount))}$"))
    assert Decimal(figure.get_attribute("value")) == amount


def assert_heading(page, text):
    expect(page.get_by_role("heading", name=text, exact=True)).to_be_visible()


def parse_query(page):
    return parse_qs(urlsplit(page.url).query)


def download_csv(page, trigger):
    with page.expect_download() as download:
        trigger()
    return list(csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines()))


def test_drill_down_from_the_overview_to_one_call_matches_sql(shared_page, shared_server):
    page, db, sample_ledger = shared_page, shared_server.db, shared_server.ledger
    page.get_by_role("link", name="Overview").click()
    assert "token" not in page.url
    billed, estimated = page.locator("#billed"), page.locator("#estimated")
    assert_amount(billed, query_sum(db))
    assert_amount(estimated, query_sum(db, "estimated_cost_usd"), prefix="~")
    get_style = "node => ['color', 'fontStyle'].map(name => getComputedStyle(node)[name])"
    assert not set(billed.locator("data").evaluate(get_style)) & set(estimated.locator("data").evaluate(get_style))
    expect(page.locator("#change .change")).to_have_text("unknown")  # both periods are lower bounds
    expect(page.locator("#completeness")).to_contain_text("1 call with no price")
    page.locator(".chart .point").first.wait_for(state="attached")
    get_bars = "chart => chart.data.filter(series => series.type === 'bar').map(series => [series.name, series.y])"
    traces = page.locator(".chart").evaluate(get_bars)
    assert sum(sum(y) for name, y in traces if "Estimated" not in name) == pytest.approx(float(query_sum(db)))

    page.locator("#top-tenant").get_by_role("link", name=SCRIPT_MARKUP).click()
    assert_heading(page, "By feature")
    assert_amount(page.locator("#spend tfoot"), query_sum(db, tenant=SCRIPT_MARKUP))
    page.locator("#spend").get_by_role("link", name=IMAGE_MARKUP).click()
    assert_heading(page, "By step")
    assert_amount(page.locator("#spend tr", has_text=SQL_METACHARACTERS), query_sum(db, step=SQL_METACHARACTERS))
    page.locator("#spend").get_by_role("link", name=SQL_METACHARACTERS).click()
    assert_heading(page, "By prompt version")
    page.locator("#spend").get_by_role("link", name="(no prompt version)").click()
    assert_heading(page, "Calls")
    expected_filters = {"tenant": [SCRIPT_MARKUP], "feature": [IMAGE_MARKUP], "step": [SQL_METACHARACTERS]}
    assert parse_query(page).items() >= expected_filters.items()
    page.reload()
    expect(page.locator("#calls tbody tr")).to_have_count(2)
    page.locator("#calls tbody a").first.click()
    assert_heading(page, "Call to gpt-4o")
    assert_amount(page.locator("#billed"), query_sum(db, event_id=str(sample_ledger.call.event_id)))
    expect(page.locator("#price")).to_contain_text("$2.50 per 1,000,000")
    page.get_by_role("link", name="Open its trace").click()
    assert_heading(page, "Trace ..")
    assert_amount(page.locator("#billed"), query_sum(db, trace_id=".."))
    expect(page.locator("#attempts")).to_contain_text("error 429")
    page.go_back()
    assert_heading(page, "Call to gpt-4o")


def test_explore_works_by_keyboard_and_keeps_the_selection_in_the_url_and_csv(shared_page, shared_server):
    page, db, sample_ledger = shared_page, shared_server.db, shared_server.ledger
    page.goto("/explore")
    assert_heading(page, "By tenant")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#main")).to_be_focused()
    page.locator("#group-2").focus()
    page.keyboard.type("f")
    assert_heading(page, "By tenant and feature")
    expect(page.locator("#group-2")).to_be_focused()

    page.get_by_text("Dates", exact=True).press("Enter")
    page.get_by_label("First day").fill(str(sample_ledger.day))
    page.get_by_label("Last day").fill(str(sample_ledger.day))
    page.keyboard.press("Enter")
    expect(page.locator("#main > header p")).to_have_text(f"{sample_ledger.day.day} {sample_ledger.day:%b %Y}, UTC")
    rows = download_csv(page, lambda: page.get_by_role("link", name="Download CSV").press("Enter"))
    assert [row["tenant"] for row in rows] == [SCRIPT_MARKUP, "acme", "", "'=1+1"]
    day_cost = db.query_value(f"SELECT sum(billed_cost_usd) FROM usage_events WHERE toDate(ts) = '{sample_ledger.day}'")
    assert sum(Decimal(row["billed_cost_usd"]) for row in rows) == day_cost

    page.get_by_text("Add a filter").press("Enter")
    for _ in ("field", "condition", "value"):
        page.keyboard.press("Tab")
    expect(page.locator(".filter-values label").nth(1)).to_have_text(SCRIPT_MARKUP)
    page.keyboard.type("acme\n")
    expect(page.locator(".chip")).to_contain_text("acme")
    assert set(parse_query(page)) == {"from", "to", "group_by", "tenant"}
    page.locator(".chart .point path").first.click(force=True)
    assert_heading(page, "Calls")
    assert parse_query(page) == {
        "tenant": ["acme"],
        "from": [f"{sample_ledger.day}T12:00:00Z"],
        "to": [f"{sample_ledger.day}T13:00:00Z"],
    }

    assert (
        download_csv(page, lambda: page.goto("/explore.csv?group_by=feature&tenant=%3D1%2B1"))[0]["feature"] == "<main>"
    )
    assert_heading(page, "Overview")


def test_the_filter_control_excludes_several_values_and_reversed_dates_are_swapped(shared_page, shared_server):
    page, day = shared_page, shared_server.ledger.day
    open_path(page, "/calls")
    page.get_by_text("Add a filter").click()
    page.get_by_label("Condition").select_option("is not")
    for name in ("(none)", SCRIPT_MARKUP):
        page.get_by_role("checkbox", name=name).check()
    page.get_by_label("Search or type a value").fill("acme ")
    page.keyboard.press("Enter")
    expect(page.locator("#filter-issues")).to_contain_text("Corrected to tenant!=acme")
    expect(page.locator("#calls tbody tr")).to_have_text([re.compile(r"=1\+1")])

    page.get_by_text("Dates", exact=True).click()
    page.get_by_label("First day").fill(str(day))
    page.get_by_label("Last day").fill(str(day - DAY))
    page.keyboard.press("Enter")
    expect(page.locator("#period-issues")).to_contain_text("reversed")
    expect(page.locator("#main > header p")).to_have_text(f"{format_date_range(day - DAY, day)}, UTC")
    expect(page.locator("#call-count")).to_have_text("1 call")


def test_an_uploaded_bill_is_reconciled_and_an_invalid_bill_is_rejected(admin_page, db, sample_ledger):
    page = admin_page

    def upload_bill(content):
        page.get_by_label("Upload a bill").set_input_files(
            {"name": "<b>.csv", "mimeType": "text/csv", "buffer": content}
        )
        page.get_by_role("button", name="Preview the import").click()

    page.get_by_role("link", name="Reconciliation").click()
    upload_bill(b"shopping\nmilk\n")
    expect(page.locator("#main").get_by_role("alert")).to_contain_text("Nothing was stored")

    metered = db.query_value(f"SELECT sum(billed_cost_usd) FROM usage_events WHERE toDate(ts) = '{sample_ledger.day}'")
    upload_bill(build_bill_csv(sample_ledger.day, metered) + f"{sample_ledger.day},openai,o3,12.34\n".encode())
    page.get_by_role("button", name="Confirm the import").click()
    expect(page.locator("#main").get_by_role("status")).to_contain_text("Imported <b>.csv")
    assert_amount(page.locator("#invoiced"), round(metered, 2) + Decimal("12.34"))
    assert_amount(page.locator("#metered"), round(metered, 2))
    assert_amount(page.locator("#gap"), Decimal("12.34"))
    expect(page.locator("#causes li").first).to_contain_text("+$12.34 Unmetered openai · o3", use_inner_text=True)
    expect(page.locator("#bills")).to_contain_text("<b>.csv")

    page.get_by_role("link", name="Month close").click()
    page.get_by_role("link", name="All months").click()
    page.locator("#months tr", has_text="Closed").get_by_role("link").first.click()
    expect(page.locator("#tenants")).to_be_visible()
    rows = download_csv(page, page.get_by_role("link", name="Download CSV").click)
    assert {row["tenant"]: row["total_usd"] for row in rows} == {"acme": "1.25", SCRIPT_MARKUP: "1.25"}


def test_chart_labels_are_text_and_the_theme_survives_a_reload(shared_page):
    page = shared_page
    open_path(page, "/")
    page.locator(".chart .nsewdrag").wait_for()
    page.locator(".chart").evaluate("chart => Plotly.Fx.hover(chart, {xval: Date.parse(chart.data[0].x[0])})")
    expect(page.locator(".hoverlayer")).to_contain_text(IMAGE_MARKUP)
    assert page.locator("#main :is(script, img)").count() == 0
    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="theme").click()
    page.goto("/docs")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background


def test_the_list_and_its_scroll_position_survive_a_call_and_its_trace(shared_page):
    page = shared_page
    page.set_viewport_size({"width": 1280, "height": 400})
    open_path(page, "/calls?since=7d&tenant=acme&tenant=%3Cscript%3Ealert(1)%3C%2Fscript%3E&calls.sort=cost")
    list_url = page.url

    def go_back_twice():
        page.go_back()
        assert_heading(page, "Call to gpt-4o")
        page.go_back()

    def reload_and_follow_back_link():
        page.reload()
        page.get_by_role("link", name="Back to Calls").click()

    for return_to_list in (go_back_twice, reload_and_follow_back_link, page.locator(".side [href^='/calls']").click):
        call_link = page.locator("#calls tbody tr:has([href^='/trace']) [href^='/calls/']").last
        call_link.scroll_into_view_if_needed()
        scroll_position = page.evaluate("scrollY")
        call_link.click()
        page.get_by_role("link", name="Open its trace").click()
        assert_heading(page, "Trace ..")
        explore_query = parse_qs(urlsplit(page.locator(".side [href^='/explore']").get_attribute("href")).query)
        assert explore_query == {"since": ["7d"], "tenant": ["acme", SCRIPT_MARKUP]}
        return_to_list()
        assert_heading(page, "Calls")
        assert (page.url, page.evaluate("scrollY")) == (list_url, scroll_position)
        assert scroll_position > 0


def test_a_mistyped_id_is_corrected_or_shown_beside_its_field(shared_page, shared_server):
    page, event_id = shared_page, shared_server.ledger.call.event_id
    open_path(page, "/calls?since=7d")
    field = page.get_by_label("Trace or call id")
    field.fill("nothing")
    field.press("Enter")
    expect(field).to_have_accessible_description(re.compile("No event has the trace id 'nothing'"))
    expect(field).to_be_focused()
    assert "404" in page.errors.pop()
    assert page.url.endswith("/calls?since=7d")
    expect(page.locator("#calls")).to_be_visible()
    field.fill(f"{str(event_id).upper()} ")
    field.press("Enter")
    assert_heading(page, "Call to gpt-4o")
    assert page.url.endswith(f"/calls/{event_id}")


def test_signing_in_and_out(page, url, services, capsys, monkeypatch):
    store_usage_events(
        services.db, [make_usage_event(tenant=tenant, ts=datetime.now(UTC)) for tenant in ("acme", SCRIPT_MARKUP)]
    )
    page.goto("/calls")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#sign-in-problem")).to_have_text("The token is not valid.")
    assert "401" in page.errors.pop()
    page.get_by_label("Token").fill(services.tokens.create_token("acme-reader", "read", "acme", "test"))
    page.keyboard.press("Enter")
    expect(page.locator("#calls")).to_contain_text("acme")
    expect(page.locator("#app")).not_to_contain_text(SCRIPT_MARKUP)
    expect(page.get_by_role("link", name="Reconciliation")).to_have_count(0)

    services.tokens.revoke_token("acme-reader", "test")
    page.get_by_role("link", name="Budgets").click()
    expect(page.locator("#sign-in-problem")).to_contain_text("no longer valid")
    assert "401" in page.errors.pop()

    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_next_steps(LocalStack(StackAddresses(url, "", "", None), ADMIN_TOKEN, services, None, None))
    page.goto(re.search(r"Dashboard: (\S+)", capsys.readouterr().out)[1])
    expect(page.locator("#top-tenant")).to_contain_text(SCRIPT_MARKUP)
    page.get_by_role("button", name="Sign out").click()
    assert_heading(page, "Sign in")
    assert page.evaluate("localStorage.length") == 0


def test_another_origin_cannot_read_or_modify_the_ledger(shared_page, shared_server):
    url, _, db, sample_ledger = shared_server
    other_app, received_headers = FastAPI(), []

    @other_app.get("/")
    def show_home(request: Request):
        received_headers.append(str(request.headers))
        return HTMLResponse(f'<iframe src="{url}/"></iframe>')

    script = """async ([url, bill]) => {
        const form = new FormData();
        form.append("file", new File([bill], "bill.csv"));
        const read = (path, options) => fetch(url + path, options).then(response => response.text(), () => "");
        const postOptions = {method: "POST", mode: "no-cors", credentials: "include", body: form};
        const texts = await Promise.all([
            ...["/", "/v1/usage", "/explore.csv"].map(path => read(path, {credentials: "include"})),
            ...["/reconciliation", "/v1/reconciliation"].map(path => read(path, postOptions)),
        ]);
        return [...texts, document.cookie, ...Object.values(localStorage)].join("");
    }"""
    bill_day_count = db.query_value("SELECT count() FROM bill_days")
    with serve_on_loopback(other_app) as other_url, shared_page.context.new_page() as tab:
        tab.goto(other_url)
        assert tab.evaluate(script, [url, build_bill_csv(sample_ledger.day, 1).decode()]) == ""
        assert tab.frames[1].url.startswith("chrome-error:")
    assert db.query_value("SELECT count() FROM bill_days") == bill_day_count
    assert ADMIN_TOKEN not in received_headers[0]
    assert shared_page.context.cookies() == []
