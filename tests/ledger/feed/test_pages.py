from datetime import UTC, datetime, timedelta

import pytest
from clickhouse_connect.driver.exceptions import OperationalError

from tests.ledger.feed.consumer import Consumer, summarize_entries
from tests.support.ledger import DEFAULT_COST, DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.errors import Gone
from tokenbook_ledger.feed import publishing
from tokenbook_ledger.periods import Period
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.events import invalidate_hours

EARLIER_TIMESTAMP = DEFAULT_TIMESTAMP - timedelta(days=40)


def correct_event(event, **fields):
    return event.model_copy(update={"event_revision": event.event_revision + 1, **fields})


@pytest.mark.slow
def test_late_events_and_replacements_follow_the_cursor_and_a_replay_yields_nothing(db):
    placeholder = make_usage_event(tenant="acme", usage_state="missing", status="error", error_type="process_died")
    details = {"tags": {"b": "1", "agent": '"\n\u2028é'}, "billed_units": {"web_searches": 2}, "latency_ms": 0.5}
    late = make_usage_event(ts=EARLIER_TIMESTAMP + timedelta(microseconds=10), tenant="late", **details)
    consumer = Consumer(db, limit=1)
    store_usage_events(db, [placeholder])
    assert summarize_entries(consumer.read_remaining()) == [(1, "acme", 0)]
    events = [make_usage_event(event_id=placeholder.event_id, tenant="acme"), late]
    store_usage_events(db, events)
    assert [entry[:2] for entry in summarize_entries(consumer.read_remaining())] == [
        (1, "late"),
        (-1, "acme"),
        (1, "acme"),
    ]
    consumer.assert_equals_ledger()
    store_usage_events(db, [placeholder, *events])
    assert consumer.read_remaining() == []
    store_usage_events(db, [correct_event(late, tenant="acme")])
    retraction, _ = consumer.read_remaining()
    assert (retraction["billed_input_tokens"], retraction["billed_units"]) == (-1000, {"web_searches": -2})


def test_a_consumer_of_one_tenant_sees_its_retraction_and_nothing_of_other_tenants(db):
    event, consumer = make_usage_event(tenant="acme"), Consumer(db, tenant="acme")
    store_usage_events(db, [event, make_usage_event(tenant="globex")])
    assert summarize_entries(consumer.read_remaining()) == [(1, "acme", DEFAULT_COST)]
    store_usage_events(db, [correct_event(event, tenant="globex")])
    assert summarize_entries(consumer.read_remaining()) == [(-1, "acme", -DEFAULT_COST)]
    idle_page = consumer.fetch_page()
    store_usage_events(db, [make_usage_event(tenant="globex")])
    assert consumer.fetch_page() == idle_page


@pytest.mark.slow
def test_a_minute_above_the_batch_size_and_counters_without_minutes_are_published_whole(db, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_COMPARED_ROWS", 3)
    monkeypatch.setattr(publishing, "MAX_BATCH_HOURS", 1)
    offsets = (0, 0, 19, 20, 40, 59.999999, 60, 3600)
    store_usage_events(db, [make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(seconds=value)) for value in offsets])
    db.execute("TRUNCATE TABLE hour_bumps")  # release 0.1.0 counted the writes of whole hours
    invalidate_hours(db, [DEFAULT_TIMESTAMP.replace(hour=hour, minute=0) for hour in (12, 13)])
    consumer = Consumer(db)
    assert len(consumer.read_remaining()) == len(offsets)
    consumer.assert_equals_ledger()


@pytest.mark.parametrize("step", ["commit_batch", pytest.param("_store_counters", marks=pytest.mark.slow)])
@pytest.mark.parametrize("should_crash", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_console_may_publish_a_later_state_at_any_step(db, monkeypatch, step, should_crash):
    event, consumer, run_step = make_usage_event(tenant="acme"), Consumer(db), getattr(publishing, step)

    def run_step_after_other_console(*arguments):
        monkeypatch.setattr(publishing, step, run_step)
        store_usage_events(db, [correct_event(event, tenant="globex")])
        with monkeypatch.context() as patch:
            patch.setattr(publishing, "_publishing_lock", publishing.threading.Lock())
            publishing.publish_batch(db, Period())
        if should_crash:
            raise OperationalError("down")
        return run_step(*arguments)

    store_usage_events(db, [event])
    monkeypatch.setattr(publishing, step, run_step_after_other_console)
    if should_crash:
        with pytest.raises(OperationalError):
            consumer.fetch_page()
    consumer.read_remaining()
    consumer.assert_equals_ledger()


@pytest.mark.slow
def test_an_event_that_is_stored_during_a_comparison_is_published_by_the_next_one(db, monkeypatch):
    commit_batch, consumer = publishing.commit_batch, Consumer(db)

    def commit_after_write(*arguments):
        monkeypatch.undo()
        store_usage_events(db, [make_usage_event()])
        return commit_batch(*arguments)

    store_usage_events(db, [make_usage_event()])
    monkeypatch.setattr(publishing, "commit_batch", commit_after_write)
    assert [len(consumer.read_remaining()) for _ in range(2)] == [1, 1]


def test_a_cursor_that_is_newer_than_a_restored_ledger_is_refused(db):
    consumer = Consumer(db)
    store_usage_events(db, [make_usage_event()])
    consumer.read_remaining()
    for table in ("feed_entries", "feed_batches", "feed_counters"):
        db.execute(f"TRUNCATE TABLE {table}")
    assert len(Consumer(db).read_remaining()) == 1  # the batch number is in use again
    with pytest.raises(Gone, match="restored from a backup"):
        consumer.fetch_page()


def test_expired_events_are_not_retracted_and_a_cursor_that_missed_one_is_refused(db):
    current, behind, stale = (Consumer(db, filters={"tenant": ["acme"]}) for _ in range(3))
    behind.read_remaining()
    store_usage_events(db, [make_usage_event(tenant="acme"), make_usage_event(ts=EARLIER_TIMESTAMP, tenant="acme")])
    assert len(current.read_remaining()) == 2
    stale.cursor = current.cursor
    cutoff = DEFAULT_TIMESTAMP.replace(minute=0)
    db.insert_rows("retention_floors", [{"kept_from": cutoff}])
    db.execute(f"ALTER TABLE usage_raw DROP PARTITION {EARLIER_TIMESTAMP:%Y%m}")
    assert current.read_remaining() == []
    with pytest.raises(Gone, match="expired before this cursor"):
        behind.fetch_page()
    with pytest.raises(Gone, match="Set `from`"):
        Consumer(db, period=Period(EARLIER_TIMESTAMP)).fetch_page()
    page = Consumer(db).fetch_page()
    assert (len(page["events"]), page["retained_from"]) == (1, "2026-03-10T12:00:00Z")
    invalidate_hours(db, [EARLIER_TIMESTAMP.replace(minute=0)])  # a write that expired before it was published
    with pytest.raises(Gone, match="expired before this cursor"):
        stale.fetch_page()


@pytest.mark.slow
def test_entries_expire_with_the_raw_events(db):
    sql = "SELECT engine_full FROM system.tables WHERE database = currentDatabase() AND name = 'feed_entries'"
    retention.set_retention(db, 30)
    try:
        assert "TTL toStartOfHour(ts) + toIntervalDay(32)" in db.query_value(sql)
        assert timedelta(days=31) <= datetime.now(UTC) - retention.load_expiry_cutoff(db) < timedelta(days=32)
    finally:
        retention.set_retention(db, 0)
