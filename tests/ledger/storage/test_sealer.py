"""The schedule of the worker's seals. Each test passes the time, and starts in an hour that has ended."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

from tests.ledger.alerts.harness import insert_bulk_events
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.periods import DAY
from tokenbook_ledger.storage import rollups, seal, seal_backoff, sealer
from tokenbook_ledger.storage.database import DATABASE_ERRORS
from tokenbook_ledger.storage.events import invalidate_minutes
from tokenbook_ledger.storage.sealer import Sealer

MINUTE_END = DEFAULT_TIMESTAMP + timedelta(minutes=1)


@pytest.fixture(autouse=True)
def _register_two_rollups(monkeypatch):
    monkeypatch.setattr(
        rollups, "ROLLUPS", [rollup for rollup in rollups.ROLLUPS if rollup.name in ("minutes", "hourly")]
    )
    monkeypatch.setattr(sealer, "_CALL_TIME_LIMIT_SECONDS", 3600)


def seal_at_age(worker_sealer, age_seconds):
    worker_sealer.seal_due_periods(MINUTE_END + timedelta(seconds=age_seconds))


def is_minute_sealed(db):
    return bool(db.query_value("SELECT count() FROM minutes_seals"))


def test_a_minute_is_sealed_soon_after_its_end_and_resealed_with_a_backoff(db):
    worker_sealer, sealed_ages = Sealer(db), []
    for age_seconds in (-10, 2, *range(3, 130, 20)):
        invalidate_minutes(db, [DEFAULT_TIMESTAMP])
        seal_at_age(worker_sealer, age_seconds)
        sealed_ages += [age_seconds] * is_minute_sealed(db)
    assert sealed_ages == [3, 23, 63, 123]


def test_old_history_gets_hour_seals_and_no_minute_seals(db, monkeypatch):
    monkeypatch.setattr(sealer, "MIN_IDLE_SECONDS", 0)
    store_usage_events(db, [make_usage_event(ts=DEFAULT_TIMESTAMP - DAY)])
    seal_at_age(Sealer(db), 3)
    assert not is_minute_sealed(db)
    assert db.query_value("SELECT count() FROM hourly_seals") == 1


def test_a_pass_with_nothing_due_runs_at_most_one_query_for_the_counters(db, monkeypatch):
    store_usage_events(db, [make_usage_event()])
    worker_sealer = Sealer(db)
    for age_seconds in (3, 43):
        seal_at_age(worker_sealer, age_seconds)
    statements, query_rows = [], db.query_rows
    monkeypatch.setattr(db, "query_rows", lambda sql, *args: statements.append(sql) or query_rows(sql, *args))
    for age_seconds in range(63, 83, 2):
        seal_at_age(worker_sealer, age_seconds)
    assert len([sql for sql in statements if "budget" not in sql]) == (0 if db.embedded else 1)


def test_a_new_sealer_keeps_valid_seals_and_a_deleted_seal_is_rebuilt(db):
    store_usage_events(db, [make_usage_event()])
    seal_at_age(Sealer(db), 3)
    seals = db.query_rows("SELECT * FROM minutes_seals")
    seal_at_age(worker_sealer := Sealer(db), 23)
    assert db.query_value("SELECT uniqExact(seal) FROM minutes_sealed") == 1
    assert db.query_rows("SELECT * FROM minutes_seals") == seals
    db.execute("TRUNCATE TABLE minutes_sealed")
    seal_at_age(worker_sealer, 323)
    assert is_minute_sealed(db)


def test_a_call_that_reaches_its_time_limit_is_continued_by_the_next_call(db, monkeypatch):
    monkeypatch.setattr(sealer, "MIN_IDLE_SECONDS", 0)
    monkeypatch.setattr(sealer, "_CALL_TIME_LIMIT_SECONDS", 0)
    store_usage_events(db, [make_usage_event()])
    worker_sealer, hour_counts = Sealer(db), []
    for age_seconds in (3, 5):
        seal_at_age(worker_sealer, age_seconds)
        hour_counts.append(db.query_value("SELECT count() FROM hourly_seals"))
    assert is_minute_sealed(db)
    assert hour_counts == [0, 1]


def test_an_hour_with_minute_seals_is_sealed_from_them_instead_of_the_raw_rows(db, monkeypatch):
    store_usage_events(db, [make_usage_event()])
    seal_at_age(Sealer(db), 3)
    db.execute("TRUNCATE TABLE usage_raw")
    monkeypatch.setattr(sealer, "ROLLUPS", rollups.ROLLUPS)
    assert sealer.seal_finished_periods(db, "hour") == 1
    assert db.query_value("SELECT sum(calls) FROM hourly_sealed") == 1


def test_an_hour_that_exceeds_the_memory_limit_is_postponed_and_blocks_no_other_hour(db, monkeypatch):
    large_hour = DEFAULT_TIMESTAMP - 2 * DAY
    insert_bulk_events(db, 3, large_hour)
    insert_bulk_events(db, 1, large_hour + DAY)
    monkeypatch.setattr(sealer, "MIN_IDLE_SECONDS", 0)
    monkeypatch.setattr(seal, "_EVENTS_PER_INSERT", 2)
    monkeypatch.setattr(seal, "_MAX_UNLIMITED_EVENTS", 2)
    worker_sealer = Sealer(db)
    with monkeypatch.context() as patch:
        patch.setattr(seal, "_load_memory_limit", lambda db: 1)
        patch.setattr(seal, "_SINGLE_BLOCK_SETTINGS", {"max_untracked_memory": 0})
        with pytest.raises(DATABASE_ERRORS, match="MEMORY_LIMIT_EXCEEDED"):
            seal_at_age(worker_sealer, 3)
    with pytest.raises(seal_backoff.SealPostponedError, match="hourly"):
        seal_at_age(worker_sealer, 5)
    assert db.query_value("SELECT count() FROM hourly_seals") == 1
    assert db.query_value("SELECT sum(calls) FROM usage_hourly") == 4
    monkeypatch.setattr(seal_backoff, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 601))
    seal_at_age(worker_sealer, 605)
    assert db.query_value("SELECT count() FROM hourly_seals") == 2
