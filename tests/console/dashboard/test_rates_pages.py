"""The rates pages and the audit log, through HTTP."""

from datetime import timedelta
from decimal import Decimal

import pytest

from tests.console.dashboard.html_text import extract_field_errors, extract_hidden_values, extract_rows, extract_text
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_console.dashboard.rate_lists import MODELS
from tokenbook_ledger.rates import repricing, sampling

MARCH = "from=2026-03&to=2026-04"
PRICE_URL = f"/rates/price?{MARCH}&provider=openai&model=house-1&back=/months/2026-03"
RATE_FIELDS = {"usd.input_tokens": "2", "usd.output_tokens": "8"}
FILL_FIELDS = {"first_day": "2026-03-01", "last_day": "2026-03-31", "only_unpriced": "true"}
DISCOUNT = '[[discount]]\nprovider = "anthropic"\npercent = 20\n'
CONTRACT = f"""{DISCOUNT}
[[rate]]
provider = "openai"
model = "gpt-4o"
input_mtok = 2
output_mtok = 8

[[rate]]
provider = "openai"
model = "gpt-4o"
from = 2026-03-15
input_mtok = 1.75
output_mtok = 7

[[rate]]
provider = "openai"
model = "gpt-4o"
account = "prod"
input_mtok = 1.5
output_mtok = 6
"""


def apply_card(api, text, reason="Contract"):
    api.post("/v1/rates/apply", json={"text": text, "reason": reason}).raise_for_status()


def confirm_form(api, url, fields, preview_page=None):
    preview_page = preview_page or api.post(url, data=fields | {"step": "preview"}).text
    return api.post(url, data=fields | extract_hidden_values(preview_page) | {"step": "confirm", "reason": "Quote 7"})


def query_total_cost(db):
    return db.query_value("SELECT sum(billed_cost_usd) FROM usage_events")


def test_a_large_period_shows_the_rates_of_a_sample_and_the_cost_of_all_calls(api, db, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SCANNED_CALLS", 3)
    events = [make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(days=day), model="gpt-4o") for day in range(5)]
    store_usage_events(db, [*events, make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(days=2), model="gpt-4o-mini")])
    apply_card(api, '[[discount]]\nprovider = "openai"\npercent = 20\n')
    page = api.get(f"/rates?{MARCH}").text
    rows = extract_rows(page)
    assert "Rates from a sample" in page
    assert "retention" not in page
    assert "2 sampled calls, 12 Mar 2026 to 14 Mar 2026 $2.50" in rows[0]
    assert rows[0].endswith("5 calls")
    assert "1 sampled call, 12 Mar 2026 $0.15" in rows[2]


def test_the_page_shows_the_rates_that_were_charged(api, db, services):
    snapshot = {"model": "gpt-4o-2024-08-06", "requested_model": "gpt-4o"}
    events = [
        make_usage_event(**snapshot),
        make_usage_event(**snapshot, ts=DEFAULT_TIMESTAMP + timedelta(days=10)),
        make_usage_event(**snapshot, account="prod", ts=DEFAULT_TIMESTAMP + timedelta(days=11)),
        make_usage_event(provider="anthropic", model="claude-haiku-4-5"),
        make_usage_event(provider="openrouter", model="openai/gpt-4o", reported_cost_usd="0.001"),
        make_usage_event(model="house-1"),
    ]
    store_usage_events(db, events)
    apply_card(api, CONTRACT)
    rows = extract_rows(api.get(f"/rates?{MARCH}&provider=anthropic").text)
    assert "list 1 call, 10 Mar 2026 $1.00 $0.10 $1.25 $5.00" in rows[0]
    assert rows[1] == "list less 20% New calls $0.80 $0.08 $1.00 $4.00"

    confirm_form(api, "/rates/reprice", {"first_day": "2026-03-01"}).json()
    assert [row.replace("\N{EN DASH}", "-") for row in extract_rows(api.get(f"/rates?{MARCH}").text)] == [
        "house-1 openai · Set a price 1 unpriced call no rate - - - - unknown 1 call",
        "gpt-4o-2024-08-06 openai · Change your rate 1 call, 10 Mar 2026 $2.00 - - $8.00 $0.00735 3 calls",
        "your rate 1 call, 20 Mar 2026 $1.75 - - $7.00",
        "your rate 1 call, 21 Mar 2026 Account: prod $1.50 - - $6.00",
        "claude-haiku-4-5 anthropic · Change list less 20% $0.80 $0.08 $1.00 $4.00 $0.0012 1 call",
        "openai/gpt-4o openrouter · Change reported cost - - - - $0.001 1 call",
        "All models ≥ $0.00955",
    ]
    tenant_headers = build_auth_headers(services.tokens.create_token("acme", "read", "acme", "test"))
    for path in (f"/rates?{MARCH}", "/rates/cards/current.toml", "/rates/revisions/2", "/audit"):
        assert "1.75" in api.get(path).text
        response = api.get(path, headers=tenant_headers)
        assert (response.status_code, "1.75" in response.text) == (403, False)


@pytest.mark.slow
def test_every_model_is_on_a_page_and_can_be_searched(api, db):
    names = [f"house-{index:02}" for index in range(MODELS.page_size + 5)]
    store_usage_events(db, [make_usage_event(model=name) for name in ("gpt-4o", *names)])

    def list_models(query):
        return [row.split()[0] for row in extract_rows(api.get(f"/rates?{MARCH}&{query}").text)[:-2]]

    assert list_models("") + list_models("models.page=2") == [*names, "gpt-4o"]
    assert list_models("models.search=OpenAI+4O") == ["gpt-4o"]


@pytest.mark.slow
def test_each_mistake_is_reported_beside_its_field(api, db):
    store_usage_events(db, [make_usage_event(model="house-1")])
    for fields, field, expected_text in [
        (RATE_FIELDS | {"usd.input_tokens": "0.0000025"}, "usd.input_tokens", "For a million, enter 2.5."),
        (RATE_FIELDS | {"usd.output_tokens": "2,50"}, "usd.output_tokens", "decimal point and no comma"),
        ({"usd.input_tokens": "2"}, "usd.output_tokens", "used 100 output tokens"),
        (RATE_FIELDS | {"alias_model": "gpt-4o"}, "alias_model", "not both"),
        ({"alias_model": "gtp-4o"}, "alias_model", "Did you mean gpt-4o?"),
        ({"alias_model": "gpt-4o", "alias_provider": "opnai"}, "alias_provider", "Did you mean openai?"),
        (RATE_FIELDS | {"reason": " "}, "reason", "Enter a reason"),
    ]:
        errors = extract_field_errors(api.post(PRICE_URL, data=fields | {"step": "confirm"}).text)
        assert list(errors) == [field], fields
        assert expected_text in errors[field]
    assert len(api.get("/v1/rates").json()["revisions"]) == 1


@pytest.mark.slow
def test_an_older_file_cannot_drop_a_price_from_the_dashboard(api, db, cli, tmp_path):
    store_usage_events(db, [make_usage_event(model="house-1")])
    stale_page = api.post(PRICE_URL, data=RATE_FIELDS).text
    apply_card(api, DISCOUNT)
    assert "The rates changed after the preview" in confirm_form(api, PRICE_URL, RATE_FIELDS, stale_page).text
    location = confirm_form(api, PRICE_URL, RATE_FIELDS).json()["location"]
    assert location == f"/rates/reprice?{MARCH}&provider=openai&back=%2Fmonths%2F2026-03&only_unpriced=true"

    path = tmp_path / "rates.toml"
    path.write_bytes(api.get("/rates/cards/current.toml").content)
    assert "already the current card" in cli("rates", "apply", path, "--reason", "Sync").stdout
    path.write_text(DISCOUNT)
    result = cli("rates", "apply", path, "--reason", "Sync")
    assert (result.exit_code, "entered in the dashboard for openai house-1" in result.stderr) == (2, True)
    assert cli("rates", "apply", path, "--reason", "Sync", "--drop-dashboard-entries").exit_code == 0

    audit_page = api.get("/audit").text
    assert "Quote 7" in audit_page
    rows = [row for row in extract_rows(audit_page) if "input_mtok" in row]
    assert rows == ["rate openai house-1: input_mtok 2 (none)", "rate openai house-1: input_mtok (none) 2"]


def test_a_repricing_applies_only_what_was_previewed_and_resumes(api, db, monkeypatch):
    store_usage_events(db, [make_usage_event(model="house-1")])
    confirm_form(api, PRICE_URL, RATE_FIELDS).json()
    stale_page = api.get(f"/rates/reprice?{MARCH}&only_unpriced=true").text
    assert "The recorded cost changes by +$0.0028" in extract_text(stale_page)

    store_usage_events(db, [make_usage_event(model="house-1")])
    new_page = confirm_form(api, "/rates/reprice", FILL_FIELDS, stale_page).text
    assert "changed after the preview" in new_page
    assert "The recorded cost changes by +$0.0056" in extract_text(new_page)

    with monkeypatch.context() as patch:
        patch.setattr(repricing, "write_price_updates", lambda *_: 1 / 0)
        location = confirm_form(api, "/rates/reprice", FILL_FIELDS, new_page).json()["location"]
    assert "Revision 3 is unfinished" in (text := extract_text(api.get(location).text))
    assert "The re-pricing stopped" in text
    assert query_total_cost(db) is None

    api.post(location).raise_for_status()
    assert "Revision 3 is finished" in api.get(location).text
    assert query_total_cost(db) == Decimal("0.0056")
