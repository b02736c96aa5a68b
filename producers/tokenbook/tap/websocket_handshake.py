"""Observes the methods with which a library opens a WebSocket connection."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any

from tokenbook.tap.budget_waits import call_with_waits, call_with_waits_async
from tokenbook.tap.guard import start_without_wait
from tokenbook.tap.outcome import Outcome
from tokenbook.tap.websocket_connection import MeteredConnection


def wrap_method(owner: type, name: str, observe: Callable[..., Iterator[None]]) -> None:
    """Run the method `name`, sync or async, inside the generator `observe`, which takes the method's arguments.

    If `observe` raises `BudgetPending` before it yields, it is called again after a wait.
    """
    method, observe_call = getattr(owner, name), contextmanager(observe)

    def call_sync(*args: Any, **options: Any) -> Any:
        with enter_after_wait(partial(observe_call, *args, **options)):
            return method(*args, **options)

    async def call_async(*args: Any, **options: Any) -> Any:
        with await enter_after_wait_async(partial(observe_call, *args, **options)):
            return await method(*args, **options)

    setattr(owner, name, wraps(method)(call_async if iscoroutinefunction(method) else call_sync))


def enter_after_wait(create_context: Callable[[], AbstractContextManager[object]]) -> ExitStack:
    """Enter a new context until it no longer raises `BudgetPending`. Leaving the result leaves that context."""
    stack = ExitStack()
    call_with_waits(lambda: stack.enter_context(create_context()))
    return stack


async def enter_after_wait_async(create_context: Callable[[], AbstractContextManager[object]]) -> ExitStack:
    stack = ExitStack()

    async def enter_context() -> None:
        stack.enter_context(create_context())

    await call_with_waits_async(enter_context)
    return stack


def observe_outcome(connection: MeteredConnection | None) -> Iterator[None]:
    """Yield during the handshake. A refusal or `BudgetPending` is raised before the request is sent."""
    if connection is None:
        yield
        return
    start_without_wait(connection.admit_connection)
    try:
        yield
    except BaseException as error:
        http_status = getattr(getattr(error, "response", error), "status_code", None)
        connection.on_handshake_error(Outcome.from_exception(error), http_status)
        raise
