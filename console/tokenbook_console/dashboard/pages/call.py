"""The call page: one event, with the calculation of its cost."""

from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Path, Request, Response

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.dashboard.lookup import respond_to_unknown_id
from tokenbook_console.dashboard.rendering import PageRoute, render_page
from tokenbook_ledger.errors import NotFound
from tokenbook_ledger.periods import parse_timestamp
from tokenbook_ledger.rates.queries import explain_event_cost
from tokenbook_ledger.reporting.events import load_event
from tokenbook_schemas.segments import SEGMENTS

router = APIRouter(route_class=PageRoute)

CallId = Annotated[str, Path(alias="event_id")]


@router.get("/calls/{event_id}")
def show_call(request: Request, db: Db, reader: TenantReader, text: CallId, ts: str = "") -> Response:
    """The links to this page give the call's time as `ts`, which only makes the lookup faster."""
    try:
        event_id = UUID(text)
    except ValueError:
        return respond_to_unknown_id(request, db, reader.tenant, text, f"A call's id is a UUID, and {text!r} is not.")
    try:
        explanation = explain_event_cost(db, event_id, reader.tenant, parse_timestamp(ts, "`ts`") if ts else None)
    except NotFound as error:
        return respond_to_unknown_id(request, db, reader.tenant, text, str(error))
    event = load_event(db, event_id, explanation.ts, reader.tenant)
    segments = {name: tokens for name in SEGMENTS if (tokens := getattr(event, f"estimated_{name}_tokens"))}
    return render_page(request, "call.html", event=event, explanation=explanation, segments=segments)
