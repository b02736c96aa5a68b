"""The CSV files of the Reconciliation page. Their amounts are not rounded."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db, Reader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.bill_lists import ACCOUNTS, BILLS, CAUSES, MAX_OPERATIONS, OPERATIONS
from tokenbook_console.dashboard.bill_scope import Scope
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.pages.bills import reconcile_scope
from tokenbook_console.dashboard.rendering import PageRoute
from tokenbook_ledger.billing.bills import history, store
from tokenbook_ledger.billing.bills.results import StoredBill
from tokenbook_ledger.billing.reconciliation.results import AccountReconciliation, ReconciliationRow
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.periods import MAX_TIMESTAMP, MIN_TIMESTAMP, DateRange, Period, to_utc_midnight

router = APIRouter(route_class=PageRoute)

_CAUSE_COLUMNS = ("cause", "provider", "account", "model", "usd", "tokens", "detail", "next_step")
_OPERATION_COLUMNS = (
    *("at", "actor", "action", "reason", "bill", "file", "providers", "first_day", "last_day", "change_usd"),
    *("omitted_usd_by_service", "state"),
)


@router.get("/reconciliation/bills.csv")
def download_bills(request: Request, _: Reader, db: Db, scope: Scope) -> Response:
    state, start, end = BILLS.parse_state(request), scope.date_filter.start, scope.date_filter.end
    bills = BILLS.select_rows(state, filter(scope.matches_bill, store.list_stored_bills(db)))
    period = Period(to_utc_midnight(start) if start else MIN_TIMESTAMP, to_utc_midnight(end) if end else MAX_TIMESTAMP)
    filters = {"provider": scope.provider, "account": scope.account, "search": state.search}
    file_stem = build_file_stem("bills", filters, period if start or end else None)
    return _build_response(file_stem, list(StoredBill.model_fields), bills)


@router.get("/reconciliation/history.csv")
def download_bill_history(request: Request, _: Reader, db: Db, scope: Scope) -> Response:
    operations = history.list_bill_history(db, MAX_OPERATIONS + 1, provider=scope.provider)
    if len(operations) > MAX_OPERATIONS:
        raise UserError(f"The history has over {MAX_OPERATIONS:,} operations. Read it from /v1/bills/history.")
    state = OPERATIONS.parse_state(request)
    file_stem = build_file_stem("bill-history", {"provider": scope.provider, "search": state.search})
    return _build_response(file_stem, _OPERATION_COLUMNS, OPERATIONS.select_rows(state, operations))


@router.get("/reconciliation/{table}.csv")
def download_reconciliation(
    request: Request, _: Reader, db: Db, scope: Scope, table: Literal["causes", "accounts", "days"]
) -> Response:
    """`days` has one row for each day, model and token class."""
    report = reconcile_scope(db, scope, list(filter(scope.matches_bill, store.list_stored_bills(db))))
    if not (report and report.start and report.end):
        raise NotFound("No stored bill covers the period, the provider and the account.")
    rows: Iterable[Any] = sorted(report.rows, key=lambda row: row.day)
    columns, search = list(ReconciliationRow.model_fields), ""
    if table != "days":
        spec = CAUSES if table == "causes" else ACCOUNTS
        state = spec.parse_state(request)
        rows, search = spec.select_rows(state, getattr(report, table)), state.search
        columns = list(_CAUSE_COLUMNS if table == "causes" else AccountReconciliation.model_fields)
    filters = {"provider": scope.provider, "account": scope.account, "search": search}
    file_stem = build_file_stem(f"reconciliation-{table}", filters, DateRange(report.start, report.end).to_period())
    return _build_response(file_stem, columns, rows)


def _build_response(file_stem: str, columns: Sequence[str], rows: Iterable[Any]) -> Response:
    return build_csv_response(file_stem, columns, ({name: getattr(row, name) for name in columns} for row in rows))
