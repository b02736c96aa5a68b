"""Every page with long names and large amounts, in real Chromium. The pages come from the app's routes."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest
from fastapi.routing import iter_route_contexts
from playwright.sync_api import expect

from tests.console.dashboard.conftest import open_admin_page, open_path, serve_new_ledger
from tests.console.dashboard.long_name_ledger import (
    LONG_NAME,
    LONG_TENANTS,
    UUID_TENANTS,
    populate_long_name_ledger,
)
from tests.support.node import NODE_DIRECTORY, install_packages
from tokenbook_console.dashboard.rendering import PageRoute

pytestmark = pytest.mark.slow

FIND_CLIPPED_AMOUNTS = Path(__file__).with_name("find_clipped_amounts.js").read_text("utf-8")
LIST_LINKS = "[...document.querySelectorAll('a[href]:not([download])')].map(link => link.pathname + link.search)"
OPEN_SECTIONS = "document.querySelectorAll('main details:not(.menu)').forEach(details => details.open = true)"
# The `toggle` and `resize` events fire before the next frame.
WAIT_FOR_FRAME = "new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))"
# The rows of a list share their markup, so the first six represent it. The `region` rule is slow, and only moderate.
FIND_SERIOUS_VIOLATIONS = """async () => {
    const context = {exclude: ["main :is(tr, li):nth-child(n + 7)"]};
    const options = {resultTypes: ["violations"], selectors: false, preload: false, rules: {region: {enabled: false}}};
    const {violations} = await axe.run(context, options);
    return violations.flatMap(({id, nodes}) => nodes
        .filter(node => ["serious", "critical"].includes(node.impact))
        .map(node => `${id}: ${node.html.slice(0, 160)} ${node.any[0]?.message ?? ""}`));
}"""
CHARTS_ARE_RESIZED = """() => [...document.querySelectorAll(".chart")]
    .every(chart => Math.abs(chart.querySelector("svg")?.getAttribute("width") - chart.clientWidth) <= 1)"""


@pytest.fixture(scope="module")
def server(engine_directory, builtin_broker, tmp_path_factory):
    def populate(db):
        return populate_long_name_ledger(db, tmp_path_factory.mktemp("rules"))

    with serve_new_ledger(engine_directory, builtin_broker, populate) as server:
        yield server


@pytest.fixture
def page(browser, server):
    with open_admin_page(browser, server.url, "/audit") as page:
        yield page


def open_each_page(page, server):
    """Yield the URL of each open page. A route uses `examples`, the first link to it, or else its bare path."""
    examples = {
        "/explore": ["/explore?group_by=tenant,feature,step&compare=30d"],
        "/calls": [f"/calls?feature={LONG_NAME}"],
        "/calls/{event_id}": [f"/calls/{server.ledger.call.event_id}"],
        "/trace": [f"/trace?id={LONG_NAME}"],
        "/months/{month}": [f"/months/{server.ledger.closed_month}", f"/months/{server.ledger.day:%Y-%m}"],
        "/rates/reprice": ["/rates/reprice?only_unpriced=true"],
        "/rates/revisions/{revision}": ["/rates/revisions/1"],
        # These return a section of another page.
        "/runs/findings": [],
        "/filter-values": [],
    }
    patterns = {
        context.path_format: context.path_regex
        for context in iter_route_contexts(server.app.routes)
        if isinstance(context.original_route, PageRoute)
        and "GET" in context.methods
        and not Path(context.path_format).suffix
    }
    while patterns:
        for url in page.evaluate(LIST_LINKS):
            for path, pattern in patterns.items():
                if pattern.match(urlsplit(url).path):
                    examples.setdefault(path, [url])
        path = min(patterns, key=lambda path: path not in examples)
        del patterns[path]
        for url in examples.get(path, [path]):
            open_path(page, url)
            page.evaluate(OPEN_SECTIONS)
            yield url
    page.goto("/docs")
    yield "/docs"


def find_layout_problems(page):
    page.evaluate(WAIT_FOR_FRAME)
    excess_width = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    return page.evaluate(FIND_CLIPPED_AMOUNTS) + [f"the page is {excess_width} px too wide"] * (excess_width > 0)


def load_axe(page):
    install_packages()
    page.evaluate((NODE_DIRECTORY / "node_modules/axe-core/axe.min.js").read_text("utf-8"))


def test_no_page_clips_an_amount_or_has_a_serious_accessibility_violation(page, server):
    problems, views = [], [("dark", 390), ("light", 1280)]
    for url in open_each_page(page, server):
        if not page.evaluate("'axe' in window"):
            load_axe(page)
        assert page.locator("#problem, .side + main :is(script, img)").count() == 0, url
        # Each page starts with the previous page's last view, which saves a resize.
        views.reverse()
        for theme, width in views:
            page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(CHARTS_ARE_RESIZED)
            found = find_layout_problems(page) + page.evaluate(FIND_SERIOUS_VIOLATIONS)
            problems += [f"{url} ({theme}, {width} px): {problem}" for problem in found]
    assert not problems, "\n".join(problems)


def test_the_checks_detect_each_kind_of_defect(page):
    load_axe(page)
    page.locator("#main").evaluate(
        """main => main.innerHTML = `
        <p style="width: 30px; overflow: hidden">$1,000,001</p>
        <p style="width: 30px; overflow-wrap: anywhere">$1,000,002</p>
        <div style="overflow-x: auto; width: 200px"><p style="margin-left: 300px">$1,000,003</p></div>
        <div class="card" style="width: 60px">$1,000,004</div>
        <p hidden>$1,000,005</p>
        <p style="margin-left: 2000px">$1,000,006</p>
        <p style="color: #ddd">$1,000,007</p>`"""
    )
    *amounts, page_width = find_layout_problems(page)
    assert [problem.split()[0] for problem in amounts] == [f"$1,000,00{index}" for index in range(1, 7)]
    assert page_width.endswith("px too wide")
    assert "color-contrast" in {problem.split(":")[0] for problem in page.evaluate(FIND_SERIOUS_VIOLATIONS)}


def test_names_that_differ_at_the_end_look_different_and_can_be_copied_and_found(page):
    page.set_viewport_size({"width": 390, "height": 900})
    open_path(page, "/explore")
    for tenants in (UUID_TENANTS, LONG_TENANTS):
        names = [page.locator("td .name", has_text=tenant) for tenant in tenants]
        assert names[0].screenshot() != names[1].screenshot()
        for name, tenant in zip(names, tenants, strict=True):
            assert name.bounding_box()["height"] < 120
            name.select_text()
            assert page.evaluate("getSelection().toString()") == tenant
            assert page.evaluate("text => (getSelection().empty(), find(text))", tenant)


def test_a_table_that_does_not_fit_labels_each_amount_and_can_still_be_sorted(page):
    open_path(page, f"/trace?id={LONG_NAME}")
    table = page.locator("#steps table")
    expect(table).not_to_contain_class("stacked")
    page.set_viewport_size({"width": 390, "height": 900})
    expect(table).to_contain_class("stacked")
    assert table.locator("td:has([data-figure])").first.get_attribute("data-label") == "Billed"
    table.get_by_role("link", name="Billed").click()
    expect(table.get_by_role("columnheader", name="Billed")).to_have_attribute("aria-sort", "descending")
