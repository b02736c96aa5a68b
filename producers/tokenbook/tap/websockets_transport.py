"""Meters the connections that the asyncio, sync and trio clients of `websockets` open."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tokenbook.tap.clients import find_calling_owners
from tokenbook.tap.guard import call_safely
from tokenbook.tap.outcome import Outcome
from tokenbook.tap.websocket_connection import MeteredConnection, start_connection
from tokenbook.tap.websocket_handshake import observe_outcome, wrap_method
from tokenbook.tap.websockets_protocol import observe_protocol
from tokenbook_schemas.limits import ERROR_NOT_SENT


def patch_module(module: ModuleType) -> None:
    wrap_method(module.ClientConnection, "handshake", _observe_handshake)
    # Some releases have no separate method that opens the socket.
    for connector, name in (("connect", "open_tcp_connection"), ("reconnect", "open_socket")):
        if hasattr(getattr(module, connector, None), name):
            wrap_method(getattr(module, connector), name, _observe_connect)


def start_uri_connection(uri: Any) -> MeteredConnection | None:
    return start_connection(uri.host, uri.port, uri.resource_name, find_calling_owners(uri.host))


def record_connect_error(uri: Any) -> None:
    if connection := start_uri_connection(uri):
        connection.on_handshake_error(Outcome("error", ERROR_NOT_SENT))


def _observe_connect(connector: Any, *_: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        call_safely(lambda: record_connect_error(connector.ws_uri))
        raise


def _observe_handshake(websocket: Any, *_: Any, **__: Any) -> Iterator[None]:
    return observe_outcome(call_safely(_instrument_protocol, websocket.protocol))


def _instrument_protocol(protocol: Any) -> MeteredConnection | None:
    if connection := start_uri_connection(getattr(protocol, "uri", None) or protocol.wsuri):  # renamed in 15.0
        observe_protocol(protocol, connection)
    return connection
