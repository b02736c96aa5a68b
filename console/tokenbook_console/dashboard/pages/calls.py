from dataclasses import replace

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.dashboard.call_list import query_call_page
from tokenbook_console.dashboard.forms import FormState
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import RequestedSelection
from tokenbook_ledger.reporting.expiry import find_expiry_cutoff
from tokenbook_ledger.reporting.usage import query_usage
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase

router = APIRouter(route_class=PageRoute)


@router.get("/calls")
def list_calls(request: Request, request_db: Db, selection: RequestedSelection) -> Response:
    db = MemoizedDatabase(request_db)
    page, spend = query_call_page(request, db, selection), query_usage(db, selection.build_query())
    if page.row_count != selection.count_calls(spend.total):  # refused calls and further parts have rows too
        page = replace(page, spec=replace(page.spec, noun="row"))
    return render_page(
        request,
        "calls.html",
        selection=selection,
        lookup=FormState({}),
        page=page,
        spend=spend,
        retained_from=find_expiry_cutoff(db, selection.query),
    )
