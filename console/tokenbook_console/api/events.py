"""Lists stored events: the newest ones, or every change after a cursor."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tokenbook_console.api.context import Db
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.usage import RequestedUsageQuery
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.feed.pages import read_page
from tokenbook_ledger.feed.results import FeedPage
from tokenbook_ledger.reporting.events import list_newest_events
from tokenbook_ledger.reporting.results import EventList

router = APIRouter(tags=["spend"])

_ERRORS = frozendict(
    {
        400: "A field is unknown, the period or the cursor is invalid, or the query exceeds a limit.",
        410: "The cursor is from another ledger or is newer than a restored backup, or its events have expired.",
    }
)


@router.get("/v1/events", response_model=EventList | FeedPage, responses=describe_errors(_ERRORS))
def get_events(
    request: Request,
    db: Db,
    query: RequestedUsageQuery,
    cursor: Annotated[str | None, Query(description="`start`, or the `next_cursor` of the previous page")] = None,
) -> EventList | Response:
    """Without `cursor`, the newest events that match, up to 1,000. Filters are those of `/v1/usage`.

    With `cursor`, the next page of the event feed, which has every event and correction exactly once.
    """
    if cursor is None:
        return list_newest_events(db, query)
    if "since" in request.query_params:
        raise UserError("`cursor` cannot be combined with `since`, whose period moves. Use `from`.")
    filters = {name: values for name, values in query.filters.items() if name != "cursor"}
    return Response(read_page(db, replace(query, filters=filters), cursor), media_type="application/json")
