"""Propagates a `Refused` through an SDK to the caller unchanged.

Anthropic's, Groq's and older OpenAI clients treat any `Exception` from the HTTP client as a connection error, and
retry. Below their `request` method, a refusal is therefore wrapped in a `BaseException`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType, ModuleType
from typing import Any
lazy from inspect import iscoroutinefunction, unwrap

from tokenbook.refusal import Refused
lazy from tokenbook.budgets import BudgetPending
lazy from tokenbook.tap import framework_refusals


class _RefusalWrapper(BaseException):
    pass


def wrap_refusal(refusal: Refused) -> BaseException:
    """Return the exception to raise for `refusal`, and prepare the imported frameworks to propagate it."""
    framework_refusals.PATCHES.patch_imported_modules()
    return _RefusalWrapper(refusal) if can_unwrap_refusal() else refusal


def wrap_pending(pending: BudgetPending) -> BaseException:
    """Like `wrap_refusal`. Call only below a `send` method of `websocket_refusals`, which waits and sends again."""
    return _RefusalWrapper(pending)


def unwrap_error(error: BaseException) -> BaseException:
    """Return the exception that the caller will get for `error`."""
    return error.args[0] if isinstance(error, _RefusalWrapper) else error


def can_unwrap_refusal() -> bool:
    """Whether a function that `unwrap_refusals` returned is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals is globals() and frame.f_code is not wrap_refusal.__code__:
            return True
        frame = frame.f_back
    return False


def unwrap_refusals(send: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `send`, sync or async, so that a refusal bypasses the `except Exception` clauses below it."""

    def send_and_unwrap_refusal(*args: Any, **options: Any) -> Any:
        try:
            return send(*args, **options)
        except _RefusalWrapper as wrapper:
            (refusal,) = wrapper.args
        raise refusal

    async def send_and_unwrap_refusal_async(*args: Any, **options: Any) -> Any:
        try:
            return await send(*args, **options)
        except _RefusalWrapper as wrapper:
            (refusal,) = wrapper.args
        raise refusal

    return wraps(send)(send_and_unwrap_refusal_async if iscoroutinefunction(unwrap(send)) else send_and_unwrap_refusal)


def patch_module(module: ModuleType) -> None:
    for client_class in (module.SyncAPIClient, module.AsyncAPIClient):
        client_class.request = unwrap_refusals(client_class.request)
