from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.ledger import make_usage_event, seal_cold_hours, store_usage_events
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage import sources
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_ledger.storage.sources import list_expiring_parts, plan_read

ORIGIN = datetime(2026, 3, 1, tzinfo=UTC)
GRAIN_SECONDS = {"minute": 60, "hour": 3600, "day": 86_400}
SPAN_SECONDS = 3 * 86_400


def make_period(start_hours, end_hours):
    return Period(ORIGIN + timedelta(hours=start_hours), ORIGIN + timedelta(hours=end_hours))


def plan_with_seals(period, fields, is_sealed):
    """Plan a read of a ledger that has events in each hour of `SPAN_SECONDS`."""
    origin = int(ORIGIN.timestamp())

    def load_valid_seals(_, rollup):
        starts = range(origin, origin + SPAN_SECONDS, GRAIN_SECONDS[rollup.grain])
        return {start: 1 for start in starts if is_sealed(rollup.name, start)}

    with patch.multiple(
        sources,
        load_valid_seals=load_valid_seals,
        _count_calls_in_minute_seals=lambda *_: sources.MIN_SEALED_CALLS,
        load_retention_cutoff=lambda _: ORIGIN,
    ):
        return plan_read(Mock(query_value=lambda _: range(origin, origin + SPAN_SECONDS, 3600)), period, fields)


@pytest.mark.parametrize(
    ("fields", "expected_seal_counts"),
    [
        ({"tenant", "day"}, {"daily": 1, "hourly": 25, "minutes": 60}),
        ({"tenant", "hour"}, {"hourly": 49, "minutes": 60}),
        ({"model"}, {"model_hours": 49, "minutes": 60}),
        ({"user_id"}, {"user_days": 1, "user_hours": 25}),
        ({"minute"}, {"minutes": 3000}),
        ({"status"}, {}),
    ],
)
def test_each_part_of_a_period_uses_the_coarsest_seal_that_has_the_fields(fields, expected_seal_counts):
    plan = plan_with_seals(make_period(0.5, 50.5), fields, lambda *_: True)
    assert {source.rollup.name: len(seals) for source, seals in plan.seals.items()} == expected_seal_counts


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.integers(0, 200),
    st.integers(1, 300),
    st.sampled_from(["tenant", "model", "user_id"]),
    st.randoms(use_true_random=True),
)
def test_a_plan_reads_each_minute_of_its_period_once(start_steps, step_count, field, generator):
    period = make_period(start_steps / 7, (start_steps + step_count) / 7)
    start, end = period.start.timestamp(), period.end.timestamp()
    plan = plan_with_seals(period, {field}, lambda *_: generator.random() < 0.6)
    sealed = [
        minute
        for source, seals in plan.seals.items()
        for time in seals
        for minute in range(time, time + GRAIN_SECONDS[source.rollup.grain], 60)
    ]
    expected = range(int(start - start % 60), int(end - end % -60), 60)
    raw_hours = plan.raw_hours if plan.raw_hours is not None else {minute - minute % 3600 for minute in expected}
    raw = [minute for minute in expected if minute in plan.raw_minutes or minute - minute % 3600 in raw_hours]
    assert all(start <= minute <= end - 60 for minute in sealed)
    assert Counter(sealed + raw) == Counter(expected)


def test_only_the_parts_without_hourly_totals_expire():
    period = make_period(0.5, 50.5)
    assert list_expiring_parts(period, {"model", "day"}) == [make_period(0.5, 1), make_period(50, 50.5)]
    assert list_expiring_parts(period, {"user_id"}) == list_expiring_parts(period, {"minute"}) == [period]


@sources.retry_stale_reads
def query_frame_of_calls(db, period):
    binder = QueryBinder(db, fields={"tenant"})
    return db.query_frame(binder.build_union_sql("calls", period, "true"), binder.params)


def test_a_report_is_planned_again_if_a_merge_removed_a_planned_seal(db):
    query = UsageQuery(["tenant"], period=make_period(0, 1))
    store_usage_events(db, [make_usage_event(ts=ORIGIN, tenant="acme")])
    seal_cold_hours(db, 0)
    memoized_db, frame_db = MemoizedDatabase(db), MemoizedDatabase(db)
    assert all(plan_read(view, query.period, {"tenant"}).seals for view in (memoized_db, frame_db))
    store_usage_events(db, [make_usage_event(ts=ORIGIN, tenant="acme")])
    seal_cold_hours(db, 0)
    db.execute("OPTIMIZE TABLE hourly_sealed FINAL")
    assert query_usage(memoized_db, query).total.calls == 2
    assert query_frame_of_calls(frame_db, query.period)["calls"].sum() == 2
