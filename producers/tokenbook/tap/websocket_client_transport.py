"""Meters the `websocket-client` package. It reads a frame only when the caller receives, or closes the connection."""

from collections.abc import Iterator
from functools import wraps
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tokenbook.tap.clients import find_calling_owners
from tokenbook.tap.coverage import OWNERS_ATTRIBUTE
from tokenbook.tap.guard import call_safely
from tokenbook.tap.websocket_connection import MeteredConnection, start_connection
from tokenbook.tap.websocket_frames import CLOSE_OPCODE, FrameObserver
from tokenbook.tap.websocket_handshake import observe_outcome, wrap_method


def patch_module(module: ModuleType) -> None:
    websocket_type = module.WebSocket
    send_frame, recv_frame = websocket_type.send_frame, websocket_type.recv_frame

    @wraps(send_frame)
    def observe_and_send(websocket: Any, frame: Any) -> Any:
        if observer := websocket._tokenbook_observer:  # before the write, since another thread may read the reply
            call_safely(observer.sent.add_frame, frame.fin, frame.opcode, frame.data)
        return send_frame(websocket, frame)

    @wraps(recv_frame)
    def receive_and_observe(websocket: Any) -> Any:
        if not (observer := websocket._tokenbook_observer):
            return recv_frame(websocket)
        try:
            frame = recv_frame(websocket)
        except module.WebSocketConnectionClosedException, ConnectionError:
            observer.connection.on_close()
            raise
        if frame.opcode == CLOSE_OPCODE:
            observer.connection.on_close((int.from_bytes(frame.data[:2]) or None) if websocket.connected else None)
        else:
            observer.received.add_frame(frame.fin, frame.opcode, frame.data)
        return frame

    websocket_type._tokenbook_observer = None
    websocket_type.send_frame, websocket_type.recv_frame = observe_and_send, receive_and_observe
    wrap_method(websocket_type, "connect", _observe_connect)
    wrap_method(websocket_type, "shutdown", _observe_shutdown)


def _observe_connect(websocket: Any, url: str, **_: Any) -> Iterator[None]:
    websocket._tokenbook_observer = None  # an instance can connect again
    connection = call_safely(_start_connection, websocket, url)
    yield from observe_outcome(connection)
    if connection:
        connection.on_open()
        websocket._tokenbook_observer = FrameObserver(connection)


def _observe_shutdown(websocket: Any) -> Iterator[None]:
    if observer := websocket._tokenbook_observer:
        observer.connection.on_close()
    yield


def _start_connection(websocket: Any, url: str) -> MeteredConnection | None:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:  # an invalid URL, for which the library raises its own error
        return None
    owners = getattr(websocket, OWNERS_ATTRIBUTE, None) or find_calling_owners(host)
    return start_connection(host, port, f"{parts.path or '/'}?{parts.query}", owners)
