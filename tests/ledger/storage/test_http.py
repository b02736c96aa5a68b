"""What `Database` sends over HTTP: request sizes, consistency settings, and retries of quorum errors."""

import re
from contextlib import closing
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

import pytest
from urllib3 import HTTPResponse, PoolManager

from tests.support.clickhouse_server import ClickHouseServer
from tests.support.free_sql import run_free_sql
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage import quorum
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.migrate import require_migrated
from tokenbook_schemas.limits import MAX_LABEL_CHARS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("clickhouse")) as server:
        yield server


@pytest.fixture
def http_db(server):
    with closing(Database.from_url(f"{server.url}/ledger_{uuid4().hex}")) as db:
        prepare_ledger(db)
        yield db


@pytest.fixture
def inject_errors(monkeypatch):
    """`get_error_code(sql, url_parameters)` returns the code with which to reject a request, or None to send it."""
    send_request = PoolManager.request

    def install_filter(get_error_code):
        def reject_or_send(pool, method, url, **options):
            url_parameters = dict(parse_qsl(urlsplit(url).query))
            # Only the driver's handshake lacks the client's settings.
            if "session_timezone" in url_parameters:
                body = options.get("body")
                sql = url_parameters.get("query") or (body.decode() if isinstance(body, bytes) else "INSERT")
                if code := get_error_code(sql, url_parameters):
                    return HTTPResponse(f"Code: {code}.".encode(), {"X-ClickHouse-Exception-Code": str(code)}, 500)
            return send_request(pool, method, url, **options)

        monkeypatch.setattr(PoolManager, "request", reject_or_send)

    return install_filter


def test_a_month_of_hours_is_sealed_within_the_url_limit(http_db):
    month_start = DEFAULT_TIMESTAMP.replace(day=1, hour=0)
    store_usage_events(http_db, [make_usage_event(ts=month_start + timedelta(hours=hours)) for hours in range(744)])
    assert seal_cold_hours(http_db, 0) == 744
    assert http_db.query_value("SELECT count() FROM hourly_seals") == 744
    assert query_ledger_totals(http_db) == (744, 744 * DEFAULT_COST)


def test_a_batch_of_the_longest_job_ids_is_stored(http_db):
    job_ids = [f"{index:03}".ljust(MAX_LABEL_CHARS, "語") for index in range(200)]
    submissions = [make_usage_event(job_id=job_id, job_role="submission", tenant=job_id[:3]) for job_id in job_ids]
    results = [make_usage_event(job_id=job_id, job_role="result") for job_id in job_ids]
    store_usage_events(http_db, submissions + results)
    linked_count_sql = "SELECT countIf(tenant = left(job_id, 3)) FROM usage_events WHERE job_role = 'result'"
    assert http_db.query_value(linked_count_sql) == 200


def test_a_list_above_the_field_limit_keeps_its_items_and_their_order(http_db):
    params = {"items": [f"{index}'\\\t語" for index in range(30_000)]}
    assert http_db.query_value("SELECT {items:Array(String)}", params) == params["items"]
    assert http_db.query_frame("SELECT length({items:Array(String)})", params).item() == 30_000
    http_db.execute("INSERT INTO rag_settings (text) SELECT arrayJoin({items:Array(String)})", params)
    assert http_db.query_value("SELECT count() FROM rag_settings WHERE text IN {items:Array(String)}", params) == 30_000


def test_every_statement_is_sequentially_consistent_and_survives_quorum_errors(http_db, inject_errors):
    sent_settings, rejected_codes = [], []

    def reject_every_other_request(sql, url_parameters):
        names = ("select_sequential_consistency", "insert_quorum", "insert_quorum_parallel")
        sent_settings.append(tuple(url_parameters.get(name) for name in names))
        # The catalog is local to a node, so reading it raises no quorum error.
        if len(sent_settings) % 2 == 0 or re.match(r"EXISTS|DESCRIBE|.* system\.", sql):
            return None
        rejected_codes.append(286 if sql.startswith("INSERT") else 289)
        return rejected_codes[-1]

    inject_errors(reject_every_other_request)
    require_migrated(http_db)
    store_usage_events(http_db, [make_usage_event(), make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(days=40))])
    assert seal_cold_hours(http_db, 0) == 2
    assert query_ledger_totals(http_db) == (2, 2 * DEFAULT_COST)
    for _ in range(2):
        assert run_free_sql(http_db, "SELECT count() FROM usage_events").data == [[2]]
    assert set(rejected_codes) == {286, 289}
    assert set(sent_settings) == {("1", "auto", "0")}


@pytest.mark.parametrize(("code", "is_retried"), [(289, True), (497, False)])
def test_a_persistent_error_is_raised(http_db, inject_errors, monkeypatch, code, is_retried):
    monkeypatch.setattr(quorum, "RETRY_TIMEOUT_SECONDS", 0.5)
    attempts = []
    inject_errors(lambda sql, _: attempts.append(sql) or code)
    with pytest.raises(DATABASE_ERRORS, match=f"Code: {code}"):
        http_db.query_value("SELECT count() FROM usage_events")
    assert (len(attempts) > 1) == is_retried
