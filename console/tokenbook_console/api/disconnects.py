"""Notices that a client has disconnected while its route is still running. The server only reports it on `receive`."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.query_slots import QueryCancelled

log = logging.getLogger("tokenbook.console")

_WATCHER_SCOPE_KEY = "tokenbook.disconnect_watcher"


def call_on_disconnect(request: Request, callback: Callable[[], None]) -> None:
    """Call `callback` when the client disconnects, or else when the request ends."""
    request.scope[_WATCHER_SCOPE_KEY].add_callback(callback)


class DisconnectMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(_DisconnectWatcher(receive)) as watcher:
            scope[_WATCHER_SCOPE_KEY] = watcher
            try:
                await self._app(scope, watcher.receive, send)
            except* QueryCancelled:
                log.info("Cancelled the queries of %s, because its client disconnected.", scope["path"])
            except* RuntimeError as errors:
                # Starlette wraps a `UserError` from a streamed body. The server closes the incomplete response.
                if not isinstance(cause := errors.exceptions[0].__cause__, UserError):
                    raise
                log.warning("The response of %s is incomplete: %s", scope["path"], cause)


class _DisconnectWatcher:
    """Reads ahead of the app by one message, from the first `add_callback` on."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages = asyncio.Queue[Message](1)
        self._callbacks: list[Callable[[], None]] = []
        self._reader: asyncio.Task[None] | None = None

    def add_callback(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self._reader = self._reader or asyncio.create_task(self._read_messages())

    async def receive(self) -> Message:
        return await (self._messages.get() if self._reader else self._receive())

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._run_callbacks()

    async def _read_messages(self) -> None:
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._run_callbacks()
            await self._messages.put(message)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.pop()()
