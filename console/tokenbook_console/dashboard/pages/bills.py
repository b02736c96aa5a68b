"""Stored bills and their reconciliation, and the form that imports a bill."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.billing import Uploads
from tokenbook_console.api.context import Admin, Db, Reader
from tokenbook_console.dashboard import charts
from tokenbook_console.dashboard.bill_lists import ACCOUNTS, BILLS, CAUSES, MAX_OPERATIONS, OPERATIONS, EffectPages
from tokenbook_console.dashboard.bill_scope import BillScope, Scope
from tokenbook_console.dashboard.forms import FormState, SubmittedForm, build_redirect
from tokenbook_console.dashboard.metered_links import ReconciliationLinks
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.billing.bills import history, store
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.billing.bills.results import BillImport, StoredBill
from tokenbook_ledger.billing.reconciliation import report
from tokenbook_ledger.billing.reconciliation.display import round_for_display
from tokenbook_ledger.billing.reconciliation.results import Reconciliation
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.periods import DAY, DateFilter, parse_timestamp
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.limits import MAX_LABEL_CHARS

router = APIRouter(route_class=PageRoute)

_DEFAULT_LOOKBACK = timedelta(days=30)


@router.get("/reconciliation")
def show_reconciliation(request: Request, _: Reader, db: Db, scope: Scope) -> Response:
    start, end = scope.date_filter.start, scope.date_filter.end
    # An open-ended period, such as the last 30 days, is not that of a bill.
    period = {"first_day": str(start), "last_day": str(end - DAY)} if start and end else {}
    return _render_bills(request, db, scope, FormState(period | {"account": scope.account or ""}))


@router.post("/reconciliation")
def upload_bills(
    request: Request, admin: Admin, db: Db, scope: Scope, uploads: Uploads, form: SubmittedForm
) -> Response:
    """The browser sends the files with the preview, and again with the confirmation."""
    options, result = _parse_read_options(form), None
    if not uploads:
        form.errors["file"] = "Choose a bill to upload."
    if not form.errors:
        is_confirmed = form["step"] == "confirm"
        operation = OperationRequest(admin.name, "", not is_confirmed, form["digest"] if is_confirmed else None)
        with form.catch_errors():
            result = report.reconcile_files(db, uploads, operation, options, scope.tolerance)
    if result and result.bill_import and result.bill_import.bill:
        message = f"Imported {', '.join(file.name for file in result.files)}. The history below can undo this."
        return build_redirect(_select_imported_scope(scope, options, result, result.bill_import).build_url(), message)
    return _render_bills(request, db, scope, form, preview=result)


def _parse_read_options(form: FormState) -> ReadOptions:
    """Record each invalid field in `form.errors`. The result is valid only if there is none."""
    days, options = {}, ReadOptions()
    for name, offset in (("first_day", timedelta()), ("last_day", DAY)):
        with form.catch_errors(name):
            days[name] = parse_timestamp(form[name]).date() + offset if form[name] else None
    date_filter = DateFilter(days.get("first_day"), days.get("last_day"))
    if date_filter.start and date_filter.end and date_filter.start >= date_filter.end:
        form.errors["last_day"] = "The last day must not be before the first day."
    if len(form["account"]) > MAX_LABEL_CHARS:
        form.errors["account"] = f"An account has at most {MAX_LABEL_CHARS} characters."
    values = {name: form[name] for name in ("account", "currency", "exchange_rate", "sheet")}
    for name, value in values.items():
        with form.catch_errors(name):
            ReadOptions.parse(date_filter, **{name: value})
    with suppress(UserError):
        options = ReadOptions.parse(date_filter, **values)
    return options


def _select_imported_scope(
    scope: BillScope, options: ReadOptions, result: Reconciliation, bill_import: BillImport
) -> BillScope:
    """Take the period and the account from the form. Keep the provider, unless that would hide the imported bill."""
    requested = options.date_filter
    return replace(
        scope,
        date_filter=DateFilter(requested.start or result.start, requested.end or result.end),
        provider=scope.provider if scope.provider in {change.provider for change in bill_import.changes} else None,
        account=options.account or None,
    )


def reconcile_scope(db: Database, scope: BillScope, bills: Sequence[StoredBill]) -> Reconciliation | None:
    """`bills` are those of `scope`, latest first. Without a period, compare their last `_DEFAULT_LOOKBACK`."""
    if bills:
        has_period = scope.date_filter != DateFilter()
        date_filter = scope.date_filter if has_period else DateFilter(bills[0].last_day - _DEFAULT_LOOKBACK)
        with suppress(NotFound):
            return report.reconcile_stored(db, date_filter, scope.account, scope.tolerance, scope.provider)
    return None


def _render_bills(
    request: Request, db: Database, scope: BillScope, form: FormState, preview: Reconciliation | None = None
) -> Response:
    all_bills = store.list_stored_bills(db)
    bills = list(filter(scope.matches_bill, all_bills))
    result = preview or reconcile_scope(db, scope, bills)
    rounded = result and round_for_display(result, merge_causes=False)
    operations = history.list_bill_history(db, MAX_OPERATIONS, provider=scope.provider)
    effect = preview and preview.bill_import
    return render_page(
        request,
        "reconciliation.html",
        scope=scope,
        form=form,
        preview=preview,
        preview_pages=effect and EffectPages.from_request(request, effect, "preview"),
        report=rounded,
        causes=rounded and CAUSES.paginate_rows(request, rounded.causes),
        accounts=rounded and ACCOUNTS.paginate_rows(request, rounded.accounts),
        calls_links=result and ReconciliationLinks.query_totals(db, result),
        unrounded_report=result,
        chart=_build_daily_chart(db, result) if result and result.invoiced_usd is not None else None,
        bills=BILLS.paginate_rows(request, bills),
        has_bills=bool(all_bills),
        operations=OPERATIONS.paginate_rows(request, operations),
        is_history_truncated=len(operations) == MAX_OPERATIONS,
    )


def _build_daily_chart(db: Database, result: Reconciliation) -> charts.Chart:
    invoiced, metered = defaultdict[str, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
    for row in result.rows:
        if row.invoiced_usd is not None:
            invoiced[str(row.day)] += row.invoiced_usd
            metered[str(row.day)] += row.metered_usd or 0
    partial_days = charts.query_partial_days(db, [row.day for row in result.rows]) if result.metered_is_partial else ()
    ledger_series = charts.build_series("In the ledger", "c0", metered, partial_days)
    series = [charts.build_series("On the bill", "rest", invoiced), ledger_series]
    return charts.build_bar_chart(series, "day", grouped=True)
