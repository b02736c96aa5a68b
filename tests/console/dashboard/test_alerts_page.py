"""The Alerts and Budgets pages, without a browser."""

import html
import json
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest

from tests.console.dashboard.html_text import extract_field_errors, extract_text, extract_totals
from tests.ledger.alerts.harness import (
    EvaluatorHarness,
    build_budget_toml,
    build_rule_toml,
    insert_bulk_events,
    make_cost_event,
)
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.alerts import selection_totals
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.storage.rule_sets import save_rules

FILTERED_RULE = build_rule_toml(
    "filtered", window="1h", extra_toml='where.feature = ["chat", "a&b"]\nunless.user_id = "bot"\nabove = 10'
)
WEEKLY_RULE = build_rule_toml("weekly", window="7d", extra_toml='where.tenant = "globex"\nabove = 40')
EXPIRY = {"duration": "2h", "reason": "Load test"}


@pytest.fixture(autouse=True)
def _ignore_worker_lag(monkeypatch):
    """No worker runs, so every current value would become a lower bound two minutes into a test."""
    monkeypatch.setattr(selection_totals, "query_ingestion_gaps", partial(query_ingestion_gaps, max_lag=timedelta.max))


def extract_section(markup, section_id):
    return re.search(rf'(?s)<section class="card" id="{section_id}">.*?</section>', markup)[0]


def extract_alert(markup, rule_name):
    return re.search(rf'(?s)<li class="alert-item" data-alert="{rule_name}">.*?</li>', markup)[0]


def extract_figures(markup):
    """Return the URL and the amount of each link from an amount."""
    links = re.findall(r'href="([^"]*)" data-figure="([^"]*)"', markup)
    return [(html.unescape(url), Decimal(amount)) for url, amount in links]


def open_total(api, url):
    """The Calls page has the same total as Explore, and needs fewer queries."""
    return extract_totals(api.get(re.sub(r"&group_by=\w+", "", url).replace("/explore", "/calls")).text)[1]


def fire_alerts(db, tmp_path, rules):
    harness = EvaluatorHarness(db, tmp_path, rules, datetime.now(UTC) - timedelta(minutes=1))
    recent = harness.now - timedelta(minutes=5)
    events = [
        make_cost_event(45, recent - timedelta(days=3), tenant="globex", feature="search"),
        make_cost_event(8, recent, tenant="acme", feature="chat"),
        make_cost_event(5, recent, tenant="acme", feature="a&b"),
        make_cost_event(9, recent, tenant="acme", feature="chat", user_id="bot"),
        make_cost_event(20, recent, tenant="acme", feature="search"),
    ]
    store_usage_events(db, events)
    harness.run_step()
    return harness


def test_an_alert_opens_its_own_window_and_filters_and_shows_its_current_value(api, db, tmp_path):
    harness = fire_alerts(db, tmp_path, FILTERED_RULE + WEEKLY_RULE)
    later = {"ts": harness.now + timedelta(seconds=1), "tenant": "acme", "feature": "chat"}
    store_usage_events(db, [make_cost_event(25, **later), make_usage_event(model="unpriced-model", **later)])

    page = api.get("/alerts").text
    filtered, weekly = extract_alert(page, "filtered"), extract_alert(page, "weekly")
    assert "Now ≥ $38.00 When it fired $13.00 Threshold $10.00" in extract_text(filtered)
    assert "Billed cost by feature, over 1h, until the alert: chat $8.00 ; a&b $5.00" in extract_text(filtered)
    fired = extract_figures(filtered)[1]
    for url, amount in (fired, extract_figures(weekly)[1]):
        assert open_total(api, url) == amount
    assert extract_figures(weekly)[1][1] == 45
    assert "data-refresh" in page

    harness.path.write_text(FILTERED_RULE.replace('"bot"', '"nobody"').replace('"1h"', '"2h"'))
    harness.evaluator = harness.create_evaluator()
    harness.run_step()
    history = api.get("/v1/alerts/history", params={"rule": "filtered"}).json()["rows"]
    assert history[-1]["selection"]["unless"] == {"user_id": ["bot"]}
    assert fired in extract_figures(extract_section(page, "history"))


@pytest.mark.slow
def test_an_alert_of_an_earlier_release_opens_the_filters_of_the_rule_that_fired_it(api, db, tmp_path):
    fire_alerts(db, tmp_path, FILTERED_RULE + build_budget_toml("weekly", 1, "week", tenant="*"))
    expected = api.get("/v1/alerts/history").json()["rows"]
    rows = db.query_rows("SELECT * FROM alert_changes")
    for row in rows:
        new_keys = {"selection", "silence_id", "is_repeat", "note", "suppressed_channels"}
        row["body"] = json.dumps({key: value for key, value in json.loads(row["body"]).items() if key not in new_keys})
    db.execute("TRUNCATE TABLE alert_changes")
    db.insert_rows("alert_changes", rows)
    save_rules(db, parse_rules(FILTERED_RULE.replace('"bot"', '"nobody"'), "rules.toml"))
    assert api.get("/v1/alerts/history").json()["rows"] == expected
    assert {"user_id": ["bot"]} in [row["selection"]["unless"] for row in expected]


@pytest.mark.slow
def test_a_monthly_budget_alert_names_the_drivers_of_its_period_with_amounts(api, cli, db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_budget_toml("monthly", 60, "month", tenant="*"))
    store_usage_events(db, [make_cost_event(62, harness.now - timedelta(days=5), tenant="acme", feature="agent")])
    harness.store_cost_event(3, tenant="acme", feature="search")
    harness.run_step()
    alert = extract_alert(api.get("/alerts").text, "monthly")
    assert "by feature, in 2026-03, until the alert: agent $62.00 ; search $3.00" in extract_text(alert)
    assert [(open_total(api, url), amount) for url, amount in extract_figures(alert)[1:2]] == [(62, 62)]
    assert "Features: agent $62.00 ($0.00), search $3.00 ($0.00)" in cli("alerts", "list").stdout


def test_a_running_budget_is_never_reported_as_absent(api, db, services):
    store_budgets(db, make_budget("each", tenant="*"))
    reader = build_auth_headers(services.tokens.create_token("acme-reader", "read", "acme", "test"))
    assert "Budgets are running" in api.get("/budgets").text
    section = extract_section(api.get("/budgets", headers=reader).text, "budgets")
    assert re.search(r"1 budget .* each acme .*\$10\.00 /day", extract_text(section))
    assert "tenant=acme" in extract_figures(section)[0][0]


def test_an_admin_silences_and_acknowledges_in_the_page_the_cli_and_the_api(api, cli, db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(extra_toml='group_by = "tenant"\nabove = 1'))
    harness.store_cost_event(2, tenant="acme")
    (alert,) = harness.run_step()
    assert 'value="tenant=acme"' in api.get("/alerts/silence", params={"alert": alert.alert_id}).text
    fields = EXPIRY | {"rule": "spend", "label_1": "tenant=acme"}
    errors = extract_field_errors(
        api.post("/alerts/silence", data=fields | {"duration": "4", "label_1": "tennant=a"}).text
    )
    assert errors.keys() == {"duration", "label_1"}
    assert "Did you mean tenant?" in errors["label_1"]
    assert api.post("/alerts/silence", data=fields).json()["message"].endswith("It matches 1 firing alert.")

    stale = api.post("/v1/alerts/acknowledgements", json=EXPIRY | {"alert_id": alert.alert_id, "severity": "info"})
    assert (stale.status_code, "now warning" in stale.text) == (400, True)
    output = cli("alerts", "acknowledge", alert.alert_id[:8], "--for", "1h", "--reason", "On it").stdout
    assert output.startswith("Acknowledged spend (tenant=acme) until")
    silence, acknowledgement = api.get("/v1/alerts/silences").json()["rows"]
    assert (silence["kind"], acknowledgement["reason"]) == ("silence", "On it")
    assert "has ended" in cli("alerts", "unsilence", silence["id"][:8], "--reason", "Finished").stdout
    assert "Load test" not in cli("alerts", "silences").stdout
    audit_text = extract_text(api.get("/audit", params={"kind": "silences"}).text)
    assert re.search("Silence ended.*Finished.*Acknowledgement created.*On it.*Silence created", audit_text)


@pytest.mark.slow
def test_every_kind_of_alert_has_a_link_with_the_total_that_it_opens(api, db, tmp_path, monkeypatch):
    rules = [
        build_rule_toml("many", extra_toml='group_by = "tenant"\nabove = 0.5'),
        build_rule_toml("run", "run_cost_usd", "1h", "above = 5"),
        build_rule_toml("errors", "error_rate", "1h", 'group_by = "feature"\nabove = 0.1'),
        build_rule_toml("letters", "dead_letters", None, "below = 1"),
        build_budget_toml("users", 1, "month", user_id="*"),
    ]
    harness = EvaluatorHarness(db, tmp_path, "".join(rules), datetime.now(UTC) - timedelta(seconds=10))
    insert_bulk_events(db, 22, harness.now, tenant="toString(number)", billed_cost_usd="6")
    harness.store_cost_event(7, trace_id="run-1", feature="agent", status="error", user_id="u")
    harness.run_step()
    searches = ("more groups", "run", "errors", "letters", "users")
    pages = {name: api.get("/alerts", params={"firing.search": name}).text for name in searches}
    sections = {name: extract_section(page, "firing") for name, page in pages.items()}
    for url, amount in {figure for section in sections.values() for figure in extract_figures(section)}:
        assert open_total(api, url) == amount
    assert re.search(r"Worst group \$6\.00 .* Open all groups", extract_text(sections["more groups"]))
    assert re.search(r"Now \$7\.00 .* Open the run", extract_text(sections["run"]))
    assert "Now 100% $7.00 billed, 1 call" in extract_text(sections["errors"])
    assert re.search("Now 0 .* Open the pipeline", extract_text(sections["letters"]))
    assert "Now $7.00" in extract_text(sections["users"])
    assert "alerts firing" in api.get("/").text

    store_usage_events(db, [make_cost_event(2, harness.now - timedelta(seconds=2), trace_id="run-1")])
    run_text = extract_text(extract_alert(api.get("/alerts", params={"firing.search": "run"}).text, "run"))
    assert "When it fired $7.00 Its window now has $9.00" in run_text
    monkeypatch.setattr(selection_totals, "MAX_RAW_EVENTS", 0)
    run_text = extract_text(extract_alert(api.get("/alerts", params={"firing.search": "run"}).text, "run"))
    assert "Now not measured When it fired $7.00 Open the calls" in run_text


@pytest.mark.slow
def test_the_stored_value_of_a_budget_alert_is_marked_if_it_includes_an_estimate(api, db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_budget_toml("monthly", 60, "month", tenant="*"))
    timestamp = harness.now - timedelta(days=1)
    unreported = make_usage_event(ts=timestamp, tenant="acme", usage_state="missing", estimated_input_tokens=10**6)
    store_usage_events(db, [make_cost_event(62, timestamp, tenant="acme"), unreported])
    harness.run_step()
    assert "When it fired ~$64.50" in extract_text(extract_alert(api.get("/alerts").text, "monthly"))
