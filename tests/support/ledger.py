"""A fresh ledger for each test: on chDB, or on the server that TOKENBOOK_TEST_CLICKHOUSE names."""

import os
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest

from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.rollups import get_rollup
from tokenbook_ledger.storage.seal import MIN_IDLE_SECONDS, find_cold_periods, seal_periods
from tokenbook_schemas.event import UsageEvent

USAGE_TABLES = ("usage_raw", "hour_bumps", "hourly_sealed", "daily_sealed", "metrics_sealed", "run_hours_sealed")
USAGE_TABLES += ("minutes_sealed", "metric_minutes_sealed")
DEFAULT_TIMESTAMP = datetime(2026, 3, 10, 12, 30, tzinfo=UTC)
DEFAULT_COST = Decimal("0.0035")


def make_usage_event(**fields):
    """The defaults are 1,000 input and 100 output tokens on gpt-4o, which cost `DEFAULT_COST`."""
    usage = {"billed_input_tokens": 1000, "billed_output_tokens": 100}
    defaults = {"event_id": uuid4(), "ts": DEFAULT_TIMESTAMP, "provider": "openai", "model": "gpt-4o", "status": "ok"}
    return UsageEvent(**defaults | ({} if fields.get("usage_state") == "missing" else usage) | fields)


def store_usage_events(db, events):
    """Price and store `events` as the worker does, without Kafka."""
    store_raw_records(db, [event.model_dump_json(exclude_none=True).encode() for event in events])


def store_raw_records(db, values, first_offset=0):
    ensure_first_card(db)
    offsets = list(range(first_offset, first_offset + len(values)))
    Pipeline(db).store_fetches([Fetch("usage", 0, offsets, list(values), first_offset + len(values))])


@pytest.fixture(scope="session")
def engine_directory(tmp_path_factory):
    """chDB allows one directory per process. The open client keeps the engine from restarting between tests."""
    directory = tmp_path_factory.mktemp("chdb")
    client = Database.from_directory(directory).create_client(in_database=False)
    yield directory
    client.close()


@contextmanager
def create_temporary_database(engine_directory):
    name = f"test_{uuid4().hex}"
    server = os.environ.get("TOKENBOOK_TEST_CLICKHOUSE")
    database = (
        Database.from_url(f"{server.rstrip('/')}/{name}") if server else Database.from_directory(engine_directory, name)
    )
    yield database
    database.close()
    with closing(database.create_client(in_database=False)) as client:
        client.command(f"DROP DATABASE IF EXISTS {name}")


@pytest.fixture
def empty_db(engine_directory):
    """Not migrated. Also for tests that alter tables or stop merges."""
    with create_temporary_database(engine_directory) as database:
        yield database


@pytest.fixture(scope="session")
def migrated_db(engine_directory):
    with create_temporary_database(engine_directory) as database:
        apply_migrations(database)
        yield database


@pytest.fixture
def db(migrated_db):
    """Migrated and without rows. Truncating the tables is much faster than migrating a new database."""
    non_empty_sql = "SELECT name FROM system.tables WHERE database = currentDatabase() AND total_rows > 0"
    for table in migrated_db.query_rows(f"{non_empty_sql} AND name != 'schema_migrations'"):
        migrated_db.execute(f"TRUNCATE TABLE {table['name']}")
    return migrated_db


@pytest.fixture
def unmerged_db(db):
    """The worst case for deduplication: no merge runs, and identical blocks are dropped as on a replicated table."""
    for table in USAGE_TABLES:
        db.execute(f"ALTER TABLE {table} MODIFY SETTING non_replicated_deduplication_window = 1000")
        db.execute(f"SYSTEM STOP MERGES {table}")
    yield db
    for table in USAGE_TABLES:
        db.execute(f"SYSTEM START MERGES {table}")
        db.execute(f"ALTER TABLE {table} MODIFY SETTING non_replicated_deduplication_window = 0")


def seal_cold_hours(db, min_idle_seconds=MIN_IDLE_SECONDS):
    """Seal only the public rollups of hours and days, which is much faster than all. Return the sealed hour count."""
    hours = seal_rollups(db, "hourly", "metrics", min_idle_seconds=min_idle_seconds)
    seal_rollups(db, "daily", min_idle_seconds=min_idle_seconds)
    return len(hours)


def seal_rollups(db, *names, min_idle_seconds=0):
    """Return the start of each sealed period."""
    starts = set()
    for rollup in map(get_rollup, names):
        seal_periods(db, counters := find_cold_periods(db, rollup, min_idle_seconds), [rollup])
        starts.update(counters)
    return starts


def query_ledger_totals(db):
    """Return (calls, billed cost), after asserting that the public views agree on both.

    Without a seal, the other views only aggregate the same rows as `usage_hourly`, and planning them is slow.
    """
    has_seals = db.query_value(
        "SELECT sum(total_rows) FROM system.tables WHERE database = currentDatabase() AND endsWith(name, '_sealed')"
    )
    views = ("usage_hourly", "usage_daily", "usage_metrics") if has_seals else ("usage_hourly",)
    calls_by_view = dict.fromkeys(views, "sum(calls)")
    calls_by_view["usage_events"] = "countIf(part = 0)"
    totals = {
        view: tuple(db.query_rows(f"SELECT {calls}, ifNull(sum(billed_cost_usd), 0) FROM {view}")[0].values())
        for view, calls in calls_by_view.items()
    }
    assert len(set(totals.values())) == 1, totals
    return totals["usage_events"]
