"""Observes the sans-IO protocol object that the clients of `websockets` share, as its outermost extension.

Only a metered connection has the extension, so other connections pay nothing for each frame. Wrappers in instance
attributes would overflow the object's inline values, which slows each of the library's own attribute accesses.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from tokenbook import attribution
from tokenbook.tap.websocket_connection import MeteredConnection
from tokenbook.tap.websocket_frames import FrameObserver
from tokenbook.tap.websocket_handshake import wrap_method

_get_scope = attribution.scope.get
_extensions: WeakKeyDictionary[Any, _ObserverExtension] = WeakKeyDictionary()


def patch_module(module: ModuleType) -> None:
    wrap_method(module.ClientProtocol, "process_response", _observe_response)
    wrap_method(module.ClientProtocol, "receive_eof", _observe_eof)


def observe_protocol(protocol: Any, connection: MeteredConnection) -> None:
    """Call before the handshake, because frames may arrive together with its response."""
    _extensions[protocol] = _ObserverExtension(connection)


def _observe_response(protocol: Any, *_: Any, **__: Any) -> Iterator[None]:
    yield
    if extension := _extensions.get(protocol):
        protocol.extensions.insert(0, extension)
        extension.connection.on_open()


def _observe_eof(protocol: Any) -> Iterator[None]:
    yield
    if extension := _extensions.get(protocol):
        extension.connection.on_close(int(protocol.close_rcvd.code) if protocol.close_rcvd_then_sent else None)


class _ObserverExtension(FrameObserver):
    """Runs for every audio frame, so it inlines `MeteredConnection`'s check for a skipped message.

    A continuation frame, which has opcode 0, is never skipped.
    """

    name = "tokenbook"

    def __init__(self, connection: MeteredConnection) -> None:
        super().__init__(connection)
        self._session = connection.session

    def encode(self, frame: Any) -> Any:
        prefix = self._session.skipped_sent_prefix
        if prefix and frame.data[: len(prefix)] == prefix and frame.fin and frame.opcode:
            self.connection.sender_scope = _get_scope()
        else:
            self.sent.add_frame(frame.fin, frame.opcode, frame.data)
        return frame

    def decode(self, frame: Any, max_size: int | None = None) -> Any:
        data, prefix, suffix = frame.data, self._session.skipped_received_prefix, self._session.skipped_received_suffix
        is_skipped = prefix and data[: len(prefix)] == prefix and (not suffix or data[-len(suffix) :] == suffix)
        if not (is_skipped and frame.fin and frame.opcode):
            self.received.add_frame(frame.fin, frame.opcode, data)
        return frame
