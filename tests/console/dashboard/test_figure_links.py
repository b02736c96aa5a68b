"""On the demo's history, each link from a figure opens a page whose total equals the figure."""

import threading
from collections import Counter
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.console.dashboard import figure_links
from tests.support.console import ADMIN_TOKEN
from tests.support.ledger import seal_cold_hours, store_raw_records
from tokenbook_console.demo import history
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import RulesFile

PAGE_TIMEOUT_MS = 300_000
MIN_PAGE_COUNT = 15
MIN_DISCOVERED_LINK_COUNT = 100
MIN_FOLLOWED_LINK_COUNT = 20
MIN_CHART_CLICK_COUNT = 3
PATHS_WITH_FIGURE_LINKS = {"/", "/explore", "/calls", "/rag", "/alerts", "/budgets"}


@pytest.fixture
def demo_page(page, services, monkeypatch):
    """The demo's history, stored by the worker's pipeline without Kafka."""
    records, stored_count = [], 0

    def store_published_records(*_):
        nonlocal stored_count
        store_raw_records(services.db, records[stored_count:], stored_count)
        stored_count = len(records)

    monkeypatch.setattr(history, "wait_until_stored", store_published_records)
    publisher = SimpleNamespace(publish=records.extend)
    history.seed_history(
        SimpleNamespace(services=SimpleNamespace(db=services.db, publisher=publisher)), threading.Event()
    )
    seal_cold_hours(services.db, min_idle_seconds=0)
    Evaluator(services.db, RulesFile(history.RULES_FILE)).run_round()
    page.set_default_timeout(PAGE_TIMEOUT_MS)
    page.goto(f"/audit#token={ADMIN_TOKEN}")
    page.locator("#main").wait_for()
    return page


@pytest.mark.timeout(3600)
@pytest.mark.slow
@pytest.mark.parametrize("is_exhaustive", [False, True], ids=["shapes", "all"])
def test_a_figures_link_opens_the_same_total(demo_page, is_exhaustive):
    page_count, discovered_links, links, unmarked_amounts = 0, [], [], []
    for source_url, anchors in figure_links.discover_pages(demo_page):
        page_count += 1
        discovered_links += (page_links := figure_links.list_figure_links(source_url, anchors))
        links += page_links if is_exhaustive else {link.shape: link for link in reversed(page_links)}.values()
        links += figure_links.click_chart_bars(demo_page, source_url, is_exhaustive=is_exhaustive)
        unmarked_amounts += figure_links.list_unmarked_amounts(anchors)

    displayed_urls = {link.shape: link.url for link in links}.values()
    totals = {url: figure_links.open_page(demo_page, url) for url in displayed_urls}
    totals.update(figure_links.fetch_totals(demo_page, sorted({link.url for link in links} - totals.keys())))
    mismatches = [(link, totals[link.url]) for link in links if not link.matches_totals(*totals[link.url])]
    link_counts = Counter(urlsplit(link.source_url).path for link in links)
    print(f"{page_count} pages, {len(links)} links, {len(totals)} distinct URLs: {link_counts}")

    assert mismatches == []
    assert unmarked_amounts == []
    assert [link for link in discovered_links + links if _has_sliding_period(link.url)] == []
    assert page_count >= MIN_PAGE_COUNT
    assert len(discovered_links) >= MIN_DISCOVERED_LINK_COUNT
    assert len(links) >= MIN_FOLLOWED_LINK_COUNT
    assert sum(link.is_chart_bar for link in links) >= MIN_CHART_CLICK_COUNT
    assert set(link_counts) >= PATHS_WITH_FIGURE_LINKS


def _has_sliding_period(url):
    params = figure_links.parse_query(url)
    return urlsplit(url).path != "/trace" and ("since" in params or "from" not in params)
