from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, Request, Response

from tokenbook_console.api.budgets import Budgets
from tokenbook_console.api.context import Admin, Db, TenantReader
from tokenbook_console.dashboard import budget_lists
from tokenbook_console.dashboard.forms import build_redirect
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.budgets import descriptions, reports, store
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.input_formats import parse_text_fields, validate_budget
from tokenbook_ledger.budgets.reports import BudgetFilter
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import Budget

router = APIRouter(route_class=PageRoute)

_REFRESH_SECONDS = 60
_NEW_FIELDS = frozendict(
    descriptions.format_text_fields(Budget.model_construct(name="", period="month", limit_usd=None))
)


async def _read_fields(request: Request) -> dict[str, str]:
    form = await request.form()
    return {key: str(form.get(key, "")) for key in Budget.model_fields}


@router.get("/budgets")
def show_budgets(request: Request, db: Db, reader: TenantReader, budgets: Budgets) -> Response:
    """A tenant-scoped reader sees only its spend, because the other sections may name any tenant."""
    has_all_tenants = reader.tenant is None
    return render_page(
        request,
        "budgets.html",
        **budget_lists.query_spend_context(request, db, budgets, reader.tenant),
        definitions=budget_lists.query_definitions_page(request, db, budgets) if has_all_tenants else None,
        history=budget_lists.query_changes_page(request, db) if has_all_tenants else None,
        descriptions=descriptions,
        refresh_seconds=_REFRESH_SECONDS,
    )


@router.get("/budgets/edit")
def show_budget_form(request: Request, db: Db, _: Admin, budgets: Budgets, name: str | None = None) -> Response:
    """Without `name`, the form creates a budget."""
    if not name:
        return _render_form(request, db, _NEW_FIELDS, is_new=True)
    if not (budget := _find_stored_budget(db, budgets, name)):
        raise NotFound(f"No stored budget is named {name!r}.")
    return _render_form(request, db, descriptions.format_text_fields(budget), is_new=False)


@router.post("/budgets")
def submit_budget_form(
    request: Request,
    db: Db,
    admin: Admin,
    budgets: Budgets,
    fields: Annotated[dict[str, str], Depends(_read_fields)],
    operation: Annotated[str, Form(pattern="^(create|update|remove)$")],
) -> Response:
    name = fields["name"]
    if operation == "remove":
        store.remove_budget(db, budgets.rules, name, admin.name)
        message = f"Removed {name}."
    else:
        try:
            budget = validate_budget(parse_text_fields(fields) | ({"name": name} if operation == "update" else {}))
            if operation == "create" and _find_stored_budget(db, budgets, budget.name):
                raise UserError("name: a stored budget already has this name. Edit it, or choose another name.")
            store.save_budgets(db, budgets.rules, {0: budget}, admin.name)
        except UserError as error:
            return _render_form(request, db, fields, is_new=operation == "create", errors=str(error))
        message = f"{budget.name}: {descriptions.describe_budget(budget)}."
    return build_redirect("/budgets", message)


def _find_stored_budget(db: Database, budgets: BudgetSet, name: str) -> Budget | None:
    rows = reports.query_definitions(db, budgets, BudgetFilter(name=name, source="stored"), 1).rows
    return rows[0].budget if rows else None


def _render_form(
    request: Request, db: Database, fields: Mapping[str, str], *, is_new: bool, errors: str = ""
) -> Response:
    history = None if is_new else budget_lists.query_changes_page(request, db, fields["name"])
    context: dict[str, Any] = {"fields": fields, "is_new": is_new, "errors": errors.splitlines(), "history": history}
    return render_page(request, "budget_form.html", **context, descriptions=descriptions)
