"""Routes that close a month and return its statement."""

from typing import Annotated

from fastapi import APIRouter, Query

from tokenbook_console.api.billing import Uploads
from tokenbook_console.api.context import Admin, Db, Reader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.openapi import describe_upload_body
from tokenbook_ledger.billing.closing import statements, store
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.results import CheckName, ClosedMonthList, Statement
from tokenbook_ledger.billing.closing.revenue import read_revenue
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.rates.requests import Reason

router = APIRouter(tags=["bills"])

Amounts = Annotated[list[str] | None, Query(description="PROVIDER=AMOUNT; may be repeated")]


@router.get("/v1/statements")
def list_statements(_: Reader, db: Db) -> ClosedMonthList:
    """The closed months."""
    return ClosedMonthList(months=store.list_closed_months(db))


@router.get("/v1/statements/{month}", responses=describe_errors({400: "An invalid month.", 404: "An open month."}))
def get_statement(_: Reader, db: Db, month: str) -> Statement:
    """A closed month's statement by tenant, with the adjustments since the close."""
    return statements.load_statement(db, DateRange.parse_month(month))


@router.post(
    "/v1/statements/{month}",
    responses=describe_errors({400: "Invalid input, a blocker, or a changed preview."}),
    openapi_extra=describe_upload_body("One file of revenue by tenant.", is_required=False),
)
def close_month(
    admin: Admin,
    db: Db,
    month: str,
    uploads: Uploads,
    invoice: Amounts = None,
    credits: Amounts = None,
    tax: Amounts = None,
    acknowledge: Annotated[list[CheckName] | None, Query(description="A blocker's name; may be repeated")] = None,
    reason: Annotated[Reason | None, Query(description="Required with `acknowledge`")] = None,
    digest: Annotated[str | None, Query(description="Close only if the statement equals this preview")] = None,
    preview: bool = False,
) -> Statement:
    """Closes the month, unless it is already closed. Accepts a file of revenue by tenant in a multipart form."""
    if len(uploads) > 1:
        raise UserError("Send one revenue file.")
    overrides = InvoiceOverrides(invoice or [], credits or [], tax or [])
    days = DateRange.parse_month(month)
    revenue = read_revenue(uploads[0], days) if uploads else {}
    if preview:
        return statements.preview_month(db, days, overrides, revenue)
    confirmation = statements.Confirmation(acknowledge or [], reason or "", digest)
    return statements.close_month(db, days, admin.name, overrides, revenue, confirmation)
