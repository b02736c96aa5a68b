"""Meters aiohttp, which google-genai and aiobotocore use for async calls. The response is parsed as it arrives.

If the caller has middlewares, the tap adds an innermost one, which sees each request that they send.
"""

from collections.abc import Awaitable, Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from pydantic_core import to_json

from tokenbook.dialects.base import Headers
from tokenbook.dialects.request import parse_form_settings
from tokenbook.tap import admission, aiohttp_include_usage, aiohttp_tee, nesting, sends
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.encoding import encode_body, encode_headers
from tokenbook.tap.guard import call_safely, observe_safely, start_safely_async
from tokenbook.tap.nesting import Send
from tokenbook.tap.usage_option import REJECTION_STATUSES, UsageOption

to_json(None)  # the first call imports modules, which would raise `PanicException` at interpreter shutdown


def patch_module(module: ModuleType) -> None:
    send_request = module.ClientSession._request

    @wraps(send_request)
    async def send_metered(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        send = await start_safely_async(_start_session_send, session, method, str_or_url, options)
        if send is None:
            return await send_request(session, method, str_or_url, **options)
        request = partial(send_request, session, method, str_or_url)
        auto_decompress = options.get("auto_decompress")
        is_decompressed = session.auto_decompress if auto_decompress is None else auto_decompress
        if not send.is_direct:
            call_safely(_add_middleware, session, options, is_decompressed, send)
        option = send.usage_option
        usage_options = call_safely(_build_usage_options, session, options, option) if option else None
        send.usage_option = option if usage_options else None
        try:
            response = await request(**(usage_options or options))
            if option and option.is_rejected:
                response.release()
                usage_options = send.usage_option = None
                response = await request(**options)
        except BaseException as error:
            call_safely(_fail_send, send, error)
            raise
        finally:
            call_safely(send.close)
        if attempt := call_safely(sends.select_attempt, send, response.status):
            observe_safely(_observe_response, attempt, response, is_decompressed or bool(usage_options))
        if usage_options:
            call_safely(aiohttp_include_usage.restore_response, response, not is_decompressed)
        return response

    module.ClientSession._request = send_metered


def _add_middleware(session: Any, options: dict[str, Any], is_decompressed: bool, send: Send) -> None:
    middleware = partial(_send_from_middleware, session, is_decompressed, send)
    options["middlewares"] = (*_get_option(session, options, "middlewares"), middleware)


async def _send_from_middleware(
    session: Any, is_decompressed: bool, outer: Send, request: Any, handler: Callable[[Any], Awaitable[Any]]
) -> Any:
    send = await start_safely_async(_start_middleware_send, session, outer, request)
    if send is None:
        return await handler(request)
    try:
        response = await handler(request)
    except BaseException as error:
        call_safely(_fail_send, send, error)
        raise
    finally:
        call_safely(send.close)
    if attempt := call_safely(sends.select_attempt, send, response.status):
        observe_safely(_observe_response, attempt, response, is_decompressed or outer.usage_option is not None)
    return response


def _get_option(session: Any, options: dict[str, Any], name: str) -> Any:
    """Return the request's value of an option, or else the session's."""
    return getattr(session, f"_{name}", None) if options.get(name) is None else options[name]


def _start_session_send(session: Any, method: str, str_or_url: Any, options: dict[str, Any]) -> Send | None:
    def get_headers() -> Headers:
        return {**encode_headers(session.headers), **encode_headers(dict(options.get("headers") or {}))}

    try:
        url = session._build_url(str_or_url)
    except ValueError:  # an invalid URL, for which aiohttp raises its own error
        return None
    outer, host = nesting.get_enclosing_send(), url.host or ""
    owner = sends.select_client(session, host, outer)
    resolved = admission.resolve_route(owner, method.upper(), host, url.port, url.raw_path_qs, get_headers)
    if resolved is None:
        return None
    data: Any = options.get("data")
    form_settings, has_middlewares = None, bool(_get_option(session, options, "middlewares"))
    if (json_body := options.get("json")) is not None:
        needs_exact_body = has_middlewares or (isinstance(json_body, dict) and json_body.get("stream"))
        data = _serialize_json(session, json_body) if needs_exact_body else to_json(json_body, serialize_unknown=True)
    elif hasattr(data, "_fields"):
        form_settings = parse_form_settings((field[0]["name"], field[2]) for field in data._fields)
    elif isinstance(data, dict):
        form_settings = parse_form_settings(data.items())
    body = encode_body(getattr(data, "_value", data))
    if outer and outer.uses_aiohttp and not has_middlewares and outer.call.has_body(body):
        outer.is_direct = True  # httpx reads the response, at a lower cost per token
        return None
    if send := sends.start_send(outer, *resolved, get_headers, body, form_settings):
        send.client, send.host, send.is_direct = owner, host, not has_middlewares
        nesting.has_indirect_sends |= has_middlewares
    return send


def _serialize_json(session: Any, value: object) -> object:
    try:
        return (getattr(session, "_json_serialize_bytes", None) or session.json_serialize)(value)
    except TypeError, ValueError:  # aiohttp raises the same error
        return b""


def _start_middleware_send(session: Any, outer: Send, request: Any) -> Send | None:
    url, get_headers = request.url, partial(encode_headers, request.headers)
    owner = sends.select_client(session, url.host, outer)
    resolved = admission.resolve_route(owner, request.method, url.host, url.port, url.raw_path_qs, get_headers)
    body = encode_body(getattr(request.body, "_value", request.body))
    if send := resolved and sends.start_send(outer, *resolved, get_headers, body):
        send.is_direct = True
    return send


def _build_usage_options(session: Any, options: dict[str, Any], option: UsageOption) -> dict[str, Any] | None:
    """aiohttp applies `raise_for_status` before it returns, so the check for a rejection takes its place."""
    raise_for_status = _get_option(session, options, "raise_for_status")

    async def check_status(response: Any) -> None:
        if response.status in REJECTION_STATUSES:
            was_unread = response._body is None
            body = await response.read()
            if was_unread:
                call_safely(aiohttp_tee.restore_content, response)
            if call_safely(option.check_rejection, body):
                return
        if callable(raise_for_status):
            await raise_for_status(response)
        elif raise_for_status:
            response.raise_for_status()

    return aiohttp_include_usage.build_options(session, options | {"raise_for_status": check_status}, option)


def _fail_send(send: Send, error: BaseException) -> None:
    headers = getattr(error, "headers", None)
    if type(error).__name__ == "ClientResponseError" and send.unclaimed and headers:
        send.attempt.on_response_headers(error.status, encode_headers(headers))  # type: ignore[attr-defined]
    sends.fail_send(send, error)


def _observe_response(attempt: Attempt, response: Any, is_decompressed: bool) -> None:
    attempt.on_response_headers(response.status, encode_headers(response.headers))
    if not is_decompressed:
        attempt.enable_decompression()
    aiohttp_tee.install_tee(response, attempt, None)
