"""One gRPC attempt, blocking or asynchronous. It is passed to an `Attempt` as the equivalent HTTP exchange."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import to_json

from tokenbook import delivery
from tokenbook.dialects.grpc import messages, methods, statuses
from tokenbook.dialects.routes import Route
from tokenbook.tap import admission, coverage, grpc_channels, nesting, unknown_endpoints
from tokenbook.tap.attempt import Attempt
from tokenbook.tap.guard import call_safely
from tokenbook.tap.outcome import BODY_READ, CLOSED, Outcome
from tokenbook_schemas.limits import ERROR_NOT_SENT

type Metadata = Iterable[tuple[str, str | bytes]] | None

NOT_SENT = Outcome("error", ERROR_NOT_SENT)
_USAGE_FIELDS = frozenset(("usage", "usage_metadata", "model", "model_version"))
_HTTP_BODY_TYPE = "google.api.HttpBody"
_ADDRESS_SCHEMES = ("dns:", "ipv4:", "ipv6:")

to_json(None)  # the first call imports modules, which would raise `PanicException` at interpreter shutdown


class GrpcCall:
    def __init__(self, attempt: Attempt, is_streamed: bool) -> None:
        self.attempt = attempt
        self._is_streamed = is_streamed
        self._field_names = _USAGE_FIELDS if attempt.route.endpoint else None
        self._headers: dict[bytes, bytes] = {}
        """Shared with `attempt`. The server's metadata is added when the call ends."""
        self._has_response = self._is_raw = False

    def __del__(self) -> None:
        call_safely(lambda: self.attempt.abandon())

    def on_message(self, response: object) -> None:
        attempt = self.attempt
        try:
            chunk, content_type = self._encode_response(messages.unwrap_message(response))
        except Exception:
            attempt.finish_unreadable()
            raise
        if not self._has_response:
            self._has_response = True
            self._headers[b"content-type"] = content_type
            attempt.on_response_headers(200, self._headers)
        attempt.feed(chunk)

    def on_status(
        self, code: int, details: str | None, initial_metadata: Metadata, trailing_metadata: Metadata
    ) -> None:
        """Finish the attempt. `details` only classifies a failure, and is never stored."""
        attempt, status, details = self.attempt, statuses.get_status(code), details or ""
        self._headers |= _encode_metadata(initial_metadata) | _encode_metadata(trailing_metadata)
        if code == statuses.OK_CODE:
            if not self._is_raw:  # the status proves that the stream is complete, unless it only relays another one
                attempt.response_state.generation_ended = True
            attempt.finish(BODY_READ)
        elif code == statuses.CANCELLED_CODE:
            attempt.finish(CLOSED)
        elif not self._has_response and statuses.is_not_sent(details):
            attempt.finish(NOT_SENT)
        elif not self._has_response and statuses.is_rejection(status, details, bool(trailing_metadata)):
            attempt.on_response_headers(status.http_status, self._headers)
            attempt.finish_with_body(to_json({"error": {"status": status.name}}))
        else:
            attempt.finish(Outcome("error", status.name))

    def _encode_response(self, message: Any) -> tuple[bytes, bytes]:
        """Return the chunk of the HTTP response that corresponds to `message`, and the response's content type."""
        if message is not None and message.DESCRIPTOR.full_name == _HTTP_BODY_TYPE:
            self._is_raw = True
            return message.data, message.content_type.encode()
        fields = {} if message is None else messages.convert_message(message, True, self._field_names)
        if self._is_streamed:
            return b"data: %b\n\n" % to_json(fields), b"text/event-stream"
        return to_json(fields), b"application/json"


def is_billable(method: bytes | str) -> bool:
    """Runs for every call of every service."""
    return methods.classify_method(_decode_method(method)) in ("metered", "flagged")


def start_call(
    cython_channel: object, target: bytes, method: bytes | str, request: object, metadata: Metadata, is_streamed: bool
) -> GrpcCall | None:
    """Return None if the call is not metered. `request` is None if requests are streamed. Raises `Refused`."""
    host, port = _parse_target(target)
    get_headers = partial(_encode_metadata, metadata)
    provider = account = None
    if owners := getattr(grpc_channels.get_marked_channel(cython_channel), coverage.OWNERS_ATTRIBUTE, None):
        provider, account = coverage.find_owner(owners, host, get_headers)
    elif not (coverage.all_clients_metered and delivery.is_active()):
        return None
    message = messages.unwrap_message(request)
    provider = provider or coverage.get_gateway_provider(host, port)
    route = methods.find_route(_decode_method(method), host, port, provider, message)
    if route is None or (route.endpoint and unknown_endpoints.is_declared_free(route.provider, route.endpoint)):
        return None
    route.streamed = is_streamed and not hasattr(message, "http_body")  # a raw body has its own `stream` setting
    attempt = admission.start_attempt(route, account, get_headers, call_safely(_encode_request, route, message) or b"")
    if attempt is None:
        return None
    nesting.mark_sent(attempt)  # nothing below gRPC's Python layer is tapped
    return GrpcCall(attempt, is_streamed)


def _encode_request(route: Route, message: Any) -> bytes:
    if message is None:
        return b""
    if route.role != "call":  # such a request has no prompt to read, and its hash identifies a retry
        return to_json({"model": route.model, "hash": hash(message.SerializeToString(deterministic=True))})
    if hasattr(message, "http_body"):
        return bytes(message.http_body.data)
    return to_json(messages.convert_message(message, False))


@lru_cache(maxsize=64)
def _parse_target(target: bytes) -> tuple[str, int | None]:
    """A target is `host:port`, `scheme:host:port` or `scheme://[authority]/host:port`."""
    address = target.decode(errors="replace")
    if "://" in address:
        address = address.rpartition("/")[2]
    elif address.startswith(_ADDRESS_SCHEMES):
        address = address.partition(":")[2].partition(",")[0]
    try:
        url = urlsplit(f"//{address}")
        return url.hostname or "", url.port
    except ValueError:  # such as `unix:name`
        return address, None


def _decode_method(method: bytes | str) -> str:
    return method.decode(errors="replace") if isinstance(method, bytes) else method


def _encode_metadata(metadata: Metadata) -> dict[bytes, bytes]:
    return {key.encode(): value.encode() for key, value in metadata or () if isinstance(value, str)}
