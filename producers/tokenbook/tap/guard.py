"""Keeps the tap's exceptions from the host application. Transports make every call into the tap through here."""

from collections.abc import Callable
from functools import partial

from tokenbook import faults
from tokenbook.refusal import Refused
from tokenbook.tap import budget_waits, refusals
lazy from tokenbook.budgets import BudgetPending
lazy from tokenbook.tap.attempt import Attempt


def call_safely[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result | None:
    try:
        return function(*arguments)
    except Exception:
        faults.report_exception("the tap")
        return None


def start_safely[*Arguments, Result](start: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result | None:
    """Like `call_safely`, for the start of a call. A `Refused` propagates to the caller, and a budget may block it."""
    try:
        return start_without_wait(start, *arguments)
    except BudgetPending as error:
        pending = error
    return budget_waits.wait_and_retry(pending, partial(start_without_wait, start, *arguments))


def start_without_wait[*Arguments, Result](
    start: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | None:
    """Like `start_safely`, for an event loop. Raises `BudgetPending`, which the caller passes to `resume_start`."""
    try:
        return start(*arguments)
    except Exception as error:
        if (stop := _classify_start_error(error)) is None:
            return None
    raise stop


async def resume_start[*Arguments, Result](
    pending: BudgetPending, start: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | None:
    async def start_again() -> Result | None:
        return start_without_wait(start, *arguments)

    return await budget_waits.wait_and_retry_async(pending, start_again)


async def start_safely_async[*Arguments, Result](
    start: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | None:
    """Like `start_safely`, without blocking the event loop. It suspends only if a budget makes the call wait."""
    try:
        return start_without_wait(start, *arguments)
    except BudgetPending as error:
        pending = error
    return await resume_start(pending, start, *arguments)


def _classify_start_error(error: Exception) -> BaseException | None:
    """Return the exception that stops the call, or log a fault and return None."""
    if isinstance(error, BudgetPending):
        return error
    if isinstance(error, Refused):
        return refusals.wrap_refusal(error)
    faults.report_exception("the tap")
    return None


def observe_safely[*Arguments](
    observe: Callable[[Attempt, *Arguments], None], attempt: Attempt, *arguments: *Arguments
) -> None:
    """Like `call_safely`, for a transport's response handling, but `attempt` emits its event after an exception."""
    try:
        observe(attempt, *arguments)
    except Exception:
        faults.report_exception("a transport")
        call_safely(attempt.finish_unreadable)
