"""What silences and acknowledgements do to notifications. Each round runs in a new evaluator, as after a restart."""

import json
from datetime import timedelta
from uuid import uuid4

import pytest

from tests.ledger.alerts.harness import CatchUpHarness, EvaluatorHarness, build_rule_toml, make_cost_event
from tests.ledger.corrections.helpers import find_tables_containing, run_erasure
from tests.support.ledger import DEFAULT_TIMESTAMP, store_usage_events
from tests.support.pagerduty import FakePagerDuty
from tokenbook_ledger.alerts import repeats, silence_store, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.channels import ChannelTarget, build_requests
from tokenbook_ledger.alerts.messages import format_text
from tokenbook_ledger.alerts.results import Silence
from tokenbook_ledger.alerts.silence_changes import compute_silence_change, suppress_change
from tokenbook_ledger.alerts.silence_requests import parse_labels, parse_silence_duration
from tokenbook_ledger.alerts.silence_tracker import SilenceTracker
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.rules import Channel

RULE = build_rule_toml(
    window="1h", extra_toml='group_by = "tenant"\nabove = { warning = 10, critical = 50 }\nresolve_after = "0s"'
)
CHANNELS_TOML = """
[[channel]]
name = "pager"
kind = "pagerduty"
secret_env = "ROUTING_KEY"
[[channel]]
name = "manager"
kind = "alertmanager"
url = "http://127.0.0.1:9"
"""
PAGER = Channel(name="pager", kind="pagerduty", secret_env="ROUTING_KEY")
MANAGER = Channel(name="manager", kind="alertmanager", url="http://127.0.0.1:9")
BOTH = ("pager", "manager")


@pytest.fixture(autouse=True)
def _set_routing_key(monkeypatch):
    monkeypatch.setenv("ROUTING_KEY", "dummy-routing-key")


def make_silence(now=DEFAULT_TIMESTAMP, seconds=60, alert=None, **fields):
    """With `alert`, return its acknowledgement."""
    subject = {"kind": "silence", "rule": "spend", "labels": {}, "level_key": ""}
    if alert:
        subject |= {"kind": "acknowledgement", "labels": alert.labels, "level_key": alert.compute_level_key()}
    audit = {"at": now, "expires_at": now + timedelta(seconds=seconds), "actor": "ana", "reason": "Load test"}
    return Silence(id=uuid4().hex, **subject | audit | fields)


def make_alert(**fields):
    times = {"started_at": DEFAULT_TIMESTAMP, "at": DEFAULT_TIMESTAMP}
    defaults = {"alert_id": "a", "state": "firing", "kind": "rule", "rule": "spend", "severity": "warning"}
    return Alert(**defaults | times | {"summary": "spend", "labels": {"tenant": "acme"}} | fields)


def run_restarted(harness, seconds=1):
    harness.evaluator = harness.create_evaluator()
    return sorted(harness.run_step(seconds), key=lambda change: list(change.labels.values()))


def summarize_recipients(changes):
    return [(change.labels["tenant"], change.state, change.channels) for change in changes]


def build_bodies(channel, changes):
    target = ChannelTarget(channel, "http://127.0.0.1:9", "dummy")
    sent = [change for change in changes if channel.name in change.channels]
    return [json.loads(request.data) for change in sent for request in build_requests(target, [change], change.at)]


def list_open_severities(changes):
    """Return the label sets that Alertmanager has after `changes`, by tenant and severity."""
    latest = {}
    for entry in (entry for body in build_bodies(MANAGER, changes) for entry in body):
        latest[entry["labels"]["tenant"], entry["labels"]["severity"]] = entry["endsAt"]
    return {key for key, end in latest.items() if end > changes[-1].at.isoformat()}


def test_a_silence_suppresses_alerts_until_it_expires_but_not_the_resolve_of_a_paged_one(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, RULE + CHANNELS_TOML)
    harness.store_cost_event(11, tenant="paged")
    history = run_restarted(harness)
    silence_store.append_record(db, "create", make_silence(harness.now, seconds=4000))
    events = [make_cost_event(60, harness.now, tenant=tenant) for tenant in ("paged", "brief")]
    store_usage_events(db, [*events, make_cost_event(11, harness.now + timedelta(seconds=1000), tenant="lasting")])

    history += (suppressed := run_restarted(harness))
    assert summarize_recipients(suppressed) == [("brief", "firing", ()), ("paged", "escalated", ())]
    assert [(alert.labels, alert.severity) for alert in repeats.load_repeats(db, "manager")] == [
        ({"tenant": "paged"}, "warning")
    ]
    history += (changes := run_restarted(harness, 3700))
    expected = [("brief", "resolved", ()), ("lasting", "firing", ()), ("paged", "resolved", BOTH)]
    assert summarize_recipients(changes) == expected
    history += (released := run_restarted(harness, 400))
    assert summarize_recipients(released) == [("lasting", "firing", BOTH)]
    assert "Its silence has ended, and it is still firing." in format_text(released[0])

    pagerduty = FakePagerDuty(build_bodies(PAGER, history))
    assert (pagerduty.notifications, len(pagerduty.open_incidents)) == (["low", "low"], 1)
    assert list_open_severities(history) == {("lasting", "warning")}
    assert len(store.load_rule_states(db, harness.now)["spend"].firing_times) == 1


def test_an_acknowledged_alert_is_sent_again_when_it_expires_and_when_it_escalates(db, tmp_path):
    harness = EvaluatorHarness(db, tmp_path, RULE + CHANNELS_TOML)
    harness.store_cost_event(11, tenant="acme")
    history = harness.run_step()
    silence_store.append_record(db, "create", make_silence(harness.now, alert=history[0]))
    history += harness.run_step() + run_restarted(harness, 60)
    silence_store.append_record(db, "create", make_silence(harness.now, alert=history[0]))
    history += harness.run_step()
    harness.store_cost_event(50, tenant="acme")
    history += harness.run_step() + harness.run_step(3700)

    assert [(change.state, change.channels) for change in history] == [
        *[("firing", BOTH), ("acknowledged", ("pager",))] * 2,
        ("escalated", BOTH),
        ("resolved", BOTH),
    ]
    assert format_text(history[1]).startswith("[ACKNOWLEDGED] spend (tenant=acme)")
    assert build_bodies(PAGER, history[1:2])[0]["event_action"] == "acknowledge"
    pagerduty = FakePagerDuty(build_bodies(PAGER, history))
    assert (pagerduty.notifications, pagerduty.open_incidents) == (["low", "low", "high"], {})
    assert list_open_severities(history) == set()


def test_rounds_without_a_change_run_no_query_for_silences(db, monkeypatch):
    SilenceTracker(None).store_due_changes(5, 0, (), DEFAULT_TIMESTAMP)
    silence_store.append_record(db, "create", make_silence())
    tracker = SilenceTracker(db)
    tracker.store_due_changes(0, 1, (), DEFAULT_TIMESTAMP)
    queries = []
    monkeypatch.setattr(db, "query_rows", lambda sql, *_: queries.append(sql) or [])
    tracker.store_due_changes(0, 1, (), DEFAULT_TIMESTAMP + timedelta(seconds=59))
    assert queries == []
    tracker.store_due_changes(0, 1, (), DEFAULT_TIMESTAMP + timedelta(seconds=60))
    assert len(queries) == 2


@pytest.mark.parametrize(
    ("silence_fields", "alert_fields", "is_match"),
    [
        ({}, {}, True),
        ({"rule": "", "labels": {"tenant": "acme"}}, {"rule": "other"}, True),
        ({"labels": {"tenant": "acme", "feature": "chat"}}, {}, False),
        ({"labels": {"tenant": "Acme"}}, {}, False),
        ({"labels": {"tenant": "acme"}}, {"labels": {}, "more_groups": 3}, False),
        ({}, {"rule": "other"}, False),
        ({}, {"kind": "test"}, False),
        ({"kind": "acknowledgement"}, {}, False),
    ],
)
def test_silence_matching(silence_fields, alert_fields, is_match):
    assert bool(silence_store.find_silence([make_silence(**silence_fields)], make_alert(**alert_fields))) == is_match


def test_a_release_waits_for_every_silence_and_survives_a_renamed_channel():
    alert, later = make_alert(channels=("old-name",)), DEFAULT_TIMESTAMP + timedelta(hours=1)
    suppress_change(alert, make_silence(), None)
    assert compute_silence_change(alert, [make_silence()], [PAGER], later) is None
    assert compute_silence_change(alert, [], [PAGER], later).channels == ("pager",)


def test_a_suppressed_escalation_is_released_as_an_escalation_of_the_notified_severity():
    previous = make_alert(notified_channels=BOTH)
    change = make_alert(state="escalated", severity="critical", previous_severity="warning", channels=BOTH)
    suppress_change(change, make_silence(), previous)
    released = compute_silence_change(change, [], [PAGER, MANAGER], DEFAULT_TIMESTAMP)
    assert (released.state, released.previous_severity, released.channels) == ("escalated", "warning", BOTH)


def test_an_acknowledgement_does_not_cover_the_next_firing():
    acknowledgement = make_silence(alert=make_alert())
    refired = make_alert(started_at=DEFAULT_TIMESTAMP + timedelta(seconds=5))
    assert silence_store.find_acknowledgement([acknowledgement], make_alert()) == acknowledgement
    assert silence_store.find_acknowledgement([acknowledgement], refired) is None


def test_invalid_labels_and_durations_are_rejected():
    assert parse_labels(["tenant = a=b", "feature="]) == {"tenant": "a=b", "feature": ""}
    for pairs, message in [(["acme"], "NAME=VALUE"), (["tenant=a", "tenant=b"], "two values")]:
        with pytest.raises(UserError, match=message):
            parse_labels(pairs)
    for text, message in [("32d", "at most 31d"), ("4", "not a duration"), ("0s", "not a duration")]:
        with pytest.raises(UserError, match=message):
            parse_silence_duration(text)


@pytest.mark.slow
def test_a_late_alert_is_suppressed_and_released(db, tmp_path):
    harness = CatchUpHarness(
        db, tmp_path, build_rule_toml(extra_toml='group_by = "tenant"\nabove = 10') + CHANNELS_TOML
    )
    silence_store.append_record(db, "create", make_silence(harness.now, seconds=2000))
    store_usage_events(db, [make_cost_event(11, harness.now + timedelta(minutes=2), tenant="acme")])
    (late,) = harness.run_pass(1800)
    assert (late.channels, late.selection.start, late.selection.end) == (
        (),
        late.late.window_start,
        late.late.window_end,
    )
    assert summarize_recipients(harness.run_step(300)) == [("acme", "firing", BOTH)]


@pytest.mark.slow
def test_an_erasure_ends_and_redacts_silences_and_redacts_the_filters_of_alerts(db, tmp_path):
    user = {"tenant": "acme", "user_id": "user-42"}
    per_user = build_rule_toml(extra_toml='group_by = ["tenant", "user_id"]\nabove = 1')
    others = build_rule_toml("others", extra_toml='where.tenant = "acme"\nunless.user_id = "user-42"\nabove = 1')
    harness = EvaluatorHarness(db, tmp_path, per_user + others)
    harness.store_cost_event(2, **user)
    harness.store_cost_event(2, tenant="acme", user_id="user-7")
    harness.run_step()
    harness.path.write_text(per_user)
    run_restarted(harness)
    for labels in (user, user | {"tenant": "globex", "user_id": "user-7"}):
        silence = make_silence(seconds=10**9, labels=labels, reason=f"Asked by {labels['user_id']}")
        silence_store.append_record(db, "create", silence)

    run_erasure(db, **user)

    assert [silence.labels["user_id"] for silence in silence_store.load_unexpired(db, harness.now)] == ["user-7"]
    assert [(record.actor, record.reason) for record in silence_store.list_records(db, 1)] == [
        ("erasure", "The user was erased")
    ]
    changes = run_restarted(harness)
    assert "spend (tenant=acme, user_id=erased): the user was erased" in [change.summary for change in changes]
    assert find_tables_containing(db, "user-42") == set()
