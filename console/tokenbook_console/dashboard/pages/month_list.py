"""The list of months, with their status and totals."""

from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from decimal import Decimal

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db, Reader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.filters import format_month
from tokenbook_console.dashboard.listing import MemoryList
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.billing.closing import links, store
from tokenbook_ledger.periods import DAY, DateRange
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)

_MONTHS = MemoryList(
    "months",
    "month",
    sort_keys={"month": "month", "status": "status", "ledger": "billed_cost_usd", "statement": "statement_usd"},
    default_sort="-month",
    search_hint="month or status",
    page_size=24,
    search_fields=["month", lambda row: format_month(row.month), "status", "closed_by"],
)


@dataclass
class _MonthRow:
    month: str
    status: str = "open"
    closed_at: datetime | None = None
    closed_by: str | None = None
    billed_cost_usd: Decimal | None = None
    cost_is_partial: bool = False
    statement_usd: Decimal | None = None

    @property
    def calls_url(self) -> str:
        return links.build_report_link("/calls", DateRange.parse_month(self.month))


@router.get("/months")
def show_months(request: Request, _: Reader, db: Db) -> Response:
    return render_page(request, "months.html", page=_MONTHS.paginate_rows(request, _query_months(db)))


@router.get("/months.csv")
def download_months(request: Request, _: Reader, db: Db) -> Response:
    state = _MONTHS.parse_state(request)
    rows = map(asdict, _MONTHS.select_rows(state, _query_months(db)))
    columns = [field.name for field in fields(_MonthRow)]
    return build_csv_response(build_file_stem("months", {"search": state.search}), columns, rows)


def _query_months(db: Database) -> list[_MonthRow]:
    """Return the previous month, and each month that has calls or a statement, latest first."""
    closed = {row.month: row for row in store.list_closed_months(db)}
    spend = {row["month"]: row for row in query_usage(db, UsageQuery(group_by=["month"])).rows}
    months = sorted({f"{datetime.now(UTC).replace(day=1) - DAY:%Y-%m}", *closed, *spend}, reverse=True)
    rows = list(map(_MonthRow, months))
    for row in rows:
        if usage := spend.get(row.month):
            row.billed_cost_usd, row.cost_is_partial = usage.billed_cost_usd, usage.cost_is_partial
        if statement := closed.get(row.month):
            row.status, row.statement_usd = "closed", statement.total_usd
            row.closed_at, row.closed_by = statement.closed_at, statement.closed_by
    return rows
