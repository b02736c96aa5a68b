"""Every table of every page is a list of lists.html, or is marked as bounded. The pages come from the app's routes."""

import re
from collections import Counter, deque
from html.parser import HTMLParser
from importlib.resources import files
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import pytest
from fastapi.routing import iter_route_contexts

from tests.console.dashboard.html_text import parse_csv
from tokenbook_console.dashboard.rendering import PageRoute


class PageParser(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.links, self.unmarked_tables, self._marked_tags = [], [], []
        self._in_unmarked_heading = False
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        if (url := attributes.get("data-fragment") or attributes.get("href", "")).startswith("/"):
            self.links.append(url)
        if attributes.get("data-list") or attributes.get("data-bounded") or tag in self._marked_tags[:1]:
            self._marked_tags.append(tag)
        if tag == "table" and not self._marked_tags:
            self.unmarked_tables.append([])
            self._in_unmarked_heading = True

    def handle_endtag(self, tag):
        if self._marked_tags[-1:] == [tag]:
            self._marked_tags.pop()
        self._in_unmarked_heading &= tag != "tr"

    def handle_data(self, data):
        if self._in_unmarked_heading and data.strip():
            self.unmarked_tables[-1].append(data.strip())


def test_the_parser_finds_only_a_table_outside_of_a_marked_element():
    table = "<table><tr><th>{}</th></tr><tr><td>1</td></tr></table>".format
    markup = f'<div data-list="x"><div></div>{table("A")}</div>{table("B")}<section data-bounded="x">{table("C")}'
    assert PageParser(markup).unmarked_tables == [["B"]]


def test_only_the_list_macros_render_a_table():
    """Unlike the next test, it also covers the tables that the sample ledger does not show."""
    templates = {
        path.name: path.read_text("utf-8") for path in (files("tokenbook_console.dashboard") / "templates").iterdir()
    }
    callers = {name for name, text in templates.items() if re.search(r"<table|(?<!\w)(?<!lists\.)table\(", text)}
    assert callers == {"lists.html", "parts.html"}


@pytest.mark.slow
def test_every_table_is_a_list_or_bounded_and_every_download_opens_in_excel(api, services, sample_ledger):
    """Follows one link to each route. A page that is not reached fails the test, so none can be left out."""
    services.tokens.create_token("finance", "read", None, "test")
    routes = [
        context
        for context in iter_route_contexts(api.app.routes)
        if isinstance(context.original_route, PageRoute) and "GET" in context.methods
    ]
    page_paths = {route.path_format for route in routes if not PurePosixPath(route.path_format).suffix}
    seed_urls = [*sample_ledger.list_page_paths(), "/filter-values?field=tenant"]
    seed_urls += sorted({path for path in page_paths if "{" not in path} - {urlsplit(url).path for url in seed_urls})
    pending_urls, visit_counts, problems = deque(seed_urls), Counter(), []
    while pending_urls:
        url = pending_urls.popleft()
        path = urlsplit(url).path
        route = next((route.path_format for route in routes if route.path_regex.match(path)), None)
        is_seed = visit_counts.total() < len(seed_urls)
        if not is_seed and (not route or visit_counts[route]):
            continue
        visit_counts[route] += 1
        response = api.get(url).raise_for_status()
        if path.endswith(".csv"):
            assert parse_csv(response), url
            assert response.headers["content-disposition"].startswith('attachment; filename="tokenbook-'), url
        elif response.headers["content-type"].startswith("text/html"):
            page = PageParser(response.text)
            pending_urls += page.links
            problems += [f"{url}: the table with the headings {headings}" for headings in page.unmarked_tables]
    assert problems == []
    assert page_paths - set(visit_counts) == set()
