from datetime import timedelta

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from tests.ledger.alerts.harness import (
    CatchUpHarness,
    build_budget_toml,
    build_rule_toml,
    insert_bulk_events,
    make_cost_event,
    summarize_changes,
)
from tests.ledger.budgets.builders import make_budget, store_budgets
from tests.support.ledger import DEFAULT_TIMESTAMP, store_usage_events
from tokenbook_ledger.alerts import messages, store
from tokenbook_ledger.alerts.backtest import run_backtest
from tokenbook_ledger.alerts.catch_up.budgets import find_breaches
from tokenbook_ledger.alerts.catch_up.progress import Progress
from tokenbook_ledger.alerts.cells import CellQuery, to_epoch_ms
from tokenbook_ledger.budgets.store import remove_budget
from tokenbook_ledger.periods import Period
from tokenbook_ledger.storage.events import invalidate_minutes
from tokenbook_schemas.rules import RuleSet

TENANT_RULE = build_rule_toml(extra_toml='group_by = "tenant"\nabove = { warning = 10, critical = 50 }')
MINUTE, HOUR = 60, 3600


def to_time(minutes):
    return DEFAULT_TIMESTAMP + timedelta(minutes=minutes)


def store_costs(db, dollars_by_minute, **fields):
    events = [make_cost_event(dollars, to_time(minute), **fields) for minute, dollars in dollars_by_minute.items()]
    store_usage_events(db, events)
    return events


@pytest.mark.slow
def test_burst_during_an_outage_fires_one_late_alert_that_stays_open_for_an_hour(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    events = store_costs(db, {10.5: 11, 12.5: 45, 16.5: 12}, tenant="acme", feature="agent")
    events += store_costs(db, {115: 1}, tenant="acme", feature="search")
    harness.restart()
    (alert,) = harness.run_pass(2 * HOUR)
    assert messages.format_text(alert).splitlines() == [
        "[CRITICAL] spend (tenant=acme): late alert: billed_cost_usd was $57.00 over the 5m to"
        " 2026-03-10 12:47:00 UTC, above $50.00",
        "The rule was breached between 2026-03-10 12:41:00 UTC and 2026-03-10 12:51:00 UTC,"
        " but those events were evaluated late.",
        "Behind it, by billed_cost_usd in the last 5m before 2026-03-10 12:47:00 UTC (and the 5m before):",
        "Tenants: acme $57.00 ($11.00)",
        "Features: agent $57.00 ($11.00)",
    ]
    assert (alert.value, alert.late.window_start, alert.late.window_end) == (57, to_time(12), to_time(17))
    store_usage_events(db, events)
    harness.restart()
    assert harness.run_pass(30 * MINUTE) == []
    harness.store_cost_event(11, tenant="acme")
    (current,) = harness.run_step()
    assert (current.state, current.late) == ("firing", None)
    assert [(change.state, change.alert_id) for change in harness.run_pass(31 * MINUTE)] == [
        ("resolved", alert.alert_id)
    ]


@pytest.mark.slow
def test_late_alert_does_not_resolve_before_its_delivery_is_an_hour_old(db, tmp_path):
    channel = '[[channel]]\nname = "am"\nkind = "alertmanager"\nurl = "http://127.0.0.1:1"'
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE + channel)
    store_costs(db, {10: 11}, tenant="acme")
    (alert,) = harness.run_pass(HOUR)
    db.insert_rows("alert_attempts", [{"id": alert.id, "channel": "am", "outcome": "sent"}])
    assert harness.run_pass(2 * HOUR) == []
    db.execute("TRUNCATE TABLE alert_attempts")
    db.insert_rows("alert_attempts", [{"id": alert.id, "channel": "am", "outcome": "sent", "at": alert.at}])
    assert [(change.state, change.channels) for change in harness.run_pass(HOUR)] == [("resolved", ("am",))]


@pytest.mark.slow
def test_late_journal_is_evaluated_within_a_minute_and_a_continuing_breach_alerts_once(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    assert harness.run_pass(2 * HOUR) + harness.run_uninterrupted(MINUTE) == []
    changes = []
    for minute in (30, 36, 42, 48):
        store_costs(db, {minute: 11}, tenant="acme")
        changes.append(summarize_changes(harness.run_uninterrupted(MINUTE)))
    assert changes == [[("spend", "firing", "acme")], [], [], []]
    store_costs(db, {49: 50}, tenant="acme")
    assert [change.severity for change in harness.run_uninterrupted(MINUTE)] == ["critical"]


@pytest.mark.slow
def test_burst_that_alerted_on_time_is_reported_again_only_at_a_higher_level(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    store_costs(db, {0: 11}, tenant="same")
    store_costs(db, {0: 11}, tenant="worse")
    assert len(harness.run_step() + harness.run_step(6 * MINUTE) + harness.run_step(25) + harness.run_step(25)) == 2
    assert [change.state for change in harness.run_step(25)] == ["resolved"] * 2
    store_costs(db, {1: 5}, tenant="same")
    store_costs(db, {1: 50}, tenant="worse")
    assert [(change.labels, change.severity) for change in harness.run_pass(HOUR)] == [
        ({"tenant": "worse"}, "critical")
    ]


@pytest.mark.slow
def test_lagging_worker_reports_a_burst_before_it_has_caught_up(db, tmp_path):
    lag_rule = build_rule_toml("lag", "pipeline_lag_seconds", None, "above = 100000")
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE + lag_rule)
    store_costs(db, {10: 11}, tenant="acme")
    harness.advance_clock(12 * MINUTE)
    assert summarize_changes(harness.run_pass(30 * MINUTE, stalled=True)) == [("spend", "firing", "acme")]
    assert harness.run_pass(MINUTE) == []


def test_replay_repricing_import_and_new_rule_do_not_fire_for_old_events(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    events = store_costs(db, {10: 9}, tenant="acme")
    assert harness.run_pass(HOUR) == []
    store_usage_events(db, events)
    repriced = "SELECT * REPLACE (billed_cost_usd * 10 AS billed_cost_usd, 99 AS pricing_revision) FROM usage_raw FINAL"
    db.insert_select(f"INSERT INTO usage_raw {repriced}")
    invalidate_minutes(db, [to_time(10)])
    assert db.query_value("SELECT sum(billed_cost_usd) FROM usage_events") == 90
    store_costs(db, {-20: 99, -3000: 99}, tenant="imported")
    assert harness.run_pass(HOUR) == []
    store_costs(db, {130: 5}, tenant="acme")
    harness.path.write_text(TENANT_RULE + build_rule_toml("new", extra_toml="above = 1"))
    harness.restart()
    assert harness.run_pass(HOUR) + harness.run_pass(HOUR) == []


@pytest.mark.slow
def test_hold_and_min_calls_apply_and_an_ongoing_breach_is_left_to_the_evaluator(db, tmp_path):
    keys = 'group_by = "tenant"\nabove = 10\nhold = "6m"\nmin_calls = 2'
    harness = CatchUpHarness(db, tmp_path, build_rule_toml(extra_toml=keys))
    store_costs(db, {10: 11, 10.1: 11}, tenant="short")
    store_costs(db, {10: 11, 15: 11, 20: 11}, tenant="sparse")
    store_costs(db, {10: 11, 10.1: 11, 14: 11, 14.1: 11}, tenant="held")
    store_costs(db, {52: 11, 52.1: 11, 56.5: 11, 56.6: 11}, tenant="ongoing")
    assert summarize_changes(harness.run_pass(HOUR)) == [("spend", "firing", "held")]
    (alert,) = harness.run_uninterrupted(3 * MINUTE)  # the breach ended before the evaluator's timer
    assert (alert.labels, alert.late.breach_start) == ({"tenant": "ongoing"}, to_time(53))


@pytest.mark.slow
def test_low_values_are_evaluated_only_after_the_journals_had_time_to_deliver(db, tmp_path):
    silence = build_rule_toml("silent", "no_data", "10m", 'group_by = "service"')
    harness = CatchUpHarness(db, tmp_path, silence)
    store_costs(db, dict.fromkeys((0, 5, 59, 64), 1), service="stopped")
    store_costs(db, dict.fromkeys((0, 59, 64), 1), service="delayed")
    assert harness.run_pass(HOUR) == []
    store_costs(db, dict.fromkeys(range(5, 60, 5), 1), service="delayed")
    (alert,) = harness.run_uninterrupted(10 * MINUTE)
    assert alert.summary == "silent (service=stopped): late alert: no calls in the 10m to 2026-03-10 12:46:00 UTC"


@pytest.mark.slow
def test_sum_below_a_threshold_fires_for_windows_without_events(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, build_rule_toml("few", "calls", "15m", "below = 1"), is_started=False)
    store_costs(db, {-1: 1, 59: 1})
    (alert,) = harness.run_pass(0) + harness.run_pass(HOUR) + harness.run_uninterrupted(10 * MINUTE)
    assert (alert.value, alert.late.breach_start, alert.late.breach_end) == (0, to_time(15), to_time(59))


@pytest.mark.slow
def test_late_alerts_have_the_rule_s_limits_and_leave_current_alerts_theirs(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    insert_bulk_events(db, 500, to_time(10), tenant="toString(number)", billed_cost_usd="11")
    assert sorted(change.more_groups for change in harness.run_pass(HOUR)) == [0] * 20 + [480]
    store_costs(db, {11: 1}, tenant="499")
    store_costs(db, {30: 11}, tenant="small")
    store_costs(db, {11: 40}, tenant="outlier")
    assert summarize_changes(harness.run_pass(10 * MINUTE)) == [("spend", "firing", "outlier")]
    harness.store_cost_event(11, tenant="current")
    assert summarize_changes(harness.run_step()) == [("spend", "firing", "current")]


@pytest.mark.slow
def test_windows_and_events_beyond_the_maximum_age_are_reported(db, tmp_path):
    channel = '[[channel]]\nname = "am"\nkind = "alertmanager"\nurl = "http://127.0.0.1:1"'
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE + channel)
    events = store_costs(db, {10: 11}, tenant="old") + store_costs(db, {600: 11}, tenant="recent")
    gap, late = harness.run_pass(30 * HOUR)
    assert (gap.summary, gap.channels, late.labels) == (
        "tokenbook-missed-windows: the windows from 2026-03-10 12:30:00 UTC to 2026-03-10 18:30:00 UTC"
        " were not evaluated, because they are more than 1d old",
        ("am",),
        {"tenant": "recent"},
    )
    store_usage_events(db, events)
    assert harness.run_pass(10 * MINUTE) == []
    store_costs(db, {20: 11}, tenant="journal")
    assert [(change.rule, change.channels) for change in harness.run_pass(10 * MINUTE)] == [
        ("tokenbook-old-events", ())
    ]


@pytest.mark.slow
def test_failed_query_is_reported_and_retried_after_a_restart(db, tmp_path, monkeypatch):
    def fail_past_windows(query, db, fetch=CellQuery.fetch_cells):
        if query.fields and len(query.boundaries_ms) > 3:
            raise DatabaseError("TIMEOUT_EXCEEDED")
        return fetch(query, db)

    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    store_costs(db, {10: 11}, tenant="acme")
    with monkeypatch.context() as patch:
        patch.setattr(CellQuery, "fetch_cells", fail_past_windows)
        assert harness.run_pass(HOUR) + harness.run_step() == []
    assert "The past windows of 'spend' could not be evaluated" in store.load_evaluation_status(db).problems[0]
    harness.restart()
    assert summarize_changes(harness.run_pass(1)) == [("spend", "firing", "acme")]


@pytest.mark.slow
def test_two_workers_in_the_same_pass_fire_one_alert(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    store_costs(db, {10: 11}, tenant="acme")
    harness.run_step(HOUR)
    runners = [harness.runner, harness.create_runner()]
    while runners := [runner for runner in runners if runner.run_step()]:
        pass
    assert summarize_changes(harness.run_step()) == [("spend", "firing", "acme")]


@pytest.mark.slow
def test_writes_to_recent_minutes_start_a_pass_only_after_an_interruption(db, tmp_path):
    harness = CatchUpHarness(db, tmp_path, TENANT_RULE)
    harness.run_pass(50 * MINUTE)
    store_costs(db, {44: 11}, tenant="acme")
    assert summarize_changes(harness.run_uninterrupted(MINUTE)) == [("spend", "firing", "acme")]
    harness.run_uninterrupted(10 * MINUTE)
    marker = db.get_write_marker(["alert_catch_up"])
    store_costs(db, {50: 1, 59: 1}, tenant="acme")
    assert harness.run_uninterrupted(2 * MINUTE) == []
    assert db.get_write_marker(["alert_catch_up"]) == marker


@pytest.mark.parametrize("source", ["file", "stored"])
@pytest.mark.slow
def test_budget_that_was_crossed_in_a_period_that_ended_during_an_outage(db, tmp_path, source):
    rules = build_budget_toml("daily", 10, tenant="*") + build_budget_toml("monthly", 1000, "month")
    if source == "stored":
        store_budgets(db, make_budget("daily", tenant="*"))
        db.execute("ALTER TABLE budget_records UPDATE at = '2026-03-01' WHERE 1", settings={"mutations_sync": 2})
        store_budgets(db, make_budget("added-later", 1))
    harness = CatchUpHarness(db, tmp_path, rules if source == "file" else "rule = []")
    store_costs(db, {0: 11}, tenant="reported")
    store_costs(db, {0: 5}, tenant="escalating")
    assert len([change for change in harness.run_step() if change.rule == "daily"]) == 2
    store_costs(db, {60: 7}, tenant="escalating")
    store_costs(db, {60: 1}, tenant="reported")
    (alert,) = (change for change in harness.run_pass(12 * HOUR) if change.late)
    assert alert.summary == (
        "daily (tenant=escalating): late alert: $12.00 spent in 2026-03-10, which reaches 100% of the $10.00 budget"
    )
    store_costs(db, {70: 1}, tenant="escalating")
    assert harness.run_pass(10 * MINUTE) == []


def test_removing_a_specific_budget_after_its_period_causes_no_late_alert_of_a_wildcard(db):
    rules = RuleSet(budget=[make_budget("each", 1, tenant="*", user_id="*")])
    store_budgets(db, make_budget("large", 100, tenant="acme", user_id="*"))
    remove_budget(db, rules, "large", "test")
    store_usage_events(db, [make_cost_event(5, to_time(0), tenant=name, user_id="ann") for name in ("acme", "globex")])
    progress = Progress(started_ms=0, planned_through_ms=to_epoch_ms(to_time(12 * 60)))
    progress.set_entries(rules.budget, 0)
    assert [breach.labels["tenant"] for breach in find_breaches(db, rules, progress)] == ["globex"]


@pytest.mark.slow
def test_late_alerts_of_stored_budgets_share_one_limit(db, tmp_path):
    store_budgets(db, *(make_budget(f"b{index}", 1, tenant=str(index)) for index in range(25)))
    db.execute("ALTER TABLE budget_records UPDATE at = '2026-03-01' WHERE 1", settings={"mutations_sync": 2})
    harness = CatchUpHarness(db, tmp_path, "rule = []")
    insert_bulk_events(db, 25, to_time(10), tenant="toString(number)")
    *alerts, remainder = harness.run_pass(12 * HOUR)
    assert len(alerts) == 20
    assert remainder.summary.startswith("tokenbook-pending-budgets: late alert: 5 more scopes")
    store_costs(db, {20: 1}, tenant="1")
    assert harness.run_pass(10 * MINUTE) == []


@pytest.mark.slow
def test_late_alerts_agree_with_a_backtest_for_each_kind_of_measure(db, tmp_path):
    rules = [
        build_rule_toml("errors", "error_rate", "90s", "above = 0.3\nmin_calls = 2"),
        build_rule_toml("slow", "latency_p95_ms", "5m", "above = 5000"),
        build_rule_toml("run", "run_cost_usd", "15m"),
        build_rule_toml("spike", "spend_vs_baseline", "5m", 'above = 5\nbaseline = "1h"\nmin_usd = 5'),
        build_rule_toml("tagged", window="20m", extra_toml='above = 10\ngroup_by = "tags.plan"'),
    ]
    harness = CatchUpHarness(db, tmp_path, "".join(rules))
    store_costs(db, dict.fromkeys(range(-60, 90, 5), "0.1"))
    for status in ("ok", "error"):
        store_costs(db, {30.2: 8}, status=status, latency_ms=9000, trace_id="loop", tags={"plan": "free"})
    backtest = run_backtest(db, harness.evaluator.rules, None, Period(to_time(0), to_time(90)))
    expected = sorted(summarize_changes(change for change in backtest.changes if change.state == "firing"))
    assert sorted(summarize_changes(harness.run_pass(90 * MINUTE))) == expected
    assert len(expected) == len(rules)
