"""Meters `http.client`, and with it `urllib.request` and direct use of urllib3."""

import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tokenbook.tap import admission, nesting
from tokenbook.tap.encoding import encode_body, encode_headers
from tokenbook.tap.guard import call_safely, observe_safely, start_safely
from tokenbook.tap.http_client_include_usage import IncludeUsageRequest
from tokenbook.tap.http_client_tee import SocketTee
from tokenbook.tap.outcome import BODY_READ
from tokenbook.tap.usage_option import create_usage_option
lazy from tokenbook.tap.attempt import Attempt

_PENDING_ATTRIBUTE = "_tokenbook_request"
_SKIPPED_CALLERS = frozenset(
    (
        *("requests.adapters", "botocore.httpsession"),  # their own transports meter them
        *("tokenbook.delivery.to_api", "tokenbook.budgets.poller"),
    )
)


class _PendingRequest(NamedTuple):
    tee: SocketTee
    usage_request: IncludeUsageRequest | None


def patch_module(module: ModuleType) -> None:
    """urllib3's connection replaces `request`, but calls `http.client`'s `getresponse`."""
    connection_type = module.HTTPConnection
    send, get_response = connection_type.request, connection_type.getresponse

    @wraps(send)
    def send_metered(connection: Any, *args: Any, **options: Any) -> Any:
        send_original = partial(send, connection, *args, **options)
        pending = start_safely(_start_request, connection, args, options, send_original)
        if pending is None:
            return send_original()
        setattr(connection, _PENDING_ATTRIBUTE, pending)
        try:
            return send(connection, **pending.usage_request.arguments) if pending.usage_request else send_original()
        except BrokenPipeError, ConnectionResetError:
            raise  # the server may have responded before it read the body, and urllib3 then reads that response
        except BaseException as error:
            call_safely(pending.tee.attempt.fail, error)
            raise
        finally:
            call_safely(nesting.mark_sent, pending.tee.attempt)

    @wraps(get_response)
    def get_observed_response(connection: Any, *args: Any, **options: Any) -> Any:
        pending = vars(connection).pop(_PENDING_ATTRIBUTE, None)
        if pending is None:
            return get_response(connection, *args, **options)
        tee, usage_request = pending
        receive = partial(get_response, connection, *args, **options)
        try:
            response = usage_request.receive_response(connection, receive) if usage_request else receive()
        except BaseException as error:
            call_safely(tee.attempt.fail, error)
            raise
        observe_safely(_observe_response, tee.attempt, response, tee, usage_request)
        return response

    connection_type.request = send_metered
    if module.__name__ == "http.client":
        connection_type.getresponse = get_observed_response


def _start_request(
    connection: Any, args: tuple[Any, ...], options: Mapping[str, Any], send_original: Callable[[], object]
) -> _PendingRequest | None:
    vars(connection).pop(_PENDING_ATTRIBUTE, None)  # left by a request whose response was never read
    arguments = dict(zip(("method", "url", "body", "headers"), args, strict=False), **options)
    host, port, target = connection.host, connection.port, arguments.get("url") or "/"
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    elif not target.startswith("/"):  # a request to a proxy
        url = urlsplit(target)
        host, port, target = url.hostname or "", url.port, f"{url.path}?{url.query}"
    get_headers = partial(encode_headers, arguments.get("headers") or {})
    resolved = admission.resolve_route(connection, arguments.get("method", ""), host.lower(), port, target, get_headers)
    if resolved is None or _has_skipped_caller():
        return None
    body = arguments.get("body")
    attempt = admission.start_attempt(*resolved, get_headers, encode_body(body))
    if attempt is None:
        return None
    usage_request = None
    is_body_known = isinstance(body, bytes) or (isinstance(body, str) and body.isascii())  # libraries' charsets differ
    if attempt.needs_include_usage and is_body_known and (option := create_usage_option(attempt, get_headers)):
        usage_request = call_safely(IncludeUsageRequest, option, arguments, send_original)
    return _PendingRequest(SocketTee(attempt), usage_request)


def _has_skipped_caller() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") not in _SKIPPED_CALLERS:
        frame = frame.f_back
    return frame is not None


def _observe_response(
    attempt: Attempt, response: Any, tee: SocketTee, usage_request: IncludeUsageRequest | None
) -> None:
    tee.attach_to_response(response)
    if usage_request:
        call_safely(usage_request.install_filter, response, tee)
    attempt.on_response_headers(response.status, encode_headers(response.headers))
    attempt.enable_decompression()
    if response.length == 0:
        attempt.finish(BODY_READ)
