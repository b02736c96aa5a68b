"""Joins the frames of a WebSocket connection into messages."""

from collections.abc import Callable

from tokenbook.dialects.base import MAX_OBJECT_BYTES
from tokenbook.dialects.websocket.messages import Message, encode_message
from tokenbook.tap.guard import call_safely
from tokenbook.tap.websocket_connection import MeteredConnection

CLOSE_OPCODE = 8
"""The lowest opcode of a control frame."""


class FrameObserver:
    """Only the library's objects reference it, so it closes `connection` when they are garbage-collected."""

    def __init__(self, connection: MeteredConnection) -> None:
        self.sent = MessageAssembler(connection.on_sent, connection.on_sent_fragments)
        self.received = MessageAssembler(connection.on_received, connection.on_received)
        self.connection = connection

    def __del__(self) -> None:
        call_safely(lambda: self.connection.on_close())


class MessageAssembler:
    def __init__(self, on_message: Callable[[Message], None], on_joined_message: Callable[[Message], None]) -> None:
        self._on_message, self._on_joined_message = on_message, on_joined_message
        self._fragments = bytearray()

    def add_frame(self, is_final: bool, opcode: int, data: Message | memoryview) -> None:
        if opcode < CLOSE_OPCODE:
            self.add_fragment(is_final, data)

    def add_fragment(self, is_final: bool, data: Message | memoryview) -> None:
        message = bytes(data) if isinstance(data, memoryview) else data
        if self._fragments or not is_final:
            if len(self._fragments) < MAX_OBJECT_BYTES:
                self._fragments += encode_message(message)
            if is_final:
                message, self._fragments = self._fragments, bytearray()
                self._on_joined_message(message)
        else:
            self._on_message(message)
