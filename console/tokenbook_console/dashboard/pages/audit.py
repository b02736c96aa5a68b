"""The audit log: every operation that changed the ledger's history, with its old and new values."""

from fastapi import APIRouter, Request, Response

from tokenbook_console.api.context import Db, Reader
from tokenbook_console.api.file_names import build_file_stem
from tokenbook_console.dashboard.audit import MAX_ENTRIES_PER_KIND, SOURCES, ValueChange, query_audit_log
from tokenbook_console.dashboard.downloads import build_csv_response
from tokenbook_console.dashboard.listing import MemoryList, get_list_params
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_console.dashboard.selection_input import InputIssue, check_issues
from tokenbook_ledger.errors import UserError

router = APIRouter(route_class=PageRoute)

ENTRIES = MemoryList(
    "audit",
    "operation",
    sort_keys={"time": "at", "actor": "actor", "action": "action"},
    default_sort="-time",
    search_hint="token, operation or reason",
    page_size=25,
    search_fields=["actor", "action", "subject", "reason", "summary"],
)
_ENTRY_COLUMNS = ("at", "actor", "action", "subject", "reason", "summary", "is_finished")


@router.get("/audit")
def show_audit_log(request: Request, _: Reader, db: Db, kind: str = "") -> Response:
    selected_kind, issues = _parse_kind(request, kind)
    log = query_audit_log(db, selected_kind)
    return render_page(
        request,
        "audit.html",
        page=ENTRIES.paginate_rows(request, log.entries),
        list_params=get_list_params(request),
        kind=selected_kind,
        kinds=SOURCES,
        kind_issues=issues,
        truncated_kinds=log.truncated_kinds,
        max_entries=MAX_ENTRIES_PER_KIND,
    )


@router.get("/audit.csv")
def download_audit_log(request: Request, _: Reader, db: Db, kind: str = "") -> Response:
    """An operation has one row for each changed value."""
    selected_kind, state = _parse_kind(request, kind)[0], ENTRIES.parse_state(request)
    log = query_audit_log(db, selected_kind)
    if log.truncated_kinds:
        kinds = ", ".join(log.truncated_kinds)
        raise UserError(
            f"The log has {MAX_ENTRIES_PER_KIND:,} or more entries of {kinds}. Select another kind, or use SQL."
        )
    rows = (
        {name: getattr(entry, name) for name in _ENTRY_COLUMNS} | change._asdict()
        for entry in ENTRIES.select_rows(state, log.entries)
        for change in entry.list_changes() or [ValueChange("", None, None)]
    )
    file_stem = build_file_stem("audit-log", {"kind": selected_kind, "search": state.search})
    return build_csv_response(file_stem, [*_ENTRY_COLUMNS, *ValueChange._fields], rows)


def _parse_kind(request: Request, text: str) -> tuple[str | None, list[InputIssue]]:
    """Return the key of `SOURCES` that `text` names, regardless of case and surrounding spaces."""
    if (kind := text.strip().lower()) in SOURCES or not kind:
        return kind or None, []
    issues = [InputIssue(f"kind={text}", f"`kind` must be one of {', '.join(SOURCES)}.")]
    check_issues(request, issues)
    return None, issues
