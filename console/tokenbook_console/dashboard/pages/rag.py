"""The RAG page: advice, segment shares and cost per answer."""

from collections import Counter
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.dashboard.listing import ListPage, MemoryList
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import RequestedSelection, Selection
from tokenbook_ledger.periods import MIN_TIMESTAMP, Period, to_utc_midnight
from tokenbook_ledger.rag.call_totals import find_selectable_calls
from tokenbook_ledger.rag.reports import find_default_start, query_sections
from tokenbook_ledger.rag.results import AnswerCostRow
from tokenbook_ledger.reporting.expiry import find_expiry_cutoff
from tokenbook_ledger.reporting.filters import Filters
from tokenbook_ledger.reporting.forecast import query_first_hour
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_schemas.segments import SEGMENTS

router = APIRouter(route_class=PageRoute)

_PAGE_SIZE = 20
_UNTRACED_FILTERS = frozendict(trace_id=[""], index_version=[""])
_ADVICE = MemoryList(
    "advice",
    "recommendation",
    sort_keys={"saving": "estimated_saving_per_month_usd", "share": "estimated_saving_share"},
    default_sort="-saving",
    search_hint="text or call site",
    search_fields=["advice", lambda entry: " ".join(entry.where.values())],
    page_size=5,
)
_SEGMENTS = MemoryList(
    "segments",
    "feature",
    sort_keys={"feature": "feature", "calls": "estimated_calls", "tokens": "estimated_input_tokens_per_call"}
    | {name: f"estimated_{name}_share" for name in SEGMENTS},
    default_sort="-calls",
    search_hint="feature",
    search_fields=["feature"],
    page_size=_PAGE_SIZE,
)
_WORKFLOWS = MemoryList(
    "workflows",
    "workflow",
    sort_keys={
        "workflow": "workflow",
        "answers": "answers",
        "cost": "cost_per_answer_usd",
        "correct": "correct_share",
        "correct_cost": "cost_per_correct_answer_usd",
    },
    default_sort="-answers",
    search_hint="workflow",
    search_fields=["workflow"],
    page_size=_PAGE_SIZE,
)


@router.get("/rag")
def show_rag(request: Request, request_db: Db, selection: RequestedSelection) -> Response:
    db = MemoizedDatabase(request_db)
    menu_params, selection = selection.params, _apply_default_period(db, selection)
    segments, answers, advice = query_sections(db, selection.build_query("feature"))
    calls = find_selectable_calls(db, selection.build_query(), answers)
    workflows = _WORKFLOWS.paginate_rows(request, answers.workflows)
    return render_page(
        request,
        "rag.html",
        selection=selection,
        menu_params=menu_params,
        retained_from=find_expiry_cutoff(db, selection.query),
        segment_names=SEGMENTS,
        segments=segments,
        segment_page=_SEGMENTS.paginate_rows(request, segments.rows),
        answers=answers,
        workflow_page=workflows,
        workflow_calls={name: _select_workflow_calls(selection, name) for name in calls.workflows},
        untraced_calls=_add_filters(selection, _UNTRACED_FILTERS) if calls.has_untraced else None,
        breakdowns={name: _paginate_breakdown(request, name, rows) for name, rows in answers.by.items()},
        advice_page=_ADVICE.paginate_rows(request, advice),
    )


def _apply_default_period(db: Database, selection: Selection) -> Selection:
    """Use the default start of `/v1/rag`, so that the page and `tokenbook rag` have the same figures."""
    query = selection.query if selection.period_params else replace(selection.query, period=Period())
    if query.period.start > MIN_TIMESTAMP:
        return selection
    start = find_default_start(db, query) or query_first_hour(db)
    if not start or start >= query.period.end:
        return selection
    return selection.pin_period(Period(to_utc_midnight(start.date()), query.period.end))


def _paginate_breakdown(request: Request, dimension: str, rows: list[AnswerCostRow]) -> ListPage[AnswerCostRow]:
    """Drop the workflows that have only one row, since there is nothing to compare it with."""
    row_counts = Counter(row.workflow for row in rows)
    spec = replace(_WORKFLOWS, name=f"by_{dimension}", noun="row", default_sort="workflow")
    return spec.paginate_rows(request, [row for row in rows if row_counts[row.workflow] > 1])


def _select_workflow_calls(selection: Selection, workflow: str) -> Selection:
    excluded_traces = [*selection.query.filters.get("trace_id!", ()), ""]
    return _add_filters(selection, {"trace_id!": excluded_traces, "workflow": [workflow]})


def _add_filters(selection: Selection, filters: Filters) -> Selection:
    pinned = selection.pin_period()
    return replace(pinned, query=replace(pinned.query, filters={**pinned.query.filters, **filters}))
