import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from tests.ledger.alerts.harness import build_rule_toml, make_cost_event
from tests.support.alert_receiver import CHANNEL_PATHS
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.kafka import produce_records
from tests.support.processes import wait_until
from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.alerts import builtin
from tokenbook_ledger.alerts.budget_evaluator import BudgetEvaluator
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_stream.tasks.alerts import AlertService

WORKER_SCRIPT = """
import logging, pathlib, sys
from tokenbook_stream.tasks.alerts import create_alert_tasks
from tokenbook_ledger.storage.database import Database
from tokenbook_stream.worker import Worker

logging.basicConfig(level=logging.INFO)
url, servers, topic, group = sys.argv[1:]
db = Database.from_url(url)
Worker(db, {"bootstrap.servers": servers}, topic, group, tasks=create_alert_tasks(db, pathlib.Path("rules.toml"))).run()
"""


@pytest.mark.slow
def test_each_channel_receives_one_firing_and_one_resolve_despite_a_killed_worker(
    tmp_path, builtin_broker, topic, receiver
):
    spend = build_rule_toml(window="6s", extra_toml='group_by = "tenant"\nabove = 10\nresolve_after = "0s"')
    lag = build_rule_toml("lag", "pipeline_lag_seconds", None, "above = 600")
    (tmp_path / "rules.toml").write_text(spend + lag + receiver.build_channels_toml())
    with ClickHouseServer(tmp_path / "clickhouse") as server:
        db = Database.from_url(url := f"{server.url}/ledger")
        prepare_ledger(db)

        @contextmanager
        def run_worker(name):
            """Each worker has a new consumer group, so it reads the topic from the start. It is killed on exit."""
            command = [sys.executable, "-c", WORKER_SCRIPT, url, builtin_broker.servers, topic, f"{topic}.{name}"]
            child = ChildProcess(command, tmp_path, tmp_path / f"{name}.log")
            try:
                yield
            finally:
                child.kill()
                print(child.read_log_tail())

        def count_sent():
            return db.query_value("SELECT countIf(status = 'sent') FROM alert_deliveries")

        def produce_events():
            events = [
                make_cost_event(11, datetime.now(UTC), tenant="runaway"),
                make_cost_event("0.01", datetime.now(UTC), tenant="calm"),
            ]
            produce_records(builtin_broker.servers, topic, [event.model_dump_json().encode() for event in events])

        with run_worker("first"):
            wait_until(lambda: db.query_value("SELECT count() FROM alert_rounds"))
            held_locks_sql = "SELECT count() FROM alert_locks FINAL WHERE NOT released"
            wait_until(lambda: produce_events() or (count_sent() >= 4 and not db.query_value(held_locks_sql)))
        assert db.query_value("SELECT count() FROM active_alerts") == 1
        with run_worker("second"):
            wait_until(lambda: count_sent() >= 8)

    assert [request.parse_json()["type"] for request in receiver.get_requests("hook")] == [
        "alert.firing",
        "alert.resolved",
    ]
    assert [request.parse_json()["text"].split(":")[0] for request in receiver.get_requests("chat")] == [
        f"[{status}] spend (tenant=runaway)" for status in ("WARNING", "RESOLVED")
    ]
    assert [request.parse_json()["event_action"] for request in receiver.get_requests("pager")] == [
        "trigger",
        "resolve",
    ]
    # Both states are resent to Alertmanager every minute, with the same labels and start time.
    *earlier, resolved = (alert for request in receiver.get_requests("manager") for alert in request.parse_json())
    firing = [alert for alert in earlier if alert != resolved]
    assert firing
    assert all((alert["startsAt"], alert["labels"]) == (resolved["startsAt"], resolved["labels"]) for alert in firing)
    assert all(alert["endsAt"] > datetime.now(UTC).isoformat() > resolved["endsAt"] for alert in firing)
    logs = (tmp_path / "first.log").read_text() + (tmp_path / "second.log").read_text()
    assert "[RESOLVED]" in logs
    assert CHANNEL_PATHS["chat"] not in logs


def test_clickhouse_outage_is_reported_without_clickhouse(db, tmp_path, receiver, monkeypatch):
    (tmp_path / "r.toml").write_text(build_rule_toml() + receiver.build_channels_toml("hook"))
    service = AlertService(db, RulesFile(tmp_path / "r.toml"))
    service.evaluate_alerts()

    def raise_unavailable():
        raise DATABASE_ERRORS[0]("unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(builtin, "OUTAGE_THRESHOLD_SECONDS", 0)
        patch.setattr(db, "acquire_client", raise_unavailable)
        with pytest.raises(DATABASE_ERRORS):
            service.evaluate_alerts()
        wait_until(lambda: service.deliver_alerts() or receiver.received)
    service.evaluate_alerts()
    wait_until(lambda: service.deliver_alerts() or (len(receiver.received) > 1 and not service.dispatcher.is_busy))
    changes = [request.parse_json()["data"] for request in receiver.received]
    assert [(change["rule"], change["state"]) for change in changes] == [
        ("tokenbook-clickhouse-away", state) for state in ("firing", "resolved")
    ]


def test_failing_background_rounds_are_reported_although_urgent_rounds_succeed(db, tmp_path, receiver, monkeypatch):
    (tmp_path / "r.toml").write_text(build_rule_toml() + receiver.build_channels_toml("hook"))
    service = AlertService(db, RulesFile(tmp_path / "r.toml"))
    monkeypatch.setattr(builtin, "OUTAGE_THRESHOLD_SECONDS", 0)
    monkeypatch.setattr(BudgetEvaluator, "compute_changes", Mock(side_effect=KeyError))
    service.evaluate_alerts()
    with pytest.raises(KeyError):
        service.evaluate_in_background()
    service.evaluate_alerts()
    wait_until(lambda: service.deliver_alerts() or (receiver.received and not service.dispatcher.is_busy))
    assert [request.parse_json()["data"]["rule"] for request in receiver.received] == ["tokenbook-clickhouse-away"]
