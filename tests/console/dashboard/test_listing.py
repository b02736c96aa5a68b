"""The list component, without a ledger."""

import html
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from tests.console.dashboard.html_text import extract_text
from tokenbook_console.dashboard.listing import ListSpec, MemoryList, is_list_parameter
from tokenbook_console.dashboard.rendering import _templates

MODELS = MemoryList("models", "model", {"name": "name", "cost": "cost"}, "-cost", "name", search_fields=["name"])
ROWS = [SimpleNamespace(name=f"model-{index:04}", cost=index * 7 % 2501) for index in range(2501)]
TABLE = _templates.from_string(
    '{% import "lists.html" as lists %}'
    '{% call lists.table(page, [("Name", "name"), (">Cost", "cost")], "/models.csv") %}{% endcall %}'
)


def build_request(url):
    path, _, query = url.partition("?")
    return Request({"type": "http", "path": path, "query_string": query.encode(), "headers": []})


def find_link(page, element_id):
    match = re.search(rf'id="{element_id}"[^>]* href="([^"]+)"', TABLE.render(page=page))
    return match and html.unescape(match[1])


def test_the_next_links_reach_every_row_once_in_the_order_of_the_whole_list():
    url, costs = "/x?tenant=a&tenant=b&other.page=3", []
    while url:
        page = MODELS.paginate_rows(build_request(url), ROWS)
        assert url.startswith("/x?tenant=a&tenant=b&other.page=3")
        assert len(page.rows) + len(page.other_rows) == len(ROWS)
        costs += [row.cost for row in page.rows]
        url = find_link(page, "models-next-bottom")
    assert costs == list(range(2500, -1, -1))


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        ("", "1 to 50 of 2,501 models"),
        ("models.page=999", "2,501 to 2,501 of 2,501 models"),
        ("models.search=+MODEL+250+", "4 models"),
        ("models.search=<b>", "0 models No model matches “ <b> ”. Clear the search"),
        ("models.page=0", "The first page is shown."),
        ("models.page=1e3", "The first page is shown."),
        ("models.sort=size", "must be one of name, cost. The default order is used."),
        (f"models.search={'x' * 201}", "only the first 200 characters"),
    ],
)
def test_a_list_states_its_length_and_each_replaced_parameter(query, expected_text):
    assert expected_text in extract_text(TABLE.render(page=MODELS.paginate_rows(build_request(f"/x?{query}"), ROWS)))


def test_a_heading_sorts_from_the_first_page_and_reverses_the_current_order():
    page = MODELS.paginate_rows(build_request("/x?models.page=2&models.search=model"), ROWS)
    assert find_link(page, "models-sort-name") == "/x?models.search=model&models.sort=name"
    assert find_link(page, "models-sort-cost") == "/x?models.search=model&models.sort=cost"
    assert re.findall(r'aria-sort="(\w+)" class="n"', TABLE.render(page=page)) == ["descending"]
    assert 'href="/models.csv?models.search=model" download' in TABLE.render(page=page)


@pytest.mark.parametrize(("sort", "expected_names"), [("name", ["a", "B", None]), ("-name", ["B", "a", None])])
def test_the_order_ignores_case_and_puts_a_missing_value_last(sort, expected_names):
    rows = [SimpleNamespace(name=name) for name in (None, "B", "a")]
    assert [
        row.name for row in MODELS.paginate_rows(build_request(f"/x?models.sort={sort}"), rows).rows
    ] == expected_names


def test_a_query_past_the_end_returns_the_last_page_or_names_its_limit():
    def load_rows(state):
        rows = ROWS[state.offset : state.offset + state.page_size]
        return rows, len(ROWS) if rows else 0

    spec, request = ListSpec("models", "model", ["name", "cost"], "name"), build_request("/x?models.page=99")
    assert spec.query_page(request, load_rows).rows == ROWS[2500:]
    page = replace(spec, max_rows=100).query_page(request, load_rows)
    assert page.rows == ROWS[50:100]
    assert "Pages end after 100 models. For the others, reverse the order" in TABLE.render(page=page)


def test_a_tag_is_not_a_list_parameter():
    names = ["runs.page", "tags.page", "tag.sort", "page", "runs.user"]
    assert list(filter(is_list_parameter, names)) == ["runs.page"]
