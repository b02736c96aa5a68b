"""Listens for requests, and drains the calls in flight when it stops."""

import asyncio
import logging
import socket
from functools import partial
from typing import Any

from aiohttp import web

from tokenbook import faults
from tokenbook.gateway.dispatcher import MAX_HEADER_BYTES, READ_BUFFER_BYTES, Dispatcher
from tokenbook.gateway.responses import CLOSES_CONNECTION

_BACKLOG = 4096
_LISTENER_COUNT = 8
"""libuv accepts one connection per listener and loop iteration, which starves new clients of a busy gateway."""
_DRAIN_POLL_SECONDS = 0.01


class GatewayServer:
    def __init__(self, dispatcher: Dispatcher) -> None:
        # aiohttp logs malformed requests and unmatched WebSocket subprotocols, and both may contain a key.
        logging.getLogger("aiohttp").setLevel(logging.CRITICAL + 1)
        self._dispatcher = dispatcher
        self._requests: dict[asyncio.Task[Any], web.BaseRequest] = {}
        self._is_draining = False
        self._listeners: list[asyncio.Server] = []
        self._server = web.Server(
            self._handle_request,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            read_bufsize=READ_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    @property
    def request_count(self) -> int:
        """The number of requests in flight."""
        return len(self._requests)

    async def start(self, listening_socket: socket.socket) -> None:
        """Takes ownership of `listening_socket`."""
        create_server = partial(asyncio.get_running_loop().create_server, self._server, backlog=_BACKLOG)
        with listening_socket:
            self._listeners = [await create_server(sock=listening_socket.dup()) for _ in range(_LISTENER_COUNT)]

    async def drain_requests(self) -> None:
        """Stop listening, and wait until the requests in flight have ended and their responses are sent.

        aiohttp's own shutdown would stop reading from their connections, which stalls uploads and WebSockets.
        """
        self._stop_listening()
        while self._requests or self._has_unsent_bytes():
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        """Cancel the remaining requests, which emits their events, and close all connections."""
        self._stop_listening()
        while self._requests:  # an open connection may start another request
            for task in self._requests:
                task.cancel()
            await asyncio.wait(self._requests)
        self._server.pre_shutdown()
        await self._server.shutdown(timeout=1)
        await self._dispatcher.close()

    def _stop_listening(self) -> None:
        self._is_draining = True
        for listener in self._listeners:
            listener.close()
        for request in self._requests.values():
            request[CLOSES_CONNECTION] = True

    def _has_unsent_bytes(self) -> bool:
        """A request ends while a slow client's last bytes are still in the transport's buffer."""
        transports = (connection.transport for connection in self._server.connections)
        return any(transport and transport.get_write_buffer_size() for transport in transports)

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path == "/healthz":
            return web.Response(status=503, text="draining\n") if self._is_draining else web.Response(text="ok\n")
        task = asyncio.current_task()
        assert task
        self._requests[task] = request
        if self._is_draining:
            request[CLOSES_CONNECTION] = True
        try:
            response = await self._dispatcher.handle_request(request)
        except ConnectionError, web.HTTPException:
            raise
        except Exception:
            faults.report_exception("the gateway")
            raise
        finally:
            del self._requests[task]
        if self._is_draining:
            response.force_close()
        return response
