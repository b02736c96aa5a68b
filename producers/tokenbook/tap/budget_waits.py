"""Reserves and settles a call's budget, and repeats its start for as long as the budget asks it to wait."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

from tokenbook import faults
from tokenbook.dialects.values import EventFields
from tokenbook.refusal import Refused
lazy from tokenbook import budgets
lazy from tokenbook.budgets import BudgetPending, Reservation

_previous_wait: ContextVar[BudgetPending | None] = ContextVar("tokenbook_budget_wait", default=None)
"""Set while a start is repeated. It holds the call's deadline."""


def reserve_budget(event: EventFields) -> Reservation | None:
    """Raise `BudgetExceeded` or `BudgetPending` unless the call may start. After a fault, the call is still metered."""
    try:
        return budgets.admit_call(event, _previous_wait.get())
    except Refused, BudgetPending:
        raise
    except Exception:
        faults.report_exception("budgets")
        return None


def count_against_budgets(reservation: Reservation | None, records: list[EventFields]) -> None:
    """Count the emitted `records` against their budgets. Never raises, and is safe in a finalizer."""
    try:
        events = [record for record in records if "tokenbook_notice" not in record]
        if reservation:
            reservation.record_events(events)
        elif events:
            budgets.add_usage(events)
    except Exception:
        faults.report_exception("budgets")


def wait_and_retry[Result](pending: BudgetPending, start: Callable[[], Result]) -> Result:
    """Block this thread, then call `start` again, until it no longer raises `BudgetPending`.

    Call it outside the `except` block, so that `pending` does not become the context of the caller's exception.
    """
    while True:
        pending.wait()
        try:
            with _previous_wait.set(pending):
                return start()
        except BudgetPending as error:
            pending = error


async def wait_and_retry_async[Result](pending: BudgetPending, start: Callable[[], Awaitable[Result]]) -> Result:
    """Like `wait_and_retry`, without blocking the event loop. A cancelled wait leaves no event and no reservation."""
    while True:
        await pending.wait_async()
        try:
            with _previous_wait.set(pending):
                return await start()
        except BudgetPending as error:
            pending = error


def call_with_waits[Result](start: Callable[[], Result]) -> Result:
    try:
        return start()
    except BudgetPending as error:
        pending = error
    return wait_and_retry(pending, start)


async def call_with_waits_async[Result](start: Callable[[], Awaitable[Result]]) -> Result:
    try:
        return await start()
    except BudgetPending as error:
        pending = error
    return await wait_and_retry_async(pending, start)
