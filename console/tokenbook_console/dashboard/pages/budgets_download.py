"""The CSV of the budgets' spend in their current periods."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.budgets import Budgets
from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.budget_lists import SPEND, build_budget_order
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.rendering import PageRoute
from tokenbook_ledger.budgets.reports import BudgetFilter, query_budget_report
from tokenbook_ledger.budgets.results import BudgetState
from tokenbook_ledger.errors import UserError

router = APIRouter(route_class=PageRoute)

_MAX_ROWS = 100_000


@router.get("/budgets.csv")
def download_budget_spend(request: Request, db: Db, reader: TenantReader, budgets: Budgets) -> Response:
    state = SPEND.parse_state(request)
    budget_filter = BudgetFilter(tenant=reader.tenant, search=state.search)
    report = query_budget_report(db, budgets, budget_filter, _MAX_ROWS, order=build_budget_order(state))
    if report.row_count > _MAX_ROWS:
        raise UserError(f"Over {_MAX_ROWS:,} budgets match. Search for a name or a tenant.")
    file_stem = build_file_stem("budgets", {"search": state.search, "on": f"{datetime.now(UTC):%Y-%m-%d}"})
    return build_csv_response(file_stem, list(BudgetState.model_fields), map(dict, report.rows))
