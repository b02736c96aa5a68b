"""Budgets, their spend and their audit log, as the API returns them."""

from typing import Literal

from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp
from tokenbook_schemas.rules import Budget, BudgetPeriod

type BudgetSource = Literal["file", "stored"]


class BudgetState(ResultModel):
    """The spend of one scope under one budget, in the current period."""

    name: str
    source: BudgetSource
    tenant: str | None
    feature: str | None
    user_id: str | None
    limit_usd: ExactDecimal
    count_estimates: bool
    unpriced_call_usd: ExactDecimal
    billed_cost_usd: ExactDecimal
    estimated_cost_usd: ExactDecimal
    assumed_cost_usd: ExactDecimal
    """`unpriced_call_usd` for each of `unpriced_calls` and `unestimated_calls`."""
    unpriced_calls: int
    missing_usage_calls: int
    unestimated_calls: int
    """Those of `missing_usage_calls` that have no estimated cost."""
    partial_usage_calls: int
    spent_usd: ExactDecimal
    """The billed cost, plus the estimated and assumed costs if `count_estimates` is true."""
    spent_is_partial: bool
    """The provider may have billed more than `billed_cost_usd`."""
    used: float
    """`spent_usd` divided by `limit_usd`."""
    exceeded: bool
    period: BudgetPeriod
    billing_day: int
    starts_at: Timestamp
    resets_at: Timestamp


class BudgetReport(ResultModel):
    rows: list[BudgetState]
    """By descending `used`."""
    row_count: int
    """The number of rows on all pages."""
    truncated: bool
    """More rows follow this page."""
    partial_reasons: list[str]
    """Describes records that never became events or have expired. They make the rows of their period partial."""
    problems: list[str]
    """Describes stored budgets that do not apply, or that name an unknown channel."""
    data_through: Timestamp | None


class BudgetDefinition(ResultModel):
    budget: Budget
    source: BudgetSource
    problem: str | None
    """Why a stored budget does not apply."""


class BudgetDefinitions(ResultModel):
    rows: list[BudgetDefinition]
    """By name."""
    row_count: int
    """The number of rows on all pages."""
    truncated: bool
    """More rows follow this page."""
    problems: list[str]
    """The same as in `BudgetReport`."""


class BudgetUpdate(ResultModel):
    created: int
    changed: int
    unchanged: int


class BudgetChange(ResultModel):
    revision: int
    """The same for all changes of one request."""
    at: Timestamp
    actor: str
    name: str
    old: Budget | None
    """Null if the budget was created."""
    new: Budget | None
    """Null if the budget was removed."""


class BudgetHistory(ResultModel):
    rows: list[BudgetChange]
    """Newest first."""
    truncated: bool
    """More rows follow this page."""
