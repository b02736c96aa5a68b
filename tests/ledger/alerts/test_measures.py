from datetime import timedelta
from decimal import Decimal

import pytest

from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml, make_cost_event, summarize_changes
from tests.support.ledger import (
    DEFAULT_TIMESTAMP,
    make_usage_event,
    seal_cold_hours,
    store_raw_records,
    store_usage_events,
)
from tokenbook_ledger.alerts import drivers
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.errors import UserError

RECENT_TIMESTAMP = DEFAULT_TIMESTAMP - timedelta(seconds=10)


def test_each_event_measure_has_the_expected_value(db, tmp_path):
    segments = {"estimated_chunk_tokens": 600, "estimated_history_tokens": 250, "estimated_system_tokens": 100}
    store_usage_events(
        db,
        [
            make_cost_event(
                6,
                RECENT_TIMESTAMP,
                tenant="a",
                latency_ms=100,
                ttft_ms=10,
                billed_cache_read_tokens=800,
                **segments,
                estimated_tools_tokens=50,
            ),
            make_cost_event(2, RECENT_TIMESTAMP, tenant="a", latency_ms=3456, status="cancelled"),
            make_cost_event(0, RECENT_TIMESTAMP, tenant="a", latency_ms=200, status="error"),
            make_usage_event(ts=RECENT_TIMESTAMP, provider="private", model="own", tenant="a"),
            make_usage_event(
                ts=RECENT_TIMESTAMP, usage_state="missing", status="cancelled", estimated_input_tokens=100_000
            ),
            make_cost_event(99, DEFAULT_TIMESTAMP - timedelta(minutes=6), status="error"),
        ],
    )
    expected = {
        "billed_cost_usd": "8",
        "estimated_cost_usd": "0.25",
        "billed_tokens": "4400",
        "billed_input_tokens": "4000",
        "billed_output_tokens": "400",
        "calls": "5",
        "error_rate": "0.2",
        "cancelled_share": "0.4",
        "cancelled_cost_share": "0.25",
        "estimated_cancelled_cost_share": "0.272727273",
        "cache_hit_rate": "0.2",
        "unpriced_share": "0.2",
        "untagged_share": "0.2",
        "missing_usage_share": "0.2",
        "chunk_share": "0.6",
        "history_share": "0.25",
        "system_share": "0.1",
        "tools_share": "0.05",
        "latency_p50_ms": "200",
        "latency_p95_ms": "3450",
        "ttft_p99_ms": "10",
    }
    harness = EvaluatorHarness(
        db, tmp_path, "".join(build_rule_toml(name, name, extra_toml="above = 0") for name in expected)
    )
    actual = harness.run_step()
    assert {change.rule: change.value for change in actual} == {name: Decimal(text) for name, text in expected.items()}
    assert all(change.drivers for change in actual if change.rule != "cache_hit_rate")


def test_filters_groups_and_minimum_volumes(db, tmp_path):
    free = {"tags": {"plan": "free"}, "environment": "prod"}
    store_usage_events(
        db,
        [
            make_cost_event(3, RECENT_TIMESTAMP, tenant="a", user_id="u1", **free),
            make_cost_event(3, RECENT_TIMESTAMP, tenant="a", user_id="u1", **free),
            make_cost_event(7, RECENT_TIMESTAMP, tenant="it's", user_id="u2", **free),
            make_cost_event(9, RECENT_TIMESTAMP, tenant="c", user_id="u3", environment="dev"),
        ],
    )
    rules = [
        build_rule_toml(
            "users", extra_toml='above = 5\ngroup_by = ["user_id", "tags.plan"]\nwhere = { environment = "prod" }'
        ),
        build_rule_toml("quoted", extra_toml='above = 5\nwhere = { tenant = "it\'s" }'),
        build_rule_toml("unless", extra_toml='above = 5\ngroup_by = "tenant"\nunless = { tags.plan = "free" }'),
        build_rule_toml("busy", extra_toml='above = 5\ngroup_by = "tenant"\nmin_calls = 2'),
        build_rule_toml("costly", "calls", extra_toml='above = 0\ngroup_by = "tenant"\nmin_usd = 9'),
        build_rule_toml("equal", extra_toml="above = 22"),
        build_rule_toml("quiet", "calls", extra_toml='below = 1\nwhere = { tenant = "nobody" }'),
    ]
    assert summarize_changes(EvaluatorHarness(db, tmp_path, "".join(rules)).run_step()) == [
        ("busy", "firing", "a"),
        ("costly", "firing", "c"),
        ("quiet", "firing"),
        ("quoted", "firing"),
        ("unless", "firing", "c"),
        ("users", "firing", "u1", "free"),
        ("users", "firing", "u2", "free"),
    ]


def test_long_windows_are_exact_across_sealed_hours(db, tmp_path):
    store_usage_events(
        db, [make_cost_event("0.1", RECENT_TIMESTAMP - timedelta(minutes=7 * n), tenant="a") for n in range(300)]
    )
    assert seal_cold_hours(db, 0)
    harness = EvaluatorHarness(
        db,
        tmp_path,
        "".join(build_rule_toml(window, window=window, extra_toml="above = 0") for window in ("200m", "1d")),
    )
    assert {change.rule: change.value for change in harness.run_step()} == {
        "200m": Decimal("2.9"),
        "1d": Decimal("20.6"),
    }


def test_spend_vs_baseline_fires_for_an_increase_or_a_new_tenant_but_not_for_a_new_ledger(db, tmp_path):
    harness = EvaluatorHarness(
        db,
        tmp_path,
        build_rule_toml("spike", "spend_vs_baseline", "10m", 'above = 3\nmin_usd = 2\ngroup_by = "tenant"'),
    )
    harness.store_cost_event(2, tenant="steady")
    assert harness.run_step() == []
    store_usage_events(
        db,
        [
            make_cost_event(1, DEFAULT_TIMESTAMP - timedelta(minutes=n), tenant=tenant)
            for n in range(1, 60, 5)
            for tenant in ("steady", "jumps")
        ],
    )
    assert harness.run_step() == []
    store_usage_events(
        db,
        [
            make_cost_event(20, RECENT_TIMESTAMP, tenant="jumps"),
            make_cost_event(5, RECENT_TIMESTAMP, tenant="new"),
            make_cost_event(1, RECENT_TIMESTAMP, tenant="small"),
        ],
    )
    assert summarize_changes(harness.run_step()) == [("spike", "firing", "jumps"), ("spike", "firing", "new")]


def test_no_data_fires_for_a_previously_active_group_until_calls_resume(db, tmp_path):
    harness = EvaluatorHarness(
        db,
        tmp_path,
        build_rule_toml("silent", "no_data", extra_toml='group_by = "service"\nbaseline = "1h"\nresolve_after = "0s"'),
    )
    assert harness.run_step() == []
    harness.store_cost_event(1, service="api")
    assert harness.run_step(200) == []
    assert [change.summary for change in harness.run_step(200)] == ["silent (service=api): no calls in the last 5m"]
    assert harness.run_step(7200) == []
    harness.store_cost_event(1, service="api")
    assert summarize_changes(harness.run_step()) == [("silent", "resolved", "api")]


def test_dead_letter_dropped_event_and_reconciliation_measures(db, tmp_path):
    store_usage_events(
        db, [make_cost_event(10, DEFAULT_TIMESTAMP - timedelta(days=days), account="prod") for days in (1, 2, 3)]
    )
    store_raw_records(db, [b"not json"])
    db.insert_rows("drop_notices", [{"ts": RECENT_TIMESTAMP, "until": RECENT_TIMESTAMP, "count": 7}])
    for days_ago, dollars in ((1, 500), (2, 12), (3, 8)):
        day = {
            "bill": "b",
            "provider": "acme-ai",
            "account": "Prod",
            "feed": "cost",
            "day": (DEFAULT_TIMESTAMP - timedelta(days=days_ago)).date(),
        }
        db.insert_rows("bill_import_lines", [day | {"charge": "usage", "cost_usd": Decimal(dollars)}])
        db.insert_rows("bill_day_claims", [day | {"provisional": days_ago == 1}])
    rules = [
        build_rule_toml("dead", "dead_letters", None, "above = 0"),
        build_rule_toml("dropped", "dropped_events", "1h", "above = 0"),
        build_rule_toml(
            "gap", "reconciliation_gap_usd", "7d", 'above = 1\ngroup_by = "provider"\nwhere.account = " PROD "'
        ),
        build_rule_toml("share", "reconciliation_gap_share", "2d", "above = 0.1"),
    ]
    actual = {change.rule: change.value for change in EvaluatorHarness(db, tmp_path, "".join(rules)).run_step()}
    assert actual == {"dead": 1, "dropped": 7, "gap": 4, "share": Decimal("0.166666667")}


def test_refused_calls_count_only_toward_their_own_measure(db, tmp_path):
    refusal = {"status": "refused", "usage_state": "missing", "tenant": "acme", "latency_ms": 5}
    store_usage_events(db, [make_usage_event(ts=RECENT_TIMESTAMP, **refusal) for _ in range(2)])
    rules = [
        build_rule_toml(name, name, extra_toml='above = 0\ngroup_by = "tenant"')
        for name in ("refused_calls", "calls", "latency_p50_ms")
    ]
    (alert,) = EvaluatorHarness(db, tmp_path, "".join(rules)).run_step()
    assert (alert.rule, alert.value, alert.drivers.top["tenant"][0].name) == ("refused_calls", 2, "acme")
    with pytest.raises(UserError, match="Use the measure refused_calls"):
        parse_rules(build_rule_toml(measure="calls", extra_toml='above = 0\nwhere = { status = "refused" }'), "rules")


def test_drivers_from_raw_events_cover_a_shorter_window_under_heavy_traffic(db, tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "MAX_RAW_EVENTS", 3)
    ages = [timedelta(seconds=seconds) for seconds in (5, 30, 70, 130, 250)]
    labels = {"tenant": "acme", "prompt_version": "v8", "user_id": "u1"}
    store_usage_events(db, [make_cost_event(3, DEFAULT_TIMESTAMP - age, **labels) for age in ages])
    rules = build_rule_toml("all") + build_rule_toml("user", extra_toml='above = 10\ngroup_by = "user_id"')
    actual = [
        (alert.drivers.window, alert.drivers.shorter_windows, [top[0].value for top in alert.drivers.top.values()])
        for alert in EvaluatorHarness(db, tmp_path, rules).run_step()
    ]
    assert actual == [("5m", {"prompt_version": "1m"}, [15, 6]), ("1m", {}, [6, 6])]
