"""Meters httpx and httpx2, which nearly every SDK uses. Wrapping `send` leaves proxies, TLS and pooling unchanged.

The library's own transports are tapped too, for the requests that a custom transport sends through them.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from tokenbook.dialects.request import parse_form_settings
from tokenbook.tap import admission, cohere_aws, coverage, nesting, refusals, sends
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely, observe_safely, start_safely, start_safely_async
from tokenbook.tap.httpx_deferral import (
    DeferredCall,
    extract_headers,
    network_transport_types,
    record_route,
    start_deferred_call,
)
from tokenbook.tap.httpx_include_usage import IncludeUsageRequest
from tokenbook.tap.httpx_tee import AsyncTee, Tee
from tokenbook.tap.nesting import Send
from tokenbook.tap.usage_option import REJECTION_STATUSES

type _SendStarter = Callable[[Any, Any], Send | None]

_AIOHTTP_TRANSPORT_NAMES = ("AiohttpTransport", "LiteLLMAiohttpTransport")


def patch_module(httpx: ModuleType) -> None:
    # httpx and httpx2 each check that a stream is an instance of their own class.
    wrap_sync = partial(_wrap_sync, httpx, type("Tee", (Tee, httpx.SyncByteStream), {}))
    wrap_async = partial(_wrap_async, httpx, type("AsyncTee", (AsyncTee, httpx.AsyncByteStream), {}))
    transport, async_transport = httpx.HTTPTransport, httpx.AsyncHTTPTransport
    network_transport_types.update((transport, async_transport))
    httpx.Client.send = wrap_sync(httpx.Client.send, _start_client_send)
    httpx.AsyncClient.send = wrap_async(httpx.AsyncClient.send, _start_client_send)
    handle, handle_async = transport.handle_request, async_transport.handle_async_request
    transport.handle_request = nesting.meter_when_nested(handle, wrap_sync(handle, _start_transport_send))
    metered_handle_async = wrap_async(handle_async, _start_transport_send)
    async_transport.handle_async_request = nesting.meter_when_nested(handle_async, metered_handle_async)


def _wrap_sync(httpx: ModuleType, tee_type: type, send_request: Any, start: _SendStarter) -> Any:
    is_client = start is _start_client_send

    @wraps(send_request)
    def send_metered(sender: Any, request: Any, *args: Any, **options: Any) -> Any:
        if is_client and (call := start_deferred_call(sender, request)):
            try:
                response = send_request(sender, request, *args, **options)
            except BaseException as error:
                call_safely(_fail_deferred_call, call, error)
                raise
            if not call.finish(response) and (attempt := call_safely(call.create_attempt)):
                observe_safely(_observe_response, attempt, response, tee_type)
            return response
        send = start_safely(start, sender, request)
        if send is None:
            return send_request(sender, request, *args, **options)
        option = send.usage_option
        usage_request = call_safely(IncludeUsageRequest, httpx, request, option.body) if option else None
        try:
            response = send_request(sender, usage_request.request if usage_request else request, *args, **options)
            may_be_rejected = usage_request and response.status_code in REJECTION_STATUSES
            if option and may_be_rejected and call_safely(option.check_rejection, response.read()):
                usage_request, response = None, send_request(sender, request, *args, **options)
        except BaseException as error:
            call_safely(_fail_send, send, error, usage_request)
            raise
        finally:
            call_safely(send.close)
        if attempt := call_safely(sends.select_attempt, send, response.status_code):
            observe_safely(_observe_response, attempt, response, tee_type)
        if usage_request:
            is_streaming = options.get("stream", not is_client)
            call_safely(usage_request.restore_response, response, tee_type, is_streaming)
        return response

    return send_metered


def _wrap_async(httpx: ModuleType, tee_type: type, send_request: Any, start: _SendStarter) -> Any:
    is_client = start is _start_client_send

    @wraps(send_request)
    async def send_metered(sender: Any, request: Any, *args: Any, **options: Any) -> Any:
        if is_client and (call := start_deferred_call(sender, request)):
            try:
                response = await send_request(sender, request, *args, **options)
            except BaseException as error:
                call_safely(_fail_deferred_call, call, error)
                raise
            if not call.finish(response) and (attempt := call_safely(call.create_attempt)):
                observe_safely(_observe_response, attempt, response, tee_type)
            return response
        send = await start_safely_async(start, sender, request)
        if send is None:
            return await send_request(sender, request, *args, **options)
        option = send.usage_option
        usage_request = call_safely(IncludeUsageRequest, httpx, request, option.body) if option else None
        try:
            response = await send_request(sender, usage_request.request if usage_request else request, *args, **options)
            may_be_rejected = usage_request and response.status_code in REJECTION_STATUSES
            if option and may_be_rejected and call_safely(option.check_rejection, await response.aread()):
                usage_request, response = None, await send_request(sender, request, *args, **options)
        except BaseException as error:
            call_safely(_fail_send, send, error, usage_request)
            raise
        finally:
            call_safely(send.close)
        if attempt := call_safely(sends.select_attempt, send, response.status_code):
            observe_safely(_observe_response, attempt, response, tee_type)
        if usage_request:
            is_streaming = options.get("stream", not is_client)
            call_safely(usage_request.restore_response, response, tee_type, is_streaming)
        return response

    return send_metered


def _start_client_send(client: Any, request: Any) -> Send | None:
    send = _start_send(client, request, nesting.get_enclosing_send())
    if send:
        transport = client._transport_for_url(request.url) if client._mounts else client._transport
        if type(transport) in network_transport_types:
            send.is_direct, send.direct_transport = True, transport
        else:
            send.uses_aiohttp = type(transport).__name__ in _AIOHTTP_TRANSPORT_NAMES
            send.register_context()
    return send


def _start_transport_send(_transport: Any, request: Any) -> Send | None:
    outer = nesting.get_enclosing_send()
    if outer is None or outer.is_direct:
        return None
    if send := _start_send(outer.client, request, outer):
        send.is_direct = True
    return send


def _start_send(client: Any, request: Any, outer: Send | None) -> Send | None:
    get_headers = partial(extract_headers, request)
    _, _, host, port, path, query, _ = request.url._uri_reference
    target = f"{path}?{query}" if query else path
    owner = sends.select_client(client, host, outer) if outer else client
    deferrable_routes = coverage.deferrable_routes  # read first: another thread may be changing the gateways
    resolved = admission.resolve_route(owner, request.method, host, port, target, get_headers)
    if resolved is None:
        return None
    route, account = resolved
    record_route(deferrable_routes, owner, request, route)
    if route.provider == "cohere" and hasattr(client, "event_hooks"):
        route = cohere_aws.resolve_aws_route(client, route)
    body, form_settings = getattr(request, "_content", b""), None
    if not body and (fields := getattr(request.stream, "fields", None)):  # a multipart upload must not be consumed
        form_settings = parse_form_settings(  # OpenAI's SDK sends `session` as a file
            (field.name, getattr(field, "file" if field.name == "session" else "value", None)) for field in fields
        )
    if send := sends.start_send(outer, route, account, get_headers, body, form_settings):
        send.client, send.host = owner, host
    return send


def _fail_send(send: Send, error: BaseException, usage_request: IncludeUsageRequest | None) -> None:
    if send.unclaimed:
        _observe_status_error(send.attempt, error)
    sends.fail_send(send, error)
    if usage_request:
        usage_request.restore_original_request(error, getattr(error, "response", None))


def _fail_deferred_call(call: DeferredCall, error: BaseException) -> None:
    attempt = call.create_attempt()
    _observe_status_error(attempt, error)
    attempt.fail(refusals.unwrap_error(error))


def _observe_status_error(attempt: Attempt, error: BaseException) -> None:
    if type(error).__name__ == "HTTPStatusError":  # from a response hook
        response = error.response  # type: ignore[attr-defined]
        attempt.on_response_headers(response.status_code, extract_headers(response))


def _observe_response(attempt: Attempt, response: Any, tee_type: type) -> None:
    attempt.on_response_headers(response.status_code, extract_headers(response))
    content = getattr(response, "_content", None)
    if content is None:
        attempt.enable_decompression()
        response.stream = tee_type(response.stream)
        response.stream.attempt, response.stream.extensions = attempt, response.extensions
    else:
        attempt.finish_with_body(content)
