import random
from datetime import timedelta

import pytest

from tests.ledger.alerts.harness import build_rule_toml, make_cost_event
from tests.support.ledger import DEFAULT_TIMESTAMP, store_usage_events
from tokenbook_ledger.alerts.backtest import replay_rule
from tokenbook_ledger.alerts.measures import events as event_measures
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext
from tokenbook_ledger.alerts.query_groups import build_query_groups
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.transitions import AlertStateMachine, RuleState

MINUTES = 30
RULES = [
    build_rule_toml(
        "high", window="2m", extra_toml='above = { warning = 9, critical = 20 }\ngroup_by = "tenant"\nhold = "1m"'
    ),
    build_rule_toml("low", "calls", "2m", "below = 2"),
    build_rule_toml("errors", "error_rate", "2m", "above = 0.3\nmin_calls = 3"),
    build_rule_toml("slow", "latency_p95_ms", "2m", 'above = 800\ngroup_by = "tenant"'),
    build_rule_toml("spike", "spend_vs_baseline", "2m", 'above = 2\nbaseline = "10m"'),
    build_rule_toml("aligned", "calls", "910s", "above = 24"),
    build_rule_toml("silent", "no_data", "2m", 'group_by = "tenant"\nbaseline = "10m"'),
]


@pytest.mark.parametrize("rule_toml", RULES, ids=lambda rule_toml: rule_toml.split('"')[1])
@pytest.mark.slow
def test_backtest_matches_an_evaluation_every_minute(db, monkeypatch, rule_toml):
    monkeypatch.setattr(event_measures, "_CELLS_PER_BATCH", 15)
    rng = random.Random(3)
    bursts = [minute for minute in range(MINUTES) if minute % 12 in (1, 2, 3, 4)]
    fields = {"tenant": ["a", "b"], "status": ["ok", "ok", "error"], "latency_ms": [100, 300, 900]}
    events = []
    for minute in bursts * 4:
        timestamp = DEFAULT_TIMESTAMP + timedelta(minutes=minute, seconds=rng.randrange(60))
        dollars = rng.randint(1, 9)
        labels = {name: rng.choice(values) for name, values in fields.items()}
        events.append(make_cost_event(dollars, timestamp, **labels))
    store_usage_events(db, events)
    rules = parse_rules(rule_toml, "r")
    group = build_query_groups(rules, SliceCache())[0]
    state_machine, state, expected = AlertStateMachine(""), RuleState(), []
    for minute in range(MINUTES + 1):
        now = DEFAULT_TIMESTAMP + timedelta(minutes=minute)
        for measurement in group.measure(group.entries, db, EvaluationContext(now, timedelta())):
            for change in state_machine.compute_changes(measurement, state, now, now):
                state.apply_change(change)
                expected.append(change)
    assert {"firing", "resolved"} <= {change.state for change in expected}
    actual = replay_rule(db, rules.rule[0], DEFAULT_TIMESTAMP, now)
    assert sorted(map(repr, actual)) == sorted(map(repr, expected))
