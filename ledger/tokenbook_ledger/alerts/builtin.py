"""The alerts that no rules file defines: the default rules, the test alert, and the alerts on evaluation itself."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from math import inf
from typing import Literal
from uuid import uuid4

from tokenbook_ledger.alerts import messages, store
from tokenbook_ledger.alerts.alert import Alert, compute_alert_id
from tokenbook_ledger.alerts.channels import assign_channels
from tokenbook_ledger.alerts.results import AlertChange, AlertSelection, LateBreach
from tokenbook_ledger.alerts.transitions import resolve_alert
from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.errors import NotFound, Unavailable, UserError
from tokenbook_ledger.health.evidence import STALLED_AFTER
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.errors import get_permanent_cause
from tokenbook_schemas.durations import format_duration
from tokenbook_schemas.hints import format_choices_hint
from tokenbook_schemas.rules import Channel, Rule, RuleSet, Severity

OUTAGE_THRESHOLD_SECONDS = 60
MISSED_WINDOWS_NAME = "tokenbook-missed-windows"
OLD_EVENTS_NAME = "tokenbook-old-events"
_LEADERSHIP_TIMEOUT_SECONDS = 20  # a longer gap between polls means that another worker was the leader, not an outage
_OUTAGE_RULE_NAME = "tokenbook-clickhouse-away"
_MAX_COMMIT_ATTEMPTS = 20
_PIPELINE_STALLED_RULE = Rule.model_validate(
    {"name": "tokenbook-pipeline-stalled", "measure": "pipeline_lag_seconds", "hold": "15s"}
    | {"above": {"critical": STALLED_AFTER.seconds}}
    | {"description": "Events are not reaching the ledger, so spend alerts can be late and will not resolve."}
)
_OFFSET_GAP_RULE = Rule.model_validate(
    {"name": "tokenbook-offset-gap", "measure": "offset_gaps", "above": {"critical": 0}, "window": "1d"}
    | {"description": "Kafka deleted records before a worker read them. `tokenbook doctor` gives counts and times."}
)


def add_builtin_rules(rules: RuleSet) -> list[Rule]:
    """Add each built-in rule whose measure `rules` lacks. If `rules` is empty, add only the offset gap rule.

    A file may have only channels, for the alerts of stored budgets.
    """
    measures = {rule.measure for rule in rules.rule}
    is_empty = not (rules.rule or rules.budget or rules.channel)
    builtin_rules = [_OFFSET_GAP_RULE] if is_empty else [_PIPELINE_STALLED_RULE, _OFFSET_GAP_RULE]
    return [*rules.rule, *(rule for rule in builtin_rules if rule.measure not in measures)]


def enqueue_test_alert(db: Database, rules: RuleSet, channel_name: str | None, actor: str) -> AlertChange:
    """Store an alert for one channel or all. The worker delivers it, because only the worker has the secrets."""
    names = tuple(channel.name for channel in rules.channel)
    if not names:
        raise UserError("The running rules define no [[channel]].")
    if channel_name is not None and channel_name not in names:
        raise NotFound(f"No running channel is named {channel_name!r}. {format_choices_hint(channel_name, names)}")
    text = f"a test alert requested by {actor}. No action is needed"
    alert = _build_alert(uuid4().hex, "test", "tokenbook-test", "info", text)
    assign_channels(alert, rules.channel, [channel_name] if channel_name else None)
    for _ in range(_MAX_COMMIT_ATTEMPTS):
        if store.commit_changes(db, [alert], store.load_revision(db)):
            return alert.to_result()
        time.sleep(random.uniform(0.05, 0.3))
    raise Unavailable("A worker is writing alerts. Try again in a few seconds.")


def build_unevaluated_alert(ledger_id: str, name: str, late: LateBreach, max_age: timedelta, now: datetime) -> Alert:
    """Return the alert `MISSED_WINDOWS_NAME` or `OLD_EVENTS_NAME`, for the window of `late`."""
    start, end = late.window_start, late.window_end + timedelta(seconds=1)
    period = f"from {messages.format_time(start)} to {messages.format_time(end)}"
    subject = "the windows" if name == MISSED_WINDOWS_NAME else "newly stored events"
    text = f"{subject} {period} were not evaluated, because they are more than {format_duration(max_age)} old"
    alert_id = compute_alert_id(ledger_id, name, now.isoformat(), {})
    alert = _build_alert(alert_id, "rule", name, "warning" if name == MISSED_WINDOWS_NAME else "info", text)
    alert.late, alert.started_at, alert.at = late, now, now
    alert.selection = AlertSelection(start=start, end=end)
    arguments = f"--from {start:%Y-%m-%dT%H:%M:%S}Z --to {end:%Y-%m-%dT%H:%M:%S}Z"
    alert.description = f"To see what would have fired, run `tokenbook alerts backtest {arguments}`."
    return alert


class OutageMonitor:
    """Fires if a kind of round has no success in `OUTAGE_THRESHOLD_SECONDS`. Its alert is not stored in ClickHouse."""

    def __init__(self) -> None:
        self._pending_since: dict[str, float] = {}
        """For each kind of round, the start of the first attempt after its last success."""
        self._permanent_causes: dict[str, str | None] = {}
        self._last_poll_at = time.monotonic()
        self._active_alert: Alert | None = None

    @contextmanager
    def track_evaluation(self, round_kind: str) -> Iterator[None]:
        self._pending_since.setdefault(round_kind, time.monotonic())
        try:
            yield
        except BaseException as error:
            self._permanent_causes[round_kind] = get_permanent_cause(error)
            raise
        self._pending_since.pop(round_kind, None)
        self._permanent_causes.pop(round_kind, None)

    def poll_change(self, ledger_id: str, channels: Sequence[Channel]) -> Alert | None:
        """Return the change to send, if an outage began or ended. Call it from a thread that no evaluation blocks."""
        if time.monotonic() - self._last_poll_at > _LEADERSHIP_TIMEOUT_SECONDS:
            self._pending_since.clear()
        self._last_poll_at = time.monotonic()
        pending_since, now = min(self._pending_since.copy().values(), default=inf), datetime.now(UTC)
        is_unavailable = time.monotonic() - pending_since > OUTAGE_THRESHOLD_SECONDS
        if is_unavailable and not self._active_alert:
            change = self._active_alert = self._build_outage_alert(ledger_id)
        elif self._active_alert and not is_unavailable:
            change, self._active_alert = resolve_alert(self._active_alert, now, "ClickHouse is available again"), None
        else:
            return None
        change.id = f"msg_{compute_digest(change.alert_id, change.at.isoformat())}"
        return assign_channels(change, channels)

    def _build_outage_alert(self, ledger_id: str) -> Alert:
        cause = next(filter(None, self._permanent_causes.copy().values()), None)
        problem = f"alert evaluation has failed with {cause}" if cause else "ClickHouse has not responded to the worker"
        text = f"{problem} for {OUTAGE_THRESHOLD_SECONDS} seconds"
        alert_id = compute_alert_id(ledger_id, _OUTAGE_RULE_NAME, "", {})
        alert = _build_alert(alert_id, "rule", _OUTAGE_RULE_NAME, "critical", text)
        alert.description = "Some or all rules and budgets are not being evaluated. The worker's log has the cause."
        return alert


def _build_alert(alert_id: str, kind: Literal["rule", "test"], rule: str, severity: Severity, text: str) -> Alert:
    now = datetime.now(UTC)
    return Alert(
        alert_id=alert_id,
        state="firing",
        kind=kind,
        rule=rule,
        severity=severity,
        summary=f"{rule}: {text}",
        started_at=now,
        at=now,
        incident_keys=(alert_id,),
    )
