import pytest

from tests.ledger.alerts.harness import build_budget_toml, build_rule_toml
from tests.support.prerequisites import REPOSITORY_ROOT
from tokenbook_ledger.alerts.measures.events import MEASURES
from tokenbook_ledger.alerts.rule_file import parse_rules, read_rules
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.rules import EVENT_FIELDS, EVENT_MEASURES, Rule, RuleSet
from tokenbook_stream.tasks.alerts import create_alert_tasks

DEFAULT_RULES = (REPOSITORY_ROOT / "deploy/rules.toml").read_text()


def test_default_rules_and_commented_examples_are_valid_and_round_trip_through_json():
    lines = [
        line[2:] if line.startswith("# [[") or (line[:2] == "# " and " = " in line) else line
        for line in DEFAULT_RULES.split("\n")
    ]
    rules = parse_rules("\n".join(lines), "rules.toml")
    assert (len(rules.channel), len(rules.budget)) == (4, 2)
    assert RuleSet.model_validate_json(rules.model_dump_json()) == rules


def test_documented_rules_are_valid_and_every_key_and_field_is_documented():
    page = (REPOSITORY_ROOT / "docs/alerts.md").read_text()
    assert parse_rules(page.split("```toml")[1].split("```")[0], "alerts.md").rule[0].name == "runaway-tenant"
    assert [name for name in (*Rule.model_fields, *EVENT_FIELDS) if f"`{name}`" not in page] == []


def test_every_event_measure_is_defined():
    assert set(MEASURES) == set(EVENT_MEASURES)


def test_byte_order_mark_and_crlf_are_accepted(tmp_path):
    (tmp_path / "r.toml").write_bytes(b"\xef\xbb\xbf" + DEFAULT_RULES.replace("\n", "\r\n").encode())
    assert read_rules(tmp_path / "r.toml") == parse_rules(DEFAULT_RULES, "r")


def test_shorthand_syntax_equals_the_full_syntax():
    short = 'above = 5\nseverity = "Critical"\ngroup_by = "tenant"\nwhere = { tenant = 42, tags.plan = "free" }'
    long = 'above = { critical = 5 }\nseverity = "critical"\ngroup_by = ["tenant"]\n'
    long += 'where = { tenant = ["42"], "tags.plan" = ["free"] }'
    assert parse_rules(build_rule_toml(extra_toml=short), "r") == parse_rules(build_rule_toml(extra_toml=long), "r")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (
            build_rule_toml(measure="biled_cost_usd"),
            "rule 'spend', measure: 'biled_cost_usd' is not a measure. Did you mean billed_",
        ),
        (build_rule_toml(window="5 minutes"), "rule 'spend', window: '5 minutes' is not a duration"),
        (build_rule_toml(window=None), "rule 'spend', window: this key is required"),
        (build_rule_toml(window="0s"), "rule 'spend', window:"),
        (build_rule_toml(window="400d"), "window: must be at most 92d"),
        (build_rule_toml(extra_toml=""), "rule 'spend', above: set exactly one of"),
        (build_rule_toml(extra_toml='above = "$5"'), "above: write a plain number"),
        (build_rule_toml(extra_toml="above = nan"), "rule 'spend', above:"),
        (
            build_rule_toml(extra_toml="above = { warning = 9, critical = 2 }"),
            "above: each higher severity needs a higher",
        ),
        (build_rule_toml(extra_toml="above = { page = 9 }"), "above: must be 'info', 'warning' or 'critical'"),
        (build_rule_toml(measure="error_rate", extra_toml="above = 5"), "above: error_rate ranges from 0 to 1"),
        (build_rule_toml(extra_toml='above = 1\nfor = "1m"'), "for: unknown key. Did you mean hold?"),
        (
            build_rule_toml(extra_toml='above = 1\ngroup_by = ["tennant"]'),
            "group_by: 'tennant' is not a field. Did you mean tenant?",
        ),
        (build_rule_toml(extra_toml='above = 1\nwhere = { tenant = "*" }'), "where: values are matched exactly"),
        (
            build_rule_toml(extra_toml='above = 1\nunless = { status = "canceled" }'),
            "unless: status is never 'canceled'. Did you",
        ),
        (build_rule_toml(extra_toml='above = 1\nchannels = ["ops"]'), "channels: no [[channel]] is named 'ops'"),
        (build_rule_toml() + build_rule_toml(), "rule 'spend', name: another rule or budget has the same name"),
        (build_rule_toml().replace("[[rule]]", "[rule]"), "rule: begin each entry with [[rule]]"),
        (build_rule_toml().replace("[[rule]]", "[[rules]]"), "rules: unknown table. Did you mean rule?"),
        (build_rule_toml().replace('name = "spend"', ""), "rule number 1, name: this key is required"),
        (build_budget_toml("b", 5, "year"), "budget 'b', period: must be 'day', 'week' or 'month'"),
        (
            build_budget_toml("b", 5, extra_toml="thresholds = [0.5, 0.8]"),
            "budget 'b', thresholds: write whole numbers",
        ),
        (
            build_budget_toml("a", 5, tenant="x") + build_budget_toml("b", 9, tenant="x"),
            "budget 'b', period: budget 'a' covers the same",
        ),
        ("", "it has no [[rule]]"),
        ("[[rule", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_error_names_the_entry_key_and_cause(text, expected_message):
    with pytest.raises(UserError) as error:
        parse_rules(text, "rules.toml")
    assert expected_message in str(error.value)


@pytest.mark.parametrize(
    "keys",
    [
        'kind = "slack"\nurl = "http://127.0.0.1/dummy-secret"',
        'kind = "slack"\nurl_env = "http://127.0.0.1/dummy-secret"',
        'kind = "pagerduty"\nrouting_key = "dummy-secret"',
        'kind = "pagerduty"\nsecret_env = "dummy-secret"',
        'kind = "alertmanager"\nurl = "http://user:dummy-secret@127.0.0.1"',
        'kind = "slack"\nurl_env = "NOT_A_URL"',
        'kind = "webhook"\nurl = "http://127.0.0.1"\nsecret_env = "NOT_A_URL"',
        'kind = "slack"\nurl_env = "NOT_SET"',
    ],
)
def test_invalid_or_missing_secret_fails_at_startup_and_is_not_in_the_message(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("NOT_A_URL", "dummy-secret")
    (tmp_path / "r.toml").write_text(f'{build_rule_toml()}[[channel]]\nname = "ops"\n{keys}')
    with pytest.raises(UserError, match="channel 'ops'") as error:
        create_alert_tasks(None, tmp_path / "r.toml")
    assert "dummy-secret" not in str(error.value)
