"""A figure that is derived from a lower bound is a bound or unknown, and a link keeps its amount over time."""

import html
import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import urlencode, urlsplit

import pytest

from tests.console.dashboard.html_text import extract_rows, extract_text
from tests.support.ledger import DEFAULT_COST, DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.periods import DAY

UNPRICED = {"model": "house-1"}


def extract_section(markup, element_id, end_tag):
    return re.search(rf'(?s)id="{element_id}">(.*?)</{end_tag}>', markup)[1]


def extract_chart(markup):
    return json.loads(html.unescape(re.search(r"data-chart='([^']*)'", markup)[1]))


def extract_links(markup, attribute):
    """Return the value of `attribute` by the URL of each link that has it."""
    links = re.findall(rf'href="([^"]*)"[^>]* {attribute}="([^"]*)"', markup)
    return {html.unescape(url): Decimal(value) for url, value in links}


def query_link_total(api, url):
    return api.get(f"/v1/usage?{urlsplit(url).query}").raise_for_status().json()["total"]


def test_traffic_that_moves_to_an_unpriced_model_is_not_shown_as_a_saving(api, db, cli):
    def make_calls(tenant, count, age_days, **fields):
        timestamp = DEFAULT_TIMESTAMP - age_days * DAY
        return [make_usage_event(tenant=tenant, feature=tenant, ts=timestamp, **fields) for _ in range(count)]

    previous = [*make_calls("most", 20, 1), *make_calls("all", 10, 1), *make_calls("less", 5, 1)]
    current = [*make_calls("most", 1, 0), *make_calls("most", 39, 0, **UNPRICED), *make_calls("all", 20, 0, **UNPRICED)]
    current += [*make_calls("less", 1, 0), *make_calls("more", 2, 0), *make_calls("more", 1, 0, **UNPRICED)]
    store_usage_events(db, [*make_calls("first", 1, 3), *previous, *current])
    period = "from=2026-03-10&to=2026-03-11"

    markup = api.get(f"/?{period}").raise_for_status().text
    assert extract_text(extract_section(markup, "change", "dd")) == "Change unknown"
    movers = extract_section(markup, "changes", "section")
    assert extract_rows(movers) == [
        "most most $0.07 ≥ $0.0035 unknown",
        "all all $0.035 unknown unknown",
        "less less $0.0175 $0.0035 -$0.014",
        "more more $0.00 ≥ $0.007 ≥ +$0.007",
    ]
    assert re.findall(r'class="change good"[^>]*>([^<]*)', markup) == ["-$0.014"]
    chart = extract_chart(markup)
    hover_texts = {series["name"]: series["text"] for series in (*chart["series"], chart["total"])}
    assert hover_texts == {
        "more": ["≥ $0.007"],
        "less": ["$0.0035"],
        "most": ["≥ $0.0035"],
        "all": ["unknown"],
        "Total billed": ["≥ $0.014"],
    }

    report = api.get(f"/v1/usage?{period}&group_by=tenant&compare=1d").json()
    certainties = [row["change_certainty"] for row in (*report["rows"], report["total"])]
    assert certainties == ["unknown", "unknown", "exact", "at_least", "unknown"]
    lines = cli("report", "--from", "2026-03-10", "--to", "2026-03-11", "--compare", "1d").stdout.splitlines()
    changes = ("$0.07 unknown", "$0.035 unknown", "$0.0175 -$0.014", "$0.00 ≥ +$0.007")
    assert all(change in " ".join(line.split()) for change, line in zip(changes, lines[2:], strict=False)), lines

    shares = re.findall(r'<span data-certainty="\w+">([^<]*)', api.get(f"/explore?{period}").text)
    assert shares[:4] == ["unknown", "≤ 25.0%", "unknown", "unknown"]


def test_counts_link_to_exactly_their_calls_and_a_forecast_without_a_known_cost_is_unknown(api, db):
    missing = {"usage_state": "missing"}
    calls = [*[UNPRICED] * 3, *[missing] * 2, missing | {"status": "error", "http_status": 429}]
    timestamp = datetime.now(UTC) - 2 * DAY
    store_usage_events(db, [make_usage_event(ts=timestamp, **fields) for fields in calls])
    markup = api.get("/").text
    counts = {
        re.search(r"cost_gap=(\w+)", url)[1]: (count, query_link_total(api, url)["calls"])
        for url, count in extract_links(markup, "data-count").items()
        if "cost_gap" in url
    }
    assert counts == {"unpriced": (3, 3), "missing_usage": (2, 2)}
    assert extract_text(extract_section(markup, "forecast", "dd")).endswith("forecast unknown")


def test_a_mover_and_the_clipped_chart_bars_open_their_amount_after_time_advances(api, db):
    now, margin = datetime.now(UTC), timedelta(minutes=10)
    start = now - 20 * DAY
    times = [start - margin, start + margin, now - 10 * DAY, now - margin, now - margin]
    features = [f"f{index}" for index in range(7) for _ in range(8 - index)]
    events = [make_usage_event(ts=time, feature=feature) for time in times for feature in features]
    store_usage_events(db, [*events, make_usage_event(ts=now - margin, feature="f0", **UNPRICED)])

    markup = api.get("/?since=20d&feature!=f6").raise_for_status().text
    store_usage_events(db, [make_usage_event(ts=datetime.now(UTC), feature=name) for name in ("f0", "f5")])

    assert "forecast ≥ ~$" in extract_text(extract_section(markup, "forecast", "dd"))
    # The ledger has no earlier 20 days, so the movers compare the last week with the week before.
    amounts_by_url = extract_links(extract_section(markup, "changes", "section").split("</tr>")[1], "data-figure")
    assert list(amounts_by_url.values()) == [16 * DEFAULT_COST, 8 * DEFAULT_COST]
    chart = extract_chart(markup)
    named, rest = chart["series"][0], chart["series"][-1]
    assert (rest["name"], Decimal(rest["amounts"][0])) == ("All others", 3 * DEFAULT_COST)
    for series, index in ((chart["total"], 0), (named, -1), (rest, -1)):
        url = f"{series['url']}&{urlencode(chart['periods'][series['x'][index]])}"
        amounts_by_url[url] = Decimal(series["amounts"][index])
    assert {url: Decimal(query_link_total(api, url)["billed_cost_usd"]) for url in amounts_by_url} == amounts_by_url


@pytest.mark.parametrize("query", ["", pytest.param("to=2026-03-11", marks=pytest.mark.slow)])
def test_the_rag_page_has_the_default_period_of_the_cli(api, db, cli, query):
    events = [make_usage_event(trace_id=str(age), ts=DEFAULT_TIMESTAMP - age * DAY) for age in (0, 29, 30, 31)]
    store_usage_events(db, events)
    options = [f"--{query}"] if query else []
    report = cli("rag", "answers", *options, "--format", "json").parse_json()
    assert (report["workflows"][0]["answers"], report["default_from"]) == (3, "2026-02-08T00:00:00Z")
    markup = api.get(f"/rag?{query}").text
    assert "8 Feb 2026" in markup
    assert " 3 $0.0035 " in extract_rows(extract_section(markup, "answers", "section"))[0]
