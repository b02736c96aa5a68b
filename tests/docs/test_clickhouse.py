"""The roles of docs/clickhouse.md, over HTTP, on a server with a time zone other than UTC."""

import os
import re
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from unittest.mock import patch

import pytest

from tests.docs import read_code_blocks, read_sql_statements
from tests.docs.test_cookbook import EXPECTED_ROWS
from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml, load_alert_changes
from tests.ledger.corrections.helpers import find_tables_containing, run_erasure
from tests.ledger.corrections.test_erasure import store_user_in_every_table
from tests.ledger.ingestion.test_jobs import OUTPUT_NOTICE, SUBMISSION, make_result
from tests.support.clickhouse_server import ClickHouseServer, write_access_control_config
from tests.support.free_sql import run_free_sql
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_raw_records,
    store_usage_events,
)
from tests.support.processes import run_tokenbook
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_ledger.feed.pages import read_page
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.migrate import load_migrations
from tokenbook_ledger.storage.retention import MAX_RETENTION_DAYS, set_retention

pytestmark = pytest.mark.slow

USERS = {
    "migrator": "DEFAULT ROLE tokenbook_migrate",
    "service": "DEFAULT ROLE tokenbook_service",
    "analyst": "DEFAULT ROLE tokenbook_analyst",
    "readonly_analyst": "DEFAULT ROLE tokenbook_analyst SETTINGS readonly = 1",
    "readonly_default": "DEFAULT ROLE tokenbook_service SETTINGS readonly = 1",
    "unsafe_profile": (
        "DEFAULT ROLE tokenbook_service SETTINGS enable_shared_storage_snapshot_in_query = 0, join_use_nulls = 1,"
        " max_rows_to_read = 1000, read_overflow_mode = 'break'"
    ),
}


def build_url(server, user):
    return f"{server.url.replace('//', f'//{user}:dummy-password@')}/tokenbook"


def connect_as(server, user):
    return closing(Database.from_url(build_url(server, user)))


def create_ledger(server):
    with closing(Database.from_url(server.url)) as admin:
        for statement in read_sql_statements("clickhouse.md", "Grants"):
            admin.execute(statement)
        for name, definition in USERS.items():
            admin.execute(f"CREATE USER {name} IDENTIFIED BY 'dummy-password' {definition}")
    with connect_as(server, "migrator") as migrator:
        prepare_ledger(migrator)
        set_retention(migrator, MAX_RETENTION_DAYS)
    with connect_as(server, "service") as service:
        store_usage_events(service, [make_usage_event(tenant="acme"), SUBMISSION, OUTPUT_NOTICE, make_result(0)])
        store_raw_records(service, [b"not JSON"])
        assert seal_cold_hours(service, 0) == 1


@contextmanager
def serve_ledger(directory, timezone):
    with ExitStack() as stack:
        with patch.dict(os.environ, TZ=timezone):
            server = stack.enter_context(
                ClickHouseServer(directory, config_file=write_access_control_config(directory))
            )
        create_ledger(server)
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_ledger(tmp_path_factory.mktemp("clickhouse"), "Asia/Kathmandu") as server:
        yield server


def test_the_migrate_role_is_granted_every_table_engine_of_the_migrations(server):
    """chDB ignores `table_engines_require_grant`, so the grants are compared with the migrations."""
    sql = "\n".join(statement for migration in load_migrations() for statement in migration.statements)
    engines = {prefix + engine for engine in re.findall(r"ENGINE = (\w+)", sql) for prefix in ("", "Replicated")}
    with connect_as(server, "migrator") as migrator:
        assert set(re.findall(r"TABLE ENGINE ON (\w+)", str(migrator.query_rows("SHOW GRANTS FINAL")))) == engines


def test_the_service_role_can_evaluate_alerts(server, tmp_path):
    with connect_as(server, "service") as service:
        rules = build_rule_toml(extra_toml="above = 0.001")
        EvaluatorHarness(service, tmp_path, rules, now=DEFAULT_TIMESTAMP.replace(second=1)).run_step()
        assert [alert.state for alert in load_alert_changes(service)] == ["firing"]


def test_the_service_role_can_erase_a_user_from_every_table(tmp_path):
    with serve_ledger(tmp_path, "UTC") as server, connect_as(server, "service") as service:
        store_user_in_every_table(service, tmp_path)
        run_erasure(service, "acme", "user-42")
        assert find_tables_containing(service, "user-42") == set()


@pytest.mark.parametrize("user", ["analyst", "readonly_analyst"])
def test_an_analyst_can_run_the_cookbook_and_read_the_documented_views(server, user):
    with connect_as(server, user) as analyst:
        assert query_ledger_totals(analyst) == (3, 2 * DEFAULT_COST)
        for heading in EXPECTED_ROWS:
            assert run_free_sql(analyst, *read_code_blocks("sql.md", heading)).columns, heading
        for view in ("bill_lines", "reconciliation_gaps", "prompt_samples"):
            assert analyst.query_rows(f"SELECT * FROM {view}") == []
        [[amount]] = run_free_sql(analyst, "SELECT toDecimal128('123456789012.000000000001', 12)").data
        assert amount == "123456789012.000000000001"


@pytest.mark.parametrize("user", ["analyst", "readonly_analyst"])
def test_the_feed_reports_that_it_needs_write_access(server, user):
    with connect_as(server, user) as analyst, pytest.raises(Unavailable, match="tokenbook_service"):
        read_page(analyst, UsageQuery(), "start")


def test_a_readonly_user_can_run_a_report(server):
    url = build_url(server, "readonly_analyst")
    total = run_tokenbook("report", "--clickhouse", url, "--from", "2026-03", "--format", "json").parse_json()["total"]
    assert (total["calls"], Decimal(total["billed_cost_usd"])) == (3, 2 * DEFAULT_COST)


@pytest.mark.parametrize(
    ("user", "statement"),
    [
        ("analyst", "SELECT secret_hash FROM api_tokens"),
        ("analyst", "SELECT payload FROM dead_letters"),
        ("analyst", "SELECT payload FROM dead_letter_records"),
        ("analyst", "INSERT INTO hour_bumps (bumps) SELECT 1"),
        ("analyst", "SELECT hash_key FROM corrections"),
        ("service", "ALTER TABLE usage_raw DELETE WHERE true"),
        ("service", "ALTER TABLE usage_raw UPDATE billed_cost_usd = 0 WHERE true"),
    ],
)
def test_the_roles_are_denied_the_documented_operations(server, user, statement):
    with connect_as(server, user) as db, pytest.raises(DATABASE_ERRORS, match="ACCESS_DENIED"):
        db.execute(statement)


def test_the_required_settings_override_the_users_profile(server):
    with connect_as(server, "unsafe_profile") as db:
        assert db.query_value("SELECT getSetting('enable_shared_storage_snapshot_in_query')") is True
        assert db.query_value("SELECT getSetting('join_use_nulls')") is False
        assert db.query_value("SELECT getSetting('read_overflow_mode')") == "throw"


def test_a_readonly_user_with_another_time_zone_is_rejected(server):
    with (
        connect_as(server, "readonly_default") as db,
        pytest.raises(UserError, match=r"SETTINGS session_timezone = 'UTC'$"),
    ):
        db.query_value("SELECT 1")


def test_a_readonly_user_with_default_settings_can_read_on_a_utc_server(tmp_path):
    with serve_ledger(tmp_path, "UTC") as server, connect_as(server, "readonly_default") as db:
        assert query_ledger_totals(db) == (3, 2 * DEFAULT_COST)
