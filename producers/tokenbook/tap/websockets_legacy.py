"""Meters the deprecated client of `websockets`, which does not use the sans-IO protocol object."""

from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from tokenbook.tap.guard import call_safely
from tokenbook.tap.websocket_connection import MeteredConnection
from tokenbook.tap.websocket_frames import FrameObserver
from tokenbook.tap.websocket_handshake import observe_outcome, wrap_method
from tokenbook.tap.websockets_transport import record_connect_error, start_uri_connection

_has_started_handshake: ContextVar[bool] = ContextVar("tokenbook_websocket_handshake")


def patch_module(module: ModuleType) -> None:
    wrap_method(module.WebSocketClientProtocol, "handshake", _observe_handshake)
    wrap_method(module.Connect, "__await_impl__", _observe_connect)


def _observe_connect(connector: Any) -> Iterator[None]:
    """This method opens the socket and then runs the handshake, which records its own errors."""
    _has_started_handshake.set(False)
    try:
        yield
    except BaseException:
        if not _has_started_handshake.get(True):
            call_safely(record_connect_error, connector._wsuri)
        raise


def _observe_handshake(websocket: Any, wsuri: Any, *_: Any, **__: Any) -> Iterator[None]:
    _has_started_handshake.set(True)
    connection = call_safely(start_uri_connection, wsuri)
    yield from observe_outcome(connection)
    if connection:
        call_safely(_instrument_websocket, websocket, connection)


def _instrument_websocket(websocket: Any, connection: MeteredConnection) -> None:
    connection.on_open()
    observer = FrameObserver(connection)
    write_frame, read_frame = websocket.write_frame_sync, websocket.read_frame

    def write_and_observe(fin: bool, opcode: int, data: bytes) -> None:
        write_frame(fin, opcode, data)
        observer.sent.add_frame(fin, opcode, data)

    async def read_and_observe(max_size: int | None) -> Any:
        frame = await read_frame(max_size)
        observer.received.add_frame(frame.fin, frame.opcode, frame.data)
        return frame

    def close_connection(_: object) -> None:
        connection.on_close(int(websocket.close_rcvd.code) if websocket.close_rcvd_then_sent else None)

    websocket.write_frame_sync, websocket.read_frame = write_and_observe, read_and_observe
    websocket.transfer_data_task.add_done_callback(close_connection)  # the task reads on after the socket is closed
