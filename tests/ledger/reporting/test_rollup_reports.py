"""Reports and counts that read seals must equal those of the raw rows."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.periods import DAY, HOUR, Period
from tokenbook_ledger.reporting import group_sums
from tokenbook_ledger.reporting.event_pages import EventOrder, query_event_keys, query_event_position
from tokenbook_ledger.reporting.group_order import GroupOrder
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage import sources
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.seal import find_cold_periods, seal_periods

START = datetime(2026, 3, 10, tzinfo=UTC)
PERIOD = Period(START + 12.5 * HOUR, START + 4 * DAY - 3.5 * HOUR)


def generate_events(generator, count, span):
    choose = generator.choice
    return [
        make_usage_event(
            ts=START + timedelta(minutes=generator.randrange(0, span // timedelta(minutes=1), 20)),
            tenant=choose(["a", "b"]),
            user_id=choose(["", "ann", "bob", "ÿ"]),
            category=choose(["model", "vector_search", "ÿ"]),
            model=choose(["gpt-4o", "unlisted-model"]),
            **choose([{}, {}, {"part": 1}, {"status": "error"}, {"status": "refused", "usage_state": "missing"}]),
        )
        for _ in range(count)
    ]


def test_reports_and_positions_equal_those_of_raw_rows_with_valid_and_outdated_seals(db, monkeypatch):
    generator = random.Random(1)
    events = generate_events(generator, 300, 4 * DAY)
    store_usage_events(db, events)
    for rollup in (rollup for rollup in ROLLUPS if rollup.name in ("model_hours", "user_hours", "user_days")):
        seal_periods(db, find_cold_periods(db, rollup, 0), [rollup])
    store_usage_events(db, generate_events(generator, 6, 2 * DAY))
    queries = [
        UsageQuery(["user_id"], period=PERIOD),
        UsageQuery(["day"], {"user_id": ["ann"]}, PERIOD, tenant="a"),
        UsageQuery(["model", "category"], period=PERIOD),
    ]
    orders = [EventOrder(), EventOrder().to_reversed()]
    keys = [query_event_keys(db, queries[0], order, 1, offset=200)[0] for order in orders]

    def query_results():
        shared_db = MemoizedDatabase(db)
        positions = [query_event_position(shared_db, queries[0], *pair) for pair in zip(orders, keys, strict=True)]
        return [query_usage(shared_db, query) for query in queries], positions

    plan = sources.plan_read(db, PERIOD, {"user_id"})
    assert ([source.rollup.name for source in plan.seals], bool(plan.raw_hours)) == (["user_days", "user_hours"], True)
    reports, positions = query_results()
    monkeypatch.setattr(sources, "_SOURCES", ())
    assert (reports, positions) == query_results()
    assert (reports[0].covers, [position.offset for position in positions]) == (
        ["model", "vector_search", "ÿ"],
        [200] * 2,
    )


def test_a_report_has_every_category_and_row_if_the_categories_exceed_the_expected_count(db, monkeypatch):
    monkeypatch.setattr(group_sums, "_EXPECTED_CATEGORY_COUNT", 1)
    store_usage_events(db, [make_usage_event(ts=START, category=name, tenant=name) for name in "abcde"])
    report = query_usage(
        db, UsageQuery(["tenant"], limit=1, is_cost_only=True), GroupOrder(0, is_descending=False, offset=1)
    )
    assert (report.covers, report.total.calls, [row["tenant"] for row in report.rows]) == (list("abcde"), 5, ["b"])
    with pytest.raises(AttributeError):
        _ = report.total.billed_input_tokens


def test_the_newest_events_are_found_behind_many_outdated_rows(unmerged_db):
    events = [make_usage_event(ts=START + index * HOUR, tenant="a") for index in range(12)]
    store_usage_events(unmerged_db, events)
    store_usage_events(
        unmerged_db, [event.model_copy(update={"tenant": "b", "event_revision": 1}) for event in events[3:]]
    )
    query = UsageQuery(filters={"tenant": ["a"]})
    for period in (Period(), Period(START, START + 7 * HOUR)):
        keys = query_event_keys(unmerged_db, replace(query, period=period), EventOrder(), 2)
        assert [key.ts for key in keys] == [START + 2 * HOUR, START + HOUR]
