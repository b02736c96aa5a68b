"""Lets the `send` method of a WebSocket client raise a `Refused`, or wait for a budget.

It is patched only in a process that uses a limit or enforces budgets.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import FrameType
from typing import Any
lazy from inspect import iscoroutinefunction, unwrap

from tokenbook.tap.budget_waits import call_with_waits, call_with_waits_async
from tokenbook.tap.late_patches import LatePatches
from tokenbook.tap.refusals import unwrap_refusals

_SEND_METHODS = (
    *(f"websockets.{runtime}.connection:Connection.send" for runtime in ("asyncio", "sync", "trio")),
    *(f"aiohttp.client_ws:ClientWebSocketResponse.{name}" for name in ("send_str", "send_bytes", "send_frame")),
    *(
        f"{module}:{session}.send"
        for module in ("httpx2.websockets._api", "httpx_ws._api")
        for session in ("WebSocketSession", "AsyncWebSocketSession")
    ),
    "websocket._core:WebSocket.send_frame",
)


def _wrap_send(send: Callable[..., Any]) -> Callable[..., Any]:
    send_and_unwrap = unwrap_refusals(send)

    def send_with_waits(*args: Any, **options: Any) -> Any:
        return call_with_waits(partial(send_and_unwrap, *args, **options))

    async def send_with_waits_async(*args: Any, **options: Any) -> Any:
        return await call_with_waits_async(partial(send_and_unwrap, *args, **options))

    return wraps(send)(send_with_waits_async if iscoroutinefunction(unwrap(send)) else send_with_waits)


def can_wait_in_send() -> bool:
    """Whether a patched `send` method is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals is not globals():
        frame = frame.f_back
    return frame is not None


PATCHES = LatePatches(dict.fromkeys(_SEND_METHODS, _wrap_send))
