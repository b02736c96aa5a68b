"""Decides whether a response only repeats that of a call made inside the transport, as a translation does."""

from collections.abc import Iterable

from tokenbook.dialects.base import ResponseState
from tokenbook.tap.attempt import Attempt

_COUNTERS = ("billed_input_tokens", "billed_output_tokens")


def has_same_response_id(attempt: Attempt, others: Iterable[Attempt]) -> bool:
    response_id = attempt.response_state.response_id
    return bool(response_id) and any(other.response_state.response_id == response_id for other in others)


def is_repeated_response(outer: Attempt, inner: Attempt, has_same_body: bool, is_stream: bool) -> bool:
    """`is_stream`: `inner` is streamed, or was unread when the transport returned. A guard's response is neither."""
    outer_state, inner_state = outer.response_state, inner.response_state
    is_same_api = outer.route.operation == inner.route.operation
    has_ids = bool(outer_state.response_id and inner_state.response_id)
    if has_ids and outer_state.response_id == inner_state.response_id:
        return True
    if has_same_body:
        return not has_ids and outer.is_successful == inner.is_successful
    if outer_state.usage is None:
        return outer.is_successful == inner.is_successful and (is_stream or not outer.is_successful)
    matches = _compare_counters(outer_state, inner_state)
    if is_same_api:
        return bool(matches) and all(matches) and (not has_ids or outer_state.model == inner_state.model)
    return any(matches)  # APIs differ in whether a counter includes cached or reasoning tokens


def _compare_counters(outer: ResponseState, inner: ResponseState) -> list[bool]:
    outer_usage, inner_usage = outer.usage or {}, inner.usage or {}
    return [outer_usage[name] == inner_usage.get(name) for name in _COUNTERS if outer_usage.get(name)]
