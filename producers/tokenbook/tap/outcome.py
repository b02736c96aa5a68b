"""The outcome of a finished attempt, and its events."""

from math import ceil
from typing import Literal, NamedTuple

from tokenbook.dialects.base import Headers, ResponseState
from tokenbook.dialects.bodies import BodyReader
from tokenbook.dialects.call_events import build_call_events
from tokenbook.dialects.routes import Route
from tokenbook.dialects.streams import LineStreamReader
from tokenbook.dialects.values import EventFields, extract_error_code, to_label
from tokenbook.tap import unknown_endpoints
from tokenbook_schemas.limits import ERROR_NOT_SENT, MAX_DURATION_MS

_REQUEST_ID_HEADERS = (
    *(b"x-request-id", b"request-id", b"x-amzn-requestid", b"apim-request-id", b"x-generation-id"),
    *(b"mistral-correlation-id", b"x-ds-trace-id", b"x-debug-trace-id", b"x-litellm-call-id"),
)
_NOT_SENT_ERROR_TYPES = (
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
    *("ClientConnectorError", "ConnectionTimeoutError", "ClientHttpProxyError"),  # aiohttp
    *("EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError"),  # botocore and urllib3
    *("ConnectionRefusedError", "gaierror", "SSLCertVerificationError"),  # http.client
)


class Outcome(NamedTuple):
    status: Literal["ok", "error", "cancelled"]
    error_type: str | None = None

    @classmethod
    def from_exception(cls, error: BaseException) -> Outcome:
        if isinstance(error, GeneratorExit):
            return CLOSED
        if not isinstance(error, Exception):  # such as `CancelledError` and `KeyboardInterrupt`
            return cls("cancelled", to_label(type(error).__name__))
        cause = getattr(error.args[0], "reason", None) if error.args else None  # where requests keeps urllib3's error
        if any(base.__name__ in _NOT_SENT_ERROR_TYPES for base in (*type(error).__mro__, *type(cause).__mro__)):
            return cls("error", ERROR_NOT_SENT)
        return cls("error", to_label(type(error).__name__))


BODY_READ = Outcome("ok")
CLOSED = Outcome("cancelled")


def compute_elapsed_ms(started_at: float, timestamp: float) -> int:
    return min(ceil((timestamp - started_at) * 1000), MAX_DURATION_MS)


def set_outcome_fields(
    event: EventFields, state: ResponseState, headers: Headers, reader: BodyReader | None, outcome: Outcome
) -> None:
    """Set `status`, `error_type` and `request_id`. A stream's frames decide if it is complete, whoever closed it."""
    http_status = event.get("http_status", 0)
    has_final_usage = state.generation_ended and state.usage_is_final
    if http_status >= 300:
        aws_error_type = headers.get(b"x-amzn-errortype", b"").partition(b":")[0].decode("latin-1")
        aws_code = extract_error_code({"code": aws_error_type})
        outcome = Outcome("error", aws_code or state.error or f"http_{http_status}")
    elif state.error:
        outcome = Outcome("error", state.error)
    elif state.stream_closed or (outcome.status == "cancelled" and has_final_usage):
        outcome = BODY_READ
    elif outcome is BODY_READ and isinstance(reader, LineStreamReader) and not state.generation_ended:
        outcome = Outcome("error", "incomplete_stream")
    event["status"] = outcome.status
    if outcome.error_type:
        event["error_type"] = outcome.error_type
    if request_id := find_request_id(headers):
        event["request_id"] = request_id.decode("latin-1")


def find_request_id(headers: Headers) -> bytes:
    for name in _REQUEST_ID_HEADERS:
        if name in headers:
            return headers[name][:128]
    return b""


def build_attempt_events(
    event: EventFields, route: Route, state: ResponseState, reader: BodyReader | None, body: bytes
) -> list[EventFields]:
    """Return `event`, followed by one event for each separately billed part."""
    events = build_call_events(event, route.dialect, route.role, state, reader, body)
    is_unknown = route.endpoint and not (state.is_gateway_cache_hit or state.job_id)
    return unknown_endpoints.mark_events_incomplete(events) if is_unknown else events
