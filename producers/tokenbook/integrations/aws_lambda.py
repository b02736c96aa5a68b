"""Flushes in AWS Lambda, which freezes all threads of a process as soon as its handler returns."""

import functools
from collections.abc import Callable
from typing import Any

from tokenbook import delivery

FLUSH_TIMEOUT_SECONDS = 5.0
DEADLINE_MARGIN_SECONDS = 0.25


def lambda_handler[**Parameters, Result](handler: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Flush after each invocation, even one that raises. The flush ends before the function's deadline."""

    @functools.wraps(handler)
    def invoke_and_flush(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return handler(*args, **kwargs)
        finally:
            context = args[1] if len(args) > 1 else kwargs.get("context")
            delivery.flush_events(_compute_flush_timeout(context), retry_until_timeout=False)

    return invoke_and_flush


def _compute_flush_timeout(context: Any) -> float:
    try:
        remaining_seconds = float(context.get_remaining_time_in_millis()) / 1000
    except AttributeError, TypeError, ValueError:  # a test passed None or a stub as the context
        return FLUSH_TIMEOUT_SECONDS
    return min(FLUSH_TIMEOUT_SECONDS, remaining_seconds - DEADLINE_MARGIN_SECONDS)
