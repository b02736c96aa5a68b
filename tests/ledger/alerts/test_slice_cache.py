"""A round scans only the slices and minutes that were written, and its sums equal those of a full scan."""

import random
from datetime import timedelta
from decimal import Decimal

import pytest

from tests.ledger.alerts.harness import make_cost_event
from tests.support.ledger import DEFAULT_TIMESTAMP, store_usage_events
from tokenbook_ledger.alerts import run_candidates, slice_cache
from tokenbook_ledger.alerts.cells import CellQuery, to_epoch_ms
from tokenbook_ledger.alerts.run_candidates import RunCandidateCache, find_candidate_runs
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS
from tokenbook_ledger.storage.events import invalidate_hours, invalidate_minutes

START = DEFAULT_TIMESTAMP.replace(minute=59, second=0, microsecond=0)
START_MS = to_epoch_ms(START)
SPAN = (START_MS, START_MS + MINUTE_MS)


def store_cost(db, cost, second, **labels):
    store_usage_events(db, [make_cost_event(cost, START + timedelta(seconds=second), **labels)])


def test_only_written_slices_are_scanned_again_and_queries_share_them(db, monkeypatch):
    cache, scanned_seconds, scan_events = SliceCache(), [], slice_cache._scan_events

    def record_scan(db, queries, spans):
        scanned_seconds.extend((start_ms - START_MS) // 1000 for start_ms, _ in spans)
        return scan_events(db, queries, spans)

    def fetch_sum(column):
        scanned_seconds.clear()
        (cells,) = cache.fetch_cells(db, [CellQuery(["tenant"], [column], SPAN)], [[SPAN]])
        return cells[SPAN].select("tenant", column).rows(), list(scanned_seconds)

    monkeypatch.setattr(slice_cache, "_scan_events", record_scan)
    store_cost(db, 1, 4.999999, tenant="a")
    store_cost(db, 2, 59, tenant="a")
    assert fetch_sum("billed_cost_usd") == ([("a", 3)], [0, 55])
    assert fetch_sum("calls") == ([("a", 2)], [0, 55])
    store_cost(db, 4, 5, tenant="a")
    db.execute("OPTIMIZE TABLE hour_bumps FINAL")
    assert fetch_sum("billed_cost_usd") == ([("a", 7)], [5])
    assert fetch_sum("calls") == ([("a", 3)], [])
    for invalidate, timestamp in ((invalidate_minutes, START), (invalidate_hours, START.replace(minute=0))):
        invalidate(db, [timestamp])
        assert fetch_sum("calls") == ([("a", 3)], list(range(0, 60, 5)))
    cache.evict_slices(START_MS + 10_000)
    assert fetch_sum("calls") == ([("a", 3)], [0, 5])
    monkeypatch.setattr(slice_cache, "MAX_SLICE_CELLS", 2)
    cache.evict_slices(START_MS)
    assert len(fetch_sum("calls")[1]) == 12


@pytest.mark.parametrize("max_cached_rows", [1000, 12])
@pytest.mark.slow
def test_cached_run_candidates_equal_those_of_a_full_query(db, monkeypatch, max_cached_rows):
    monkeypatch.setattr(run_candidates, "MAX_CACHED_ROWS", max_cached_rows)
    rng, cache, results = random.Random(3), RunCandidateCache(), set()
    thresholds = {"billed_cost_usd": Decimal(20), "calls": Decimal(4)}
    for seconds in (1, 50, 1500, 3000):
        times = [START + timedelta(seconds=seconds - rng.randrange(3000)) for _ in range(9)]
        store_usage_events(db, [make_cost_event(rng.randrange(6), ts, trace_id=rng.choice("abcdef")) for ts in times])
        arguments = (db, thresholds, START_MS + seconds * 1000 - HOUR_MS, START_MS + seconds * 1000)
        expected = sorted(find_candidate_runs(*arguments))
        assert sorted(cache.find_runs(*arguments)) == expected
        results.add(tuple(expected))
    assert len(results) > 2
