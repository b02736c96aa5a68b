from datetime import timedelta

import pytest

from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml, insert_bulk_events, summarize_changes
from tests.ledger.alerts.test_rule_file import DEFAULT_RULES
from tests.support.ledger import DEFAULT_TIMESTAMP
from tokenbook_ledger.alerts.backtest import run_backtest
from tokenbook_ledger.alerts.messages import format_text
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import HOUR, Period

RUN_RULES = "".join(f"[[rule]]{rule}" for rule in DEFAULT_RULES.split("[[rule]]") if 'measure = "run_' in rule)


def test_the_default_rules_name_a_looping_run_and_none_of_1000_ordinary_runs(db, tmp_path):
    timestamp = DEFAULT_TIMESTAMP - timedelta(minutes=1)
    insert_bulk_events(db, 12_000, timestamp, trace_id="toString(number % 1000)", billed_cost_usd="0.05")
    insert_bulk_events(db, 500, timestamp)  # without a trace id
    harness = EvaluatorHarness(db, tmp_path, RUN_RULES)
    assert harness.run_step() == []

    insert_bulk_events(db, 250, timestamp, trace_id="'loop; 1'", billed_cost_usd="0.0625")
    changes = harness.run_step()
    expected = [("expensive-run", "firing", "loop; 1"), ("long-run", "firing", "loop; 1")]
    assert summarize_changes(changes) == expected
    assert [change.value for change in changes] == [15.625, 250]
    assert "See the run: tokenbook trace 'loop; 1'" in format_text(changes[0])

    period = Period(DEFAULT_TIMESTAMP - HOUR, DEFAULT_TIMESTAMP + 2 * HOUR)
    replayed = run_backtest(db, parse_rules(RUN_RULES, "rules"), None, period).changes
    assert summarize_changes(replayed) == [*expected, *((rule, "resolved", run) for rule, _, run in expected)]
    assert replayed[-1].summary.endswith("run_calls over the last 1h is no longer above 200")


def test_a_run_measure_rejects_a_lower_threshold():
    with pytest.raises(UserError, match="run_calls takes only `above`"):
        parse_rules(build_rule_toml(measure="run_calls", extra_toml="below = 2"), "rules")
