import httpx2
import pytest
from clickhouse_connect.driver.exceptions import DatabaseError, OperationalError
from urllib3.exceptions import ProtocolError

from tokenbook_ledger.storage.errors import get_permanent_cause
from tokenbook_stream.health import HEARTBEAT_TIMEOUT_SECONDS, Health, serve_health


def request_probe(port, path="healthz"):
    response = httpx2.get(f"http://127.0.0.1:{port}/{path}", trust_env=False)
    return response.status_code, response.json()


def test_a_stuck_loop_is_unhealthy_and_a_waiting_one_is_not():
    now = [0]
    health = Health(lambda: now[0])
    health.is_ready = True
    with serve_health(health, "127.0.0.1", 0) as port:
        health.record_heartbeat()
        health.report_error("storing events", OperationalError("connection refused"))
        assert request_probe(port) == (200, {"status": "waiting for ClickHouse"})
        now[0] += HEARTBEAT_TIMEOUT_SECONDS + 1
        assert request_probe(port) == request_probe(port, "livez") == (503, {"status": "stuck"})
        health.record_heartbeat()
        health.report_success("ClickHouse")
        assert request_probe(port) == (200, {"status": "ok"})


def test_a_permanent_error_fails_health_but_not_liveness_and_only_the_log_has_its_text(caplog):
    health = Health()
    with serve_health(health, "127.0.0.1", 0) as port:
        health.report_error("sealing", DatabaseError("ledger_user lacks a grant", code=497, name="ACCESS_DENIED"))
        body = {"status": "failing", "failures": {"sealing": "ClickHouse error ACCESS_DENIED (code 497)"}}
        assert (request_probe(port), request_probe(port, "livez")) == ((503, body), (200, body))
    assert "ledger_user lacks a grant" in caplog.text


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OperationalError("connection refused"), None),
        (ProtocolError("connection reset"), None),
        (DatabaseError("HTTP driver received HTTP status 502"), None),
        (DatabaseError(code=252, name="TOO_MANY_PARTS"), None),
        (DatabaseError("HTTP driver received HTTP status 403"), "HTTP status 403 from the ClickHouse address"),
        (
            OperationalError(code=16, name="NO_SUCH_COLUMN_IN_TABLE"),
            "ClickHouse error NO_SUCH_COLUMN_IN_TABLE (code 16)",
        ),
        (DatabaseError(code=9999), "ClickHouse error without a name (code 9999)"),
    ],
)
def test_only_known_outages_are_transient(error, cause):
    assert get_permanent_cause(error) == cause
