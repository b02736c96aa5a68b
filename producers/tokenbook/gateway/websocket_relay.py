"""Forwards a WebSocket connection message by message, as one metered connection of the tap."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSMsgType, hdrs, web
from multidict import CIMultiDict

from tokenbook.dialects.base import MAX_OBJECT_BYTES
from tokenbook.gateway.errors import GatewayError
from tokenbook.gateway.headers import copy_end_to_end_headers
from tokenbook.gateway.responses import UPSTREAM_ERRORS, ResponseRelay
from tokenbook.gateway.upstreams import Upstream
from tokenbook.refusal import Refused
from tokenbook.tap.guard import call_safely, start_safely_async
from tokenbook.tap.outcome import CLOSED, Outcome
from tokenbook.tap.websocket_connection import MeteredConnection, start_connection

_CLOSE_TIMEOUT_SECONDS = 2.0
_REFUSAL_REASON = b"Tokenbook gateway: a budget allows no further call."
_SOCKET_OPTIONS: frozendict[str, Any] = frozendict(
    autoclose=False, autoping=False, compress=0, decode_text=False, max_msg_size=MAX_OBJECT_BYTES
)

type _Socket = web.WebSocketResponse[Any] | aiohttp.ClientWebSocketResponse[Any]


class _HandshakeRejected(Exception):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response


class WebSocketRelay:
    """One connection. `target` is its path and query at the upstream, and `headers` are the ones to forward."""

    def __init__(self, request: web.BaseRequest, upstream: Upstream, target: str, headers: CIMultiDict[str]) -> None:
        self._request, self._upstream, self._target, self._headers = request, upstream, target, headers
        self._connection: MeteredConnection | None = None
        self._handshake: aiohttp.ClientResponse
        self._is_closed_by_client = self._is_refused = False

    async def forward_connection(self, create_session: Callable[..., aiohttp.ClientSession]) -> web.StreamResponse:
        """Raises `Refused`, `GatewayError`, or one of `UPSTREAM_ERRORS` if the upstream cannot be reached."""
        upstream = self._upstream
        if hdrs.SEC_WEBSOCKET_KEY not in self._request.headers or self._request.method != hdrs.METH_GET:
            raise GatewayError(400, f"a WebSocket handshake must be a GET request with {hdrs.SEC_WEBSOCKET_KEY}.")
        connection = call_safely(start_connection, upstream.host, upstream.port, self._target, upstream.owners)
        if connection:
            await start_safely_async(connection.admit_connection)
        self._connection = connection
        self._headers.popall(hdrs.SEC_WEBSOCKET_EXTENSIONS, None)  # metering needs uncompressed messages
        async with create_session(middlewares=[self._capture_handshake]) as session:
            try:
                url = upstream.build_url(self._target)
                server = await session.ws_connect(url, headers=self._headers, proxy=upstream.proxy, **_SOCKET_OPTIONS)
            except _HandshakeRejected as rejection:
                async with rejection.response as response:
                    self._record_rejection(CLOSED, response.status)
                    return await ResponseRelay(response).send_response(self._request)
            except (*UPSTREAM_ERRORS, asyncio.CancelledError) as error:
                self._record_rejection(Outcome.from_exception(error))
                raise
            try:
                return await self._relay_messages(server)
            finally:
                self._handshake.close()
                if connection:
                    connection.on_close()

    async def _capture_handshake(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """`ws_connect` would follow a redirect, and would discard the body of a rejection."""
        self._handshake = response = await send(request)
        if response.status != 101:
            raise _HandshakeRejected(response)
        return response

    def _record_rejection(self, outcome: Outcome, http_status: int | None = None) -> None:
        if self._connection:
            self._connection.on_handshake_error(outcome, http_status)

    async def _relay_messages(self, server: aiohttp.ClientWebSocketResponse[Any]) -> web.StreamResponse:
        connection, headers = self._connection, copy_end_to_end_headers(self._handshake.headers)
        protocols = headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ())
        client = web.WebSocketResponse(timeout=_CLOSE_TIMEOUT_SECONDS, protocols=protocols, **_SOCKET_OPTIONS)
        client.headers.extend(headers)
        if connection:
            connection.on_open()
        await client.prepare(self._request)
        close_message = None
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                sender = asyncio.create_task(self._relay_client_messages(client, server, timeout))
                try:
                    close_message = await _copy_messages(server, client, connection.on_received if connection else None)
                finally:
                    sender.cancel()
        await asyncio.wait([sender])
        if connection:
            connection.on_close(close_message.data if close_message and not self._is_closed_by_client else None)
        if self._is_refused:
            await client.close(code=aiohttp.WSCloseCode.POLICY_VIOLATION, message=_REFUSAL_REASON)
        elif close_message:
            code = close_message.data or aiohttp.WSCloseCode.OK
            if not self._is_closed_by_client:
                await server.close(code=code)
            await client.close(code=code, message=(close_message.extra or "").encode())
        elif self._request.transport:
            self._request.transport.close()  # without a close frame, like the upstream
        return client

    async def _relay_client_messages(self, client: _Socket, server: _Socket, timeout: asyncio.Timeout) -> None:
        """After the client's close frame, the upstream has until `timeout` to send its last messages."""
        try:
            observe = self._connection.on_sent if self._connection else None
            message = await _copy_messages(client, server, observe, self._connection)
        except Refused:
            self._is_refused = True
            message = aiohttp.WSMessage(WSMsgType.CLOSE, aiohttp.WSCloseCode.OK, "")
        timeout.reschedule(asyncio.get_running_loop().time() + _CLOSE_TIMEOUT_SECONDS)
        if message:
            self._is_closed_by_client = True
            payload = message.data.to_bytes(2) + (message.extra or "").encode() if message.data else b""
            with suppress(ConnectionError):
                await server.send_frame(payload, WSMsgType.CLOSE)


async def _copy_messages(
    source: _Socket,
    destination: _Socket,
    observe: Callable[[bytes], None] | None,
    budgeted_connection: MeteredConnection | None = None,
) -> aiohttp.WSMessage | None:
    """Return the close frame of `source`, or None if its connection broke. A budget may raise `Refused`."""
    while True:
        message: Any = await source.receive()
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            if budgeted_connection and budgeted_connection.needs_admission:
                await start_safely_async(budgeted_connection.admit_message)
            if observe:
                observe(bytes(message.data))
        elif message.type not in (WSMsgType.PING, WSMsgType.PONG):
            return message if message.type is WSMsgType.CLOSE else None
        with suppress(ConnectionError):  # messages that have arrived are still metered
            await destination.send_frame(message.data, message.type)
