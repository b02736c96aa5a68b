"""Minute seals change the speed of a query, never its result."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage import sources
from tokenbook_ledger.storage.events import invalidate_minutes, read_events, write_events
from tokenbook_ledger.storage.measures import MEASURES
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods

MINUTE = timedelta(minutes=1)
HOUR_START = DEFAULT_TIMESTAMP.replace(minute=0)
ROLLUPS_BY_NAME = {rollup.name: rollup for rollup in ROLLUPS}
MINUTE_ROLLUPS = [ROLLUPS_BY_NAME["minutes"], ROLLUPS_BY_NAME["metric_minutes"]]
# The keys of each public view, and the same keys of raw rows.
VIEW_KEYS = {
    "minutes": ("minute, tenant, model", "toStartOfMinute(ts), tenant, model"),
    "metrics": ("minute, model, status", "toStartOfMinute(ts), model, status"),
    "hourly": ("hour, tenant, model", "hour, tenant, model"),
    "daily": ("day, tenant", "toStartOfDay(ts), tenant"),
}


def seal_minutes(db):
    seal_periods(db, find_cold_periods(db, MINUTE_ROLLUPS[0], 0), MINUTE_ROLLUPS)


def load_minute_counters(db):
    return {row["minute"]: row["counter"] for row in db.query_rows("SELECT minute, counter FROM minute_counters")}


def assert_views_equal_raw_rows(db):
    """Each view must have one row for each key, so its rows are not summed."""
    sums = ", ".join(f"sum({name})" for name in MEASURES)
    for name, (keys, raw_keys) in VIEW_KEYS.items():
        actual = db.query_rows(f"SELECT {keys}, {', '.join(MEASURES)} FROM usage_{name} ORDER BY {keys}")
        expected = db.query_rows(f"SELECT {raw_keys}, {sums} FROM usage_measures GROUP BY ALL ORDER BY {raw_keys}")
        assert [list(row.values()) for row in actual] == [list(row.values()) for row in expected], name


def test_a_write_bumps_its_minutes_and_a_plain_bump_row_bumps_the_whole_hour(db):
    invalidate_minutes(db, [HOUR_START, HOUR_START + timedelta(seconds=59), HOUR_START - MINUTE])
    invalidate_minutes(db, [HOUR_START])
    assert load_minute_counters(db) == {HOUR_START - MINUTE: 1, HOUR_START: 2}
    db.insert_rows("hour_bumps", [{"hour": HOUR_START, "bumps": 1}])
    expected = {HOUR_START + index * MINUTE: 1 for index in range(-1, 60)} | {HOUR_START: 3}
    assert load_minute_counters(db) == expected
    db.execute("OPTIMIZE TABLE hour_bumps FINAL")
    assert load_minute_counters(db) == expected


def test_an_hour_is_read_and_sealed_from_its_minute_seals_and_the_raw_rows_of_other_minutes(db):
    store_usage_events(db, [make_usage_event(ts=HOUR_START + index * MINUTE) for index in (0, 1, 59)])
    seal_minutes(db)
    db.execute("ALTER TABLE usage_raw DELETE WHERE toMinute(ts) != 1", settings={"mutations_sync": 2})
    store_usage_events(db, [make_usage_event(ts=HOUR_START + index * MINUTE) for index in (1, 30)])
    for view in ("usage_minutes", "usage_hourly", "usage_metrics"):
        assert db.query_value(f"SELECT sum(calls) FROM {view}") == 5
    seal_cold_hours(db, 0)
    for table in ("usage_raw", "minutes_sealed", "metric_minutes_sealed"):
        db.execute(f"TRUNCATE TABLE {table}")
    for view in ("usage_hourly", "usage_metrics"):
        assert db.query_value(f"SELECT sum(calls) FROM {view}") == 5


def test_the_raw_scan_is_pruned_to_the_unsealed_minutes(db):
    rows_per_minute, granule_rows = 10_000, 32_768
    db.insert_select(
        "INSERT INTO usage_raw (ts, event_id) SELECT {start:DateTime64(6, 'UTC')} + toIntervalMillisecond(6 * number),"
        f" generateUUIDv4() FROM numbers({20 * rows_per_minute})",
        {"start": HOUR_START},
    )
    invalidate_minutes(db, [HOUR_START + index * MINUTE for index in range(20)])
    seal_minutes(db)
    invalidate_minutes(db, [HOUR_START + 8 * MINUTE])
    for name in VIEW_KEYS:
        estimates = db.query_rows(f"EXPLAIN ESTIMATE SELECT sum(calls) FROM usage_{name}")
        # Also the first and the last granule, where unsealed minutes could start.
        assert sum(row["rows"] for row in estimates if row["table"] == "usage_raw") <= 3 * granule_rows, name


def test_a_refused_event_counts_only_as_a_refusal_and_creates_no_run(db):
    refused = make_usage_event(status="refused", usage_state="missing", model="unknown", trace_id="run")
    store_usage_events(db, [refused])
    seal_minutes(db)
    for name in VIEW_KEYS:
        (row,) = db.query_rows(f"SELECT {', '.join(MEASURES)} FROM usage_{name}")
        assert {measure for measure, value in row.items() if value} == {"refused_calls"}
    assert db.query_value("SELECT count() FROM usage_run_hours") == 0


@pytest.mark.parametrize("group_by", [["tenant"], ["minute"]])
def test_a_report_reads_whole_sealed_minutes_from_the_rollup(db, monkeypatch, group_by):
    monkeypatch.setattr(sources, "MIN_SEALED_CALLS", 1)
    offsets = [timedelta(seconds=seconds) for seconds in (10, 40, 60, 150, 190, 220)]
    store_usage_events(db, [make_usage_event(ts=HOUR_START + offset) for offset in offsets])
    seal_minutes(db)
    db.execute("ALTER TABLE usage_raw DELETE WHERE toMinute(ts) IN (1, 2)", settings={"mutations_sync": 2})
    period = Period(HOUR_START + timedelta(seconds=30), HOUR_START + timedelta(seconds=200))
    report = query_usage(db, UsageQuery(group_by, period=period))
    assert (report.total.calls, report.total.billed_cost_usd) == (4, 4 * DEFAULT_COST)
    assert len(report.rows) == (4 if group_by == ["minute"] else 1)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_every_view_equals_the_raw_rows_after_random_writes_and_partial_seals(unmerged_db, seed):
    db, generator = unmerged_db, random.Random(seed)
    midnight = datetime(2026, 4, 1, tzinfo=UTC)
    minutes = [midnight + index * MINUTE for index in (-2, -1, 0, 1, 7)] + [midnight + HOUR]
    rollups = [ROLLUPS_BY_NAME[name] for name in (*VIEW_KEYS, "metric_minutes")]
    events, delayed_seals = [], []

    def make_event():
        ts = generator.choice(minutes) + timedelta(seconds=generator.choice([0, 30, 59.999999]))
        status, model = generator.choice(["ok", "error"]), generator.choice(["gpt-4o", "unknown"])
        return make_usage_event(ts=ts, tenant=generator.choice("ab"), status=status, model=model)

    def write_and_replay():
        events.extend(new_events := [make_event() for _ in range(3)])
        store_usage_events(db, new_events + generator.sample(events, 2))

    def rewrite_row(**columns):
        rows = read_events(db, "true ORDER BY ts, tenant")
        row = rows[generator.randrange(rows.height)]
        write_events(db, row.with_columns(pricing_revision=row["pricing_revision"] + 1, **columns))

    def seal_some_periods():
        """A delayed seal has the counters of a concurrent sealer, which later writes make stale."""
        for rollup in generator.sample(rollups, 3):
            counters = {
                key: value for key, value in find_cold_periods(db, rollup, 0).items() if generator.random() < 0.7
            }
            seal_periods(db, counters, [rollup])
            delayed_seals.append((counters, [rollup]))

    writes = [
        write_and_replay,
        lambda: rewrite_row(superseded=1),
        lambda: rewrite_row(billed_cost_usd=7),
        lambda: db.insert_rows("hour_bumps", [{"hour": midnight, "bumps": 1}]),
        lambda: db.execute("TRUNCATE TABLE minutes_sealed"),
    ]
    for _ in range(3):
        write_and_replay()
    for write in generator.sample(writes, len(writes)):
        seal_some_periods()
        write()
        seal_periods(db, *generator.choice(delayed_seals))
        assert_views_equal_raw_rows(db)
    assert query_ledger_totals(db)[0] == len(events) - 1
