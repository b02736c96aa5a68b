"""The lists of budgets: their spend, definitions and changes. Queries page them, because there can be millions."""

from collections.abc import Sequence
from typing import Any

from fastapi import Request

from tokenbook_console.dashboard.alert_views import build_budget_url
from tokenbook_console.dashboard.listing import ListPage, ListSpec, ListState
from tokenbook_ledger.budgets import reports, store
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.reports import BudgetFilter, BudgetOrder
from tokenbook_ledger.budgets.results import BudgetChange, BudgetDefinition, BudgetReport, BudgetState
from tokenbook_ledger.storage.database import Database

_PAGE_SIZE = 25
_SEARCH_HINT = "name, tenant, feature or user"
_SORT_COLUMNS = frozendict(name="name", limit="limit_usd", used="used", billed="billed_cost_usd")
SPEND = ListSpec("spend", "budget", _SORT_COLUMNS, "-used", _SEARCH_HINT, _PAGE_SIZE)
DEFINITIONS = ListSpec("definitions", "definition", ("name", "limit"), "name", _SEARCH_HINT, _PAGE_SIZE)
CHANGES = ListSpec("changes", "change", store.HISTORY_SORT_COLUMNS, "-time", "budget or token", _PAGE_SIZE)


def query_spend_context(request: Request, db: Database, budgets: BudgetSet, tenant: str | None) -> dict[str, Any]:
    """Return the variables of `budget_spend.html`."""
    loaded_reports: list[BudgetReport] = []

    def load_rows(state: ListState) -> tuple[Sequence[BudgetState], int]:
        budget_filter = BudgetFilter(tenant=tenant, search=state.search)
        report = reports.query_budget_report(
            db, budgets, budget_filter, state.page_size, state.offset, build_budget_order(state)
        )
        loaded_reports.append(report)
        return report.rows, report.row_count

    page = SPEND.query_page(request, load_rows)
    has_budgets = bool(budgets.layouts)
    return {"spend": page, "report": loaded_reports[-1], "has_budgets": has_budgets, "budget_url": build_budget_url}


def query_definitions_page(request: Request, db: Database, budgets: BudgetSet) -> ListPage[BudgetDefinition]:
    def load_rows(state: ListState) -> tuple[Sequence[BudgetDefinition], int]:
        definitions = reports.query_definitions(
            db, budgets, BudgetFilter(search=state.search), state.page_size, state.offset, build_budget_order(state)
        )
        return definitions.rows, definitions.row_count

    return DEFINITIONS.query_page(request, load_rows)


def query_changes_page(request: Request, db: Database, name: str | None = None) -> ListPage[BudgetChange]:
    def load_rows(state: ListState) -> tuple[Sequence[BudgetChange], int]:
        order = (state.sort_key, state.is_descending)
        history = store.query_history(db, name, state.page_size, state.offset, state.search, order)
        return history.rows, store.count_changes(db, name, state.search)

    return CHANGES.query_page(request, load_rows)


def build_budget_order(state: ListState) -> BudgetOrder:
    return BudgetOrder(_SORT_COLUMNS[state.sort_key], state.is_descending)
