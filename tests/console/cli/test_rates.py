import json
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from io import StringIO

import pytest

from tests.ledger.rates.pricing_helpers import (
    assert_priced_by_the_timeline,
    build_discount_toml,
    query_total_cost,
    upgrade_genai_prices,
)
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.frames import build_event_frame
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.storage.events import write_events

MARCH = ("--from", "2026-03", "--to", "2026-04")


@pytest.fixture
def discount_file(tmp_path):
    path = tmp_path / "discount.toml"
    path.write_text("# Agreed in March\n" + build_discount_toml(50))
    return path


def test_apply_is_recorded_and_prices_only_later_calls(cli, db, discount_file):
    store_usage_events(db, [make_usage_event()])
    assert "percent" in cli("rates", "diff", discount_file).stdout
    assert load_timeline(db).revision == 1

    assert "Applied as revision 2" in cli("rates", "apply", discount_file, "--reason", "New \x1b[2Jdeal").stdout
    store_usage_events(db, [make_usage_event(), make_usage_event(ts=datetime.now(UTC))])

    assert query_total_cost(db) == Decimal("0.00875")
    assert r"New \x1b[2Jdeal" in cli("rates", "list").stdout
    assert cli("rates", "show").stdout == discount_file.read_text()
    assert "less 50%" in cli("rates", "show", "--provider", "openai", "--model", "gpt-4o").stdout
    assert "already the current card" in cli("rates", "apply", discount_file, "--reason", "again").stdout
    first = load_timeline(db).get_entry(1).card
    cli("rates", "apply", first[:6], "--reason", "back")
    assert cli("rates", "list", "--format", "json").parse_json()["current"] == first


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (build_discount_toml(500).encode(), ":1: [[discount]] 1, percent: must be less"),
        (build_discount_toml(5).encode("utf-16"), "UTF-8"),
        (b"\n", "is empty"),
    ],
)
def test_an_invalid_card_changes_nothing(cli, db, discount_file, content, cause):
    discount_file.write_bytes(content)
    result = cli("rates", "apply", discount_file, "--reason", "x")
    assert (result.exit_code, str(discount_file) in result.stderr, cause in result.stderr) == (2, True, True)
    assert (load_timeline(db).revision, db.query_value("SELECT count() FROM rate_cards")) == (1, 1)


def test_diff_warns_about_valid_but_suspicious_entries(api, db):
    store_usage_events(db, [make_usage_event(model="gpt-4o-2024-11-20", ts=datetime.now(UTC))])
    build_rate = '[[rate]]\nprovider = "{}"\nmodel = "{}"\nfrom = 2026-01-01\ninput_mtok = {}\noutput_mtok = 8\n'.format
    rates = [("openai", "gpt-4o", "0.000002"), ("opnai", "a", 1), ("openai", "gpt-4o-minni", 1)]
    text = "".join(build_rate(*rate) for rate in rates)
    warnings = api.post("/v1/rates/diff", json={"text": text}).json()["warnings"]
    hints = ["reprice --from 2026-01-01", "gpt-4o-2024-11-20", "Check the unit", "mean openai?", "mean gpt-4o-mini?"]
    assert [hint in warning for hint, warning in zip(hints, warnings, strict=True)] == [True] * 5
    discount = '[[discount]]\nprovider = "openai"\nmodel = "gpt-4o"\npercent = 5'
    [warning] = api.post("/v1/rates/diff", json={"text": discount}).json()["warnings"]
    assert "gpt-4o-2024-11-20" in warning


def test_new_list_prices_reprice_only_the_newly_listed_model(cli, db, discount_file, monkeypatch):
    store_usage_events(db, [make_usage_event(), make_usage_event(model="gpt-99"), make_usage_event(model="gpt-100")])
    upgrade_genai_prices(monkeypatch)
    cli("rates", "apply", discount_file, "--reason", "deal", "--keep-list-prices")
    assert "No price would change" in cli("rates", "reprice", "--unpriced").stdout

    changes = cli("rates", "diff", "--format", "json").parse_json()["differences"]
    assert {
        "section": "list",
        "subject": "openai gpt-4o",
        "key": "input_mtok",
        "before": "2.5",
        "after": "5",
    } in changes
    assert {change["subject"] for change in changes if change["section"] == "list"} == {
        "openai gpt-4o",
        "openai gpt-99",
    }
    cli("rates", "apply", "--reason", "upgrade")
    assert "2 before, 1 after" in cli("rates", "reprice", "--unpriced", "--yes", "--reason", "gpt-99").stdout

    assert db.query_rows(
        "SELECT model, billed_cost_usd AS cost, pricing_revision AS n FROM usage_events ORDER BY model"
    ) == [
        {"model": "gpt-100", "cost": None, "n": 1},
        {"model": "gpt-4o", "cost": Decimal("0.0035"), "n": 1},
        {"model": "gpt-99", "cost": Decimal("0.0055"), "n": 4},
    ]
    assert_priced_by_the_timeline(db)


def test_reprice_writes_only_when_confirmed(cli, db, discount_file, monkeypatch):
    store_usage_events(
        db,
        [
            make_usage_event(tenant="a\u2028b"),
            make_usage_event(tenant="=b"),
            make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(days=30)),
        ],
    )
    reprice = ("rates", "reprice", *MARCH, "--card", discount_file)
    assert "Nothing was written" in cli(*reprice).stdout
    assert "'=b,1,1,0,0,0,0.0035,0.00175,-0.00175" in cli(*reprice, "--format", "csv").stdout
    assert cli(*reprice, "--yes").exit_code == cli("rates", "reprice", "--card", discount_file).exit_code == 2

    for user_input, cost in [("n\n", "0.0105"), ("y\nCredit note 7\n", "0.007")]:
        monkeypatch.setattr(sys, "stdin", StringIO(user_input))
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        cli(*reprice)
        assert query_total_cost(db) == Decimal(cost)
    timeline = load_timeline(db)
    entry = timeline.get_entry(2)
    assert (entry.reason, entry.previewed_change_usd) == ("Credit note 7", Decimal("-0.0035"))
    assert timeline.current.id == timeline.get_entry(1).card


def test_a_repricing_preview_names_the_closed_months(cli, db, discount_file):
    store_usage_events(db, [make_usage_event()])
    assert cli("close", "2026-03").exit_code == 0
    assert "This changes closed months: 2026-03." in cli("rates", "reprice", *MARCH, "--card", discount_file).stdout


def test_a_preview_covers_ten_thousand_tenants(cli, db, discount_file):
    frame = build_event_frame([make_usage_event()])[[0] * 10_000].with_row_index()
    number = frame["index"].cast(str).str.zfill(12)
    frame = frame.with_columns(tenant=number, event_id=frame["event_id"].str.head(24) + number).drop("index")
    write_events(db, price_events(frame, load_timeline(db)))

    result = cli("rates", "reprice", *MARCH, "--card", discount_file, "--format", "json").parse_json()

    assert (len(result["rows"]), result["total"]["change_usd"], result["revision"]) == (10_000, "-17.5", None)


def test_a_preview_is_rejected_after_the_rates_change(api, db):
    store_usage_events(db, [make_usage_event()])
    body = {"from": "2026-03", "text": build_discount_toml(50)}
    confirm = api.post("/v1/rates/reprice/preview", json=body).json()["confirm"] | {"reason": "x"}
    assert api.post("/v1/rates/reprice", json=body | confirm | {"text": build_discount_toml(60)}).status_code == 400
    api.post("/v1/rates/apply", json={"text": build_discount_toml(10), "reason": "x"}).raise_for_status()

    assert "Preview the re-pricing again" in api.post("/v1/rates/reprice", json=body | confirm).json()["detail"]
    assert query_total_cost(db) == Decimal("0.0035")


def test_what_if_writes_nothing(cli, db, discount_file):
    search = make_usage_event(provider="pinecone", model="", category="vector_search", reported_cost_usd=1, feature="b")
    store_usage_events(
        db, [make_usage_event(feature="a"), make_usage_event(feature="b", reported_cost_usd="0.004"), search]
    )
    row_count_sql = (
        "SELECT sum(total_rows) FROM system.tables WHERE database = currentDatabase() AND name != 'hour_bumps'"
    )
    row_count = db.query_value(row_count_sql)

    def query_costs(*arguments):
        result = cli("rates", "what-if", "--by", "feature", "--format", "json", *arguments).parse_json()
        return {row["feature"]: row["cost_after_usd"] for row in result["rows"]}

    assert query_costs("--card", discount_file) == {"a": "0.00175", "b": "1.004"}
    assert query_costs("--model", "gpt-4o-mini") == {"a": "0.00021", "b": "0.00021"}
    assert query_costs("--provider", "anthropic", "--model", "claude-sonnet-4-5", "--where", "feature=a") == {
        "a": "0.0045"
    }
    assert query_costs("--from", "2026-04") == query_costs("--where", "feature=c") == {}
    assert db.query_value(row_count_sql) == row_count


def test_explain_shows_each_line_under_the_events_own_card(cli, db, discount_file):
    call = make_usage_event(billed_cache_read_tokens=400, billed_units={"widgets": 2}, estimated_output_tokens=10)
    store_usage_events(db, [call])
    cli("rates", "apply", discount_file, "--reason", "later")

    lines = [" ".join(line.split()) for line in cli("rates", "explain", call.event_id).stdout.splitlines()]

    assert {
        "input_tokens 600 x $2.5 per 1,000,000 = $0.001500000000 list",
        "cache_read_tokens 400 x $1.25 per 1,000,000 = $0.000500000000 list",
        "output_tokens 100 x $10 per 1,000,000 = $0.001000000000 list",
        "widgets 2 x no rate = - unpriced",
        "billed $0.003000000000",
        "Estimated in addition, and not billed: $0.000100000000",
    } <= set(lines)
    assert "No event has the id" in cli("rates", "explain", make_usage_event().event_id).stderr


def test_routes_enforce_scopes(api, services, db):
    events = [make_usage_event(tenant="acme"), make_usage_event(tenant="other")]
    store_usage_events(db, events)
    admin, reader, tenant, ingest = (
        build_auth_headers(services.tokens.create_token(name, scope, tenant_name, "test"))
        for name, scope, tenant_name in [
            ("cfo", "admin", None),
            ("r", "read", None),
            ("t", "read", "acme"),
            ("i", "ingest", None),
        ]
    )
    card = {"text": build_discount_toml(5), "reason": "x"}
    for path in ("apply", "reprice", "resume"):
        assert {
            api.post(f"/v1/rates/{path}", json=card, headers=headers).status_code for headers in (reader, ingest)
        } == {403}
    for path in ("diff", "what-if", "reprice/preview"):
        assert api.post(f"/v1/rates/{path}", json={}, headers=tenant).status_code == 403
    for path in ("", "/cards/current", "/cards/current/tariff?provider=openai"):
        assert [api.get(f"/v1/rates{path}", headers=headers).status_code for headers in (reader, tenant)] == [200, 403]
    statuses = [api.get(f"/v1/rates/explain/{event.event_id}", headers=tenant).status_code for event in events]
    assert statuses == [200, 404]
    assert api.post("/v1/rates/apply", json=card, headers=admin).json()["revision"]["actor"] == "cfo"


def test_explain_prints_zero_and_tiny_rates_as_plain_numbers(cli, db, tmp_path):
    event = make_usage_event(model="free")
    store_usage_events(db, [event])
    card = tmp_path / "free.toml"
    card.write_text('[[rate]]\nprovider = "openai"\nmodel = "free"\ninput_mtok = 0\noutput_mtok = 0.0000001')
    cli("rates", "reprice", *MARCH, "--card", card, "--yes", "--reason", "free")

    explanation = cli("rates", "explain", event.event_id).stdout
    assert "$0 per 1,000,000" in explanation
    assert "$0.0000001 per 1,000,000" in explanation
    assert "revision 2 (reprice by " in explanation


def test_what_if_rejects_a_tag_name_that_is_also_a_result_field(cli, db):
    store_usage_events(db, [make_usage_event(tags={"calls": "many"})])
    assert "use tags.calls" in cli("rates", "what-if", "--by", "calls").stderr
    assert cli("rates", "what-if", "--by", "tags.calls", "--format", "csv").stdout.splitlines() == [
        "tags.calls,calls,changed_events,unpriced_before,unpriced_after,approximate_after,"
        "cost_before_usd,cost_after_usd,change_usd,newly_unpriced,pricing_after,"
        "cost_before_is_partial,cost_after_is_partial",
        "many,1,0,0,0,0,0.0035,0.0035,0,0,priced,false,false",
    ]


@pytest.mark.parametrize("accept", ["application/json", "application/x-ndjson"])
@pytest.mark.parametrize(
    "body",
    [{"by": "\ud800"}, {"by": "tags.\ud800"}, {"where": {"tags.\ud800": ["a"]}}, {"where": {"tenant": ["\ud800"]}}],
    ids=ascii,
)
def test_what_if_rejects_a_lone_surrogate_and_names_the_field(api, body, accept):
    headers = {"Content-Type": "application/json", "Accept": accept}
    response = api.post("/v1/rates/what-if", content=json.dumps(body), headers=headers)
    [field] = body
    assert response.status_code == 422
    assert response.json()["detail"].startswith(field)
    assert "unicode string" in response.json()["detail"]


def test_price_context_is_a_dimension_and_is_explained(cli, api, db):
    event = make_usage_event(price_context="lane=slow")
    store_usage_events(db, [event, make_usage_event()])

    rows = cli("report", "--by", "price_context", "--from", "2026-03", "--format", "json").parse_json()["rows"]
    assert {row["price_context"]: row["approximate_calls"] for row in rows} == {"": 0, "lane=slow": 1}
    what_if = cli("rates", "what-if", "--where", "price_context=lane=slow", "--format", "json").parse_json()
    assert what_if["total"]["calls"] == 1
    for path in ("/v1/events", "/v1/export", f"/calls/{event.event_id}"):
        assert "lane=slow" in api.get(path).raise_for_status().text
    explanation = cli("rates", "explain", event.event_id).stdout
    tariff = cli("rates", "show", "--provider", "openai", "--model", "gpt-4o", "--price-context", "lane=slow").stdout
    assert "price_context lane=slow" in explanation
    assert all("The card has no entry for lane=slow." in text for text in (explanation, tariff))


def test_show_prints_the_source_of_a_supplement_entry(cli):
    arguments = ("--provider", "anthropic", "--model", "claude-opus-4-6", "--region", "us")
    assert "Source: " in cli("rates", "show", *arguments).stdout


def test_what_if_reports_a_lost_price_as_unpriced_and_not_as_a_saving(cli, db):
    calls = [("all", "gpt-4o"), ("some", "gpt-4o"), ("some", "claude-sonnet-4-5"), ("none", "claude-sonnet-4-5")]
    providers = {"gpt-4o": "openai", "claude-sonnet-4-5": "anthropic"}
    store_usage_events(
        db, [make_usage_event(tenant=name, provider=providers[model], model=model) for name, model in calls]
    )
    what_if = ("rates", "what-if", "--provider", "anthropic")

    assert cli(*what_if, "--format", "csv").stdout.splitlines()[1:] == [
        "all,1,1,0,1,0,0.0035,,,1,unpriced,false,true",
        "some,2,1,0,1,0,0.008,0.0045,,1,partly_unpriced,false,true",
        "none,1,0,0,0,0,0.0045,0.0045,0,0,priced,false,false",
    ]
    assert [" ".join(line.split()) for line in cli(*what_if).stdout.splitlines()[2:4]] == [
        "all 1 1 $0.0035 unpriced unpriced",
        "some 2 1 $0.008 ≥ $0.0045 partly unpriced",
    ]
    total = cli("rates", "what-if", "--model", "unlisted", "--format", "json").parse_json()["total"]
    assert (total["cost_after_usd"], total["change_usd"], total["pricing_after"]) == (None, None, "unpriced")


def test_a_repricing_that_removes_a_price_says_so(cli, db, tmp_path):
    store_usage_events(db, [make_usage_event(model="private")])
    card = tmp_path / "private.toml"
    card.write_text('[[rate]]\nprovider = "openai"\nmodel = "private"\ninput_mtok = 1\noutput_mtok = 10')
    cli("rates", "reprice", *MARCH, "--card", card, "--yes", "--reason", "own rate")

    result = cli("rates", "reprice", *MARCH, "--yes", "--reason", "back", "--format", "json")

    assert (result.parse_json()["total"]["change_usd"], result.parse_json()["total"]["pricing_after"]) == (
        None,
        "unpriced",
    )
    assert result.parse_json()["revision"]["previewed_change_usd"] == "-0.002"
    assert "leaving 1 priced call unpriced" in result.stderr
