from fastapi import APIRouter, Request, Response

from tokenbook_console.api.budgets import Budgets
from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.dashboard import alert_views
from tokenbook_console.dashboard.budget_lists import query_spend_context
from tokenbook_console.dashboard.listing import ListSpec, ListState, MemoryList
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.alerts import listing, silences
from tokenbook_ledger.alerts.results import AlertHistoryRow
from tokenbook_schemas.durations import format_duration
from tokenbook_schemas.rules import SEVERITIES

router = APIRouter(route_class=PageRoute)

_REFRESH_SECONDS = 15
_PAGE_SIZE = 15
FIRING = MemoryList(
    "firing",
    "alert",
    sort_keys={"severity": lambda alert: SEVERITIES.index(alert.severity), "start": "started_at", "rule": "rule"},
    default_sort="-severity",
    search_hint="rule, label or severity",
    page_size=_PAGE_SIZE,
    search_fields=["summary", "severity", lambda alert: " ".join(alert.labels.values())],
)
SILENCES = MemoryList(
    "silences",
    "record",
    sort_keys={"kind": "kind", "rule": "rule", "expiry": "expires_at", "actor": "actor"},
    default_sort="expiry",
    search_hint="rule, label, token or reason",
    page_size=_PAGE_SIZE,
    search_fields=["rule", "actor", "reason", lambda silence: " ".join(silence.labels.values())],
)
HISTORY = ListSpec("history", "change", listing.HISTORY_SORT_COLUMNS, "-time", "rule, label or state", _PAGE_SIZE)
RULES = MemoryList(
    "rules",
    "rule",
    sort_keys={"name": "name", "measure": "measure", "window": "window"},
    default_sort="name",
    search_hint="name or measure",
    page_size=25,
    search_fields=["name", "measure"],
)


@router.get("/alerts")
def show_alerts(request: Request, db: Db, reader: TenantReader, budgets: Budgets) -> Response:
    """A tenant-scoped reader sees only its budgets, because an alert may name any tenant."""

    def load_history(state: ListState) -> tuple[list[alert_views.AlertView[AlertHistoryRow]], int]:
        order = (state.sort_key, state.is_descending)
        changes, row_count = listing.query_history_page(db, state.search, *order, state.page_size, state.offset)
        return alert_views.query_change_views(db, changes), row_count

    context = query_spend_context(request, db, budgets, reader.tenant) | {"refresh_seconds": _REFRESH_SECONDS}
    if reader.tenant is not None:
        return render_page(request, "alerts.html", **context)
    alerts, overview = listing.list_active_alerts(db), listing.query_overview(db, budgets, ())
    firing = FIRING.paginate_rows(request, alerts)
    return render_page(
        request,
        "alerts.html",
        **context,
        overview=overview,
        firing=firing,
        firing_views=alert_views.query_active_views(db, budgets, firing.rows),
        silences=SILENCES.paginate_rows(request, silences.list_silences(db, alerts)),
        history=HISTORY.query_page(request, load_history),
        rules=RULES.paginate_rows(request, overview.rules),
        format_duration=format_duration,
    )
