"""The oldest supported ClickHouse releases, and the newest unsupported one."""

from contextlib import closing

import pytest

from tests.docs import read_section
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.clickhouse_versions import OLDER_VERSIONS, UNSUPPORTED_VERSION, install_engine, run_pytest
from tests.support.processes import run_tokenbook
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.settings import MINIMUM_VERSION

PORTABILITY_TESTS = (
    "tests/ledger/storage/test_migrate.py",
    "tests/docs/test_cookbook.py",
    "tests/ledger/corrections/test_erasure.py::test_no_table_has_the_id_after_an_erasure_and_no_total_changes",
)
EXACTNESS_TESTS = (
    "tests/ledger/storage/test_views.py",
    "tests/ledger/storage/test_minute_rollups.py",
    "tests/ledger/storage/test_sources.py",
    "tests/ledger/reporting/test_rollup_reports.py",
    "tests/ledger/storage/test_label_admission.py",
    "tests/ledger/alerts/test_cells.py",
    "tests/ledger/billing/bills/test_imports.py",
    "tests/ledger/billing/closing/test_statements.py",
    "tests/ledger/alerts/test_query_groups.py",
    "tests/ledger/ingestion/test_duplicate_spans.py::test_a_span_only_fills_the_gaps_in_the_labels",
    "tests/ledger/ingestion/test_jobs.py",
    "tests/ledger/ingestion/test_pipeline.py",
    "tests/ledger/ingestion/test_conflicts.py",
    "tests/ledger/feed/test_pages.py",
    "tests/ledger/corrections/test_retag.py::test_a_new_account_changes_the_price_as_previewed",
    "tests/ledger/ingestion/test_resends.py::test_a_long_series_of_copies_counts_once",
)


def get_release(version):
    return ".".join(version.split(".")[:2])


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("version", "test_paths"),
    [
        pytest.param(OLDER_VERSIONS[0], PORTABILITY_TESTS, id="oldest-portability"),
        pytest.param(OLDER_VERSIONS[0], EXACTNESS_TESTS, id="oldest-exactness"),
        *(pytest.param(version, PORTABILITY_TESTS, id=version) for version in OLDER_VERSIONS[1:]),
    ],
)
@pytest.mark.slow
def test_migrations_and_exactness_tests_pass_on_an_older_engine(version, test_paths, tmp_path):
    """The rest of the suite runs them on the newest engine."""
    with ClickHouseServer(tmp_path / "clickhouse", install_engine(version)) as server:
        with closing(Database.from_url(server.url)) as db:
            assert get_release(db.query_value("SELECT version()")) == get_release(version)
        options = ["--quiet", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'pytest'}"]
        assert run_pytest(server, [*options, *test_paths]) == 0


@pytest.mark.slow
def test_migrate_rejects_an_unsupported_engine(tmp_path):
    with ClickHouseServer(tmp_path, install_engine(UNSUPPORTED_VERSION)) as server:
        result = run_tokenbook("migrate", "--clickhouse", f"{server.url}/ledger")
    assert result.exit_code == 2
    assert f"ClickHouse {get_release(UNSUPPORTED_VERSION)}." in result.stderr
    assert f"{MINIMUM_VERSION} or later" in result.stderr


def test_the_minimum_version_is_the_oldest_tested_and_the_documented_one():
    assert get_release(OLDER_VERSIONS[0]) == MINIMUM_VERSION
    assert f"needs ClickHouse {MINIMUM_VERSION} or later" in read_section("clickhouse.md", "Versions")
