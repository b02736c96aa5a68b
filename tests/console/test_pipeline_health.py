"""The Pipeline page, `/v1/status`, `doctor` and the stall alert give the same diagnosis."""

import re
import threading
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from clickhouse_connect.driver.exceptions import OperationalError

from tests.console.dashboard.html_text import extract_text
from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml
from tests.support.console import build_auth_headers
from tests.support.processes import start_worker_thread, wait_until
from tokenbook.commands import checks
from tokenbook_console.api import dependency_checks
from tokenbook_console.cli import doctor
from tokenbook_console.dashboard.pages import pipeline
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ports import find_free_port
from tokenbook_ledger.access import tokens
from tokenbook_ledger.health.worker_reports import WorkerReport, save_worker_report
from tokenbook_stream.kafka import topic as topic_module
from tokenbook_stream.tasks.alerts import create_alert_tasks


def get_banner(api, path="/pipeline", **options):
    page = api.get(path, **options).raise_for_status().text
    return extract_text(re.search(r'(?s)<div[^>]* id="health".*?</div>', page)[0])


@pytest.fixture
def run_doctor(cli, monkeypatch):
    """The probe is not delivered, and only warns, so that the health alone decides the exit code."""
    monkeypatch.setattr(doctor.tokenbook, "init", Mock())
    monkeypatch.setattr(checks, "check_delivery", Mock(return_value=checks.Finding("warning", "delivery", "")))

    def run_command():
        result = cli("doctor", "--format", "json")
        return result.exit_code, [row for row in result.parse_json()["findings"] if row["check"].startswith("pipeline")]

    return run_command


def test_95_seconds_into_a_kafka_outage_everything_names_kafka(api, run_doctor, services, db, tmp_path, monkeypatch):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(), datetime.now(UTC) - timedelta(seconds=95))
    harness.run_step(0)
    harness.run_step(75, stalled=True)
    reported_at = datetime.now(UTC) + timedelta(minutes=5)  # stays fresh however slowly the test runs
    save_worker_report(db, WorkerReport("host:1", reported_at, ["Kafka"], {}))
    (alert,) = harness.run_step(20, stalled=True)
    assert alert.description.startswith("Failing: Kafka. A worker is running, but cannot read the topic. Check that")

    monkeypatch.setattr(topic_module, "REQUEST_TIMEOUT_SECONDS", 0.1)
    services.publisher.kafka = {"bootstrap.servers": f"127.0.0.1:{find_free_port()}"}
    status = api.get("/v1/status").json()
    health = status["health"]
    assert (health["state"], health["hop"], health["firing_alerts"]) == ("failing", "kafka", [alert.rule])
    assert health["summary"].startswith(f"The console cannot reach the topic at {status['kafka']}")
    assert get_banner(api) == f"Failing: Kafka {health['summary']} Next step: {health['next_step']}"
    assert get_banner(api, "/").startswith("Failing: Kafka")

    exit_code, (finding, *_) = run_doctor()
    assert (exit_code, finding["check"], finding["result"]) == (1, "pipeline", "failed")
    assert finding["detail"].startswith("Failing: Kafka. The console cannot reach")


def test_after_a_stall_the_pipeline_is_healthy_only_once_the_alert_resolves(api, run_doctor, db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml(), datetime.now(UTC))
    harness.run_step(0)
    harness.run_step(100, stalled=True)
    assert [alert.state for alert in harness.run_step(20, stalled=True) + harness.run_step(0)] == ["firing"]
    assert get_banner(api).startswith("Degraded: Worker It is up to date, but the alert tokenbook-pipeline-stalled")
    (resolved,) = harness.run_step(30) + harness.run_step(30)
    assert (resolved.state, "Failing" in resolved.description) == ("resolved", False)
    assert get_banner(api).startswith("Healthy")

    (finding,) = run_doctor()[1]
    assert (finding["result"], finding["detail"][:26]) == ("warning", "Unknown. The probe failed.")


def test_the_page_and_the_api_name_clickhouse_while_it_is_down(api, services, db, monkeypatch):
    reader = build_auth_headers(services.tokens.create_token("on-call", "read", None, "test"))
    monkeypatch.setattr(tokens, "_CACHE_TTL_S", -1)
    monkeypatch.setattr(db, "query_rows", Mock(side_effect=OperationalError("private-host refused")))
    response = api.get("/v1/status")
    assert (response.status_code, response.json()["health"]["hop"]) == (503, "clickhouse")
    assert response.json()["detail"].startswith("Failing: ClickHouse. It is unreachable")
    assert get_banner(api).startswith("Failing: ClickHouse It is unreachable")
    assert get_banner(api, headers=reader).startswith("Failing: ClickHouse The console cannot query it")
    unauthenticated_page = api.get("/pipeline", headers=reader).text
    assert "Refreshes every 10 s" in unauthenticated_page
    assert "private-host" not in response.text + unauthenticated_page


def test_the_page_keeps_the_health_if_another_query_fails(api, monkeypatch):
    monkeypatch.setattr(pipeline, "query_ledger_status", Mock(side_effect=OperationalError("timed out")))
    text = extract_text(api.get("/pipeline").raise_for_status().text)
    assert "Unknown: Worker" in text
    assert "The counts could not be read" in text


def test_a_hung_clickhouse_gets_one_query_and_delays_no_status_request(api, services, db, monkeypatch):
    reader = build_auth_headers(services.tokens.create_token("on-call", "read", None, "test"))
    is_released = threading.Event()
    monkeypatch.setattr(dependency_checks, "PING_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(db, "query_value", query_value := Mock(side_effect=lambda *_: is_released.wait(60)))
    details = [api.get("/v1/status").json()["detail"] for _ in range(2)] + [get_banner(api, headers=reader)]
    wait_until(lambda: query_value.called)
    is_released.set()
    assert query_value.call_count == 1
    assert all("has not responded" in detail for detail in details)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("apache_kafka")  # skips without Java
def test_a_real_broker_outage_its_recovery_and_a_stopped_worker(api, services, db, tmp_path):
    def wait_for_health(*expected):
        wait_until(lambda: tuple(map(api.get("/v1/status").json()["health"].get, ("state", "hop"))) == expected)

    with ApacheKafka(tmp_path / "kafka") as broker:
        services.publisher.kafka = {"bootstrap.servers": broker.servers}
        with start_worker_thread(db, broker.servers, services.publisher.topic, tasks=create_alert_tasks(db, None)):
            wait_for_health("healthy", None)
            broker.kill()
            wait_for_health("failing", "kafka")
            wait_until(lambda: "waits for Kafka" in api.get("/pipeline").text)
            broker.start()
            wait_for_health("healthy", None)
        wait_for_health("failing", "worker")
