"""A token that is restricted to a tenant must not learn the operator's rates or accounts, or another tenant's data."""

import csv
import io
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from tests.console.dashboard.test_scopes import get_routes
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.cli.views.rates import print_explanation
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.card_file import read_card
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rates import changes, repricing
from tokenbook_ledger.rates.results import CostExplanation
from tokenbook_ledger.reporting import visibility
from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES
from tokenbook_ledger.reporting.results import StoredEvent

CARD = """
name = "secret-card"
discount = [{ provider = "openai", percent = 37.131 }]
rate = [{ provider = "own", model = "secret-target", account = "secret-account", input_mtok = 7.7731, output_mtok = 1 }]
alias = [{ provider = "own", model = "deployment", to = "secret-target" }]
"""
MARKERS = (r"secret-\w+", r"37\.131", r"7\.7731", r"9\.87654", r"\b8,?000,?000\b|\b8\.0M")
HIDDEN_FIELDS = {"account", "rate_card", "pricing_revision", "raw_usage", "reported_cost_usd"}


@pytest.fixture
def events(services):
    db, labels = services.db, {"tenant": "acme", "trace_id": "run", "ts": datetime.now(UTC) - timedelta(hours=2)}
    timeline = load_timeline(db)
    card = read_card(CARD, "card", timeline.current.list_prices)
    entry = changes.propose_repricing(db, timeline, card, Period(), only_unpriced=False)
    changes.confirm_repricing(db, entry, card, "secret-actor", "secret-reason", None)
    repricing.run_job(changes.resume_repricing(db))
    own_usage = {"billed_input_tokens": 1234, "reported_cost_usd": Decimal("9.87654"), "raw_usage": "secret-usage"}
    events = [
        make_usage_event(**labels, account="secret-account"),
        make_usage_event(**labels, account="secret-other"),
        make_usage_event(**labels, **own_usage, account="secret-account", provider="own", model="deployment"),
    ]
    other_labels = dict.fromkeys(("tenant", "feature", "step", "workflow", "user_id"), "secret-label")
    other_labels |= {"tags": {"secret-key": "x", "agent": "secret-agent"}, "billed_input_tokens": 8_000_000}
    events.append(make_usage_event(**labels | other_labels))
    store_usage_events(db, events)
    return events


@pytest.fixture
def reader(services):
    return build_auth_headers(services.tokens.create_token("acme-reader", "read", "acme", "test"))


def read_response(response):
    is_parquet = "parquet" in response.headers.get("content-type", "")
    return str(response.headers) + (pl.read_parquet(response.content).write_json() if is_parquet else response.text)


def test_no_get_route_has_a_marker(api, db, events, reader):
    markers = (*MARKERS, db.query_value("SELECT any(rate_card) FROM usage_events"))
    paths = sorted(path for method, path in get_routes(api) if method == "GET")
    urls = [re.sub(r"{\w+}", "run", path) for path in paths if path != "/trace" and "{event_id}" not in path]
    call_urls = [path.format(event_id=event.event_id) for path in paths if "{event_id}" in path for event in events[1:]]
    urls += [*call_urls, "/trace?id=run", "/v1/events?cursor=start", "/v1/export?format=focus"]
    urls += ["/v1/export?format=parquet", "/explore?group_by=account", "/calls?calls.sort=account&rate_card!="]
    refused_urls = [f"/filter-values?field={name}" for name in ("account", "rate_card")]
    readable_count = 0
    for url in (*urls, *refused_urls):
        response = api.get(url, headers=reader)
        assert response.status_code in ((400,) if url in refused_urls else (200, 403, 404)), url
        assert re.findall("|".join(markers), read_response(response)) == [], url
        readable_count += response.is_success
    assert readable_count > 35

    shown_to_admin = "".join(api.get(url).text for url in (*call_urls, "/v1/events"))
    assert [marker for marker in markers if not re.search(marker, shown_to_admin)] == []


def test_events_have_the_same_fields_and_costs_in_each_format(api, events, reader):
    expected_cost = Decimal(api.get("/v1/usage?tenant=acme").json()["total"]["billed_cost_usd"])
    api.headers.update(reader)
    listings = [api.get(url).json()["events"] for url in ("/v1/events", "/v1/events?cursor=start", "/v1/traces/run")]
    exported = list(csv.DictReader(io.StringIO(api.get("/v1/export").text)))
    for rows in (*listings, exported):
        assert {row.get(name) for row in rows for name in HIDDEN_FIELDS} == {None}
        assert {row["price_basis"] for row in rows} == {"priced"}
        assert sum(Decimal(row["billed_cost_usd"]) for row in rows) == expected_cost
    focus_rows = list(csv.DictReader(io.StringIO(api.get("/v1/export?format=focus").text)))
    assert [(row["BillingAccountId"], row["x_Requests"]) for row in focus_rows] == [("openai", "2"), ("own", "1")]
    assert [row["price_basis"] for row in api.get("/v1/usage?group_by=price_basis").json()["rows"]] == ["priced"]
    assert api.get("/v1/usage?price_basis=own").json()["total"]["calls"] == 0


def test_a_hidden_field_cannot_be_grouped_filtered_or_suggested(api, reader):
    api.headers.update(reader)
    urls = [
        f"{path}?{query}"
        for path in ("/v1/usage", "/v1/rag/segments")
        for query in ("group_by=account", "rate_card!=x")
    ]
    urls += [f"{path}account=x" for path in ("/v1/events?", "/v1/events?cursor=start&", "/v1/export?", "/v1/runs?")]
    for url in urls:
        response = api.get(url)
        assert (response.status_code, "restricted to a tenant" in response.text) == (400, True), url
    for url in ("/v1/usage?group_by=acount", "/v1/usage?zzz=1", "/v1/events?cursor=start&user_id=u"):
        assert not re.search("account|rate_card", api.get(url).json()["detail"])


def test_a_field_is_hidden_unless_it_is_listed():
    assert {*StoredEvent.model_fields, *DIMENSION_NAMES} - visibility.TENANT_FIELDS == HIDDEN_FIELDS
    row = {"price_basis": "own:tier_fallback", "model": "m", "new_field": "x"}
    assert visibility.mask_row(row, "acme") == {
        "price_basis": "priced:tier_fallback",
        "model": "m",
        "new_field": None,
    }
    assert visibility.mask_row(row, None) == row


def test_rates_explain_prints_the_cost_without_the_rates(api, events, reader, capsys):
    response = api.get(f"/v1/rates/explain/{events[0].event_id}", headers=reader)
    print_explanation(CostExplanation.model_validate_json(response.content))
    output = capsys.readouterr().out
    assert "$0.002200415" in output
    assert "Rates are not shown" in output
    assert not re.search("|".join([*MARKERS, "None", "Card"]), output)
