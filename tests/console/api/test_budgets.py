import json
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from tests.ledger.alerts.harness import build_budget_toml, build_rule_toml, make_cost_event
from tests.support.console import build_auth_headers
from tests.support.ledger import make_usage_event, store_raw_records, store_usage_events
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.budgets import input_formats, store
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.rule_sets import save_rules


def put_budgets(api, *budgets):
    lines = (json.dumps({"period": "month", "limit_usd": 10} | budget) for budget in budgets)
    return api.put("/v1/budgets", content="\n".join(lines))


def list_names(api, path="/v1/budgets", headers=None, **params):
    rows = api.get(path, params=params, headers=headers).json()["rows"]
    return [row.get("budget", row)["name"] for row in rows]


def test_report_combines_file_and_stored_budgets_with_pages_and_filters(api, db, services):
    save_rules(db, parse_rules(build_budget_toml("each", 10, tenant="*") + build_budget_toml("all", 1000), "r"))
    put_budgets(
        api,
        {"name": "large", "tenant": "large", "period": "day", "limit_usd": 100},
        {"name": "unused", "tenant": "idle"},
        {"name": "users", "tenant": "*", "user_id": "*", "limit_usd": 60},
    )
    now = datetime.now(UTC)
    events = [
        make_cost_event(10, now, tenant="small"),
        make_cost_event(50, now, tenant="large", user_id="ann"),
        make_cost_event(3, now, tenant="other", user_id="ann"),
        make_cost_event(900, now - timedelta(days=32), tenant="other"),
        make_usage_event(ts=now, provider="private", model="own", tenant="other"),
    ]
    store_usage_events(db, events)
    rows = api.get("/v1/budgets").json()["rows"]
    assert [(row["name"], row["source"], row["tenant"], row["spent_usd"], row["exceeded"]) for row in rows] == [
        ("each", "file", "small", "10", True),
        ("users", "stored", "large", "50", False),
        ("large", "stored", "large", "50", False),
        ("each", "file", "other", "3.01", False),
        ("all", "file", None, "63.01", False),
        ("users", "stored", "other", "3", False),
        ("unused", "stored", "idle", "0", False),
    ]
    page = api.get("/v1/budgets?limit=2&offset=4").json()
    assert (page["rows"], page["truncated"]) == (rows[4:6], True)
    assert list_names(api, search="IDL") == ["unused"]
    assert list_names(api, "/v1/budgets/definitions", limit=2, offset=1) == ["each", "large"]
    headers = build_auth_headers(services.tokens.create_token("customer", "read", "large", "test"))
    assert list_names(api, headers=headers, tenant="small") == ["users", "large"]
    assert list_names(api, "/v1/budgets/definitions", headers, tenant="idle") == ["large"]


def test_put_upserts_by_name_and_every_change_is_audited(api):
    name = "team a/b ../c"
    first, second = {"name": name, "tenant": "o'neil \"\\ é"}, {"name": "state", "tenant": "b"}
    assert put_budgets(api, first, second).json() == {"created": 2, "changed": 0, "unchanged": 0}
    assert put_budgets(api, first | {"limit_usd": "10.00"}).json() == {"created": 0, "changed": 0, "unchanged": 1}
    # One budget takes the scope that the other vacates in the same request.
    moved = put_budgets(api, first | {"tenant": "b"}, second | {"tenant": "c"})
    assert moved.json() == {"created": 0, "changed": 2, "unchanged": 0}
    assert list_names(api, "/v1/budgets/definitions") == ["state", name]
    assert api.delete(f"/v1/budgets/{quote(name, safe='')}").json()["old"]["tenant"] == "b"
    assert api.delete("/v1/budgets/state").status_code == 200
    assert api.delete("/v1/budgets/state").status_code == 404
    assert list_names(api) == []
    history = api.get("/v1/budgets/history", params={"name": name}).json()["rows"]
    tenants = [tuple(row[side] and row[side]["tenant"] for side in ("old", "new")) for row in history]
    assert tenants == [("b", None), (first["tenant"], "b"), (None, first["tenant"])]
    assert {row["actor"] for row in history} == {api.get("/v1/tokens/current").json()["name"]}
    assert all(row["at"] > "2020" for row in history)


def test_an_invalid_line_is_named_and_nothing_is_stored(api, db, monkeypatch):
    save_rules(db, parse_rules(build_budget_toml("each", 10, "month", tenant="*") + build_rule_toml("spend"), "r"))
    put_budgets(api, {"name": "stored", "tenant": "stored"})
    valid = {"name": "valid", "tenant": "valid"}
    for fields, expected_message in [
        ({"tenat": "a"}, "tenat: unknown key. Did you mean tenant?"),
        ({"tenant": ""}, "tenant: "),
        ({"limit_usd": "$5"}, "limit_usd: write a plain number"),
        ({"period": "week", "billing_day": 5}, "billing_day: only a budget with period"),
        ({"name": "tokenbook-a"}, "name: the prefix tokenbook- is reserved"),
        ({"name": "valid"}, "name: line 1 has the same name"),
        ({"tenant": "valid", "billing_day": 9}, "period: line 1 has the same scope and period"),
        ({"tenant": "stored"}, "period: the stored budget 'stored' has the same scope and period"),
        ({"tenant": "*"}, "period: budget 'each' in the rules file has the same scope and period"),
        ({"name": "spend"}, "name: a rule or budget in the rules file has the same name"),
        ({"channels": "sales"}, "channels: no running channel is named 'sales'"),
    ]:
        response = put_budgets(api, valid, {"name": "second"} | fields)
        assert response.status_code == 400
        assert response.json()["detail"].startswith(f"Line 2, {expected_message}")
    assert "is defined in the rules file" in api.delete("/v1/budgets/each").json()["detail"]
    monkeypatch.setattr(store, "MAX_STORED_BUDGETS", 1)
    assert "A ledger stores at most 1 " in put_budgets(api, valid).json()["detail"]
    monkeypatch.setattr(input_formats, "MAX_BUDGETS_PER_REQUEST", 1)
    assert "A request has at most 1 " in put_budgets(api, valid, {"name": "second"}).json()["detail"]
    assert list_names(api, "/v1/budgets/history") == ["stored"]


def test_cli_sets_changes_lists_and_removes_budgets(cli, db, tmp_path, monkeypatch):
    created = cli("budgets", "set", "a/b c", "--tenant", "acme", "--period", "month", "--limit-usd", "5")
    assert created.stdout == "Created a/b c: $5.00 per month for tenant acme.\n"
    changed = cli("budgets", "set", "a/b c", "--limit-usd", "10", "--billing-day", "15")
    assert changed.stdout == "Changed a/b c: $10.00 per month from day 15 for tenant acme.\n"
    assert "tenant: the value is empty" in cli("budgets", "set", "a/b c", "--tenant", "").stderr
    save_rules(db, parse_rules(build_budget_toml("all", 1000), "r"))
    assert "is defined in the rules file" in cli("budgets", "set", "all", "--limit-usd", "5").stderr
    assert "billing_day: 1 → 15; limit_usd: 5 → 10" in cli("budgets", "history").stdout

    store_usage_events(db, [make_cost_event(4, datetime.now(UTC), tenant="acme")])
    store_raw_records(db, [b"{broken"])
    output = cli("budgets", "status").stdout
    assert "≥ $4.00" in output
    assert "1 record could not be read" in output

    path = tmp_path / "budgets.csv"
    path.write_text("Name;Tenant;Period;Limit USD\nb;b;day;1\n\nc;acme;month;1\n")
    monkeypatch.setattr("tokenbook_console.cli.budgets.MAX_BUDGETS_PER_REQUEST", 1)
    error = cli("budgets", "set", "--file", path).stderr
    assert "Line 4, period: the stored budget 'a/b c'" in error
    assert "The first 1 budgets are stored" in error
    assert cli("budgets", "remove", "a/b c").exit_code == 0
    assert cli("budgets", "set", "--file", path).stdout == "Budgets: 1 created, 0 changed, 1 unchanged.\n"
    assert "c,,acme,,,month,1,1," in cli("budgets", "list", "--format", "csv").stdout


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "The input has no budget"),
        ('[{"name": "a"}]', "Line 1, the line is not a JSON object"),
        ('\n{"name": "a", "name": "b"}', "Line 2, the line has the same key twice"),
        ("name,tenant,period,limit_usd\na,,day,5", "Line 2, tenant: every scope cell is empty"),
        ("name,period,limit_usd\na,day,1,000", "Line 2, the line has 4 cells"),
        ("name;period;limit_usd\na;day;1.000", "Line 2, limit_usd: the point could separate thousands"),
    ],
)
def test_an_ambiguous_file_is_rejected(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        list(input_formats.iter_budgets(input_formats.iter_records(text)))
