"""A budget's status as the console last reported it, and the exception of a refused call."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from tokenbook.refusal import Refused


class BudgetStatus(NamedTuple):
    """Truthy while calls are allowed. The fields that describe the budget are None when no budget applies."""

    allowed: bool
    known: bool
    """False until the console has answered for the tenant, feature and user in question."""
    budget: str | None = None
    period: str | None = None
    limit_usd: Decimal | None = None
    spent_usd: Decimal | None = None
    resets_at: datetime | None = None
    spent_is_partial: bool = False
    """Some calls are unpriced or lack usage, so `spent_usd` may be too low."""
    as_of: datetime | None = None
    """`spent_usd` includes every event that had reached Kafka by this time."""

    def __bool__(self) -> bool:
        return self.allowed

    @property
    def remaining_usd(self) -> Decimal | None:
        if self.limit_usd is None or self.spent_usd is None:
            return None
        return max(self.limit_usd - self.spent_usd, Decimal(0))


UNKNOWN_STATUS = BudgetStatus(allowed=True, known=False)


class BudgetExceeded(Refused):
    """`reason` is `unconfirmed` if the rest of the budget is held by spend that the ledger has not confirmed.

    It is `unreachable` if the console has not answered for the call's scope. `status` then describes no budget.
    """

    def __init__(self, status: BudgetStatus, reason: Literal["spent", "unconfirmed", "unreachable"] = "spent") -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        if self.reason == "unreachable":
            return (
                "Budgets cannot be checked: the console has not answered, and max_unchecked_calls allows no further"
                " call. Check the console, TOKENBOOK_URL and TOKENBOOK_TOKEN."
            )
        status = self.status
        spend = f"${status.spent_usd:f} of ${status.limit_usd:f} this {status.period}"
        if self.reason == "unconfirmed":
            return (
                f"Budget {status.budget!r} may be spent: the ledger shows {spend}, and has not confirmed recent calls."
                " If this persists, check the console and the worker with `tokenbook status`."
            )
        return f"Budget {status.budget!r} is spent: {spend}. It resets at {status.resets_at:%Y-%m-%d %H:%M} UTC."


def parse_status(budget: dict[str, Any] | None, as_of: datetime | None) -> BudgetStatus:
    """`budget` is that of one scope in a response."""
    if budget is None:
        return BudgetStatus(allowed=True, known=True, as_of=as_of)
    limit_usd, spent_usd = Decimal(budget["limit_usd"]), Decimal(budget["spent_usd"])
    return BudgetStatus(
        allowed=spent_usd < limit_usd,
        known=True,
        budget=budget["name"],
        period=budget["period"],
        limit_usd=limit_usd,
        spent_usd=spent_usd,
        resets_at=datetime.fromisoformat(budget["resets_at"]).astimezone(UTC),
        spent_is_partial=budget["spent_is_partial"],
        as_of=as_of,
    )


def select_tightest_status(statuses: Iterable[BudgetStatus]) -> BudgetStatus | None:
    """Return the status with the least remaining. On a tie, return the one that blocks calls for longest."""
    ranked = [
        (remaining_usd, -status.resets_at.timestamp(), index, status)
        for index, status in enumerate(statuses)
        if (remaining_usd := status.remaining_usd) is not None and status.resets_at
    ]
    return min(ranked)[-1] if ranked else None
