"""A figure has the same text on every page, and the menu keeps the selection."""

import html
import json
import re

import pytest

from tests.console.dashboard.html_text import extract_text
from tests.console.dashboard.sample_ledger import build_bill_csv
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.dashboard.menu import Menu

MARCH = "from=2026-03&to=2026-04"


def extract_chart_labels(markup):
    chart = json.loads(html.unescape(re.search(r"data-chart='([^']*)'", markup)[1]))
    return {series["name"]: series["text"] for series in chart["series"]}


@pytest.mark.slow
def test_one_total_has_the_same_text_everywhere(api, db, cli):
    labels = {"tenant": "acme", "trace_id": "run"}
    events = [make_usage_event(**labels, billed_input_tokens=count) for count in (4_000_000, 937_440)]
    store_usage_events(db, [*events, make_usage_event(**labels, usage_state="missing")])
    bill = {"file": ("bill.csv", build_bill_csv("2026-03-10", "20"))}
    api.post("/v1/reconciliation", files=bill).raise_for_status()
    expected_text = "≥ $12.35"

    paths = [f"{path}?{MARCH}" for path in ("/", "/explore", "/calls", "/runs", "/rates", "/reconciliation")]
    pages = {
        path: api.get(path).raise_for_status().text for path in (*paths, "/trace?id=run", "/months", "/months/2026-03")
    }
    # A statement's rows for tenants and providers are shares of an allocation, which have no flags of their own.
    pages["/months/2026-03"] = re.sub(r"<tr><td><bdi.*", "", pages["/months/2026-03"])
    texts = {path: set(re.findall(r"(?:≥ )?\$12\.3\d*", extract_text(page))) for path, page in pages.items()}
    assert texts == {path: {expected_text} for path in pages}
    assert extract_chart_labels(pages[f"/explore?{MARCH}"])["acme"] == [expected_text]
    assert extract_chart_labels(pages[f"/reconciliation?{MARCH}"])["In the ledger"] == [expected_text]
    assert cli("report", "--from", "2026-03").stdout.count(expected_text) == 2
    assert f"{expected_text}  {expected_text}" in cli("rates", "what-if", "--from", "2026-03").stdout


@pytest.mark.slow
def test_a_charts_remainder_is_a_lower_bound_only_for_its_own_calls(api, db):
    events = [make_usage_event(tenant=f"t{index}", billed_input_tokens=2000 - index) for index in range(6)]
    store_usage_events(db, [*events, make_usage_event(tenant="t0", model="house-1")])
    labels = extract_chart_labels(api.get(f"/explore?{MARCH}").text)
    assert (labels["t0"], labels["All others"]) == (["≥ $0.006"], ["$0.005988"])


@pytest.mark.parametrize(
    ("path", "expected_query"),
    [
        ("/explore", "from=2026-03-10T09%3A00Z&to=2026-03-11T09%3A00Z&provider=openai&tenant=acme"),
        ("/rates", "from=2026-03-10T09%3A00Z&to=2026-03-11T09%3A00Z&provider=openai"),
        ("/reconciliation", "from=2026-03-10&to=2026-03-12&provider=openai"),
    ],
)
def test_a_menu_link_has_the_parameters_that_its_page_accepts(path, expected_query):
    params = {"from": "2026-03-10T09:00Z", "to": "2026-03-11T09:00Z", "provider": ["openai"], "tenant": ["acme"]}
    assert Menu(params, sets_selection=True).build_url(path) == f"{path}?{expected_query}"
