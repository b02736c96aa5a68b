"""Meters requests, which is used by google-genai for mutual TLS, by Azure's SDKs and by direct calls.

`HTTPAdapter` is tapped too, for the requests that a custom adapter sends through it, and `Retry` for its own retries.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from tokenbook.dialects.include_usage import UsageChunkFilter
from tokenbook.tap import admission, nesting, sends
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.encoding import encode_body, encode_headers
from tokenbook.tap.guard import call_safely, observe_safely, start_safely
from tokenbook.tap.nesting import Send
from tokenbook.tap.outcome import BODY_READ
from tokenbook.tap.urllib3_tee import RawTee
from tokenbook.tap.usage_option import FRAMING_HEADERS, REJECTION_STATUSES, filter_body


def patch_module(module: ModuleType) -> None:
    adapter_type, retry_type = module.HTTPAdapter, sys.modules["requests.adapters"].Retry
    increment = retry_type.increment

    @wraps(increment)
    def increment_and_restart_attempt(retry: Any, *args: Any, **options: Any) -> Any:
        next_retry = increment(retry, *args, **options)  # raises if urllib3 will not retry
        start_safely(_restart_attempt, next_retry, options.get("response"))
        return next_retry

    module.Session.send = _wrap_send(module.Session.send, partial(_start_session_send, adapter_type))
    adapter_type.send = nesting.meter_when_nested(adapter_type.send, _wrap_send(adapter_type.send, _start_adapter_send))
    retry_type.increment = increment_and_restart_attempt


def _wrap_send(send_request: Any, start: Callable[[Any, Any], Send | None]) -> Any:
    @wraps(send_request)
    def send_metered(sender: Any, request: Any, *args: Any, **options: Any) -> Any:
        send = start_safely(start, sender, request)
        if send is None:
            return send_request(sender, request, *args, **options)
        option = send.usage_option
        usage_request = call_safely(_copy_request, request, option.body) if option else None
        try:
            response = send_request(sender, usage_request or request, *args, **options)
            may_be_rejected = usage_request and response.status_code in REJECTION_STATUSES
            if option and may_be_rejected and call_safely(option.check_rejection, _peek_body(response)):
                response.close()
                usage_request, response = None, send_request(sender, request, *args, **options)
        except BaseException as error:
            call_safely(sends.fail_send, send, error)
            call_safely(_restore_request, request, usage_request, error, getattr(error, "response", None))
            raise
        finally:
            call_safely(send.close)
        if attempt := call_safely(sends.select_attempt, send, response.status_code):
            observe_safely(_observe_response, attempt, response)
        if usage_request:
            call_safely(_install_usage_filter, response)
            call_safely(_restore_request, request, usage_request, response, *response.history)
        return response

    return send_metered


def _start_session_send(adapter_type: type, session: Any, request: Any) -> Send | None:
    outer = nesting.get_enclosing_send()
    if outer and outer.request_url and outer.call.has_body(encode_body(request.body)):
        return None  # a redirect, whose response the enclosing send returns
    if send := _start_send(session, request, outer):
        adapters = session.adapters.values()
        if not request.hooks["response"] and all(type(adapter) is adapter_type for adapter in adapters):
            send.is_direct, send.request_url = True, request.url
        else:
            send.register_context()
    return send


def _start_adapter_send(_adapter: Any, request: Any) -> Send | None:
    outer = nesting.get_enclosing_send()
    if outer is None or outer.is_direct:
        return None
    if send := _start_send(outer.client, request, outer):
        send.is_direct, send.request_url = True, request.url
    return send


def _start_send(session: Any, request: Any, outer: Send | None) -> Send | None:
    url, get_headers = urlsplit(request.url), partial(encode_headers, request.headers)
    host = url.hostname or ""
    owner = sends.select_client(session, host, outer)
    resolved = admission.resolve_route(owner, request.method, host, url.port, request.path_url, get_headers)
    if send := resolved and sends.start_send(outer, *resolved, get_headers, encode_body(request.body)):
        send.client, send.host = owner, host
        if not isinstance(request.body, bytes | str):  # a file object
            send.usage_option = None
    return send


def _restart_attempt(retry: Any, response: Any) -> None:
    """Finish the attempt that urllib3 is about to retry, and start the next."""
    send, failure = nesting.get_enclosing_send(), retry.history[-1]
    if not (send and send.request_url and send.request_url.endswith(failure.url)) or failure.redirect_location:
        return
    if failure.error:
        send.attempt.fail(failure.error)
    else:
        send.attempt.on_response_headers(failure.status, encode_headers(response.headers if response else {}))
        send.attempt.finish(BODY_READ)
    send.attempt = sends.start_retry(send.call) or send.attempt
    send.claimed_from = None


def _observe_response(attempt: Attempt, response: Any) -> None:
    attempt.on_response_headers(response.status_code, encode_headers(response.headers))
    if response._content is False:
        response.raw = RawTee(response.raw, attempt)
    else:
        attempt.finish_with_body(response.content or b"")


def _copy_request(request: Any, body: bytes) -> Any:
    copy = request.copy()
    copy.body = body
    if "content-length" in copy.headers:
        copy.headers["Content-Length"] = str(len(body))
    return copy


def _restore_request(original: Any, usage_request: Any, *results: Any) -> None:
    for result in results:
        if usage_request and getattr(result, "request", None) is usage_request:
            result.request = original


def _peek_body(response: Any) -> bytes:
    """Return the body of an error response. It can still be read from `response.raw`, decompressed."""
    was_unread = response._content is False
    body: bytes = response.content or b""
    if was_unread:
        response.raw = _ensure_tee(response.raw)
        response.raw._tee.unread = body
        if "content-encoding" in response.headers:
            _drop_framing_headers(response)
    return body


def _install_usage_filter(response: Any) -> None:
    if response.status_code != 200:
        return
    if response._content is False:
        response.raw = _ensure_tee(response.raw)
        response.raw._tee.usage_filter = UsageChunkFilter()
        _drop_framing_headers(response)
    else:
        response._content = filter_body(response.content or b"")


def _ensure_tee(raw: Any) -> RawTee:
    return raw if type(raw) is RawTee else RawTee(raw, None)


def _drop_framing_headers(response: Any) -> None:
    for name in FRAMING_HEADERS:
        response.headers.pop(name, None)
