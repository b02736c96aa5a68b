"""Tracks the requests that are made while another is being sent, by a hook, transport, adapter or middleware.

Each tapped layer of a client opens a `Send`. A layer that forwards the request of the enclosing layer takes over its
attempt, so that the innermost layer reads the response. Any other request has its own attempt. If no layer forwards a
request, its response may be a copy of an inner call's, which `duplicates` decides from the two responses.
"""

from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import partial, wraps
from time import perf_counter
from typing import Any
lazy from inspect import iscoroutinefunction, markcoroutinefunction

from tokenbook.dialects.base import Headers
from tokenbook.dialects.routes import Route
from tokenbook.dialects.values import Json
from tokenbook.tap import duplicates
from tokenbook.tap.attempt import Attempt, unfinished_attempts
from tokenbook.tap.read_ahead import get_current_task
from tokenbook.tap.usage_option import UsageOption

latest_attempt: ContextVar[Attempt | None] = ContextVar("tokenbook_attempt", default=None)
"""The attempt that an SDK's next request may retry."""

has_indirect_sends = False
"""Set by the first request in a custom transport or middleware. Until then, no response can repeat another."""

current_send: ContextVar[Send | None] = ContextVar("tokenbook_send", default=None)
_contexts_by_body_id: dict[int, Context] = {}
"""The context of each request in a custom transport, which may send it from a thread that has no copy of it."""
_recent_network_sends: deque[tuple[float, Attempt]] = deque(maxlen=128)
"""When each send returned. Finds the inner calls of a transport's thread pool, which has no copy of the context."""


class Call:
    """One request, and its attempts. All the layers that forward the request share it."""

    form_settings: Json | None = None
    usage_option: UsageOption | None = None
    forwarded_route: Route | None = None
    """The route of the first inner layer. A transport may have changed the URL to that of a proxy."""

    def __init__(self, attempt: Attempt, body: bytes, account: str | None, get_headers: Callable[[], Headers]) -> None:
        self.attempts = [attempt]
        self.route, self.body, self.account, self.get_headers = attempt.route, body, account, get_headers

    def has_body(self, body: bytes) -> bool:
        return body == self.body or (self.usage_option is not None and body == self.usage_option.body)

    def is_forwarded_by(self, route: Route, body: bytes) -> bool:
        """Whether an inner request is this call's, rather than another call or a fallback to another provider."""
        if route.operation != self.route.operation or route.job_id != self.route.job_id:
            return False
        if self.body and not self.has_body(body):  # an upload has no `body` to compare until an inner layer encodes it
            return False
        if route not in (self.route, self.forwarded_route):
            is_proxy = self.route.is_known_provider and not route.is_known_provider and route.model == self.route.model
            if self.forwarded_route or not is_proxy:
                return False
        self.forwarded_route = self.forwarded_route or route
        return True


class Send:
    """One layer's handling of a request, until the layer returns the response."""

    client: object = None
    host = ""
    is_direct = False
    """The layer sends to the network itself, so no inner layer can take over its attempt."""
    direct_transport: object = None
    """The transport of a direct send, while it is open."""
    is_forwardable = True
    uses_aiohttp = False
    """The layer's transport is known to forward each request to aiohttp, and to do nothing else."""
    request_url = ""
    """Set if the layer sends through urllib3, which may retry the request."""
    claimed_from: Send | None = None
    """The enclosing send whose attempt this one has taken over."""
    _body_id: int | None = None

    def __init__(self, call: Call, attempt: Attempt, outer: Send | None) -> None:
        self.call, self.attempt, self.outer = call, attempt, outer
        self.is_open = True
        self.usage_option = None if outer and outer.call is call else call.usage_option
        """Set if this layer adds `include_usage`, which only the outermost layer of a call does."""
        self.unclaimed = [attempt]
        """Empty once an inner layer has the attempt. A list, because `pop` is atomic among hedging threads."""
        self._inner_calls: list[tuple[Attempt, bytes]] = []
        self._task = get_current_task()
        current_send.set(self)

    def register_context(self) -> None:
        """Let `meter_when_nested` find this send by the identity of its body, which copies of the request share."""
        global has_indirect_sends
        has_indirect_sends, option = True, self.call.usage_option
        if body := option.body if option else self.call.body:
            self._body_id = id(body)
            _contexts_by_body_id[id(body)] = copy_context()

    def close(self) -> None:
        """Call when the layer returns or raises."""
        self.is_open = False
        self._task = self.direct_transport = None
        if current_send.get() is self:
            current_send.set(self.outer)
        if self._body_id:
            _contexts_by_body_id.pop(self._body_id, None)
        if self.is_direct:
            self.attempt.is_sent_directly = True
            _recent_network_sends.append((perf_counter(), self.attempt))
        if self.outer:
            _add_inner_call(self.outer, self.attempt, self.call.body)
        if latest_attempt.get() is not self.call.attempts[-1]:
            latest_attempt.set(self.call.attempts[-1])

    def enable_duplicate_check(self, attempt: Attempt) -> None:
        """Make `attempt` emit no event if its response turns out to be that of an inner call."""
        started_at, others = self.attempt.started_at, []
        if _recent_network_sends and _recent_network_sends[-1][0] > started_at:
            others = [other for _, other in _recent_network_sends.copy() if other.started_at > started_at]
        if not (self._inner_calls or others or attempt.is_streamed):
            return
        inner_calls = [
            (inner, self.call.has_body(body), inner.is_streamed or inner in unfinished_attempts)
            for inner, body in self._inner_calls
            if inner not in self.call.attempts
        ]
        if any(inner.is_streamed and inner.is_successful and inner in unfinished_attempts for inner, *_ in inner_calls):
            attempt.disable_read_ahead()  # the inner stream reads its own tail, without running the transport's code
        attempt.is_duplicate = partial(_is_duplicate, inner_calls, others)


def get_enclosing_send() -> Send | None:
    send = current_send.get()
    while send and not (send.is_open and not _is_from_sibling_task(send)):
        send = send.outer
    return send


def open_send(attempt: Attempt) -> Send:
    """For a transport that reads every response itself, but whose hooks may send the request with another client."""
    send = Send(Call(attempt, attempt.body, None, dict), attempt, get_enclosing_send())
    send.is_forwardable = False
    return send


def meter_when_nested(send_request: Callable[..., Any], send_metered: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a network transport's method, so that `send_metered` replaces it when a custom transport calls it."""

    @wraps(send_request)
    def dispatch_request(transport: Any, request: Any, *args: Any, **options: Any) -> Any:
        if send := current_send.get():
            if send.direct_transport is not transport:
                return send_metered(transport, request, *args, **options)
        elif _contexts_by_body_id:  # a thread pool has no copy of the caller's context
            body = getattr(request, "_content", None) or getattr(request, "body", None)
            if context := _contexts_by_body_id.get(id(body)):
                return context.copy().run(send_metered, transport, request, *args, **options)
        return send_request(transport, request, *args, **options)

    return markcoroutinefunction(dispatch_request) if iscoroutinefunction(send_request) else dispatch_request


def mark_sent(attempt: Attempt) -> None:
    """For a transport that opens no `Send`: register `attempt` with the requests that enclose it."""
    _add_inner_call(get_enclosing_send(), attempt, attempt.body)


def _add_inner_call(send: Send | None, attempt: Attempt, body: bytes) -> None:
    while send:
        if send.is_open:
            send._inner_calls.append((attempt, body))
        send = send.outer


def _is_from_sibling_task(send: Send) -> bool:
    """Tasks that were created with the same `context=` see each other's variables."""
    owner, task = send._task, get_current_task()
    return bool(owner and task and owner is not task and owner.get_context() is task.get_context())


def _is_duplicate(inner_calls: list[tuple[Attempt, bool, bool]], others: list[Attempt], attempt: Attempt) -> bool:
    latest = latest_attempt.get()
    if latest and latest.is_sent_directly and latest.started_at > attempt.started_at and attempt.response_state.usage:
        inner_calls = [*inner_calls, (latest, False, False)]  # a transport may send only when its stream is read
    is_repeated = any(duplicates.is_repeated_response(attempt, *inner_call) for inner_call in inner_calls)
    return is_repeated or duplicates.has_same_response_id(attempt, others)
