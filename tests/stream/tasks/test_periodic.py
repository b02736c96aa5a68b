import asyncio
import os
import sys
from types import SimpleNamespace

import pytest

from tokenbook_stream.health import Health
from tokenbook_stream.tasks.periodic import PeriodicTask, schedule_task


def run_timer_once(priority, interval_seconds):
    """Return the niceness of each run of the task. The app stops during the third run."""
    timers, niceness_by_run = [], []
    app = SimpleNamespace(timer=lambda *_, **__: timers.append, is_leader=lambda: True, should_stop=False)

    def record_run():
        niceness_by_run.append(os.nice(0))
        app.should_stop = len(niceness_by_run) == 3

    with schedule_task(app, PeriodicTask("task", interval_seconds, record_run, priority), Health()):
        asyncio.run(timers[0]())
    return niceness_by_run


@pytest.mark.parametrize(
    ("priority", "interval_seconds", "expected_run_count"), [("urgent", 0, 3), ("urgent", 3600, 1), ("normal", 0, 1)]
)
def test_only_an_urgent_task_repeats_after_it_exceeds_its_interval(priority, interval_seconds, expected_run_count):
    assert len(run_timer_once(priority, interval_seconds)) == expected_run_count


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no niceness for a thread")
def test_low_priority_applies_only_to_the_thread_of_its_task():
    niceness = os.nice(0)
    assert run_timer_once("low", 1) == [min(niceness + 10, 19)]
    assert run_timer_once("normal", 1) == [niceness]
