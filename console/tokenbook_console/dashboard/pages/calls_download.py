"""The CSV of the Calls page."""

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.call_list import CALLS, get_event_order
from tokenbook_console.dashboard.downloads import MAX_SPREADSHEET_ROWS, build_streaming_csv_response
from tokenbook_console.dashboard.rendering import PageRoute
from tokenbook_console.dashboard.selection import RequestedSelection
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting.event_pages import query_event_position
from tokenbook_ledger.reporting.expiry import require_retained_events
from tokenbook_ledger.reporting.ordered_export import iter_ordered_pages

router = APIRouter(route_class=PageRoute)


@router.get("/calls.csv")
def download_calls(request: Request, db: Db, selection: RequestedSelection) -> Response:
    query, order = selection.query, get_event_order(CALLS.parse_state(request))
    require_retained_events(db, query, "Totals remain available on the Explore page.")
    if (row_count := query_event_position(db, query, order, None).event_count) > MAX_SPREADSHEET_ROWS:
        raise UserError(
            f"{row_count:,} rows match, and Excel opens at most {MAX_SPREADSHEET_ROWS:,}. Narrow the period or the"
            " filters, or run `tokenbook export`, which has no limit."
        )
    file_stem = build_file_stem("calls", query.filters, query.period)
    return build_streaming_csv_response(file_stem, iter_ordered_pages(db, query, order))
