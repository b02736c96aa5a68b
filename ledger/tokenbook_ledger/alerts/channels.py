"""Selects the channels of a change, and builds the HTTP request for each kind of channel. No I/O."""

import base64
import html
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import Request

from standardwebhooks import Webhook

from tokenbook_ledger.alerts import messages
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.errors import UserError
from tokenbook_schemas.rules import SEVERITIES, Channel, validate_http_url

PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"
_ALERTMANAGER_PATH = "/api/v2/alerts"
# Alertmanager resolves an alert at its `endsAt` unless it is resent. A worker outage must not resolve alerts that way.
_ALERTMANAGER_TTL = timedelta(days=3)
_MAX_SLACK_CHARS = 3900
_MAX_PAGERDUTY_SUMMARY_CHARS = 1024
_MIN_SIGNING_KEY_BYTES = 24


@dataclass(frozen=True)
class ChannelTarget:
    channel: Channel
    url: str = field(repr=False)
    secret: str = field(repr=False)


def resolve_target(channel: Channel, environ: Mapping[str, str]) -> ChannelTarget:
    """Raise `UserError` for a missing or invalid variable. The message has its name, never its value."""
    values = {}
    for key in ("url_env", "secret_env"):
        if name := getattr(channel, key):
            value = values[key] = environ.get(name, "").strip()
            try:
                if not value:
                    raise ValueError("is not set")
                if key == "url_env":
                    validate_http_url(value)
                elif channel.kind == "webhook":
                    _parse_signing_keys(value)
                elif not (value.isascii() and value.isprintable()):
                    raise ValueError("may contain only printable ASCII characters")
            except ValueError as error:
                raise UserError(f"channel {channel.name!r}, {key}: the variable {name} {error}.") from None
    return ChannelTarget(channel, values.get("url_env") or channel.url or PAGERDUTY_URL, values.get("secret_env", ""))


def assign_channels(change: Alert, channels: Sequence[Channel], requested_names: Sequence[str] | None = None) -> Alert:
    """Set `change.channels`. A resolve goes to every notified channel, but not to Slack if nothing has recovered.

    An acknowledgement goes to every notified channel except Alertmanager, which has no such state.
    """
    if change.state in ("resolved", "acknowledged"):
        excluded_kind = "slack" if change.kind == "budget" or change.late else None
        excluded_kind = "alertmanager" if change.state == "acknowledged" else excluded_kind
        names = [channel.name for channel in channels if channel.kind != excluded_kind]
        change.channels = tuple(name for name in names if name in change.notified_channels)
        return change
    change.channels = tuple(
        channel.name
        for channel in channels
        if (requested_names is None or channel.name in requested_names)
        and (change.kind == "test" or SEVERITIES.index(change.severity) >= SEVERITIES.index(channel.min_severity))
    )
    change.notified_channels = tuple(dict.fromkeys(change.notified_channels + change.channels))
    return change


def build_requests(target: ChannelTarget, alerts: Sequence[Alert], now: datetime) -> list[Request]:
    """`alerts` may have more than one item only for Alertmanager. Only PagerDuty may need several requests."""
    alert, url = alerts[0], urlsplit(target.url)
    headers = {"Content-Type": "application/json", "User-Agent": "tokenbook"}
    if url.username is not None:
        credentials = unquote(f"{url.username}:{url.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        url = url._replace(netloc=url.netloc.rpartition("@")[2])
    match target.channel.kind:
        case "webhook":
            data = _build_alert_payload(alert)
            bodies = [_encode_json({"type": f"alert.{alert.state}", "timestamp": data["at"], "data": data})]
            headers |= _build_signature_headers(alert.id, now, bodies[0], target.secret)
        case "slack":
            bodies = [_encode_json(_build_slack_payload(alert))]
        case "pagerduty":
            bodies = [_encode_json({"routing_key": target.secret} | event) for event in _build_pagerduty_events(alert)]
        case "alertmanager":
            bodies = [_encode_json([entry for change in alerts for entry in _build_alertmanager_payload(change, now)])]
            url = url._replace(path=url.path.rstrip("/").removesuffix(_ALERTMANAGER_PATH) + _ALERTMANAGER_PATH)
            headers |= {"Authorization": f"Bearer {target.secret}"} if target.secret else {}
    return [Request(url.geturl(), body, headers) for body in bodies]


def _encode_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def _build_alert_payload(alert: Alert) -> dict[str, Any]:
    return alert.to_result().model_dump(mode="json") | {"text": messages.format_text(alert)}


def _parse_signing_keys(secrets: str) -> list[bytes]:
    """`secrets` is space-separated during rotation. `Webhook` would accept short keys and invalid base64."""
    try:
        encoded_keys = [secret.removeprefix("whsec_") for secret in secrets.split()]
        keys = [base64.b64decode(key + "=" * (-len(key) % 4), validate=True) for key in encoded_keys]
    except ValueError:
        keys = [b""]
    if any(len(key) < _MIN_SIGNING_KEY_BYTES for key in keys):
        example = "`openssl rand -base64 32`"
        raise ValueError(f"must be whsec_ and {_MIN_SIGNING_KEY_BYTES} or more bytes in base64, as from {example}")
    return keys


def _build_signature_headers(message_id: str, now: datetime, body: bytes, secrets: str) -> dict[str, str]:
    signature = " ".join(Webhook(key).sign(message_id, now, body) for key in _parse_signing_keys(secrets))
    return {"webhook-id": message_id, "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}


def _build_slack_payload(alert: Alert) -> dict[str, object]:
    text = html.escape(messages.format_text(alert), quote=False)[:_MAX_SLACK_CHARS]
    return {"text": text, "mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False}


def _build_pagerduty_events(alert: Alert) -> list[dict[str, object]]:
    """A trigger under an open `dedup_key` only adds a log entry, so each level opens an incident of its own."""
    keys = alert.get_incident_keys()
    if action := {"resolved": "resolve", "acknowledged": "acknowledge"}.get(alert.state):
        return [{"event_action": action, "dedup_key": key} for key in reversed(keys)]
    payload = {
        "summary": alert.summary[:_MAX_PAGERDUTY_SUMMARY_CHARS],
        "source": "tokenbook",
        "severity": alert.severity,
        "timestamp": alert.at.isoformat(),
        "custom_details": _build_alert_payload(alert),
    }
    return [{"event_action": "trigger", "dedup_key": keys[-1], "payload": payload}]


def _build_alertmanager_payload(alert: Alert, now: datetime) -> list[dict[str, object]]:
    """Labels identify an Alertmanager alert and include `severity`, so an escalation ends one and starts another."""
    labels = {re.sub(r"\W", "_", name, flags=re.ASCII): value for name, value in alert.labels.items() if value}
    labels |= {"alertname": alert.rule, "source": "tokenbook", "alert_id": alert.alert_id}
    labels |= {"late": "true"} if alert.late else {}
    annotations = {"summary": alert.summary, "description": "\n".join(messages.format_details(alert))}
    annotations |= alert.model_dump(mode="json", include={"value", "threshold", "window"}, exclude_none=True)
    end_by_severity = {alert.previous_severity: alert.at} if alert.previous_severity else {}
    end_by_severity[alert.severity] = alert.at if alert.state == "resolved" else now + _ALERTMANAGER_TTL
    return [
        {"labels": labels | {"severity": severity}, "annotations": annotations}
        | {"startsAt": alert.started_at.isoformat(), "endsAt": end.isoformat()}
        for severity, end in end_by_severity.items()
    ]
