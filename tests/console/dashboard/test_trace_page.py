"""The pages of a trace and a call, without a browser."""

import html
import re
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

from tests.console.dashboard.html_text import extract_field_errors, extract_text
from tests.ledger.runs.run_shapes import Run
from tests.support.console import build_auth_headers
from tests.support.ledger import store_usage_events


def test_a_mistyped_id_redirects_to_its_page_or_is_shown_in_its_field(api, services):
    events = [Run(trace_id).add_calls([1000]).events[0] for trace_id in ("ab12", "CD34", "Ef56", "ab12 ")]
    store_usage_events(services.db, events)
    call_url = f"/calls/{events[0].event_id}"
    for url, expected_url in {
        "/trace?id=+AB12%09": "/trace?id=ab12",
        "/trace?id=cd34": "/trace?id=CD34",
        "/trace?id=Ef56+": "/trace?id=Ef56",
        f"{call_url}%20": call_url,
        f"/trace?id={events[0].event_id.hex.upper()}": call_url,
    }.items():
        assert api.get(url, follow_redirects=False).headers["location"] == expected_url
    assert api.get("/trace?id=ab12+", follow_redirects=False).status_code == 200

    other_tenant = build_auth_headers(services.tokens.create_token("globex-reader", "read", "globex", "test"))
    for url, text, expected_error in [
        ("/trace?id=AB12", "AB12", "No event has the trace id 'AB12'"),
        (call_url, str(events[0].event_id), "No event has the id"),
        ("/calls/%3Cb%3E", "&lt;b&gt;", "A call's id is a UUID"),
    ]:
        response = api.get(url, headers=other_tenant, follow_redirects=False)
        assert response.status_code == 404
        assert expected_error in extract_field_errors(response.text)["id"]
        assert f'value="{text}"' in response.text


def test_each_linked_figure_of_a_trace_selects_calls_with_that_total(api, db):
    run = (
        Run("run").add_calls([100], {"agent": "planner"}).add_calls([2000], {"tool": "search"}, attempt=2, step="find")
    )
    run.add_calls([30_000], {"agent": "planner"}, status="cancelled")
    store_usage_events(db, run.events + Run("other").add_calls([7]).events)
    page = api.get("/trace?id=run").text
    links = set(re.findall(r'href="/calls\?([^"]+)" data-figure="([^"]+)"', page))
    filter_names = set()
    for query, amount in links:
        total = api.get(f"/v1/usage?{html.unescape(query)}").json()["total"]
        assert Decimal(total["billed_cost_usd"]) == Decimal(amount), query
        filter_names |= parse_qs(html.unescape(query)).keys()
    assert filter_names >= {"trace_id", "is_retry", "status", "agent", "tool", "step"}


def test_a_long_trace_pages_its_events_and_states_what_the_list_omits(api, db):
    store_usage_events(db, Run("run").add_calls([10] * 1001).events)
    page = api.get("/trace?id=run&attempts.page=10").text
    assert "901 to 1,000 of 1,000 events" in extract_text(page)
    url = re.search(r'only the first 1,000 events.*?href="([^"]+)" data-count="1001"', page)[1]
    assert parse_qs(urlsplit(html.unescape(url)).query).keys() == {"from", "trace_id"}
