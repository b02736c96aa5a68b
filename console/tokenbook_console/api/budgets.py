from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from starlette.concurrency import run_in_threadpool

from tokenbook_console.api.bodies import read_body, set_body_limit
from tokenbook_console.api.context import Admin, Caches, Db, Reader, TenantReader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.openapi import describe_lines_body
from tokenbook_ledger.budgets import input_formats, reports, store
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.reports import BudgetFilter
from tokenbook_ledger.budgets.results import BudgetChange, BudgetDefinitions, BudgetHistory, BudgetReport, BudgetUpdate
from tokenbook_schemas.rules import Budget

router = APIRouter(prefix="/v1/budgets", tags=["budgets"])

Limit = Annotated[int, Query(ge=1, le=250_000)]
Offset = Annotated[int, Query(ge=0, le=10_000_000)]

_BUSY_DESCRIPTION = "Another request is changing the budgets."
_PUT_ERRORS = describe_errors(
    {400: "A line is invalid. Nothing was stored.", 413: "The body is too large.", 503: _BUSY_DESCRIPTION}
)
_DELETE_ERRORS = describe_errors(
    {400: "The budget is in the rules file.", 404: "No stored budget has the name.", 503: _BUSY_DESCRIPTION}
)
_PUT_BODY = describe_lines_body("application/jsonl", Budget, "One budget on each line.")


def _load_budgets(caches: Caches) -> BudgetSet:
    return caches.budgets.load_budgets(caches.rule_sets.load_rules())


def _build_permitted_filter(reader: TenantReader, budget_filter: Annotated[BudgetFilter, Depends()]) -> BudgetFilter:
    return budget_filter if reader.tenant is None else replace(budget_filter, tenant=reader.tenant)


Budgets = Annotated[BudgetSet, Depends(_load_budgets)]
PermittedFilter = Annotated[BudgetFilter, Depends(_build_permitted_filter)]


@router.get("")
def get_budgets(
    db: Db, budget_filter: PermittedFilter, budgets: Budgets, limit: Limit = 1000, offset: Offset = 0
) -> BudgetReport:
    """The spend against each budget in its current period, by descending utilization."""
    return reports.query_budget_report(db, budgets, budget_filter, limit, offset)


@router.get("/definitions")
def get_budget_definitions(
    db: Db, budget_filter: PermittedFilter, budgets: Budgets, limit: Limit = 1000, offset: Offset = 0
) -> BudgetDefinitions:
    """The budgets of the rules file and the stored budgets, by name and without spend."""
    return reports.query_definitions(db, budgets, budget_filter, limit, offset)


@router.get("/history")
def get_budget_history(
    db: Db,
    _: Reader,
    name: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    offset: Offset = 0,
) -> BudgetHistory:
    """The audit log of the stored budgets, newest first."""
    return store.query_history(db, name, limit, offset)


@router.put("", responses=_PUT_ERRORS, openapi_extra=_PUT_BODY)
async def put_budgets(db: Db, admin: Admin, caches: Caches, request: Request) -> BudgetUpdate:
    """Create or replace budgets by name, all or none. Each line is a JSON object with the keys of `[[budget]]`."""
    set_body_limit(request, input_formats.MAX_REQUEST_BYTES)
    budgets = await run_in_threadpool(input_formats.parse_request_body, await read_body(request))
    return await run_in_threadpool(lambda: store.save_budgets(db, caches.rule_sets.load_rules(), budgets, admin.name))


@router.delete("/{name:path}", responses=_DELETE_ERRORS)
def delete_budget(db: Db, admin: Admin, caches: Caches, name: str) -> BudgetChange:
    """Remove a stored budget. The response has its last values."""
    return store.remove_budget(db, caches.rule_sets.load_rules(), name, admin.name)
