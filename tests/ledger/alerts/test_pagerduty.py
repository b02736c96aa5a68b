import json
from datetime import timedelta

import polars as pl
import pytest

from tests.support.ledger import DEFAULT_TIMESTAMP
from tests.support.pagerduty import FakePagerDuty
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.channels import build_requests, resolve_target
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.measurement import Measurement
from tokenbook_ledger.alerts.transitions import AlertStateMachine, RuleState
from tokenbook_schemas.rules import Channel, Rule

CHANNEL = Channel(name="pager", kind="pagerduty", url="http://127.0.0.1/v2/enqueue", secret_env="KEY")
RULE = Rule(
    name="r", measure="calls", window="5m", above={"info": 1, "warning": 10, "critical": 50}, resolve_after="0s"
)


def compute_changes(values, legacy_count=0):
    """The first `legacy_count` changes are stored without `incident_keys`, as before an upgrade."""
    machine, state, changes = AlertStateMachine("ledger"), RuleState(), []
    for index, value in enumerate(values):
        now = DEFAULT_TIMESTAMP + timedelta(seconds=index)
        measurement = Measurement(
            AlertCondition.from_rule(RULE), pl.DataFrame({"value": value, "has_min_volume": True})
        )
        (change,) = machine.compute_changes(measurement, state, now, now)
        omitted_keys = {"incident_keys"} if index < legacy_count else None
        changes.append(Alert.model_validate_json(change.model_dump_json(exclude=omitted_keys)))
        state.apply_change(changes[-1])
    return changes


def build_events(*changes):
    target = resolve_target(CHANNEL, {"KEY": "dummy"})
    return [json.loads(request.data) for change in changes for request in build_requests(target, [change], change.at)]


@pytest.mark.parametrize("legacy_count", range(4))
def test_escalation_pages_once_and_the_resolve_closes_every_incident(legacy_count):
    firing, escalated, resolved = compute_changes([11, 51, 0], legacy_count)
    service = FakePagerDuty(build_events(firing, firing, escalated, escalated))
    assert service.notifications == ["low", "high"]
    service.apply_events(build_events(resolved))
    assert service.open_incidents == {}


@pytest.mark.parametrize("values", [[11, 0], [2, 11, 0], [2, 11, 51, 0]])
def test_incident_that_an_earlier_release_opened_is_closed(values):
    *triggers, resolved = compute_changes(values, legacy_count=min(len(values) - 1, 2))
    earlier_events = [event | {"dedup_key": resolved.alert_id} for event in build_events(*triggers[:2])]
    service = FakePagerDuty(earlier_events + build_events(*triggers[2:]))
    assert ("high" in service.notifications) == (51 in values)
    service.apply_events(build_events(resolved))
    assert service.open_incidents == {}


def test_delayed_resolve_does_not_close_the_incident_of_the_next_firing():
    first, resolved, second = compute_changes([51, 0, 51])
    service = FakePagerDuty(build_events(first, second, resolved))
    assert (service.notifications, list(service.open_incidents.values())) == (["high", "high"], ["high"])
