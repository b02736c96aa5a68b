"""The findings of the Runs page: loops, uncached history and fan-outs."""

import sys
from dataclasses import replace
from decimal import Decimal

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.listing import MemoryList
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.run_options import remove_run_options
from tokenbook_console.dashboard.selection import RequestedRunSelection, Selection
from tokenbook_ledger.reporting.expiry import require_retained_events
from tokenbook_ledger.runs.findings import query_findings
from tokenbook_ledger.runs.findings_results import RunFinding, RunFindings
from tokenbook_ledger.storage.database import Database

router = APIRouter(route_class=PageRoute)


def _get_saving(finding: RunFinding) -> Decimal:
    """An unknown saving ranks above any amount, as in the API."""
    return Decimal("Infinity") if finding.estimated_saving_usd is None else finding.estimated_saving_usd


FINDINGS = MemoryList(
    "findings",
    "finding",
    sort_keys={"saving": _get_saving, "calls": "affected_calls", "time": "first_ts", "kind": "title"},
    default_sort="-saving",
    search_hint="kind, agent, tool or run",
    page_size=5,
    search_fields=["title", "agent", "tool", "trace_id"],
)


@router.get("/runs/findings")
def show_run_findings(request: Request, db: Db, selection: RequestedRunSelection) -> Response:
    """A fragment of the Runs page, which passes its own query string."""
    report = query_all_findings(db, selection)
    page = FINDINGS.paginate_rows(request, report.findings, "/runs")
    return render_page(request, "run_findings.html", findings_report=report, findings=page)


@router.get("/runs/findings.csv")
def download_run_findings(request: Request, db: Db, selection: RequestedRunSelection) -> Response:
    """A file cannot show the page's notes, so each row has them."""
    query, state = remove_run_options(selection.query), FINDINGS.parse_state(request)
    require_retained_events(db, query)
    report = query_all_findings(db, selection)
    notes = {"notes": "; ".join(report.notes)}
    rows = (finding.model_dump() | notes for finding in FINDINGS.select_rows(state, report.findings))
    file_stem = build_file_stem("findings", {**query.filters, "search": state.search}, query.period)
    return build_csv_response(file_stem, [*RunFinding.model_fields, *notes], rows)


def query_all_findings(db: Database, selection: Selection) -> RunFindings:
    """The limit on examined runs also bounds the findings."""
    return query_findings(db, replace(remove_run_options(selection.query), limit=sys.maxsize))
