"""Decides on each call, and builds and applies the exchanges with the console. It does no I/O."""

import time
from _thread import RLock
from collections import deque
from collections.abc import Callable
from datetime import datetime
from heapq import nsmallest
from math import inf
from typing import Any, NamedTuple

from tokenbook import faults
from tokenbook.budgets import unchecked_calls
from tokenbook.budgets.admission import BudgetPending, Events, Reservation
from tokenbook.budgets.lease import STATUS_INTERVAL_SECONDS, Lease
from tokenbook.budgets.leases import LeaseTable
from tokenbook.budgets.rates import Event, RateKey, format_rate_key
from tokenbook.budgets.state import UNKNOWN_STATUS, BudgetExceeded, BudgetStatus, parse_status, select_tightest_status
from tokenbook_schemas.budget_protocol import MAX_SCOPES_PER_REQUEST, SCOPE_FIELDS, ScopeFilter

MAX_WAIT_SECONDS = 10.0
IDLE_INTERVAL_SECONDS = 30.0
MIN_INTERVAL_SECONDS = 0.25
"""Between two requests, unless a call has just begun to wait, or the rates of a finished call are missing."""
_RATES_INTERVAL_SECONDS = 0.05
RETRY_SECONDS = 2.0
FILTER_TTL_SECONDS = 90.0


class Clock(NamedTuple):
    monotonic: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time


SYSTEM_CLOCK = Clock()


class Exchange(NamedTuple):
    body: dict[str, Any]
    leases: list[Lease]
    rate_keys: list[RateKey]
    sent_at: float


class Enforcer:
    """Belongs to one process. Thread-safe, but only one exchange may be in progress at a time."""

    def __init__(
        self, request_poll: Callable[[], None], clock: Clock = SYSTEM_CLOCK, parent: Enforcer | None = None
    ) -> None:
        """`request_poll` must take no lock. It is called when `get_next_exchange_time` may have become earlier."""
        self.table: LeaseTable = LeaseTable(parent.table.cached) if parent else LeaseTable()
        self.is_unreachable = False
        self._request_poll = request_poll
        self._now, self._get_wall_time = clock
        self._lock = RLock()
        self._settlements: deque[tuple[list[Lease] | None, Events, float]] = deque()
        self._base_status: BudgetStatus = parent._base_status if parent else UNKNOWN_STATUS
        self._startup_lease = Lease((None, None, None))
        """Counts every unchecked call until the console has said which scopes a call belongs to."""
        self._filter: ScopeFilter | None = None
        self._filter_expires_at = self._sent_at = self._used_at = -inf
        self._has_admitted = self._is_urgent = self._has_failed = False
        self._sequence = self._finished_count = 0
        if parent:
            self.table.scope_masks = parent.table.scope_masks

    def admit_call(self, labels: Event, pending: BudgetPending | None = None) -> Reservation:
        """Raise `BudgetExceeded` or `BudgetPending` unless a call with `labels` may start."""
        with self._lock:
            now = self._used_at = self._now()
            if self._settlements:
                self._apply_settlements()
            leases = self.table.activate_leases(labels)
            has_grants = self.table.scope_masks is not None
            for lease in leases:
                lease.admitted_at = now
                has_grants = has_grants and lease.used < lease.ceiling and now < lease.expires_at
            if not has_grants:
                self._admit_without_grant(leases, now, pending.deadline if pending else now + MAX_WAIT_SECONDS)
            for lease in leases:
                lease.in_flight_count += 1
            self._has_admitted = True
        return Reservation(self.submit_events, leases)

    def submit_events(self, leases: list[Lease] | None, events: Events) -> None:
        """Queue finished `events`. `leases` are those of their reservation, if any. Takes no lock."""
        self._settlements.append((leases, events, self._now()))
        self._request_poll()

    def get_status(self, labels: Event) -> BudgetStatus:
        with self._lock:
            now = self._used_at = self._now()
            leases = self.table.activate_leases(labels)
            is_known = self._base_status.known
            for lease in leases:
                lease.checked_at = now
                if now >= lease.status_expires_at:
                    self._request_poll()
                is_known &= lease.status.known and (now < lease.status_expires_at or self.is_unreachable)
            wall_time = self._get_wall_time()
            status = select_tightest_status(lease.status for lease in leases if wall_time < lease.resets_at)
            return (self._base_status if status is None else status)._replace(known=is_known)

    def get_next_exchange_time(self) -> float:
        with self._lock:
            self._apply_settlements()
            if self.is_unreachable:
                return self._sent_at + RETRY_SECONDS
            if self._is_urgent:
                return -inf
            if self.table.provisional_events:
                return self._sent_at + _RATES_INTERVAL_SECONDS
            if self._now() < (earliest_at := self._sent_at + MIN_INTERVAL_SECONDS):
                return earliest_at
            is_idle = self._used_at < self._sent_at - IDLE_INTERVAL_SECONDS
            due_at = self._sent_at + (
                IDLE_INTERVAL_SECONDS if is_idle or self.table.active else STATUS_INTERVAL_SECONDS
            )
            if self.table.rates.missing_keys:
                due_at = -inf
            return min([due_at, *(lease.due_at for lease in self.table.active)])

    def begin_exchange(self, acknowledged_before: float, *, is_final: bool = False) -> Exchange:
        """Kafka has every event that was emitted before `acknowledged_before`. `is_final` returns the grants."""
        with self._lock:
            self._apply_settlements()
            now = self._sent_at = self._now()
            self._sequence += 1
            self._is_urgent = False
            if is_final:
                due = [lease for lease in self.table.active if lease.is_open]
            else:  # leases that are nearly due share the request
                due = [lease for lease in self.table.active if lease.due_at <= now + 1]
            leases = nsmallest(MAX_SCOPES_PER_REQUEST, due, key=lambda lease: (not lease.has_waiter, lease.due_at))
            rate_keys = self.table.rates.list_requested_keys()
            body = {
                "sequence": self._sequence,
                "time": self._get_wall_time(),
                "is_final": is_final and not any(lease.provisional for lease in leases),
                "filter_salt": self._filter.salt if self._filter else None,
                "claims": [lease.build_claim(now, acknowledged_before, release=is_final) for lease in leases],
                "rate_keys": [format_rate_key(key) for key in rate_keys],
            }
            return Exchange(body, leases, rate_keys, now)

    def finish_exchange(self, exchange: Exchange, response: dict[str, Any]) -> None:
        as_of = datetime.fromisoformat(response["data_through"]) if response["data_through"] else None
        with self._lock:
            self._apply_settlements()
            table, sent_at = self.table, exchange.sent_at
            for lease, claim, grant in zip(exchange.leases, exchange.body["claims"], response["grants"], strict=True):
                if not lease.apply_grant(claim, grant, as_of, sent_at, exchange.body["time"]):
                    table.active.pop(lease, None)
            for key, rates in zip(exchange.rate_keys, response["rates"], strict=True):
                table.rates.store_rates(key, rates, sent_at)
            table.reprice_provisional_events(sent_at)
            table.scope_masks = [tuple(name in names for name in SCOPE_FIELDS) for names in response["scope_fields"]]
            if response["filter_bits"]:
                self._filter = ScopeFilter.decode(response["filter_salt"], response["filter_bits"])
            self._filter_expires_at = sent_at + FILTER_TTL_SECONDS if response["filter_salt"] else -inf
            self._base_status = parse_status(None, as_of)
            self.is_unreachable = self._has_failed = False
            self._finished_count += 1

    def has_open_claims(self) -> bool:
        with self._lock:
            self._apply_settlements()
            return any(lease.is_open for lease in self.table.active)

    def fail_exchange(self) -> None:
        """A single failure is retried at once: it may be that of a connection that a frozen process had open."""
        self.is_unreachable, self._has_failed, self._is_urgent = self._has_failed, True, True
        self._finished_count += 1

    def _apply_settlements(self) -> None:
        table = self.table
        while self._settlements:
            leases, events, settled_at = self._settlements.popleft()
            for lease in leases or ():
                lease.in_flight_count -= 1
            for event in events:
                table.charge_event(leases or table.activate_leases(event), event, settled_at)

    def _admit_without_grant(self, leases: list[Lease], now: float, deadline: float) -> None:
        wall_time = self._get_wall_time()
        current = [lease for lease in leases if now < lease.status_expires_at or self.is_unreachable]
        spent = [lease.status for lease in current if not lease.status and wall_time < lease.resets_at]
        if (status := select_tightest_status(spent)) is not None:
            if any(lease.due_at <= now for lease in leases):  # the limit may have been raised
                self._request_poll()
            raise BudgetExceeded(status)
        blocked = [lease for lease in leases if not self._can_spend(lease, now)]
        if not blocked and self.is_unreachable:
            self._count_unchecked_call(leases)
            return
        if not blocked and self.table.scope_masks is not None:
            return
        wait_until = deadline
        for lease in blocked:
            lease.has_waiter, lease.due_at = True, -inf
            if lease.blocked_since is None:
                lease.blocked_since, self._is_urgent = now, True
            wait_until = min(wait_until, lease.blocked_since + MAX_WAIT_SECONDS)
        if now < wait_until:
            self._request_poll()
            count = self._finished_count
            raise BudgetPending(deadline, lambda: self._finished_count != count or self._now() >= wait_until)
        if self._has_failed and not self.is_unreachable:  # the retry of a request that timed out is still in progress
            self.is_unreachable = True
            self._admit_without_grant(leases, now, deadline)
            return
        if (status := select_tightest_status(lease.status for lease in blocked)) is not None:
            raise BudgetExceeded(status._replace(allowed=False), "unconfirmed")
        self._count_unchecked_call(leases)
        faults.log_warning("budget wait", "a call is not checked against budgets: no answer in %g s", MAX_WAIT_SECONDS)

    def _count_unchecked_call(self, leases: list[Lease]) -> None:
        unchecked_calls.count_call([self._startup_lease] if self.table.scope_masks is None else leases)

    def _can_spend(self, lease: Lease, now: float) -> bool:
        if self.is_unreachable:
            return lease.used < lease.outage_ceiling
        if now < lease.expires_at:
            return lease.used < lease.ceiling
        lease.due_at = -inf
        self._request_poll()
        # One call for each caller may precede the grant. A process's first call may be its only one, so it never does.
        if not self._has_admitted or lease.used or now >= self._filter_expires_at:
            return False
        had_headroom = lease.status.allowed and lease.outage_ceiling > 0
        return had_headroom and self._filter is not None and lease.scope not in self._filter
