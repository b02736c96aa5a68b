"""Spend, grouped and filtered by any fields or tags."""

from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard import charts
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.exploration import RequestedExploration
from tokenbook_console.dashboard.listing import ListState
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.reporting.dimension_values import count_groups
from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES, TIME_DIMENSIONS
from tokenbook_ledger.reporting.events import query_recent_tag_fields
from tokenbook_ledger.reporting.expiry import needs_raw_events, require_retained_events
from tokenbook_ledger.reporting.results import UsageReport, UsageRow
from tokenbook_ledger.reporting.usage import query_usage
from tokenbook_ledger.reporting.visibility import list_visible_fields
from tokenbook_ledger.storage.measures import MEASURES
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase

router = APIRouter(route_class=PageRoute)

_COMPARISON_COLUMNS = (
    *("previous_calls", "previous_billed_cost_usd", "previous_cost_is_partial"),
    *("change_usd", "change_certainty"),
)


@router.get("/explore")
def show_explorer(request: Request, request_db: Db, exploration: RequestedExploration) -> Response:
    db, selection, names = MemoizedDatabase(request_db), exploration.selection, exploration.names
    reports: list[UsageReport] = []

    def load_rows(state: ListState) -> tuple[Sequence[UsageRow], int]:
        reports.append(report := exploration.query_report(db, state))
        if report.truncated:
            return report.rows, count_groups(db, selection.build_query(*names), exploration.periods)
        return report.rows, state.offset + len(report.rows)

    page = exploration.build_list_spec().query_page(request, load_rows)
    stack_by, top_rows = None if set(names) & set(TIME_DIMENSIONS) else names[0], page.rows
    if stack_by and (page.state.sort != "-cost" or page.state.offset):
        top_rows = query_usage(db, selection.build_query(*names, limit=page.state.page_size)).rows
    tenant = selection.query.tenant
    tags = query_recent_tag_fields(db, selection.query.period, tenant)
    return render_page(
        request,
        "explore.html",
        selection=selection,
        exploration=exploration,
        page=replace(page, state=selection.apply_to_list(page.state, exploration.params)),
        spend=reports[-1],
        chart=charts.build_spend_chart(db, selection, stack_by, top_rows),
        fields=list(dict.fromkeys([*list_visible_fields(DIMENSION_NAMES, tenant), *tags, *names])),
    )


@router.get("/explore.csv")
def download_spend(request: Request, db: Db, exploration: RequestedExploration) -> Response:
    names, query = exploration.names, exploration.selection.query
    columns = [*names, *MEASURES, "cost_is_partial", "cost_is_approximate"]
    columns += _COMPARISON_COLUMNS if exploration.comparison else ()
    rows = exploration.query_report(db, exploration.build_list_spec().parse_state(request), all_rows=True).rows
    if not rows or needs_raw_events(replace(query, group_by=names)):
        require_retained_events(db, query, "Totals of whole hours by tenant, feature, step and model remain available.")
    file_stem = build_file_stem(f"spend-by-{'-'.join(names)}", query.filters, query.period)
    return build_csv_response(file_stem, columns, (row.model_dump() for row in rows))
