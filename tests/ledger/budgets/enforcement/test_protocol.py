from decimal import Decimal

import pytest

from tests.ledger.budgets.enforcement.simulation import Process, Simulation
from tokenbook.budgets.enforcer import MAX_WAIT_SECONDS

CALL_USD = Decimal("0.01")
MAX_WAIT_WITH_POLLING = MAX_WAIT_SECONDS + 0.1


def assert_within_bound(simulation, caller_count, call_usd=CALL_USD):
    assert simulation.limit_usd * Decimal("0.9") <= simulation.spent_usd
    assert simulation.spent_usd <= simulation.limit_usd * Decimal("1.05") + caller_count * call_usd
    assert max(seconds for _, seconds in simulation.waits) <= MAX_WAIT_WITH_POLLING


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("process_count", "thread_count"), [(1, 1), (3, 1), (30, 1), (2, 20)])
def test_callers_that_start_together_end_within_the_bound(seed, process_count, thread_count):
    simulation = Simulation(seed, console_count=2)
    for _ in range(process_count):
        process = Process(simulation, clock_skew=simulation.random.uniform(-3600, 3600))
        for _ in range(thread_count):
            process.start_caller(tokens=(100, 2000))
    simulation.run_callers()
    assert_within_bound(simulation, process_count * thread_count, 2 * CALL_USD)
    assert set(simulation.refusals) == {"spent"}


def test_a_stalled_pipeline_stops_processes_that_join_and_fork_one_after_another():
    simulation = Simulation(0, console_count=2)
    simulation.is_stalled, parent = True, None
    for index in range(8):
        parent = Process(simulation, parent=parent if index % 2 else None)
        parent.start_caller(call_seconds=0.1)
        simulation.run_for(1)
    simulation.run_callers()
    assert_within_bound(simulation, 8)
    assert set(simulation.refusals) == {"unconfirmed"}

    simulation.run_for(45)
    call_count = len(simulation.calls)
    parent.start_caller(max_calls=1)
    simulation.run_callers()
    assert len(simulation.calls) == call_count

    simulation.is_stalled = False
    simulation.limit_usd *= 2
    simulation.run_for(8)
    parent.start_caller(max_calls=5)
    simulation.run_callers()
    assert len(simulation.refusals) == 9


@pytest.mark.parametrize("is_stalled", [False, True])
def test_jobs_of_one_call_are_refused_once_the_budget_is_spent(is_stalled):
    simulation = Simulation(0, limit_usd=1)
    simulation.is_stalled = is_stalled
    for _ in range(20):
        for _ in range(2):
            Process(simulation).start_caller(max_calls=1, tokens=(5000, 5000), exits=True)
        simulation.run_callers()
    assert_within_bound(simulation, 2, 5 * CALL_USD)
    assert len(simulation.refusals) == 40 - len(simulation.calls)


def test_idle_and_killed_processes_leave_most_of_the_budget_to_a_busy_one():
    simulation = Simulation(0)
    for index in range(20):
        process = Process(simulation)
        process.start_caller(max_calls=1)
        simulation.run_callers()
        process.is_running = index % 2 == 0
    Process(simulation).start_caller(call_seconds=0.01)
    simulation.run_callers()
    assert_within_bound(simulation, 1)


def test_rates_of_twice_the_price_delay_calls_but_do_not_refuse_them_early():
    simulation = Simulation(0, rate_factor=2)
    for _ in range(3):
        Process(simulation).start_caller(call_seconds=0.01)
    simulation.run_callers()
    assert_within_bound(simulation, 3)


@pytest.mark.parametrize(("call_seconds", "max_calls"), [(0.01, 300), (3, 10), (45, 2)])
def test_far_from_the_limit_only_the_first_call_of_a_process_waits(call_seconds, max_calls):
    simulation = Simulation(0, limit_usd=5000)
    for _ in range(3):
        Process(simulation).start_caller(max_calls=max_calls, call_seconds=call_seconds)
    simulation.run_callers()
    assert len(simulation.calls) == 3 * max_calls
    assert {call_index for call_index, _ in simulation.waits} == {0}


def test_an_idle_process_returns_its_grant_and_polls_rarely():
    simulation = Simulation(0)
    process = Process(simulation)
    process.start_caller(max_calls=3)
    simulation.run_for(60)
    assert not process.enforcer.has_open_claims()
    simulation.request_count = 0
    simulation.run_for(120)
    assert simulation.request_count <= 5

    simulation.waits.clear()
    process.start_caller(max_calls=1)
    simulation.run_callers()
    assert (len(simulation.calls), simulation.waits) == (4, [])


def test_a_process_that_resumes_after_its_records_expired_does_not_count_its_spend_twice():
    simulation = Simulation(0)
    process = Process(simulation)
    process.start_caller(max_calls=300, call_seconds=0.1)
    simulation.run_callers()
    simulation.run_for(10)
    process.is_running = False
    simulation.run_for(120)
    simulation.is_stalled = True
    process.start_caller()
    process.start_poller()
    simulation.run_callers()
    assert_within_bound(simulation, 1)


def test_without_the_console_processes_spend_only_their_allowance():
    simulation = Simulation(0)
    processes = [Process(simulation) for _ in range(3)]
    for process in processes:
        process.start_caller(max_calls=5, call_seconds=1)
    simulation.run_callers()
    simulation.is_console_down = True
    simulation.run_for(100)
    for process in processes:
        process.start_caller()
    simulation.run_callers()
    assert 1 < simulation.spent_usd < simulation.limit_usd
    assert simulation.refusals == ["unconfirmed"] * 3
    assert max(seconds for _, seconds in simulation.waits) <= MAX_WAIT_WITH_POLLING
