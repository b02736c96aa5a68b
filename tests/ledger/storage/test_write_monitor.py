"""A polling loop is due after each write to its tables, and on a server also after its interval."""

from datetime import UTC, datetime

import polars as pl
import pytest

from tests.support.free_sql import run_free_sql
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.write_monitor import WriteMonitor

ROW = {"ts": datetime.now(UTC)}


def poll(monitor):
    with monitor.track_poll():
        pass


def test_every_kind_of_write_to_a_monitored_table_makes_a_poll_due(db):
    monitor = WriteMonitor(db, ["probe_notices"], poll_seconds=3600)
    writes = [
        lambda: db.insert_rows("probe_notices", [ROW]),
        lambda: db.insert("probe_notices", pl.DataFrame([ROW])),
        lambda: db.insert_select("INSERT INTO probe_notices (ts) SELECT now()"),
        lambda: db.execute("TRUNCATE TABLE probe_notices"),
        lambda: run_free_sql(db, "TRUNCATE TABLE probe_notices", write=True),
    ]
    for write in writes:
        poll(monitor)
        db.insert_rows("outcome_notices", [ROW])
        assert not monitor.is_due
        write()
        assert monitor.is_due


def test_a_failed_poll_or_a_write_during_a_poll_leaves_it_due(db):
    monitor = WriteMonitor(db, ["probe_notices"], poll_seconds=3600)
    with pytest.raises(DATABASE_ERRORS), monitor.track_poll():
        db.query_rows("SELECT * FROM missing_table")
    assert monitor.is_due
    with monitor.track_poll():
        db.insert_rows("probe_notices", [ROW])
    assert monitor.is_due


def test_a_server_is_polled_without_a_write_of_this_process(tmp_path):
    server, embedded = Database.from_url("http://127.0.0.1:1/ledger"), Database.from_directory(tmp_path)
    monitors = [WriteMonitor(db, ["probe_notices"], poll_seconds=0) for db in (server, embedded)]
    for monitor in monitors:
        poll(monitor)
    assert [monitor.is_due for monitor in monitors] == [True, False]


def test_the_settings_of_a_frame_query_apply_to_every_branch_of_a_union(db):
    branch = "SELECT toUInt64(getSetting('max_block_size')) AS size"
    assert db.query_frame(f"{branch} UNION ALL {branch}", None, {"max_block_size": 7})["size"].to_list() == [7, 7]
    with pytest.raises(DATABASE_ERRORS, match="TOO_MANY_ROWS"):
        db.query_frame("SELECT number FROM numbers(10)", None, {"max_result_rows": 5})
