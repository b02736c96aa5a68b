import logging
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from standardwebhooks import Webhook

from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml
from tests.support.alert_receiver import CHANNEL_PATHS, SECRETS
from tests.support.pagerduty import FakePagerDuty
from tests.support.prerequisites import require_programs
from tests.support.processes import wait_until
from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.ports import find_free_port
from tokenbook_ledger.alerts import delivery, repeats
from tokenbook_stream.tasks.alert_dispatcher import AlertDispatcher

TENANT_SPEND_RULE = build_rule_toml(
    window="20s", extra_toml='group_by = "tenant"\nabove = { warning = 10, critical = 50 }\nresolve_after = "0s"'
)


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(delivery, "INITIAL_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(delivery, "_SLACK_MIN_INTERVAL_SECONDS", 0)


def fire_alert(db, tmp_path, channels_toml, tenant="acme", now=None):
    now = (now or datetime.now(UTC)).replace(microsecond=0)
    harness = EvaluatorHarness(db, tmp_path, TENANT_SPEND_RULE + channels_toml, now)
    harness.store_cost_event(11, tenant=tenant)
    assert harness.run_step()
    return harness


def create_dispatchers(harness, count=1):
    dispatchers = [AlertDispatcher(harness.db) for _ in range(count)]
    for dispatcher in dispatchers:
        dispatcher.set_channels(harness.evaluator.rules.channel)
    return dispatchers


def dispatch_until(dispatchers, predicate):
    wait_until(lambda: any(dispatcher.dispatch_alerts() for dispatcher in dispatchers) or predicate())


def deliver_pending(harness, dispatcher_count=1):
    dispatchers = create_dispatchers(harness, dispatcher_count)
    pending_count_sql = "SELECT countIf(status = 'pending') FROM alert_deliveries"
    dispatch_until(dispatchers, lambda: not harness.db.query_value(pending_count_sql))
    wait_until(lambda: not any(dispatcher.is_busy for dispatcher in dispatchers))


def test_each_channel_receives_its_payload_once_from_two_workers(db, tmp_path, receiver):
    harness = fire_alert(db, tmp_path, receiver.build_channels_toml(), tenant="<!channel> & co\nforged")
    harness.run_step(25)
    deliver_pending(harness, dispatcher_count=2)

    hooks = [
        Webhook(SECRETS["HOOK_SECRET"]).verify(request.body, request.headers)
        for request in receiver.get_requests("hook")
    ]
    assert [hook["type"] for hook in hooks] == ["alert.firing", "alert.resolved"]
    assert [hooks[0]["data"][key] for key in ("value", "threshold", "window")] == ["11", "10", "20s"]

    firing, resolved = (request.parse_json()["text"] for request in receiver.get_requests("chat"))
    assert firing.startswith("[WARNING] spend (tenant=&lt;!channel&gt; &amp; co forged): billed_cost_usd is $11.00")
    assert "<" not in firing + resolved

    trigger, resolve = (request.parse_json() for request in receiver.get_requests("pager"))
    assert (trigger["event_action"], trigger["payload"]["severity"]) == ("trigger", "warning")
    assert resolve == {
        "routing_key": SECRETS["ROUTING_KEY"],
        "event_action": "resolve",
        "dedup_key": trigger["dedup_key"],
    }

    (opened,), (closed,), *_ = (request.parse_json() for request in receiver.get_requests("manager"))
    assert opened["labels"] == closed["labels"]


def test_retry_keeps_the_message_id_and_precedes_the_resolve(db, tmp_path, receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.responses["/hook"] = [(500, {}), (307, {"Location": f"{receiver.url}/elsewhere"})]
    receiver.responses[CHANNEL_PATHS["chat"]] = [(404, {})]
    harness = fire_alert(db, tmp_path, receiver.build_channels_toml("hook", "chat"))
    harness.run_step(25)
    deliver_pending(harness)
    ids = [request.headers["webhook-id"] for request in receiver.get_requests("hook")]
    assert ids == [ids[0]] * 3 + [ids[3]] != [ids[0]] * 4
    assert {request.path for request in receiver.received} == {"/hook", CHANNEL_PATHS["chat"]}
    rows = db.query_rows("SELECT channel, status, attempts FROM alert_deliveries ORDER BY channel, revision")
    assert [tuple(row.values()) for row in rows] == [
        ("chat", "failed", 1),
        ("chat", "sent", 1),
        ("hook", "sent", 3),
        ("hook", "sent", 1),
    ]
    tables = ("alert_attempts", "alert_changes", "alert_rule_sets")
    recorded_text = caplog.text + str([db.query_rows(f"SELECT * FROM {table}") for table in tables])
    assert "HTTP 404" in caplog.text
    assert not any(secret in recorded_text for secret in (*SECRETS.values(), CHANNEL_PATHS["chat"]))


def test_retry_after_persists_across_a_restart(db, tmp_path, receiver):
    receiver.responses["/hook"] = [(429, {"Retry-After": "600"})]
    harness = fire_alert(db, tmp_path, receiver.build_channels_toml("hook"))
    for _ in range(2):
        delivery.ChannelSender(db, harness.evaluator.rules.channel[0]).deliver_stored()
    assert len(receiver.received) == 1
    assert db.query_value("SELECT next_attempt_at > now() + 300 AND status = 'pending' FROM alert_deliveries")


def test_unresponsive_channel_does_not_delay_other_channels(db, tmp_path, receiver):
    receiver.blocked_paths.add("/hook")
    harness = fire_alert(db, tmp_path, receiver.build_channels_toml("hook", "pager"))
    harness.run_step(25)
    dispatchers = create_dispatchers(harness)
    dispatch_until(dispatchers, lambda: receiver.get_requests("hook") and len(receiver.get_requests("pager")) == 2)
    assert db.query_value("SELECT count() FROM alert_attempts WHERE channel = 'hook'") == 0
    receiver.shutdown_event.set()
    wait_until(lambda: not dispatchers[0].is_busy)


@pytest.mark.parametrize(("min_severity", "expected"), [("info", ["low", "high"]), ("critical", ["high"])])
@pytest.mark.slow
def test_pagerduty_notifies_from_min_severity_and_closes_all_despite_retries(
    db, tmp_path, receiver, min_severity, expected
):
    harness = fire_alert(db, tmp_path, receiver.build_channels_toml("pager") + f'min_severity = "{min_severity}"')
    harness.store_cost_event(50, tenant="acme")
    assert len(harness.run_step() + harness.run_step(25)) == 2
    statuses = [*[202] * (len(expected) - 1), 500, 202, 202, 429]  # the escalation and the last resolve fail once
    receiver.responses[CHANNEL_PATHS["pager"]] = [(status, {}) for status in statuses]
    deliver_pending(harness)
    events = [request.parse_json() for request in receiver.received]
    service = FakePagerDuty(event for index, event in enumerate(events) if statuses[index : index + 1] != [429])
    assert (service.notifications, service.open_incidents) == (expected, {})


@pytest.mark.slow
def test_real_alertmanager_gets_lost_firing_alerts_and_lost_resolves_again(db, tmp_path, receiver, monkeypatch):
    require_programs("prometheus-alertmanager")
    address = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "am.yml").write_text(
        "route: {receiver: r, group_wait: 0s, group_interval: 200ms}\n"
        f"receivers: [{{name: r, webhook_configs: [{{url: '{receiver.url}/hook', send_resolved: true}}]}}]\n"
    )
    command = ["prometheus-alertmanager", f"--config.file={tmp_path}/am.yml", f"--storage.path={tmp_path}/am"]
    command += [f"--web.listen-address={address}", "--cluster.listen-address="]

    def get_active_alerts():
        try:
            alerts = httpx2.get(f"http://{address}/api/v2/alerts", trust_env=False).json()
        except httpx2.TransportError:
            return None
        return [tuple(alert["labels"][name] for name in ("alertname", "tenant", "severity")) for alert in alerts]

    def start_alertmanager():
        child = ChildProcess(command, tmp_path, tmp_path / "am.log")
        wait_until(lambda: get_active_alerts() is not None)
        return child

    def has_escalation(request):
        body = request.parse_json()
        return body["commonLabels"].get("severity") == "critical" or len(body["alerts"]) > 1

    def lose_pending_changes():
        """Deliver them to another server, like an instance that restarts before it has notified."""
        channel = harness.evaluator.rules.channel[0].model_copy(update={"url": receiver.url})
        delivery.ChannelSender(db, channel).deliver_stored()

    def send_repeats():
        """A new sender has no memory, as after a worker's restart."""
        with monkeypatch.context() as patch:
            patch.setattr(delivery, "RESEND_INTERVAL_SECONDS", 0)
            sender = delivery.ChannelSender(db, harness.evaluator.rules.channel[0])
        sender.deliver_stored()

    def get_notifications():
        return receiver.get_requests("hook")

    manager = start_alertmanager()
    try:
        channel = f'[[channel]]\nname = "am"\nkind = "alertmanager"\nurl = "http://{address}"'
        harness = fire_alert(db, tmp_path, channel, now=datetime.now(UTC) - timedelta(minutes=1))
        deliver_pending(harness)
        assert get_active_alerts() == [("spend", "acme", "warning")]
        manager.stop(20)
        manager = start_alertmanager()
        assert get_active_alerts() == []
        send_repeats()
        assert get_active_alerts() == [("spend", "acme", "warning")]
        harness.store_cost_event(50, tenant="acme")
        harness.run_step()
        lose_pending_changes()
        send_repeats()
        assert get_active_alerts() == [("spend", "acme", "critical")]
        wait_until(lambda: any(map(has_escalation, get_notifications())))
        harness.run_step(25)
        lose_pending_changes()
        assert get_active_alerts() == [("spend", "acme", "critical")]
        send_repeats()
        assert get_active_alerts() == []
        wait_until(lambda: get_notifications()[-1].parse_json()["status"] == "resolved")
        harness.store_cost_event(11, tenant="acme")
        harness.run_step()
        deliver_pending(harness)
        send_repeats()
        assert get_active_alerts() == [("spend", "acme", "warning")]
        expected = [("warning", "firing"), ("critical", "resolved")]
        assert [(alert.severity, alert.state) for alert in repeats.load_repeats(db, "am")] == expected
        monkeypatch.setattr(repeats, "RESOLVE_REPEAT_SECONDS", 0)
        assert [(alert.severity, alert.state) for alert in repeats.load_repeats(db, "am")] == expected[:1]
    finally:
        manager.stop(20)
