"""Describes budgets and their changes as plain text, for the CLI and the dashboard."""

from decimal import Decimal

from tokenbook_ledger.budgets.results import BudgetChange, BudgetState
from tokenbook_ledger.formatting import format_amount
from tokenbook_schemas.decimals import format_plain_decimal
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD, Budget

_SCOPE_NOUNS = frozendict(tenant="tenant", feature="feature", user_id="user")


def describe_scope(budget: Budget | BudgetState) -> str:
    scope = ((_SCOPE_NOUNS[key], getattr(budget, key)) for key in SCOPE_KEYS)
    parts = [f"each {noun}" if value == WILDCARD else f"{noun} {value}" for noun, value in scope if value]
    return ", ".join(parts) or "the whole ledger"


def describe_period(budget: Budget | BudgetState) -> str:
    return budget.period if budget.billing_day == 1 else f"{budget.period} from day {budget.billing_day}"


def describe_budget(budget: Budget) -> str:
    return f"{format_amount(budget.limit_usd)} per {describe_period(budget)} for {describe_scope(budget)}"


def describe_change(change: BudgetChange) -> str:
    """List each changed key with its old and new value."""
    if change.old and change.new:
        old, new = format_text_fields(change.old), format_text_fields(change.new)
        changed_keys = [key for key in new if old[key] != new[key]]
        return "; ".join(f"{key}: {old[key] or '(unset)'} → {new[key] or '(unset)'}" for key in changed_keys)
    budget = change.new or change.old
    return f"{'created' if change.new else 'removed'}: {describe_budget(budget) if budget else ''}"


def format_text_fields(budget: Budget) -> dict[str, str]:
    """The inverse of `parse_text_fields`."""
    return {key: _format_value(getattr(budget, key)) for key in Budget.model_fields}


def _format_value(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case Decimal():
            return format_plain_decimal(value)
        case tuple():
            return ",".join(map(str, value)) or "none"
    return str(value)
