"""When a group is due, and that the results it keeps between rounds never hide a change."""

from datetime import timedelta
from decimal import Decimal

from tests.ledger.alerts.harness import build_rule_toml, make_cost_event
from tests.ledger.alerts.test_cells import build_event_groups, measure_groups
from tests.ledger.alerts.test_rule_file import DEFAULT_RULES
from tests.support.ledger import DEFAULT_TIMESTAMP, store_raw_records, store_usage_events
from tokenbook_ledger.alerts.query_groups import build_query_groups
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.alerts.slice_cache import SliceCache

SECOND = timedelta(seconds=1)


def find_group(rule_toml, name):
    groups = build_query_groups(parse_rules(rule_toml, "rules"), SliceCache())
    return next(group for group in groups if name in {rule.name for rule in group.entries})


def test_the_default_rules_on_events_form_two_groups():
    shared, runs, *_ = build_query_groups(parse_rules(DEFAULT_RULES, "rules"), SliceCache())
    assert {"runaway-tenant", "spend-spike", "errors", "no-events"} <= {rule.name for rule in shared.entries}
    assert [rule.name for rule in runs.entries] == ["expensive-run", "long-run"]


def test_a_group_is_due_sooner_the_more_writes_it_has_not_seen():
    (group,) = build_event_groups(build_rule_toml())
    group.record_measurement(now=100, elapsed_seconds=0.1, write_count=7)
    first_due_seconds = [
        next(seconds for seconds in range(60) if group.is_due(100 + seconds, write_count)) for write_count in (7, 8, 11)
    ]
    assert first_due_seconds == [30, 3, 1]


def test_an_idle_ledger_is_not_queried_for_runs_until_an_event_enters_the_window(db, monkeypatch):
    groups = build_event_groups(build_rule_toml("run", "run_cost_usd", "1h"))
    store_usage_events(db, [make_cost_event(11, DEFAULT_TIMESTAMP + 90 * SECOND, trace_id="future")])
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP) == {"run": {}}
    with monkeypatch.context() as patch:
        patch.setattr(db, "query_frame", None)
        assert measure_groups(groups, db, DEFAULT_TIMESTAMP + 30 * SECOND) == {"run": {}}
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP + 70 * SECOND) == {"run": {}}
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP + 100 * SECOND) == {"run": {("future",): 11}}


def test_a_count_of_zero_dead_letters_is_queried_again_after_a_write(db):
    groups = [find_group(build_rule_toml("dead", "dead_letters", None, "above = 0"), "dead")]
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP)["dead"] == {}
    store_raw_records(db, [b"not json"])
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP)["dead"] == {(): 1}


def test_gaps_are_queried_again_only_after_a_bill_or_a_write_to_a_billed_day(db, monkeypatch):
    groups = [find_group(build_rule_toml("gap", "reconciliation_gap_usd", "7d", "above = 0"), "gap")]
    billed_at = DEFAULT_TIMESTAMP - timedelta(days=2)
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP) == {"gap": {}}
    day = {"bill": "b", "provider": "acme-ai", "feed": "cost", "day": billed_at.date()}
    db.insert_rows("bill_import_lines", [day | {"charge": "usage", "cost_usd": Decimal(10)}])
    db.insert_rows("bill_day_claims", [day])
    store_usage_events(db, [make_cost_event(1, DEFAULT_TIMESTAMP)])
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP) == {"gap": {(): 10}}
    store_usage_events(db, [make_cost_event(4, billed_at)])
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP) == {"gap": {(): 6}}
    store_usage_events(db, [make_cost_event(1, DEFAULT_TIMESTAMP)])
    monkeypatch.setattr(db, "query_frame", None)
    assert measure_groups(groups, db, DEFAULT_TIMESTAMP) == {"gap": {(): 6}}
