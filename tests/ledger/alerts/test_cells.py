"""Cells from rollups and from the cache must equal sums of the raw events."""

import random
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import polars as pl
import pytest

from tests.ledger.alerts.harness import build_rule_toml, insert_bulk_events, make_cost_event
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.alerts import cell_cache
from tokenbook_ledger.alerts.cell_cache import CellCache
from tokenbook_ledger.alerts.cell_sources import EVENTS, HOURS, METRICS, MINUTES, assign_spans, split_into_spans
from tokenbook_ledger.alerts.cells import CellQuery, to_epoch_ms
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext
from tokenbook_ledger.alerts.query_groups import build_query_groups
from tokenbook_ledger.alerts.rule_file import parse_rules
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.windows import HOUR_MS, MINUTE_MS
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods
from tokenbook_schemas.durations import format_duration

# name: (measure, window in seconds, group keys, TOML). A run rule's threshold is in `RUN_THRESHOLDS`.
RULES = {
    "tenant": ("billed_cost_usd", 300, ["tenant"], 'group_by = "tenant"'),
    "tenant-long": ("billed_cost_usd", 4 * 3600, ["tenant"], 'group_by = "tenant"'),
    "model": ("calls", 90, ["model"], 'group_by = "model"'),
    "model-long": ("calls", 1000, ["model"], 'group_by = "model"'),
    "total": ("billed_cost_usd", 86_400, [], ""),
    "tenant-model": ("calls", 2 * 86_400, ["tenant", "model"], 'group_by = ["tenant", "model"]'),
    "run-cost": ("run_cost_usd", 3600, ["trace_id"], ""),
    "run-calls": ("run_calls", 3600, ["trace_id"], ""),
}
RUN_THRESHOLDS = {"run-cost": 30, "run-calls": 6}
END_MS = to_epoch_ms(DEFAULT_TIMESTAMP)


def seal_rule_rollups(db):
    for rollup in ROLLUPS:
        if rollup.name in ("minutes", "metric_minutes", "run_minutes", "scope_minutes", "hourly", "metrics"):
            seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])


def measure_groups(groups, db, now):
    """Return the values above each rule's threshold, by rule and group key."""
    values = {}
    for group in groups:
        for condition, frame in group.measure(group.entries, db, EvaluationContext(now, timedelta())):
            rows = [] if frame.is_empty() else condition.filter_breaching_groups(frame).to_dicts()
            values[condition.name] = {tuple(row[key] for key in condition.group_keys): row["value"] for row in rows}
    return values


def build_event_groups(rules_toml):
    return [
        group
        for group in build_query_groups(parse_rules(rules_toml, "rules"), SliceCache())
        if group.entries[0].measure != "pipeline_lag_seconds"
    ]


def compute_expected_values(events, name, now):
    measure, window_seconds, keys, _ = RULES[name]
    start = now - timedelta(seconds=window_seconds)
    if window_seconds >= 900:
        start = start.replace(second=0, microsecond=0, minute=0 if window_seconds >= 2 * 86_400 else start.minute)
    elif window_seconds >= 300:
        start = start.replace(second=start.second // 5 * 5, microsecond=0)
    sums = {}
    for event in events:
        if start <= event.ts < now:
            key = tuple(getattr(event, name) for name in keys)
            sums[key] = sums.get(key, 0) + ((event.reported_cost_usd or 0) if "cost" in measure else 1)
    return {key: value for key, value in sums.items() if value > RUN_THRESHOLDS.get(name, 0)}


@pytest.mark.slow
def test_values_equal_sums_of_the_events_under_late_events_replays_and_seals(db):
    rng, now, events = random.Random(19), DEFAULT_TIMESTAMP.replace(minute=57), {}
    groups = build_event_groups(
        "".join(
            build_rule_toml(
                name,
                measure,
                format_duration(timedelta(seconds=seconds)),
                f"above = {RUN_THRESHOLDS.get(name, 0)}\n{toml}",
            )
            for name, (measure, seconds, _, toml) in RULES.items()
        )
    )

    def make_event(**fields):
        age = timedelta(milliseconds=rng.randrange(-20_000, rng.choice([30, 400, 4000, 12_000, 180_000]) * 1000))
        labels = {"tenant": rng.choice("abc"), "model": rng.choice("xy"), "trace_id": rng.choice("123456789")}
        return make_cost_event(Decimal(rng.randrange(1, 900)) / 100, now - age, **labels | fields)

    for step, seconds in enumerate([0, 0.7, 47, 12, 130]):
        now += timedelta(seconds=seconds)
        replays = rng.sample(list(events.values()), min(len(events), 2))
        # The real event replaces its placeholder, and has other labels.
        placeholders = [event for event in events.values() if event.usage_state == "missing"]
        batch = [make_event().model_copy(update={"event_id": old.event_id, "ts": old.ts}) for old in placeholders]
        batch += [make_event() for _ in range(3 if step else 70)]
        missing_usage = {"provider": "acme-ai", "usage_state": "missing", "tenant": "a", "model": "x", "trace_id": "1"}
        batch.append(make_usage_event(ts=now - timedelta(seconds=rng.randrange(80)), **missing_usage))
        if step % 3 != 2:
            store_usage_events(db, batch + replays)
            events |= {event.event_id: event for event in batch}
        if step in (0, 3):
            seal_rule_rollups(db)
        expected = {name: compute_expected_values(events.values(), name, now) for name in RULES}
        assert measure_groups(groups, db, now) == expected, step
        assert step or all(expected.values())


def test_each_span_is_read_from_the_coarsest_source_that_has_it():
    boundaries_ms = [500, 2 * HOUR_MS + 90_000, 3 * HOUR_MS]
    assert assign_spans(split_into_spans(boundaries_ms), boundaries_ms, [HOURS, MINUTES]) == {
        HOURS: [(HOUR_MS, 2 * HOUR_MS)],
        MINUTES: [(MINUTE_MS, HOUR_MS), (2 * HOUR_MS, 2 * HOUR_MS + MINUTE_MS), (2 * HOUR_MS + 120_000, 3 * HOUR_MS)],
        EVENTS: [(500, MINUTE_MS), (2 * HOUR_MS + MINUTE_MS, 2 * HOUR_MS + 120_000)],
    }
    for step_ms, expected_source in ((HOUR_MS, HOURS), (5 * MINUTE_MS, MINUTES), (90_000, EVENTS)):
        boundaries_ms = range(0, 3 * HOUR_MS + 1, step_ms)
        actual = assign_spans(split_into_spans(boundaries_ms), boundaries_ms, [HOURS, MINUTES])
        assert actual == {expected_source: [(0, 3 * HOUR_MS)]}


def test_sealed_minutes_are_not_read_from_raw_events(db):
    store_usage_events(db, [make_cost_event(3, DEFAULT_TIMESTAMP - timedelta(minutes=4), tenant="a", trace_id="t")])
    seal_rule_rollups(db)
    # Neither a write to another minute nor a merge of the counters may invalidate the seals.
    store_usage_events(db, [make_cost_event(1, DEFAULT_TIMESTAMP + timedelta(minutes=1))])
    db.execute("OPTIMIZE TABLE hour_bumps FINAL")
    db.execute("TRUNCATE TABLE usage_raw")
    query = CellQuery(["model"], ["billed_cost_usd"], [END_MS - 5 * MINUTE_MS, END_MS])
    run_query = replace(query, fields=["trace_id"], run_thresholds={"billed_cost_usd": Decimal(2)})
    assert query.rollups[0] is METRICS
    for each_query in (query, replace(query, fields=["tenant"]), run_query):
        assert each_query.fetch_cells(db)["billed_cost_usd"].to_list() == [3]


@pytest.mark.parametrize("has_filter", [False, True])
def test_values_that_overflow_usage_metrics_keep_their_own_groups(db, has_filter):
    timestamp = DEFAULT_TIMESTAMP - timedelta(minutes=4)
    store_usage_events(db, [make_cost_event(1, timestamp, model=f"model-{index}") for index in range(150)])
    overflowed = {f"model-{index}" for index in range(150)} - set(
        db.query_value("SELECT groupArray(model) FROM usage_metrics")
    )
    filters = {"model": [min(overflowed)]} if has_filter else {}
    cells = CellQuery(["model"], ["calls"], [END_MS - 5 * MINUTE_MS, END_MS], filters).fetch_cells(db)
    assert cells["calls"].to_list() == [1] * (1 if filters else 150)
    assert "other" not in cells["model"]


def test_the_cache_queries_cells_again_only_after_a_write_or_past_its_limit(db, monkeypatch):
    timestamp = DEFAULT_TIMESTAMP - timedelta(minutes=3)
    store_usage_events(db, [make_cost_event(1, timestamp, tenant=tenant) for tenant in "ab"])
    cache, statements, query_frame = CellCache(SliceCache()), [], db.query_frame
    monkeypatch.setattr(db, "query_frame", lambda sql, *args: statements.append(sql) or query_frame(sql, *args))

    def fetch_cost(elapsed_ms):
        statements.clear()
        end_ms = END_MS + elapsed_ms
        (cells,) = cache.fetch_cells(
            db, [CellQuery(["tenant"], ["billed_cost_usd"], [end_ms - 5 * MINUTE_MS, end_ms])], end_ms
        )
        return cells["billed_cost_usd"].sum(), sum("slice_counters" not in sql for sql in statements)

    assert [fetch_cost(0), fetch_cost(1500), fetch_cost(61_000)] == [(2, 1), (2, 0), (2, 0)]
    store_usage_events(db, [make_cost_event(5, timestamp, tenant="c")])
    monkeypatch.setattr(cell_cache, "MAX_CACHED_CELLS", 2)
    assert [fetch_cost(62_000), fetch_cost(63_000), fetch_cost(181_000)] == [(7, 1), (7, 1), (0, 0)]


def test_a_run_that_is_spread_evenly_over_the_window_is_found_just_above_each_threshold(db):
    # Each of the 60 minutes has 3 calls that cost $0.15 together, and one minute has the remainder.
    start = DEFAULT_TIMESTAMP - timedelta(hours=1)
    for trace_id, extra_calls, extra_cost in (
        ("at-limit", 20, "0.05"),
        ("calls", 21, "0"),
        ("cost", 1, "1.000000000001"),
    ):
        insert_bulk_events(db, extra_calls, start, trace_id=f"'{trace_id}'", billed_cost_usd=f"'{extra_cost}'")
    db.execute(
        "INSERT INTO usage_raw (event_id, ts, status, trace_id, billed_cost_usd) SELECT generateUUIDv4(run),"
        " {start:DateTime64(6)} + toIntervalSecond(20 * number), 'ok', arrayJoin(['at-limit', 'calls', 'cost']) AS run,"
        " '0.05' FROM numbers(180)",
        {"start": start},
    )
    thresholds = {"calls": Decimal(200), "billed_cost_usd": Decimal(10)}
    cells = CellQuery(["trace_id"], thresholds, [END_MS - HOUR_MS, END_MS], run_thresholds=thresholds).fetch_cells(db)
    assert cells.group_by("trace_id").agg(pl.sum("calls", "billed_cost_usd")).sort("trace_id").rows() == [
        ("calls", 201, 9),
        ("cost", 181, Decimal("10.000000000001")),
    ]
