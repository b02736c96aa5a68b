"""Starts and ends a `Send`: selects the attempt that each layer of a client reads the response for."""

from collections.abc import Callable
from contextlib import suppress

from tokenbook.dialects.base import Headers
from tokenbook.dialects.routes import Route
from tokenbook.dialects.values import Json
from tokenbook.tap import admission, coverage, refusals, retries
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.nesting import Call, Send
from tokenbook.tap.usage_option import REJECTION_STATUSES, create_usage_option


def select_client(client: object, host: str, outer: Send | None) -> object:
    """Return the client whose `wrap` settings apply. An unwrapped inner client inherits them for the same host."""
    return outer.client if outer and outer.host == host and not hasattr(client, coverage.OWNERS_ATTRIBUTE) else client


def start_send(
    outer: Send | None,
    route: Route,
    account: str | None,
    get_headers: Callable[[], Headers],
    body: bytes,
    form_settings: Json | None = None,
) -> Send | None:
    """Return None if the request is not metered. Raises `Refused` if a budget or limit forbids it."""
    if outer and outer.is_forwardable and not outer.is_direct and outer.call.is_forwarded_by(route, body):
        return _forward_call(outer)
    attempt = admission.start_attempt(route, account, get_headers, body, form_settings)
    if attempt is None:
        return None
    call = Call(attempt, body, account, get_headers)
    call.form_settings = form_settings
    if attempt.needs_include_usage:
        call.usage_option = create_usage_option(attempt, get_headers)
    return Send(call, attempt, outer)


def start_retry(call: Call, is_sent: bool = False) -> Attempt | None:
    """Start another attempt of `call`, which a transport sends again. Raises `Refused` unless it `is_sent` already."""
    attempt = admission.start_attempt(
        call.route, call.account, call.get_headers, call.body, call.form_settings, is_sent
    )
    if attempt:
        if attempt.event and (previous := call.attempts[-1].event):
            attempt.event["call_id"] = previous["call_id"]
            attempt.event["attempt"] = min(previous.get("attempt", 1) + 1, retries.MAX_ATTEMPTS)
        call.attempts.append(attempt)
    return attempt


def select_attempt(send: Send, http_status: int) -> Attempt | None:
    """Return the attempt that must read the response of the closed `send`, or None if another layer reads it."""
    attempt: Attempt | None = send.attempt
    if not send.unclaimed:
        if http_status >= 300 or any(attempt.is_successful for attempt in send.call.attempts):
            return None
        attempt = start_retry(send.call, is_sent=True)  # every forwarded attempt failed, so another source responded
    elif send.claimed_from and send.claimed_from.is_open and _is_resend_expected(send.call, http_status):
        send.claimed_from.unclaimed.append(send.attempt)
        return None
    if attempt and not send.is_direct:
        send.enable_duplicate_check(attempt)
    return attempt


def fail_send(send: Send, error: BaseException) -> None:
    if send.unclaimed:
        if not send.is_direct:
            send.enable_duplicate_check(send.attempt)
        send.attempt.fail(refusals.unwrap_error(error))  # also after an inner refusal: this request may have been sent
    elif (attempt := send.call.attempts[-1]).http_status:  # an inner layer has returned a response, which is now lost
        attempt.fail(error)


def _forward_call(outer: Send) -> Send | None:
    with suppress(IndexError):
        send = Send(outer.call, outer.unclaimed.pop(), outer)
        send.claimed_from = outer
        return send
    attempt = start_retry(outer.call)
    return Send(outer.call, attempt, outer) if attempt else None


def _is_resend_expected(call: Call, http_status: int) -> bool:
    """Following a redirect, or resending a request without `include_usage`, is not another attempt."""
    option = call.usage_option
    return 300 <= http_status < 400 or bool(option and not option.is_rejected and http_status in REJECTION_STATUSES)
