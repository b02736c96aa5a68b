"""The pages that close a month and show its statement."""

from decimal import Decimal
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import APIRouter, Depends, Request, Response
from starlette.datastructures import UploadFile

from tokenbook_console.api.billing import Uploads
from tokenbook_console.api.context import Admin, Db, Reader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.listing import get_list_params
from tokenbook_console.dashboard.metered_links import StatementLinks
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import build_link
from tokenbook_console.dashboard.statement_lists import StatementPages, select_statement_rows
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.closing import links, statements
from tokenbook_ledger.billing.closing.overrides import InvalidAmount, InvoiceOverrides, parse_amount
from tokenbook_ledger.billing.closing.results import CheckName, Statement
from tokenbook_ledger.billing.closing.revenue import read_revenue
from tokenbook_ledger.billing.closing.statement_csv import build_statement_table
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)


async def _get_revenue_file(request: Request, _: Uploads) -> Upload | None:
    """`Uploads` authenticates and limits the body. A browser sends an empty file input as a file without a name."""
    part = (await request.form()).get("revenue")
    return Upload(part.filename, part.file) if isinstance(part, UploadFile) and part.filename else None


@router.get("/months/{month}")
def show_month(request: Request, _: Reader, db: Db, month: str) -> Response:
    days = DateRange.parse_month(month)
    return _render_month(request, db, days, FormState(), statements.preview_month(db, days, InvoiceOverrides()))


@router.post("/months/{month}")
def submit_month_form(
    request: Request,
    admin: Admin,
    db: Db,
    month: str,
    revenue_file: Annotated[Upload | None, Depends(_get_revenue_file)],
    form: SubmittedForm,
) -> Response:
    """The field `step` is `preview`, `confirm`, or `revenue` to replace the revenue of a closed month."""
    days, overrides = DateRange.parse_month(month), _parse_overrides(form)
    revenue: dict[str, Decimal] = {}
    with form.catch_errors("revenue"):
        if revenue_file:
            revenue = read_revenue(revenue_file, days)
        elif form["step"] == "revenue":
            raise UserError("Choose a file.")
    if form["step"] == "revenue" and not form.errors:
        statements.replace_revenue(db, days, revenue, admin.name)
        return build_redirect(_build_form_url(request, days), "The revenue is stored.")
    if not (preview := None if form.errors else _preview_entries(db, days, form, overrides, revenue)):
        return _render_month(request, db, days, form, statements.preview_month(db, days, InvoiceOverrides()))
    if preview.closed_at:
        return build_redirect(_build_form_url(request, days), f"{preview.closed_by} has already closed this month.")
    if form["step"] == "confirm" and (confirmation := _parse_confirmation(form, preview)):
        with form.catch_errors():
            statements.close_month(db, days, admin.name, overrides, revenue, confirmation)
            return build_redirect(_build_form_url(request, days), "The month is closed.")
    return _render_month(request, db, days, form, preview, is_previewed=True)


@router.get("/months/{month}/statement.csv")
def download_statement(request: Request, _: Reader, db: Db, month: str, tenant: str | None = None) -> Response:
    statement, searches = select_statement_rows(request, statements.load_statement(db, DateRange.parse_month(month)))
    filters = {"tenant": None if tenant is None else [tenant], "search": searches}
    file_stem = build_file_stem(f"statement-{statement.month}", filters)
    return build_csv_response(file_stem, *build_statement_table(statement, tenant))


def _build_field_name(kind: str, provider: str) -> str:
    """`kind` is a field of `InvoiceOverrides`. `provider` is percent-encoded, because the name is part of an id."""
    return f"{kind}-{quote(provider, safe='')}"


def _parse_overrides(form: FormState) -> InvoiceOverrides:
    terms: dict[str, list[str]] = {"invoice": [], "credits": [], "tax": []}
    for name in form.values:
        kind, _, provider = name.partition("-")
        if kind in terms and form[name]:
            with form.catch_errors(name):
                terms[kind].append(f"{unquote(provider)}={parse_amount(form[name])}")
    return InvoiceOverrides(**terms)


def _preview_entries(
    db: Database, month: DateRange, form: FormState, overrides: InvoiceOverrides, revenue: dict[str, Decimal]
) -> Statement | None:
    """Return None if the ledger rejects the entries. `form` then has the error."""
    try:
        return statements.preview_month(db, month, overrides, revenue)
    except UserError as error:
        name = _build_field_name("invoice", error.provider) if isinstance(error, InvalidAmount) else ""
        form.errors[name] = str(error)
        return None


def _parse_confirmation(form: FormState, preview: Statement) -> statements.Confirmation | None:
    """Return None if `form` does not confirm `preview`. `form` then has the errors."""
    acknowledged = [name for name in CheckName if form[f"acknowledge-{name}"]]
    if form["digest"] != preview.digest:
        form.errors[""] = statements.CHANGED_PREVIEW_MESSAGE
        form.values |= {f"acknowledge-{name}": "" for name in acknowledged}
        return None
    if any(check.name not in acknowledged for check in preview.blockers):
        form.errors["acknowledge"] = "Resolve or acknowledge each blocker. The month is still open."
    reason = form.parse_reason() if preview.blockers else ""
    return None if form.errors else statements.Confirmation(acknowledged, reason, preview.digest)


def _build_form_url(request: Request, month: DateRange) -> str:
    return build_link(links.build_month_path(month), {"provider": request.query_params.get("provider")})


def _render_month(
    request: Request,
    db: Database,
    month: DateRange,
    form: FormState,
    statement: Statement,
    *,
    is_previewed: bool = False,
) -> Response:
    """A statement always covers all providers. The query parameter `provider` is only passed on to other pages."""
    provider_params = {"provider": provider} if (provider := request.query_params.get("provider")) else {}
    return render_page(
        request,
        "statement.html" if statement.closed_at else "open_month.html",
        statement=statement,
        pages=StatementPages.from_request(request, statement),
        calls_links=StatementLinks.query_totals(db, statement, month),
        list_params=get_list_params(request),
        form=form,
        form_url=_build_form_url(request, month),
        is_previewed=is_previewed,
        build_field_name=_build_field_name,
        bills_url=links.build_page_link("/reconciliation", month, **provider_params),
        menu_params=links.build_period_params(month) | provider_params,
    )
