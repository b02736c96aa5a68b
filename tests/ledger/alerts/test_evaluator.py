from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from tests.ledger.alerts.harness import (
    EvaluatorHarness,
    build_budget_toml,
    build_rule_toml,
    insert_bulk_events,
    load_alert_changes,
    make_cost_event,
    summarize_changes,
)
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.alerts import messages, store
from tokenbook_ledger.alerts.cells import CellQuery
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import read_rules
from tokenbook_ledger.storage.locks import try_acquire_lock
from tokenbook_ledger.storage.rule_sets import RuleSetCache

TENANT_SPEND_RULE = build_rule_toml(
    extra_toml='group_by = "tenant"\nabove = { warning = 10, critical = 50 }\nresolve_after = "10s"'
)


def test_alert_fires_escalates_and_resolves_once_across_restarts_and_replays(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    events = [make_cost_event(11, DEFAULT_TIMESTAMP, tenant="acme")]
    store_usage_events(db, events)
    assert summarize_changes(harness.run_step()) == [("spend", "firing", "acme")]
    store_usage_events(db, events * 5)
    harness.evaluator = harness.create_evaluator()
    assert harness.run_step(60) == []
    harness.store_cost_event(45, tenant="acme")
    assert [(change.state, change.severity, change.value) for change in harness.run_step()] == [
        ("escalated", "critical", 56)
    ]
    assert harness.run_step(250) == []  # back between the thresholds
    assert harness.run_step(60) == []
    assert summarize_changes(harness.run_step(10)) == [("spend", "resolved", "acme")]
    harness.evaluator = harness.create_evaluator()
    assert harness.run_step(20) == []
    harness.store_cost_event(11, tenant="acme")
    assert summarize_changes(harness.run_step()) == [("spend", "firing", "acme")]
    assert len({change.id for change in load_alert_changes(db)}) == 4
    assert len({change.alert_id for change in load_alert_changes(db)}) == 1


def test_drivers_are_ranked_by_change_and_not_by_size(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(extra_toml="above = 40"))
    large = {"tenant": "large", "feature": "search", "prompt_version": "v1"}
    store_usage_events(
        db,
        [
            make_cost_event(30, DEFAULT_TIMESTAMP - timedelta(minutes=7), **large),
            make_cost_event(31, DEFAULT_TIMESTAMP, **large),
        ],
    )
    harness.store_cost_event("12.5", tenant="acme", feature="agent", prompt_version="v8")
    (alert,) = harness.run_step()
    assert [messages.format_headline(alert), *messages.format_details(alert)] == [
        "[WARNING] spend: billed_cost_usd is $43.50 over the last 5m, above $40.00",
        "Behind it, by billed_cost_usd in the last 5m (and the 5m before):",
        "Tenants: acme $12.50 ($0.00), large $31.00 ($30.00)",
        "Features: agent $12.50 ($0.00), search $31.00 ($30.00)",
        "Prompt versions: v8 $12.50 ($0.00), v1 $31.00 ($30.00)",
    ]


def test_the_headline_shows_a_cost_with_unpriced_calls_as_a_lower_bound(db, tmp_path):
    budget = build_budget_toml("daily", 10, extra_toml="count_estimates = false", tenant="*")
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE + budget)
    ts = DEFAULT_TIMESTAMP
    events = [make_cost_event(11, ts, tenant=tenant) for tenant in ("acme", "zeta")]
    events.append(make_usage_event(model="unknown", tenant="acme"))
    events.append(make_usage_event(model="unknown", tenant="zeta", ts=ts - timedelta(days=1)))
    store_usage_events(db, events)
    assert sorted(change.summary for change in harness.run_step()) == [
        "daily (tenant=acme): ≥ $11.00 spent in 2026-03-10, which reaches 100% of the $10.00 budget",
        "daily (tenant=zeta): $11.00 spent in 2026-03-10, which reaches 100% of the $10.00 budget",
        "spend (tenant=acme): billed_cost_usd is ≥ $11.00 over the last 5m, above $10.00",
        "spend (tenant=zeta): billed_cost_usd is $11.00 over the last 5m, above $10.00",
    ]


def test_drivers_of_a_long_window_cover_the_full_window(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(window="7d", extra_toml="above = 40"))
    store_usage_events(
        db,
        [
            make_cost_event(
                50, DEFAULT_TIMESTAMP - timedelta(days=3), tenant="acme", feature="agent", prompt_version="v1"
            )
        ],
    )
    harness.store_cost_event(1, tenant="small", feature="search", prompt_version="v8")
    (alert,) = harness.run_step()
    assert messages.format_details(alert) == [
        "Behind it, by billed_cost_usd in the last 7d (and the 7d before):",
        "Tenants: acme $50.00 ($0.00), small $1.00 ($0.00)",
        "Features: agent $50.00 ($0.00), search $1.00 ($0.00)",
        "Prompt versions in the last 1h: v8 $1.00 ($0.00)",
    ]


def test_simultaneous_alerts_keep_their_own_driver_windows(db, tmp_path):
    by_version = build_rule_toml("versions", window="7d", extra_toml='above = 40\ngroup_by = "prompt_version"')
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(window="7d", extra_toml="above = 40") + by_version)
    store_usage_events(
        db, [make_cost_event(50, DEFAULT_TIMESTAMP - timedelta(days=3), tenant="acme", prompt_version="v1")]
    )
    harness.store_cost_event(1, tenant="small", prompt_version="v1")
    actual = [
        (change.drivers.window, list(change.drivers.top), change.drivers.shorter_windows)
        for change in harness.run_step()
    ]
    assert actual == [("7d", ["tenant", "prompt_version"], {"prompt_version": "1h"})] * 2


def test_failed_long_driver_query_does_not_affect_other_alerts(db, tmp_path, monkeypatch):
    def fail_long_query(query, db, fetch=CellQuery.fetch_cells):
        if "prompt_version" not in query.fields and "tenant" in query.fields:
            raise DatabaseError("TIMEOUT_EXCEEDED")
        return fetch(query, db)

    monkeypatch.setattr(CellQuery, "fetch_cells", fail_long_query)
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml("week", window="7d") + build_rule_toml("minutes"))
    harness.store_cost_event(11, tenant="acme")
    drivers = {change.rule: change.drivers for change in harness.run_step()}
    assert drivers["minutes"].top["tenant"][0].name == "acme"


def test_hold_requires_a_continuous_breach(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(window="25s", extra_toml='above = 10\nhold = "20s"'))
    harness.store_cost_event(11)
    assert harness.run_step(10) + harness.run_step(10) + harness.run_step(10) == []
    harness.store_cost_event(11)
    assert harness.run_step(1) + harness.run_step(19) == []
    assert summarize_changes(harness.run_step(1)) == [("spend", "firing")]


def test_group_below_min_calls_does_not_escalate(db, tmp_path):
    harness = EvaluatorHarness(
        db,
        tmp_path,
        build_rule_toml("errors", "error_rate", "1m", "above = { warning = 0.1, critical = 0.9 }\nmin_calls = 4"),
    )
    for status in ("ok", "ok", "ok", "error"):
        harness.store_cost_event(1, status=status)
    assert summarize_changes(harness.run_step()) == [("errors", "firing")]
    harness.advance_clock(60)
    harness.store_cost_event(1, status="error")
    assert harness.run_step() == []


def test_pipeline_stall_fires_its_own_alert_and_suspends_resolves_and_no_data(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE + build_rule_toml("silent", "no_data", extra_toml=""))
    harness.store_cost_event(11, tenant="acme")
    harness.run_step()
    changes_during_stall = (
        harness.run_step(600, stalled=True) + harness.run_step(20, stalled=True) + harness.run_step(20, stalled=True)
    )
    assert summarize_changes(changes_during_stall) == [("tokenbook-pipeline-stalled", "firing")]
    harness.store_cost_event(11, tenant="acme")
    assert summarize_changes(harness.run_step(1) + harness.run_step(30) + harness.run_step(30)) == [
        ("tokenbook-pipeline-stalled", "resolved")
    ]


def test_short_pipeline_stall_delays_a_resolve(db, tmp_path):
    harness = EvaluatorHarness(
        db, tmp_path, build_rule_toml(window="10s", extra_toml='above = 10\nresolve_after = "0s"')
    )
    harness.store_cost_event(11)
    assert harness.run_step()
    assert harness.run_step(12, stalled=True) + harness.run_step(12, stalled=True) == []
    assert summarize_changes(harness.run_step()) == [("spend", "resolved")]


def test_concurrent_leaders_fire_an_alert_once(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    harness.store_cost_event(11, tenant="acme")
    harness.advance_clock(1)
    leaders = [harness.create_evaluator() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Evaluator.run_round, leaders))
    for leader in leaders:
        leader.run_round()
    assert summarize_changes(load_alert_changes(db)) == [("spend", "firing", "acme")]


def test_commit_is_rejected_for_a_stale_revision_or_a_held_lock(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    harness.store_cost_event(11, tenant="acme")
    with try_acquire_lock(db, "changes", 100) as is_acquired:
        assert is_acquired
        assert harness.run_step() == []
    (alert,) = harness.run_step()
    assert not store.commit_changes(db, [alert.model_copy(update={"state": "resolved"})], base_revision=0)
    assert len(load_alert_changes(db)) == 1


def test_invalid_edit_is_rejected_and_valid_edit_is_loaded(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    harness.run_step()
    for index, invalid_toml in enumerate(["", TENANT_SPEND_RULE.replace("5m", "soon")]):
        harness.path.write_text(invalid_toml)
        harness.store_cost_event(11, tenant=f"t{index}")
        assert summarize_changes(harness.run_step() + harness.run_step()) == [("spend", "firing", f"t{index}")]
    assert "rule 'spend', window: 'soon' is not a duration" in store.load_evaluation_status(db).problems[0]
    harness.path.write_text(build_rule_toml("other", extra_toml="above = 1000"))
    assert [change.summary for change in harness.run_step() + harness.run_step()] == [
        f"spend (tenant=t{n}): the rule was removed" for n in (0, 1)
    ]
    assert store.load_evaluation_status(db).problems == []
    assert [rule.name for rule in RuleSetCache(db).load_rules().rule] == ["other"]


def test_worker_without_a_file_runs_the_stored_rules(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    harness.store_cost_event(11, tenant="a")
    harness.run_step()
    harness.evaluator = Evaluator(db, None, lambda: harness.now)
    harness.store_cost_event(11, tenant="b")
    assert summarize_changes(harness.run_step()) == [("spend", "firing", "b")]


def test_stored_rules_with_a_digest_from_another_release_keep_their_schedule(db, tmp_path, monkeypatch):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    body = read_rules(harness.path).model_dump_json(exclude_defaults=True)
    db.insert_rows("alert_rule_sets", [{"digest": "from-another-release", "body": body}])
    harness.evaluator = Evaluator(db, None, lambda: harness.now)
    harness.run_step()
    assert [rule.name for rule in harness.evaluator.rules.rule] == ["spend"]
    queries, query_frame = [], db.query_frame
    monkeypatch.setattr(db, "query_frame", lambda *args: queries.append(args) or query_frame(*args))
    harness.advance_clock(5)
    harness.evaluator.run_round()
    assert queries == []


@pytest.mark.slow
def test_alert_limits_apply_to_100_000_tenants_but_not_to_an_outlier(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE + build_budget_toml("each", 12, tenant="*"))
    insert_bulk_events(db, 100_000, DEFAULT_TIMESTAMP, tenant="toString(number)", billed_cost_usd="11")
    changes = harness.run_step()
    assert sorted(change.more_groups for change in changes) == [0] * 40 + [99_980] * 2
    assert harness.run_step() == []
    harness.store_cost_event(500, tenant="runaway")
    assert sorted(change for change in summarize_changes(harness.run_step()) if change[1] == "firing") == [
        (name, "firing", "runaway") for name in ("each", "spend")
    ]
    assert [change.state for change in harness.run_step(400) + harness.run_step(10)] == ["resolved"] * 22


def test_1000_rules_and_budgets_share_at_most_ten_queries_of_sums(db, tmp_path, monkeypatch):
    rules = [
        build_rule_toml(f"r{n}", window=f"{n + 1}m", extra_toml=f'above = {n}\nwhere = {{ tenant = "{n}" }}')
        for n in range(500)
    ]
    harness = EvaluatorHarness(
        db, tmp_path, "".join(rules + [build_budget_toml(f"b{n}", n + 1, tenant=n) for n in range(500)])
    )
    insert_bulk_events(db, 3000, DEFAULT_TIMESTAMP, tenant="toString(number % 1000)")
    queries, query_frame = [], db.query_frame
    monkeypatch.setattr(db, "query_frame", lambda *args: queries.append(args) or query_frame(*args))
    assert {change.rule for change in harness.run_step()} == {"r0", "r1", "r2", *(f"b{n}" for n in range(6))}
    assert sum("slice_counters" not in sql for sql, *_ in queries) <= 10


def test_idle_ledger_is_not_measured_in_every_round(db, tmp_path, monkeypatch):
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE)
    harness.run_step()
    monkeypatch.setattr(db, "query_frame", None)
    for _ in range(4):
        harness.advance_clock(5)
        harness.evaluator.run_round()
    assert load_alert_changes(db) == []


def test_each_budget_threshold_fires_once_per_period(db, tmp_path):
    harness = EvaluatorHarness(
        db, tmp_path, build_budget_toml("daily", 10, tenant="*") + build_budget_toml("large", 100, tenant="large")
    )
    changes = []
    for dollars in ("4.99", "0.01", "1", "2", "2", "5"):
        store_usage_events(
            db, [make_cost_event(dollars, harness.now, tenant=tenant) for tenant in ("acme", "large", None)]
        )
        harness.evaluator = harness.create_evaluator()
        changes += harness.run_step()
    assert [(change.labels, change.severity, change.value) for change in changes] == [
        ({"tenant": "acme"}, severity, value) for severity, value in (("info", 5), ("warning", 8), ("critical", 10))
    ]
    assert (
        changes[1].summary == "daily (tenant=acme): $8.00 spent in 2026-03-10, which reaches 80% of the $10.00 budget"
    )
    assert summarize_changes(harness.run_step(86_400)) == [("daily", "resolved", "acme")]
    harness.store_cost_event(5, tenant="acme")
    assert summarize_changes(harness.run_step()) == [("daily", "firing", "acme")]


def test_budget_counts_estimates_unless_count_estimates_is_false(db, tmp_path):
    harness = EvaluatorHarness(
        db,
        tmp_path,
        build_budget_toml("billed", 1, "month", "count_estimates = false") + build_budget_toml("both", 1),
    )
    store_usage_events(
        db, [make_usage_event(usage_state="missing", status="cancelled", estimated_output_tokens=100_000)]
    )
    assert summarize_changes(harness.run_step()) == [("both", "firing")]
