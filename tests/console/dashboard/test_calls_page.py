import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from tests.console.dashboard.html_text import extract_link, extract_list_length, extract_totals
from tests.support.ledger import make_usage_event, store_usage_events

START = datetime(2026, 3, 10, tzinfo=UTC)
URL = "/calls?from=2026-03&to=2026-04"


def store_calls(db, seconds):
    events = [make_usage_event(ts=START + timedelta(seconds=second), billed_input_tokens=second) for second in seconds]
    store_usage_events(db, events)
    return [str(event.event_id) for event in events]


def extract_event_ids(page):
    return re.findall(r'href="/calls/([\w-]+)', page)


def test_the_pages_reach_every_call_and_do_not_shift_when_calls_arrive(api, db):
    expected_ids = store_calls(db, range(2501))[::-1]

    def follow_link(page, name):
        return api.get(extract_link(page, f"calls-{name}-top")).raise_for_status().text

    first = api.get(URL).text
    assert (extract_list_length(first), extract_event_ids(first)) == ("1 to 100 of 2,501 calls", expected_ids[:100])
    last = follow_link(first, "last")
    assert (extract_list_length(last), extract_event_ids(last)) == ("2,501 to 2,501 of 2,501 calls", expected_ids[-1:])
    assert extract_link(last, "calls-next-top") is None

    store_calls(db, range(3000, 3007))
    second = follow_link(first, "next")
    assert extract_list_length(second) == "108 to 207 of 2,508 calls"
    assert extract_event_ids(second) == expected_ids[100:200]
    assert extract_event_ids(follow_link(last, "previous")) == expected_ids[2400:2500]
    assert "cursor" not in extract_link(second, "calls-sort-cost")
    assert extract_event_ids(api.get(f"{URL}&calls.sort=cost&calls.page=2").text) == expected_ids[::-1][100:200]


def test_an_invalid_cursor_shows_the_first_page_with_a_warning(api, db):
    (event_id,) = store_calls(db, [1])
    page = api.get(URL + f"&calls.sort=cost&calls.cursor=after_2026-03-10T00:00:00Z_{event_id}_acme").text
    assert (extract_event_ids(page), "The first page is shown" in page) == ([event_id], True)


def test_the_count_under_a_cost_gap_is_the_count_in_the_notice(api, db):
    unpriced = [make_usage_event(model="unlisted-model", part=part) for part in (0, 1)]
    store_usage_events(db, [make_usage_event(), *unpriced])
    page = api.get(f"{URL}&usage_state=unpriced").text
    assert "2 calls with no price" in page
    assert (extract_totals(page), len(extract_event_ids(page))) == ((2, Decimal(0)), 2)
    assert extract_totals(api.get(f"{URL}&tenant=nobody").text) == (0, Decimal(0))


def test_a_call_is_found_with_the_time_in_its_link_and_with_a_wrong_time(api, db):
    (event_id,) = store_calls(db, [1])
    url = f"/calls/{event_id}?ts=2026-03-10T00:00:01.000000Z"
    assert f'href="{url}"' in api.get(URL).text
    assert [api.get(path).status_code for path in (url, url.replace(":01.", ":02."))] == [200, 200]
