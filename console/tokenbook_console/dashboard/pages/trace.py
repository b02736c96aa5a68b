"""One trace: its cost tree, its findings, and its calls on a timeline."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.dashboard.listing import MemoryList
from tokenbook_console.dashboard.lookup import respond_to_unknown_id
from tokenbook_console.dashboard.pages.findings import FINDINGS
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection import Selection
from tokenbook_ledger.errors import NotFound
from tokenbook_ledger.periods import MAX_TIMESTAMP, Period
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs.tree_results import TraceReport
from tokenbook_ledger.runs.tree_trace import query_trace

router = APIRouter(route_class=PageRoute)

_COST_KEYS = frozendict(cost="billed_cost_usd", estimate="estimated_cost_usd")
# Ties keep the input order, which is the order of start time.
_STEPS = MemoryList(
    "steps",
    "step",
    sort_keys={"start": lambda _: 0, **_COST_KEYS, "calls": "calls"},
    default_sort="start",
    search_hint="step or kind",
    search_fields=["step", "operation", "category"],
)
_ATTEMPTS = MemoryList(
    "attempts",
    "event",
    sort_keys={"start": "ts", "model": "model", "outcome": "status", "duration": "latency_ms", **_COST_KEYS},
    default_sort="start",
    search_hint="step, agent, tool, model or outcome",
    search_fields=["step", "agent", "tool", "model", "status"],
    page_size=100,
)


@router.get("/trace")
def show_trace(
    request: Request, db: Db, reader: TenantReader, trace_id: Annotated[str, Query(alias="id")] = ""
) -> Response:
    """The id is a query parameter, because a browser would normalize a path segment such as `..`."""
    try:
        trace = query_trace(db, trace_id, reader.tenant)
    except NotFound as error:
        return respond_to_unknown_id(request, db, reader.tenant, trace_id, str(error))
    start = trace.events[0].ts
    offsets_ms = {event.ts: (event.ts - start) / timedelta(milliseconds=1) for event in trace.events}
    return render_page(
        request,
        "trace.html",
        trace=trace,
        findings=FINDINGS.paginate_rows(request, trace.findings),
        calls=_select_calls(trace),
        steps=_STEPS.paginate_rows(request, trace.steps),
        attempts=_ATTEMPTS.paginate_rows(request, trace.events),
        offsets_ms=offsets_ms,
        duration_ms=max(offsets_ms[event.ts] + (event.latency_ms or 0) for event in trace.events),
    )


def _select_calls(trace: TraceReport) -> Selection:
    """Return the selection of all events of `trace`, for the links of its figures."""
    end = MAX_TIMESTAMP if trace.truncated else trace.events[-1].ts + timedelta.resolution
    query = UsageQuery(filters={"trace_id": [trace.trace_id]}, period=Period(trace.events[0].ts, end))
    return Selection(query, {}, now=end).pin_period()
