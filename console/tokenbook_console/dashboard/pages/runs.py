"""Runs and sessions by cost, and their percentiles."""

from dataclasses import replace
from datetime import timedelta
from typing import cast

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.filters import format_period_params
from tokenbook_console.dashboard.listing import ListPage, ListSpec, ListState, MemoryList, get_list_params
from tokenbook_console.dashboard.pages.findings import FINDINGS, query_all_findings
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.run_options import parse_run_options
from tokenbook_console.dashboard.selection import RequestedRunSelection, build_link
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.expiry import find_expiry_cutoff, require_retained_events
from tokenbook_ledger.runs.constants import MAX_ROWS, PERCENTILES, RunOrderKey
from tokenbook_ledger.runs.listing import query_runs
from tokenbook_ledger.runs.listing_results import RunBreakdown, RunGroup, RunReport, RunRow
from tokenbook_ledger.runs.query import RunQuery, convert_label_filters

router = APIRouter(route_class=PageRoute)

RUNS = ListSpec("runs", "run", ("cost", "calls", "start"), "-cost", page_size=20, max_rows=MAX_ROWS)
_MAX_GROUPS = 5000


@router.get("/runs")
def show_runs(request: Request, db: Db, selection: RequestedRunSelection) -> Response:
    query, selection = parse_run_options(request, selection)
    reports: list[RunReport] = []

    def load_rows(state: ListState) -> tuple[list[RunRow], int]:
        reports.append(query_runs(db, _apply_state(query, state, state.page_size), _MAX_GROUPS))
        return reports[-1].rows, reports[-1].row_count

    page = replace(RUNS, noun=query.unit).query_page(request, load_rows)
    page = replace(page, state=selection.apply_to_list(page.state))
    report, list_params = reports[-1], get_list_params(request)
    call_query = replace(query.usage, filters=convert_label_filters(query.usage.filters))
    # The findings are slow, so they load after the page, unless the request sorts, searches or pages them.
    is_findings_request = query.unit == "run" and any(name.startswith(f"{FINDINGS.name}.") for name in list_params)
    findings_report = query_all_findings(db, selection) if is_findings_request else None
    return render_page(
        request,
        "runs.html",
        selection=replace(selection, query=call_query),
        run_selection=selection,
        query=query,
        report=report,
        page=page,
        list_params=list_params,
        breakdowns=[(row, _paginate_groups(request, row)) for row in report.breakdowns if row.has_values],
        findings_report=findings_report,
        findings=findings_report and FINDINGS.paginate_rows(request, findings_report.findings),
        retained_from=find_expiry_cutoff(db, call_query),
        build_calls_url=_build_calls_url,
    )


@router.get("/runs.csv")
def download_runs(request: Request, db: Db, selection: RequestedRunSelection) -> Response:
    query, selection = parse_run_options(request, selection)
    require_retained_events(db, query.usage)
    report = query_runs(db, _apply_state(query, replace(RUNS.parse_state(request), page_number=1), MAX_ROWS))
    if report.row_count > MAX_ROWS:
        raise UserError(f"Over {MAX_ROWS:,} {query.unit}s match. Narrow the period or the filters.")
    file_stem = build_file_stem(f"{query.unit}s", {**selection.query.filters, "unit": None}, query.usage.period)
    return build_csv_response(file_stem, report.columns, (row.model_dump() for row in report.rows))


def _apply_state(query: RunQuery, state: ListState, limit: int) -> RunQuery:
    sort, usage = cast("RunOrderKey", state.sort_key), replace(query.usage, limit=limit)
    return replace(query, usage=usage, sort=sort, is_ascending=not state.is_descending, offset=state.offset)


def _paginate_groups(request: Request, breakdown: RunBreakdown) -> ListPage[RunGroup]:
    noun = breakdown.label.replace("_", " ")
    sort_keys = {"name": "value", "cost": "billed_cost_usd"}
    sort_keys |= {f"p{percent}": f"cost_p{percent}_usd" for percent in PERCENTILES}
    groups = MemoryList(breakdown.label, noun, sort_keys, "-cost", noun, page_size=5, search_fields=["value"])
    return groups.paginate_rows(request, breakdown.groups)


def _build_calls_url(row: RunRow) -> str:
    """Select all calls of the run or session, including those outside the page's period."""
    period = Period(row.started_at, row.ended_at + timedelta.resolution)
    filters = {"trace_id": row.trace_id} if row.trace_id else {"session_id": row.session_id, "tenant": row.tenant}
    return build_link("/calls", {**format_period_params(period), **filters})
