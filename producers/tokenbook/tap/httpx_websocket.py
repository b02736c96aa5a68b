"""Meters httpx2's `websocket()`, and the `httpx-ws` package that it derives from. Both use a `wsproto` connection."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from copy import copy
from functools import partial, wraps
from types import ModuleType
from typing import Any

from tokenbook.tap.coverage import OWNERS_ATTRIBUTE
from tokenbook.tap.guard import call_safely
from tokenbook.tap.websocket_connection import MeteredConnection, start_connection
from tokenbook.tap.websocket_frames import FrameObserver
from tokenbook.tap.websocket_handshake import enter_after_wait, enter_after_wait_async, observe_outcome


def patch_module(module: ModuleType) -> None:
    connect, connect_async = module.WebSocketClient.connect, module.AsyncWebSocketClient.connect

    @contextmanager
    @wraps(connect)
    def connect_and_observe(connector: Any, url: Any, *args: Any, **options: Any) -> Iterator[Any]:
        connection = call_safely(_start_connection, connector.client, url, options)
        handshake = enter_after_wait(partial(contextmanager(observe_outcome), connection))
        with (
            _observe_session(connector, connection, handshake) as observed,
            connect(observed, url, *args, **options) as session,
        ):
            yield session

    @asynccontextmanager
    @wraps(connect_async)
    async def connect_and_observe_async(connector: Any, url: Any, *args: Any, **options: Any) -> AsyncIterator[Any]:
        connection = call_safely(_start_connection, connector.client, url, options)
        handshake = await enter_after_wait_async(partial(contextmanager(observe_outcome), connection))
        with _observe_session(connector, connection, handshake) as observed:
            async with connect_async(observed, url, *args, **options) as session:
                yield session

    module.WebSocketClient.connect, module.AsyncWebSocketClient.connect = connect_and_observe, connect_and_observe_async


@contextmanager
def _observe_session(connector: Any, connection: MeteredConnection | None, handshake: ExitStack) -> Iterator[Any]:
    """Yield a copy of `connector` that instruments its session, before the session starts to read."""
    if connection is None:
        handshake.close()
        yield connector
        return

    def create_session(*args: Any, **session_options: Any) -> Any:
        handshake.close()
        session = connector.session_class(*args, **session_options)
        call_safely(_instrument_session, session, connection)
        return session

    observed = copy(connector)
    observed.session_class = create_session
    with handshake:
        try:
            yield observed
        finally:
            connection.on_close()


def _start_connection(client: Any, url: Any, options: dict[str, Any]) -> MeteredConnection | None:
    try:
        request = client.build_request("GET", url, params=options.get("params"), headers=options.get("headers"))
    except Exception:  # invalid arguments, for which the library raises its own error
        return None
    owners, headers = getattr(client, OWNERS_ATTRIBUTE, None), dict(request.headers.raw)
    return start_connection(request.url.host, request.url.port, request.url.raw_path.decode(), owners, headers.copy)


def _instrument_session(session: Any, connection: MeteredConnection) -> None:
    protocol = session.connection
    observer, send, iter_events = FrameObserver(connection), protocol.send, protocol.events

    def send_and_observe(event: Any) -> Any:
        data = send(event)
        if hasattr(event, "message_finished"):
            observer.sent.add_fragment(event.message_finished, event.data)
        return data

    def iter_and_observe() -> Iterator[Any]:
        for event in iter_events():
            if hasattr(event, "message_finished"):
                observer.received.add_fragment(event.message_finished, event.data)
            elif hasattr(event, "code"):
                connection.on_close(int(event.code) if protocol.state.name == "REMOTE_CLOSING" else None)
            yield event

    protocol.send, protocol.events = send_and_observe, iter_and_observe
    connection.on_open()
