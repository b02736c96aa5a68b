"""Limits the calls in scopes for which the console has not answered. Their rates may be unknown, so it counts calls."""

from collections.abc import Sequence

from tokenbook import settings
from tokenbook.budgets.state import BudgetExceeded, BudgetStatus
lazy from tokenbook.budgets.lease import Lease

DEFAULT_MAX_CALLS = 1000

max_calls = DEFAULT_MAX_CALLS


def resolve_max_calls(argument: int | None) -> int:
    """`argument` defaults to its variable. Raises `ValueError` unless the value is a non-negative integer."""
    value = settings.read_variable("MAX_UNCHECKED_CALLS") or DEFAULT_MAX_CALLS if argument is None else argument
    if not str(value).isdecimal():
        raise ValueError(f"max_unchecked_calls (TOKENBOOK_MAX_UNCHECKED_CALLS) must be an integer >= 0, not {value!r}")
    return int(value)


def count_call(leases: Sequence[Lease]) -> None:
    """Count a call in each of `leases` that has no answer. Raises `BudgetExceeded` if one has reached `max_calls`."""
    unanswered = [lease for lease in leases if not lease.has_answer]
    if any(lease.unchecked_call_count >= max_calls for lease in unanswered):
        raise BudgetExceeded(BudgetStatus(allowed=False, known=False), "unreachable")
    for lease in unanswered:
        lease.unchecked_call_count += 1
