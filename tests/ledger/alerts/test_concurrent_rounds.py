"""An urgent round that runs while a background round is measuring."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.ledger.alerts.harness import EvaluatorHarness, build_budget_toml, build_rule_toml, summarize_changes
from tokenbook_ledger.alerts import budget_evaluator, slice_cache, store
from tokenbook_ledger.alerts.evaluator import Evaluator

BUDGET = build_budget_toml("daily", 10, tenant="*")
TIMEOUT_SECONDS = 30


@contextmanager
def block_background_round(evaluator, module=budget_evaluator, function_name="query_breaches"):
    """Run a background round in a thread. Its first call of the function waits until the block exits."""
    started, released, function = threading.Event(), threading.Event(), getattr(module, function_name)

    def wait_and_call(*arguments):
        if not started.is_set():
            started.set()
            assert released.wait(TIMEOUT_SECONDS)
        return function(*arguments)

    with patch.object(module, function_name, wait_and_call), ThreadPoolExecutor(1) as executor:
        background_round = executor.submit(evaluator.run_background_round)
        assert started.wait(TIMEOUT_SECONDS)
        try:
            yield
        finally:
            released.set()
        background_round.result()


@pytest.fixture
def harness(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml() + BUDGET)
    harness.evaluator.run_urgent_round()
    harness.store_cost_event(11, tenant="acme")
    harness.advance_clock(5)
    return harness


def test_scan_of_a_budget_does_not_delay_a_short_window_and_both_changes_are_stored(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(extra_toml='group_by = "tenant"\nabove = 10') + BUDGET)
    harness.store_cost_event(1, tenant="acme")
    harness.run_step()  # from its second round on, a budget reads slices
    harness.store_cost_event(11, tenant="acme")
    harness.evaluator.run_urgent_round()
    harness.advance_clock(1)
    harness.evaluator.reset_schedule()
    with block_background_round(harness.evaluator, slice_cache, "_scan_events"):
        harness.evaluator.run_urgent_round()
        assert summarize_changes(harness.load_new_changes()) == [("spend", "firing", "acme")]
    assert summarize_changes(harness.load_new_changes()) == [("daily", "firing", "acme")]
    assert harness.run_step() == []


def test_budget_that_is_removed_during_its_query_does_not_fire(harness):
    with block_background_round(harness.evaluator):
        harness.path.write_text(build_rule_toml())
        harness.evaluator.run_urgent_round()
        harness.evaluator.run_urgent_round()
        assert not harness.evaluator.rules.budget
    assert summarize_changes(harness.load_new_changes()) == [("spend", "firing")]


def test_alert_that_another_worker_stores_during_the_query_is_not_repeated(harness):
    other_worker = Evaluator(harness.db, None, lambda: harness.now)
    with block_background_round(harness.evaluator):
        other_worker.run_round()
        harness.evaluator.run_urgent_round()
    assert summarize_changes(harness.load_new_changes()) == [("spend", "firing"), ("daily", "firing", "acme")]


def run_urgent_rounds_for_a_minute(harness):
    for _ in range(3):
        harness.advance_clock(21)
        harness.evaluator.run_urgent_round()
    return store.load_evaluation_status(harness.db).problems


def test_blocked_background_round_is_reported_as_a_problem_until_it_ends(harness):
    with block_background_round(harness.evaluator):
        (problem,) = run_urgent_rounds_for_a_minute(harness)
    assert "budgets" in problem
    assert store.load_evaluation_status(harness.db).problems == []


def test_budget_round_that_raises_stays_due_and_is_reported_as_a_problem(harness):
    with patch.object(budget_evaluator, "query_breaches", side_effect=KeyError):
        for _ in range(2):
            with pytest.raises(KeyError):
                harness.evaluator.run_background_round()
    assert len(run_urgent_rounds_for_a_minute(harness)) == 1
    harness.evaluator.run_background_round()
    assert summarize_changes(harness.load_new_changes()) == [("spend", "firing"), ("daily", "firing", "acme")]
    assert store.load_evaluation_status(harness.db).problems == []
