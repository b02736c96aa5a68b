"""Meters aiohttp's WebSocket client. A message is observed when it arrives, whether or not the caller reads it."""

from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

from tokenbook.tap import coverage
from tokenbook.tap.encoding import encode_headers
from tokenbook.tap.guard import call_safely, start_safely_async
from tokenbook.tap.outcome import Outcome
from tokenbook.tap.websocket_connection import MeteredConnection, start_connection
from tokenbook.tap.websocket_frames import CLOSE_OPCODE

_DATA_OPCODES = (1, 2)

_opening_connection: ContextVar[MeteredConnection | None] = ContextVar("tokenbook_websocket", default=None)


def patch_module(module: ModuleType) -> None:
    connect, queue_type = module.ClientSession._ws_connect, module.client.WebSocketDataQueue

    class ObservedQueue(queue_type):  # type: ignore[misc, valid-type]
        connection: MeteredConnection

        def feed_data(self, message: Any, *args: Any) -> None:
            if message.type in _DATA_OPCODES:
                self.connection.on_received(message.data)
            elif message.type == CLOSE_OPCODE:
                self.connection.on_close(None if self.is_close_sent else message.data or None)
            super().feed_data(message, *args)

        def feed_eof(self) -> None:
            self.connection.on_close()
            super().feed_eof()

        def set_exception(self, *args: Any, **options: Any) -> None:
            self.connection.on_close()
            super().set_exception(*args, **options)

        def __del__(self) -> None:
            call_safely(lambda: self.connection.on_close())

    def create_queue(*args: Any, **options: Any) -> Any:
        """The queue must be observed from the start, because messages may arrive with the handshake's response."""
        if (connection := _opening_connection.get()) is None:
            return queue_type(*args, **options)
        queue = ObservedQueue(*args, **options)
        queue.connection, queue.is_close_sent = connection, False
        connection.on_open()
        return queue

    @wraps(connect)
    async def connect_and_observe(session: Any, url: Any, **options: Any) -> Any:
        connection = await start_safely_async(_start_connection, session, url, options)
        try:
            with _opening_connection.set(connection):
                websocket = await connect(session, url, **options)
        except BaseException as error:
            if connection:
                connection.on_handshake_error(Outcome.from_exception(error), getattr(error, "status", None))
            raise
        if connection:
            call_safely(_instrument_writer, websocket._writer, websocket._reader, connection)
        return websocket

    module.ClientSession._ws_connect, module.client.WebSocketDataQueue = connect_and_observe, create_queue


def _start_connection(session: Any, str_or_url: Any, options: dict[str, Any]) -> MeteredConnection | None:
    def get_headers() -> dict[bytes, bytes]:
        return {**encode_headers(session.headers), **encode_headers(dict(options.get("headers") or {}))}

    try:
        url = session._build_url(str_or_url).extend_query(options.get("params") or {})
    except ValueError:  # an invalid URL, for which aiohttp raises its own error
        return None
    owners = getattr(session, coverage.OWNERS_ATTRIBUTE, None)
    if connection := start_connection(url.host or "", url.port, url.raw_path_qs, owners, get_headers):
        connection.admit_connection()
    return connection


def _instrument_writer(writer: Any, queue: Any, connection: MeteredConnection) -> None:
    send_frame = writer.send_frame

    def observe_and_send(message: Any, opcode: int, *args: Any, **options: Any) -> Any:
        if opcode in _DATA_OPCODES and isinstance(message, bytes | bytearray | memoryview):
            connection.on_sent(bytes(message))
        elif opcode == CLOSE_OPCODE:
            queue.is_close_sent = True
        return send_frame(message, opcode, *args, **options)

    writer.send_frame = observe_and_send
