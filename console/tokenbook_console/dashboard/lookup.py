"""Corrects a mistyped trace id or call id, or shows it in a form with the error."""

from contextlib import suppress
from uuid import UUID

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from tokenbook_console.dashboard.forms import FormState
from tokenbook_console.dashboard.rendering import SECURITY_HEADERS, render_page
from tokenbook_console.dashboard.selection import build_link
from tokenbook_ledger.errors import NotFound
from tokenbook_ledger.rates.queries import explain_event_cost
from tokenbook_ledger.reporting.events import query_events
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import Database


def respond_to_unknown_id(request: Request, db: Database, tenant: str | None, text: str, problem: str) -> Response:
    """Redirect to the trace or the call that `text` identifies after correction, or else show `problem` with 404."""
    if url := _find_corrected_url(db, tenant, text.strip()):
        return RedirectResponse(url, 303, SECURITY_HEADERS)
    return render_page(request, "lookup.html", 404, form=FormState({"id": text}, {"id": problem}))


def _find_corrected_url(db: Database, tenant: str | None, text: str) -> str | None:
    """Try the lowercase and uppercase forms of `text`, because a case-insensitive match cannot use the index."""
    for trace_id in dict.fromkeys(filter(None, (text, text.lower(), text.upper()))):
        if query_events(db, UsageQuery(filters={"trace_id": [trace_id]}, limit=1, tenant=tenant)):
            return build_link("/trace", {"id": trace_id})
    with suppress(ValueError, NotFound):
        explain_event_cost(db, event_id := UUID(text), tenant)
        return f"/calls/{event_id}"
    return None
