"""The interval between batches, on a simulated clock."""

import pytest

from tokenbook_stream.kafka import pacing


class FakeClock:
    now = 1000.0

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + 1_800_000_000.123


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def simulate_intervals(pacer, clock, records_per_second, batch_count):
    intervals = []
    for _ in range(batch_count):
        interval = max(pacer.next_batch_at - clock.now, 1 / records_per_second)
        clock.now += interval + 0.001  # the reader overshoots its deadline
        pacer.record_batch(round(interval * records_per_second))
        intervals.append(round(interval, 6))
    return intervals


def test_light_traffic_has_short_intervals_in_a_burst_and_long_ones_when_sustained(clock):
    pacer = pacing.BatchPacer()
    intervals = simulate_intervals(pacer, clock, 10, 100)
    assert max(intervals[:20]) == 0.2
    assert intervals[40:] == pytest.approx([0.7] * 60, abs=0.002)
    assert clock.time() % 0.7 == pytest.approx(0.08, abs=0.002), "a batch must follow the producers' send time"

    clock.now += 20
    assert max(simulate_intervals(pacer, clock, 10, 20)) == 0.2


def test_sustained_heavy_traffic_has_half_the_interval_of_light_traffic(clock):
    pacer = pacing.BatchPacer()
    simulate_intervals(pacer, clock, 10, 100)
    assert simulate_intervals(pacer, clock, 1000, 100)[1:] == pytest.approx([0.35] * 99, abs=0.002)
    assert clock.time() % 0.35 == pytest.approx(0.08, abs=0.002), "a batch must follow the producers' send time"


def test_a_batch_ends_the_idle_state(clock):
    pacer = pacing.BatchPacer()
    assert not pacer.is_idle
    clock.now += 31
    assert (pacer.is_idle, pacer.poll_timeout_seconds) == (True, 1.0)
    pacer.record_batch(1)
    assert (pacer.is_idle, pacer.poll_timeout_seconds) == (False, 0.2)
