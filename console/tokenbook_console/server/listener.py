"""Serves the API on an already bound socket, so that a port conflict is reported before other services start."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import override

import anyio.to_thread
import uvicorn
from fastapi import FastAPI

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.query_slots import MAX_WAITING_QUERIES

_SHUTDOWN_TIMEOUT_SECONDS = 5


class _Server(uvicorn.Server):
    """Wakes once a second to update the `Date` header. uvicorn's own loop polls for a shutdown ten times as often."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.exit_request = Future[None]()
        self.ready = threading.Event()

    @override
    async def main_loop(self) -> None:
        self.ready.set()
        # A route holds a thread while its query waits for a slot. The other threads serve ingestion and health checks.
        anyio.to_thread.current_default_thread_limiter().total_tokens += MAX_WAITING_QUERIES
        exit_request = asyncio.wrap_future(self.exit_request)
        while not exit_request.done():
            await self.on_tick(0)
            await asyncio.wait([exit_request], timeout=1)
        asyncio.get_running_loop().call_later(_SHUTDOWN_TIMEOUT_SECONDS, self._abort_connections)

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn sleeps for 0.1 s, even if it has nothing to wait for."""
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
        for listener in (*self.servers, *(sockets or ())):
            listener.close()

    def _abort_connections(self) -> None:
        """A disconnect cancels a request's queries. Cancelling its task would wait for them instead."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def create_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error.strerror}. Pass another --port.") from error


@contextmanager
def serve_in_background(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=2 * _SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = _Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="tokenbook-api", daemon=True)
    thread.start()
    while thread.is_alive() and not server.ready.wait(0.1):
        pass
    try:
        yield
    finally:
        server.exit_request.set_result(None)
        thread.join()
