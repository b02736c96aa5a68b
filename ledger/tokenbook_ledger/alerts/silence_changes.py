"""Decides what silences and acknowledgements do to the notifications of an alert. No I/O.

The latest stored change of an alert says whether it is suppressed or acknowledged, so a restart loses no notification.
"""

from collections.abc import Sequence
from datetime import datetime

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.channels import assign_channels
from tokenbook_ledger.alerts.messages import format_time
from tokenbook_ledger.alerts.results import Silence
from tokenbook_ledger.alerts.silence_store import find_acknowledgement, find_silence
from tokenbook_ledger.digests import compute_digest
from tokenbook_schemas.rules import Channel


def suppress_change(change: Alert, silence: Silence, previous: Alert | None) -> None:
    """Remove the recipients of `change`. `previous` is the alert's latest stored change, if it is active."""
    change.silence_id, change.suppressed_channels, change.channels = silence.id, change.channels, ()
    change.notified_channels = previous.notified_channels if previous else ()


def compute_silence_change(
    alert: Alert, silences: Sequence[Silence], channels: Sequence[Channel], now: datetime
) -> Alert | None:
    """Return the change that is due for the active `alert`, given the unexpired `silences`."""
    if alert.silence_id:
        return None if find_silence(silences, alert) else _build_release(alert, channels, now)
    acknowledgement = find_acknowledgement(silences, alert)
    if acknowledgement and alert.state != "acknowledged":
        note = f"Acknowledged by {acknowledgement.actor} until {format_time(acknowledgement.expires_at)}."
        return assign_channels(_repeat_change(alert, now, note, state="acknowledged"), channels)
    if not acknowledgement and alert.state == "acknowledged":
        return _build_reminder(alert, channels, now)
    return None


def _build_release(alert: Alert, channels: Sequence[Channel], now: datetime) -> Alert:
    is_escalation = alert.notified_channels and alert.state == "escalated"
    note = "Its silence has ended, and it is still firing."
    change = _repeat_change(alert, now, note, state="escalated" if is_escalation else "firing")
    return _assign_former_channels(change, channels, alert.suppressed_channels)


def _build_reminder(alert: Alert, channels: Sequence[Channel], now: datetime) -> Alert:
    """A trigger under the key of an acknowledged PagerDuty incident notifies nobody, so the reminder has a new one."""
    note = "Its acknowledgement has ended, and it is still firing."
    change = _repeat_change(alert, now, note, state="firing", previous_severity=alert.severity)
    change.incident_keys += (compute_digest(alert.alert_id, alert.revision),)
    return _assign_former_channels(change, channels, alert.notified_channels)


def _repeat_change(alert: Alert, now: datetime, note: str, **update: object) -> Alert:
    update |= {"at": now, "note": note, "is_repeat": True, "incident_keys": alert.get_incident_keys()}
    return alert.model_copy(update=update | {"silence_id": "", "suppressed_channels": ()})


def _assign_former_channels(change: Alert, channels: Sequence[Channel], names: Sequence[str]) -> Alert:
    """Select all channels if one of `names` is no longer running, so that a renamed channel loses no alert."""
    running_names = {channel.name for channel in channels}
    return assign_channels(change, channels, names if running_names.issuperset(names) else None)
