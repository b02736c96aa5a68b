"""Assigns one `call_id` to all attempts of a call. Few SDKs send a call id, and some do not mark retries."""

from time import monotonic
from typing import NamedTuple

from tokenbook.dialects.base import Headers
from tokenbook.dialects.routes import Route

MAX_BACKOFF_SECONDS = 120
MAX_ATTEMPTS = 65535


class Failure(NamedTuple):
    """An attempt that an SDK might retry, from the same thread or task."""

    call_id: str
    attempt: int
    route: Route
    body_hash: int | None
    """None if the status is not retryable, so that only a request that is marked as a retry can match."""
    failed_at: float


def is_retryable_status(http_status: int | None) -> bool:
    return http_status is None or http_status in (408, 409, 429) or http_status >= 500


def identify_attempt(route: Route, headers: Headers, body: bytes, failure: Failure | None) -> tuple[str, int] | None:
    """Return the call id and the attempt number, or None for a first attempt without an id from its SDK."""
    retry_count = headers.get(b"x-stainless-retry-count")
    if retry_count == b"0":
        return None
    if invocation_id := headers.get(b"amz-sdk-invocation-id"):
        attempt = headers.get(b"amz-sdk-request", b"").partition(b"attempt=")[2].partition(b";")[0]
        return invocation_id[:64].decode("latin-1"), min(int(attempt), MAX_ATTEMPTS) if attempt.isdigit() else 1
    if failure is None or failure.route != route:
        return None
    is_expired = monotonic() - failure.failed_at > MAX_BACKOFF_SECONDS
    if retry_count is None and (failure.body_hash != hash(body) or is_expired):
        return None
    return failure.call_id, min(failure.attempt + 1, MAX_ATTEMPTS)
