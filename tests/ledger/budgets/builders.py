"""Builders of budgets and of the sets that contain them."""

from tokenbook_ledger.budgets.catalog import load_budget_set
from tokenbook_ledger.budgets.store import save_budgets
from tokenbook_schemas.rules import Budget, RuleSet


def make_budget(name, limit_usd=10, period="day", **fields):
    return Budget(name=name, limit_usd=limit_usd, period=period, **fields)


def store_budgets(db, *budgets, rules=RuleSet(), actor="test"):  # noqa: B008
    return save_budgets(db, rules, dict(enumerate(budgets, 1)), actor)


def load_budgets(db, *file_budgets):
    return load_budget_set(db, RuleSet(budget=file_budgets))
