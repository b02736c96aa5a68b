from unittest.mock import Mock

import pytest

from tests.console.dashboard.html_text import extract_issues, extract_link, extract_totals
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_console.cli.spend import parse_filters
from tokenbook_console.dashboard import selection_input
from tokenbook_console.dashboard.selection_input import FilterParser, parse_period_params
from tokenbook_ledger.errors import Unavailable
from tokenbook_ledger.storage.query_limits import QueryLimitExceeded

MARCH = "from=2026-03&to=2026-04"


@pytest.mark.parametrize(
    ("params", "expected_params", "expected_corrections"),
    [
        ({"from": "2027-01-08", "to": "2027-01-02"}, {"from": "2027-01-02", "to": "2027-01-09"}, [True]),
        ({"from": "2027-01-08", "to": "2027-01-08"}, {"from": "2027-01-08", "to": "2027-01-09"}, [True]),
        ({"from": "2026-12", "to": "2026-11"}, {"from": "2026-11", "to": "2027-01"}, [True]),
        ({"from": "2027-01-08T10:00", "to": "2027-01-08"}, {"from": "2027-01-08", "to": "2027-01-08T10:00"}, [True]),
        ({"from": "2027-01-08T10:00", "to": "2027-01-08T10:00"}, {}, [False]),
        ({"from": "2027-01", "to": "31/01/2027"}, {"from": "2027-01"}, [False]),
        ({"from": "2027-01", "since": "7d"}, {"from": "2027-01"}, [False]),
        ({"from": "9999-12-31", "to": "9999-12-30"}, {}, [False]),
        ({"since": "week"}, {}, [False]),
        ({"to": "2027-01-08T10:00:00.000001Z"}, {"to": "2027-01-08T10:00:00.000001Z"}, []),
    ],
)
def test_an_invalid_period_is_corrected_or_dropped(params, expected_params, expected_corrections):
    parsed, issues = parse_period_params(params)
    assert (parsed, [issue.is_corrected for issue in issues]) == (expected_params, expected_corrections)


@pytest.mark.parametrize("error_type", [Unavailable, QueryLimitExceeded])
def test_a_filter_is_not_dropped_if_its_lookup_fails(db, monkeypatch, error_type):
    monkeypatch.setattr(selection_input, "find_stored_values", Mock(side_effect=error_type))
    with pytest.raises(error_type):
        FilterParser(db, None).parse_filters({"user_id": ["u1 "]})


def test_an_invalid_filter_is_corrected_or_dropped(db):
    store_usage_events(db, [make_usage_event(tenant="acme", user_id="u1 "), make_usage_event(user_id="u2 ")])
    for filters, expected_filters, expected_corrections in [
        ({"status!": ["Error", "error"]}, {"status!": ["error"]}, [True]),
        ({"status": ["ok", "broken"]}, {"status": ["ok"]}, [False]),
        ({"user_id": ["u1 ", "u2 "]}, {"user_id": ["u1 ", "u2"]}, [True]),  # only another tenant has "u2 "
        ({"day": ["2026-03-10 "]}, {"day": ["2026-03-10"]}, [True]),
        ({"User ID": ["u3"]}, {"user_id": ["u3"]}, [True]),
        ({"price_basis": ["unpriced"]}, {"cost_gap": ["unpriced"]}, [True]),
        ({"unpriced": ["true"]}, {"cost_gap": ["unpriced"]}, [True]),
        ({"tenent": ["acme"], "model": ["m"]}, {"model": ["m"]}, [False]),
        ({"account!": ["main"]}, {}, [False]),
    ]:
        parser = FilterParser(db, "acme")
        assert parser.parse_filters(filters) == expected_filters
        assert [issue.is_corrected for issue in parser.issues] == expected_corrections, filters


def test_invalid_input_does_not_replace_a_page(api):
    expected_issues = [
        "from=2026-03-31, to=2026-03-01 The dates were reversed, and are swapped.",
        "status=Error Corrected to status=error .",
        "tenent=<b> was not applied. 'tenent' is not a field, and no event has it as a tag. Did you mean tenant?",
    ]
    for path in ("/", "/explore", "/calls", "/runs", "/rag"):
        page = api.get(f"{path}?from=2026-03-31&to=2026-03-01&status=Error&tenent=<b>").raise_for_status().text
        assert (extract_issues(page), "<b>" in page) == (expected_issues, False), path
    for path in ("/rates", "/reconciliation"):
        page = api.get(f"{path}?from=2026-03-31&to=2026-03-01").raise_for_status().text
        assert extract_issues(page) == expected_issues[:1], path


def test_a_download_is_refused_instead_of_dropping_a_filter(api):
    response = api.get("/explore.csv?tenent=acme")
    assert (response.status_code, "Did you mean tenant?" in response.text) == (400, True)


def test_suggestions_follow_the_search_the_other_filters_and_the_token(api, services):
    labels = [("acme", "Ann", 1), ("acme", "joanna", 9000), ("acme", "bob", 1), ("zeta", "anna", 1)]
    store_usage_events(
        services.db,
        [
            make_usage_event(tenant=tenant, user_id=user, billed_input_tokens=tokens, tags={tenant: "1"})
            for tenant, user, tokens in labels
        ],
    )
    url = f"/filter-values?{MARCH}&field=user_id&search=ann&user_id!=Ann"
    reader = build_auth_headers(services.tokens.create_token("acme-reader", "read", "acme", "test"))
    expected = {"values": ["joanna", "Ann"], "has_more": False, "tag_fields": ["tags.acme"]}
    assert api.get(url, headers=reader).json() == expected
    assert api.get(f"{url}&tenant!=acme").json()["values"] == ["anna"]


def test_a_negation_works_in_the_cli_the_api_the_export_and_the_feed(api, db):
    store_usage_events(db, [make_usage_event(tenant=tenant) for tenant in ("acme", "zeta", "")])
    filters = parse_filters(["tenant!=acme", "tenant !="])
    assert filters == {"tenant!": ["acme", ""]}
    for params in (filters, filters | {"cursor": "start"}):
        assert [event["tenant"] for event in api.get("/v1/events", params=params).json()["events"]] == ["zeta"]
    assert len(api.get("/v1/export", params=filters).text.splitlines()) == 2
    assert extract_totals(api.get("/calls", params=filters | {"from": "2026-03"}).text)[0] == 1


@pytest.mark.parametrize(
    "path", ["/calls", *(pytest.param(path, marks=pytest.mark.slow) for path in ("/", "/explore", "/runs"))]
)
def test_an_empty_page_suggests_the_stored_case_of_a_value_within_the_tokens_tenant(api, services, path):
    events = [make_usage_event(tenant="acme", user_id="Ann"), make_usage_event(tenant="zeta", user_id="Bob")]
    store_usage_events(services.db, events)
    page = api.get(f"{path}?{MARCH}&tenant=Acme&tenant=nobody").text
    assert extract_link(page, "case-suggestion-1").startswith(f"{path}?{MARCH}&tenant=acme&tenant=nobody")
    reader = build_auth_headers(services.tokens.create_token("acme-reader", "read", "acme", "test"))
    page = api.get(f"{path}?{MARCH}&user_id=bob&user_id=ann", headers=reader).text
    assert extract_link(page, "case-suggestion-1").startswith(f"{path}?{MARCH}&user_id=bob&user_id=Ann")
    assert "Bob" not in page
