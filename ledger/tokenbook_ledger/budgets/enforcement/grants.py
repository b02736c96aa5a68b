"""Divides what remains of one scope's budgets among the processes that claim it. Amounts are in 10^-9 dollars.

The ledger's spend plus every lease's outstanding amount never exceeds `CEILING_PERCENT` of a limit through a grant.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from math import ceil
from typing import NamedTuple

from tokenbook_ledger.budgets.enforcement.results import BudgetClaim, BudgetGrant, ScopeBudget
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_schemas.budget_protocol import MAX_NANOUSD, NANOUSD_PER_USD

CEILING_PERCENT = 102
"""Above 100, so that the spend reaches the limit although some grants are unused."""
IDLE_GRANT_POOL_PERCENT = 8
"""Of the limit: the most that processes hold without spending it."""
IDLE_GRANT_PERCENT = 3
"""Of the available amount, divided among the processes."""


class Holding(NamedTuple):
    """The running totals of one lease."""

    granted: int = 0
    used: int = 0
    confirmed: int = 0
    """The part of `used` that the ledger's spend is known to include."""

    @property
    def outstanding(self) -> int:
        return max(self.granted - self.confirmed, 0)

    @property
    def unused(self) -> int:
        return self.granted - self.used


class ScopeAllocator:
    """Handles one batch of claims. `budgets` are the scope's, and must not be empty."""

    def __init__(self, budgets: Sequence[BudgetState], holdings: Mapping[int, Holding]) -> None:
        tightest = min(
            budgets, key=lambda state: (max(state.limit_usd - state.spent_usd, 0), -state.resets_at.timestamp())
        )
        self._budget = ScopeBudget(**tightest.model_dump(include=set(ScopeBudget.model_fields)))
        self._is_spent = tightest.exceeded
        self._limit = min(_to_nanousd(state.limit_usd) for state in budgets)
        self._headroom = min(
            _to_nanousd(state.limit_usd * CEILING_PERCENT / 100 - state.spent_usd) for state in budgets
        )
        self._unpriced_cost = max(_to_nanousd(state.unpriced_call_usd * state.count_estimates) for state in budgets)
        self.holdings = dict(holdings)
        """By lease id. After `allocate_grants`, the entries of its claims are to be stored."""

    def allocate_grants(self, claims: Sequence[BudgetClaim]) -> list[BudgetGrant]:
        holdings = self.holdings
        for claim in claims:
            confirmed = holdings.get(claim.lease_id, Holding()).confirmed
            holdings[claim.lease_id] = Holding(_get_committed(claim), claim.used_nanousd, confirmed)
        holder_ids = {lease_id for lease_id, holding in holdings.items() if holding.outstanding}
        holder_count = max(len(holder_ids | {claim.lease_id for claim in claims if claim.reserve_nanousd}), 1)
        available = self._headroom - sum(holding.outstanding for holding in holdings.values())
        unused = sum(holding.unused for holding in holdings.values())
        grants = []
        for claim in claims:
            holding = holdings[claim.lease_id]
            own_available = 0 if self._is_spent else max(available + holding.unused, 0)
            amount = idle_grant = 0
            if claim.reserve_nanousd:
                pool = max(self._limit * IDLE_GRANT_POOL_PERCENT // 100 - (unused - holding.unused), 0)
                idle_grant = own_available * IDLE_GRANT_PERCENT // 100 // holder_count
                idle_grant = min(max(idle_grant, claim.reserve_nanousd), pool // 2)
                amount = min(max(claim.requested_nanousd, idle_grant), -(-own_available // (holder_count + 1)))
            increase = max(amount - holding.unused, 0)
            holdings[claim.lease_id] = holding._replace(granted=holding.granted + increase)
            available, unused = available - increase, unused + increase
            # The allowance of a spent budget applies only once its period has ended.
            outage = (self._limit if self._is_spent else own_available - amount) // (2 * holder_count)
            grants.append(
                BudgetGrant(
                    budget=self._budget,
                    granted_nanousd=claim.used_nanousd + amount,
                    idle_grant_nanousd=min(idle_grant, amount),
                    outage_nanousd=outage,
                    unpriced_call_nanousd=self._unpriced_cost,
                )
            )
        return grants

    def trim_grants(
        self, claims: Sequence[BudgetClaim], grants: Sequence[BudgetGrant], stored: Mapping[int, Holding]
    ) -> list[BudgetGrant]:
        """Withdraw the increases that exceed the ceiling together with those that another console stored meanwhile.

        `stored` is read after this batch is written, so of two concurrent consoles at least one sees the other.
        """
        excess = sum(holding.outstanding for holding in stored.values()) - self._headroom
        trimmed = []
        for claim, grant in zip(claims, grants, strict=True):
            if (reduction := min(excess, grant.granted_nanousd - _get_committed(claim))) > 0:
                excess -= reduction
                changes = {"granted_nanousd": grant.granted_nanousd - reduction, "outage_nanousd": 0}
                trimmed.append(grant.model_copy(update=changes))
            else:
                trimmed.append(grant)
        return trimmed


def has_increase(claim: BudgetClaim, grant: BudgetGrant) -> bool:
    return grant.granted_nanousd > _get_committed(claim)


def is_contended(claim: BudgetClaim, grant: BudgetGrant) -> bool:
    """Whether a budget that is not spent could not cover the request."""
    is_open = grant.budget is not None and grant.budget.spent_usd < grant.budget.limit_usd
    return is_open and grant.granted_nanousd - claim.used_nanousd < claim.requested_nanousd


def _get_committed(claim: BudgetClaim) -> int:
    return max(claim.used_nanousd, claim.held_nanousd)


def _to_nanousd(usd: Decimal) -> int:
    return min(ceil(usd * NANOUSD_PER_USD), MAX_NANOUSD)
