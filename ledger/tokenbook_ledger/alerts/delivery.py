"""Sends the alert changes of one channel, with retries."""

import logging
import os
import random
import time
import urllib.request
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from http.client import HTTPException
from math import ceil, inf
from typing import NamedTuple

from tokenbook_ledger.alerts import repeats
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.channels import build_requests, resolve_target
from tokenbook_ledger.alerts.results import DeliveryStatus
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.retry_after import parse_retry_after
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.locks import try_acquire_lock
from tokenbook_schemas.rules import Channel

log = logging.getLogger("tokenbook.alerts")

INITIAL_BACKOFF_SECONDS = 5
MAX_BACKOFF_SECONDS = 300
POLL_INTERVAL_SECONDS = 300  # a fallback: `request_delivery` is called for each new change
RESEND_INTERVAL_SECONDS = 60  # Alertmanager loses its active alerts when it restarts
_MAX_RETRY_AFTER_SECONDS = 3600
_REQUEST_TIMEOUT_SECONDS = 15
_MAX_BATCH_SIZE = 200
_BATCH_TIMEOUT_SECONDS = 5
_LOCK_TTL_SECONDS = _BATCH_TIMEOUT_SECONDS + _REQUEST_TIMEOUT_SECONDS + 10
_SLACK_MIN_INTERVAL_SECONDS = 1.0
_NON_RETRYABLE_STATUSES = frozendict(webhook=(410,), slack=(400, 403, 404, 410), pagerduty=(400,), alertmanager=(400,))
# Selects only the oldest pending change of each alert, so that its changes are delivered in order.
_PENDING_DELIVERIES_SQL = """
SELECT id, attempts, dateDiff('millisecond', now64(3), next_attempt_at) / 1000 AS due_in_seconds
FROM alert_deliveries WHERE channel = {channel:String} AND status = 'pending' ORDER BY revision, id LIMIT 1 BY alert_id
"""
_ALERT_BODIES_SQL = "SELECT id, body FROM alert_history WHERE id IN {ids:Array(String)}"


class _PendingDelivery(NamedTuple):
    id: str
    attempts: int
    due_in_seconds: float


class _Attempt(NamedTuple):
    outcome: DeliveryStatus
    detail: str  # never a transport error's message or a response body, because either may contain a secret
    retry_after_seconds: int = 0


class ChannelSender:
    def __init__(self, db: Database, channel: Channel) -> None:
        self.channel = channel
        self.unstored_changes: deque[Alert] = deque()  # of the outage alert, which is sent without ClickHouse
        self._db = db
        self._next_poll_at = self._cooldown_until = 0.0
        self._next_resend_at = time.monotonic() + RESEND_INTERVAL_SECONDS
        self._unstored_repeat: tuple[Alert, float] | None = None  # the last one sent, and when its repeats end

    def request_delivery(self) -> None:
        self._next_poll_at = 0.0

    @property
    def is_stored_due(self) -> bool:
        return time.monotonic() >= max(self._next_poll_at, self._cooldown_until)

    @property
    def is_unstored_due(self) -> bool:
        return bool(self.unstored_changes) and time.monotonic() >= self._cooldown_until

    def deliver_unstored(self) -> None:
        if self._post_alerts([self.unstored_changes[0]]).outcome != "pending":
            change = self.unstored_changes.popleft()
            repeat_seconds = repeats.RESOLVE_REPEAT_SECONDS if change.state == "resolved" else inf
            self._unstored_repeat = (change, time.monotonic() + repeat_seconds)
            self.request_delivery()

    def deliver_stored(self) -> None:
        """Send batches of pending changes while any is due, for about `_BATCH_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + _BATCH_TIMEOUT_SECONDS
        while self.is_stored_due and time.monotonic() < deadline:
            self._deliver_batch()

    def _deliver_batch(self) -> None:
        """Send one batch of pending changes, and schedule the next poll."""
        self._next_poll_at = time.monotonic() + POLL_INTERVAL_SECONDS
        try:
            delay_seconds = self._deliver_pending()
        except DATABASE_ERRORS as error:
            log.warning("Deliveries to %s are delayed by a ClickHouse error: %s", self.channel.name, error)
            delay_seconds = INITIAL_BACKOFF_SECONDS
        self._next_poll_at = min(self._next_poll_at, time.monotonic() + delay_seconds)

    def _deliver_pending(self) -> float:
        """Return the seconds until the next delivery is due."""
        pending = self._load_pending_deliveries()
        delay_seconds = min((delivery.due_in_seconds for delivery in pending), default=inf)
        if not pending and self._load_repeats():
            delay_seconds = self._next_resend_at - time.monotonic()
        if delay_seconds > 0:
            return delay_seconds
        with try_acquire_lock(self._db, f"channel {self.channel.name}", _LOCK_TTL_SECONDS) as is_acquired:
            if not is_acquired:
                return random.uniform(0.5, 2)
            # Another worker may have delivered before the lock was acquired, so the state is read again.
            if pending := self._load_pending_deliveries():
                self._send_batch([delivery for delivery in pending if delivery.due_in_seconds <= 0][:_MAX_BATCH_SIZE])
                return 0
            if time.monotonic() >= self._next_resend_at and (alerts := self._load_repeats()):
                self._next_resend_at = time.monotonic() + RESEND_INTERVAL_SECONDS
                self._post_alerts(alerts)
            return max(self._next_resend_at - time.monotonic(), 0)

    def _load_pending_deliveries(self) -> list[_PendingDelivery]:
        rows = self._db.query_rows(_PENDING_DELIVERIES_SQL, {"channel": self.channel.name})
        return [_PendingDelivery(**row) for row in rows]

    def _load_repeats(self) -> list[Alert]:
        if self.channel.kind != "alertmanager":
            return []
        alerts = repeats.load_repeats(self._db, self.channel.name)
        if self._unstored_repeat and not self.unstored_changes and time.monotonic() < self._unstored_repeat[1]:
            alerts.append(self._unstored_repeat[0])
        return alerts

    def _send_batch(self, deliveries: Sequence[_PendingDelivery]) -> None:
        deadline = time.monotonic() + _BATCH_TIMEOUT_SECONDS
        rows = self._db.query_rows(_ALERT_BODIES_SQL, {"ids": [delivery.id for delivery in deliveries]})
        bodies = {row["id"]: row["body"] for row in rows}
        for delivery in deliveries:
            if max(time.monotonic(), self._cooldown_until) >= deadline:
                return
            time.sleep(max(self._cooldown_until - time.monotonic(), 0))
            attempt = self._post_alerts([Alert.model_validate_json(bodies[delivery.id])])
            backoff_seconds = min(INITIAL_BACKOFF_SECONDS << min(delivery.attempts, 10), MAX_BACKOFF_SECONDS)
            wait_seconds = max(backoff_seconds, attempt.retry_after_seconds)
            row = {"id": delivery.id, "channel": self.channel.name, "outcome": attempt.outcome}
            self._db.insert_rows("alert_attempts", [row | {"detail": attempt.detail, "wait_s": wait_seconds}])

    def _post_alerts(self, alerts: Sequence[Alert]) -> _Attempt:
        attempt = _send_alerts(self.channel, alerts)
        cooldown_seconds = _SLACK_MIN_INTERVAL_SECONDS if self.channel.kind == "slack" else 0
        if attempt.outcome == "pending":
            cooldown_seconds = max(INITIAL_BACKOFF_SECONDS, attempt.retry_after_seconds)
            log.warning("A delivery to %s failed (%s) and will be retried.", self.channel.name, attempt.detail)
        elif attempt.outcome == "failed":
            log.error("A delivery to %s failed permanently (%s).", self.channel.name, attempt.detail)
        self._cooldown_until = time.monotonic() + cooldown_seconds
        return attempt


def _send_alerts(channel: Channel, alerts: Sequence[Alert]) -> _Attempt:
    """A retry sends every request again. A permanent failure of one request does not skip the others."""
    try:
        requests = build_requests(resolve_target(channel, os.environ), alerts, datetime.now(UTC))
    except UserError as error:
        return _Attempt("pending", str(error))
    attempts = []
    for request in requests:
        attempts.append(attempt := _send_request(channel, request))
        if attempt.outcome == "pending":
            return attempt
    return max(attempts, key=lambda attempt: attempt.outcome == "failed")


def _send_request(channel: Channel, request: urllib.request.Request) -> _Attempt:
    """Use `urllib`, which logs no URL, without a redirect handler."""
    opener = urllib.request.OpenerDirector()
    if request.type == "https":
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    try:
        with opener.open(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
            status, retry_after = response.status, response.headers.get("Retry-After", "")
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", None)
        return _Attempt("pending", type(cause if isinstance(cause, Exception) else error).__name__)
    if status // 100 == 2:
        return _Attempt("sent", f"HTTP {status}")
    outcome: DeliveryStatus = "failed" if status in _NON_RETRYABLE_STATUSES[channel.kind] else "pending"
    return _Attempt(outcome, f"HTTP {status}", ceil(parse_retry_after(retry_after, _MAX_RETRY_AFTER_SECONDS) or 0))
