from datetime import timedelta

import pytest

from tests.ledger.alerts.harness import (
    EvaluatorHarness,
    build_budget_toml,
    insert_bulk_events,
    load_alert_changes,
    summarize_changes,
)
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.support.ledger import DEFAULT_TIMESTAMP
from tokenbook_ledger.alerts import budget_drivers, budget_limits, store, transitions
from tokenbook_ledger.alerts.backtest import run_backtest
from tokenbook_ledger.alerts.budget_evaluator import PENDING_ALERT_NAME
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.messages import format_details
from tokenbook_ledger.budgets.store import remove_budget
from tokenbook_ledger.periods import Period
from tokenbook_schemas.rules import RuleSet

CHANNEL_TOML = '[[channel]]\nname = "{}"\nkind = "alertmanager"\nurl = "http://127.0.0.1:9"\n'


@pytest.mark.parametrize(
    ("fields", "expected_identity"),
    [
        # Releases store these first two values with each open alert.
        ({"tenant": "*"}, "2026-03-10,10,{'tenant': '*'}"),
        ({"period": "month", "feature": "b", "tenant": "a"}, "2026-03,10,{'tenant': 'a', 'feature': 'b'}"),
        ({"period": "week", "user_id": "*"}, "2026-W11,10,{'user_id': '*'}"),
        ({"period": "month", "billing_day": 15}, "2026-02-15 to 2026-03-14,10,{}"),
    ],
)
def test_alert_identity(fields, expected_identity):
    assert AlertCondition.from_budget(make_budget("b", **fields), DEFAULT_TIMESTAMP).identity == expected_identity


def test_stored_budget_alerts_without_a_rules_file_and_overrides_a_wildcard(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, "rule = []")
    harness.evaluator = Evaluator(db, None, lambda: harness.now)
    store_budgets(db, make_budget("each", period="month", tenant="*"))
    harness.store_cost_event(6, tenant="acme")
    assert summarize_changes(harness.run_step()) == [("each", "firing", "acme")]
    store_budgets(db, make_budget("own", 7, "month", tenant="acme", billing_day=5))
    resolved, firing = harness.run_step()
    assert resolved.summary == "each (tenant=acme): another budget applies now, or the calls no longer count"
    assert (firing.rule, firing.severity, firing.window) == ("own", "warning", "2026-03-05 to 2026-04-04")
    backtest = run_backtest(db, RuleSet(), "own", Period(harness.now - timedelta(days=1), harness.now))
    assert [change.summary for change in backtest.changes] == [firing.summary]
    remove_budget(db, RuleSet(), "own", "test")
    assert summarize_changes(harness.run_step()) == [("each", "firing", "acme"), ("own", "resolved", "acme")]


@pytest.mark.slow
def test_flood_limits_cover_all_stored_budgets_and_reserve_capacity_for_critical_alerts(db, tmp_path, monkeypatch):
    monkeypatch.setattr(budget_limits, "MAX_NEW_STORED_ALERTS", 4)
    harness = EvaluatorHarness(db, tmp_path, "rule = []")
    store_budgets(db, *(make_budget(f"b{index}", tenant=index, thresholds=[10, 100]) for index in range(5)))
    insert_bulk_events(db, 5, harness.now, tenant="toString(number)", billed_cost_usd="number + 1")
    pending, *firing = harness.run_step()
    assert [change.rule for change in firing] == ["b3", "b4"]
    assert pending.summary.startswith("3 more scopes of stored budgets are past a threshold. The worst is b2 ")
    harness.store_cost_event(10, tenant="0")
    assert summarize_changes(harness.run_step()) == [("b0", "firing", "0")]
    expected = [("b1", "firing", "1"), ("b2", "firing", "2"), (PENDING_ALERT_NAME, "resolved")]
    assert summarize_changes(harness.run_step(3600)) == expected


def test_removed_channel_and_conflict_with_the_file_are_reported(db, tmp_path):
    both_channels = "rule = []\n" + CHANNEL_TOML.format("sales") + CHANNEL_TOML.format("operations")
    harness = EvaluatorHarness(db, tmp_path, both_channels)
    harness.run_step()
    budgets = make_budget("acme", tenant="acme", channels="sales"), make_budget("total", 1)
    store_budgets(db, *budgets, rules=harness.evaluator.rules)
    harness.path.write_text(build_budget_toml("all", 100) + CHANNEL_TOML.format("operations"))
    harness.evaluator = harness.create_evaluator()
    harness.store_cost_event(10, tenant="acme")
    assert [(change.rule, change.channels) for change in harness.run_step()] == [("acme", ("operations",))]
    conflict, channel = store.load_evaluation_status(db).problems
    assert "'total' does not apply, because budget 'all' in the rules file has the same scope and period" in conflict
    assert "the channel 'sales'" in channel


def test_idle_ledger_is_measured_again_only_when_the_day_changes(db, tmp_path, monkeypatch):
    harness = EvaluatorHarness(db, tmp_path, build_budget_toml("all", 10))
    harness.store_cost_event(10)
    harness.run_step()
    with monkeypatch.context() as patch:
        patch.setattr("tokenbook_ledger.alerts.budget_evaluator.query_breaches", None)
        harness.advance_clock(600)
        harness.evaluator.run_round()
    harness.advance_clock(86_400)
    harness.evaluator.run_round()
    assert summarize_changes(load_alert_changes(db)) == [("all", "firing"), ("all", "resolved")]


def test_a_larger_budget_of_its_own_resolves_a_tenants_wildcard_alert_across_a_restart(db, tmp_path, monkeypatch):
    """The second tenant is beyond the limit on new alerts, so it has only the alert that counts such scopes."""
    monkeypatch.setattr(transitions, "MAX_NEW_ALERTS", 1)
    wildcard_budget = build_budget_toml("each", 10, "month", tenant="*")
    harness = EvaluatorHarness(db, tmp_path, wildcard_budget)
    insert_bulk_events(db, 2, harness.now, tenant="['acme', 'zeta'][number + 1]", billed_cost_usd="12")
    assert [(change.severity, change.more_groups) for change in harness.run_step()] == [
        ("critical", 0),
        ("critical", 1),
    ]
    harness.path.write_text(wildcard_budget + build_budget_toml("acme", 100, "month", tenant="acme"))
    store_budgets(db, make_budget("zeta", 100, "month", tenant="zeta"))
    harness.evaluator = harness.create_evaluator()
    assert summarize_changes(harness.run_step()) == [("each", "resolved", "acme"), ("each", "resolved")]
    assert store.load_active_alerts(db) == []


@pytest.mark.slow
@pytest.mark.parametrize("scope", [{"tenant": "*"}, {"user_id": "u"}])
def test_drivers_of_a_busy_ledger_cover_the_period_without_prompt_versions(db, tmp_path, monkeypatch, scope):
    monkeypatch.setattr(budget_drivers, "MAX_RAW_EVENTS", 0)
    harness = EvaluatorHarness(db, tmp_path, build_budget_toml("monthly", 60, "month", **scope))
    labels = {"tenant": "'acme'", "user_id": "'u'", "prompt_version": "'v1'"}
    for days, feature, cost in [(20, "agent", 70), (5, "agent", 62), (0, "search", 3)]:
        ts = harness.now - timedelta(days=days)
        insert_bulk_events(db, 1, ts, **labels, feature=f"'{feature}'", billed_cost_usd=str(cost))
    (alert,) = harness.run_step()
    assert format_details(alert) == [
        "Behind it, by billed_cost_usd in 2026-03 (and the whole period before):",
        "Tenants: acme $65.00 ($70.00)",
        "Features: agent $62.00 ($70.00), search $3.00 ($0.00)",
    ]
