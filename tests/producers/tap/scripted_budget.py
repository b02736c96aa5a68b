"""Replaces the budget's decisions, to test what the transports do with each of them."""

import asyncio
import threading
from datetime import UTC, datetime
from decimal import Decimal

from tokenbook import budgets

SPENT_TENANT = "acme"
SPENT_STATUS = budgets.BudgetStatus(
    allowed=False,
    known=True,
    budget="each",
    period="month",
    limit_usd=Decimal(10),
    spent_usd=Decimal("10.5"),
    resets_at=datetime(2099, 1, 1, tzinfo=UTC),
)
TIMEOUT_SECONDS = 60


class ScriptedPending(budgets.BudgetPending):
    def __init__(self, budget, wait_count):
        self._budget, self.wait_count = budget, wait_count

    def wait(self):
        self._budget.waits.append("sync")
        self._budget.on_wait()

    async def wait_async(self):
        """Ends only if another task on the same loop runs."""
        self._budget.waits.append("async")
        await asyncio.create_task(asyncio.sleep(0))
        self._budget.on_wait()
        if self._budget.blocks_waits:
            try:
                await asyncio.sleep(TIMEOUT_SECONDS)
            except asyncio.CancelledError:
                self._budget.is_wait_cancelled.set()
                raise


class ScriptedReservation:
    def __init__(self):
        self.settlements = []

    def record_events(self, events):
        self.settlements.append([event["status"] for event in events])


class ScriptedBudget:
    """Each call waits `waits_per_call` times. Then it is refused if its tenant is in `spent_tenants`."""

    def __init__(self):
        self.spent_tenants, self.waits_per_call, self.blocks_waits = {SPENT_TENANT}, 0, False
        self.checks, self.waits, self.reservations, self.unreserved_events = [], [], [], []
        self.is_wait_cancelled = threading.Event()

    def on_wait(self):
        """A test may replace this callback."""

    def admit_call(self, event_fields, pending=None):
        self.checks.append(event_fields)
        if (wait_count := pending.wait_count if pending else 0) < self.waits_per_call:
            raise ScriptedPending(self, wait_count + 1)
        if event_fields.get("tenant") in self.spent_tenants:
            raise budgets.BudgetExceeded(SPENT_STATUS)
        self.reservations.append(ScriptedReservation())
        return self.reservations[-1]

    def list_settlements(self):
        """Return the statuses of each reservation's events. Each must have been settled once."""
        assert [len(reservation.settlements) for reservation in self.reservations] == [1] * len(self.reservations)
        return [reservation.settlements[0] for reservation in self.reservations]


def list_refusals(events):
    """Return the cause of each event. All must be refusals."""
    assert {event.status for event in events} <= {"refused"}
    return [(event.error_type, event.tags["refused_by"]) for event in events]
