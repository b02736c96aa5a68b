"""Remembers recent failed attempts, so that a retry gets the `call_id` of its call.

The tap finds the failed attempt in the caller's thread or task. A retry reaches the gateway on any connection, so
here it is found by its URL, body, key and labels.
"""

from time import monotonic

from multidict import CIMultiDict

from tokenbook import attribution
from tokenbook.tap import retries
from tokenbook.tap.attempt import Attempt

_MAX_REQUESTS = 10_000
_MAX_FAILURES_PER_REQUEST = 100
_KEY_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")


class FailureIndex:
    def __init__(self) -> None:
        self._failures: dict[int, list[retries.Failure]] = {}
        """By the hash of a request, oldest first."""

    def add_failure(self, attempt: Attempt, url: object, headers: CIMultiDict[str], body: bytes) -> None:
        """An attempt without a `failure` was cancelled, which is how a client's timeout appears."""
        if event := attempt.event:
            cancellation = retries.Failure(event["call_id"], event.get("attempt", 1), attempt.route, None, monotonic())
            key = _hash_request(url, headers, body)
            earlier = self._failures.pop(key, [])[1 - _MAX_FAILURES_PER_REQUEST :]
            self._failures[key] = [*earlier, attempt.failure or cancellation]
            if len(self._failures) > _MAX_REQUESTS:
                del self._failures[next(iter(self._failures))]

    def pop_failure(self, url: object, headers: CIMultiDict[str], body: bytes) -> retries.Failure | None:
        """Return the failed attempt that this request retries, if there is one."""
        if not self._failures or (retry_count := headers.get("x-stainless-retry-count")) == "0":
            return None
        expired_at = monotonic() - retries.MAX_BACKOFF_SECONDS
        oldest_key = next(iter(self._failures))
        if self._failures[oldest_key][-1].failed_at < expired_at:
            del self._failures[oldest_key]
        key = _hash_request(url, headers, body)
        for failure in (failures := self._failures.get(key, [])):
            is_retried = failure.body_hash is not None if retry_count is None else retry_count == str(failure.attempt)
            if is_retried and failure.failed_at >= expired_at:
                failures.remove(failure)
                if not failures:
                    del self._failures[key]
                return failure
        return None


def _hash_request(url: object, headers: CIMultiDict[str], body: bytes) -> int:
    return hash((url, body, *map(headers.get, _KEY_HEADERS), repr(attribution.scope.get().labels)))
