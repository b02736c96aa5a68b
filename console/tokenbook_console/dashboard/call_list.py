"""The list of calls. Its links name an event instead of an offset, so new calls do not repeat or hide a row."""

from dataclasses import dataclass, replace
from typing import Any, override

from fastapi import Request

from tokenbook_console.dashboard.listing import ListPage, ListSpec, ListState
from tokenbook_console.dashboard.selection import Selection
from tokenbook_ledger.reporting import event_pages
from tokenbook_ledger.reporting.event_pages import EVENT_SORT_KEYS, EventKey, EventOrder
from tokenbook_ledger.reporting.results import StoredEvent
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import Database

CALLS = ListSpec("calls", "call", EVENT_SORT_KEYS, default_sort="-time", page_size=100)
_LAST_PAGE_CURSOR = "last"
_CURSOR_WARNING = "The page's position is not valid for this order. The first page is shown."


@dataclass(frozen=True)
class _CursorState(ListState):
    """`page_number` is derived from `row_offset`, which need not be a multiple of the page size."""

    row_offset: int = 0
    boundary_keys: tuple[EventKey, EventKey] | None = None
    """The keys of the page's first and last row."""

    @property
    @override
    def offset(self) -> int:
        return self.row_offset

    @override
    def build_url(self, path: str | None = None, /, **changes: object) -> str:
        page_number, cursor = changes.pop("page", 1), None
        if page_number != 1 and self.boundary_keys:
            first, last = (key.encode() for key in self.boundary_keys)
            cursors: dict[object, str] = {
                self.page_number - 1: f"before_{first}",
                self.page_number + 1: f"after_{last}",
            }
            cursor = cursors.get(page_number, _LAST_PAGE_CURSOR)
        return super().build_url(path, cursor=cursor, **changes)


class _CursorPage(ListPage[StoredEvent]):
    @property
    @override
    def page_count(self) -> int:
        remaining_count = self.row_count - self.state.offset - len(self.rows)
        return self.state.page_number + max(-(-remaining_count // self.state.page_size), 0)


def get_event_order(state: ListState) -> EventOrder:
    return EventOrder(state.sort_key, state.is_descending)


def query_call_page(request: Request, db: Database, selection: Selection) -> ListPage[StoredEvent]:
    state, query = selection.apply_to_list(CALLS.parse_state(request)), selection.query
    order = get_event_order(state)
    cursor = request.query_params.get(f"{CALLS.name}.cursor", "")
    try:
        keys = _query_page_keys(db, query, state, cursor)
    except ValueError:
        state = replace(state, page_number=1, warnings=[*state.warnings, _CURSOR_WARNING])
        keys = _query_page_keys(db, query, state, "")
    first_key = keys[0] if keys and (cursor or state.offset) else None  # the first page needs only the count
    offset, row_count = event_pages.query_event_position(db, query, order, first_key) if keys else (0, 0)
    fields: dict[str, Any] = vars(state) | {"page_number": 1 - (-offset // state.page_size), "row_offset": offset}
    cursor_state = _CursorState(**fields, boundary_keys=(keys[0], keys[-1]) if keys else None)
    return _CursorPage(CALLS, cursor_state, event_pages.load_events(db, keys, query.tenant), row_count)


def _query_page_keys(db: Database, query: UsageQuery, state: ListState, cursor: str) -> list[EventKey]:
    """A position outside the list selects its first or last page. Raise `ValueError` for an invalid `cursor`."""
    order, size = get_event_order(state), state.page_size
    match cursor.partition("_"):
        case "", _, "":
            keys = event_pages.query_event_keys(db, query, order, size, offset=state.offset)
            if keys or not state.offset:
                return keys
        case "after", _, text:
            if keys := event_pages.query_event_keys(db, query, order, size, order.decode_key(text)):
                return keys
        case "before", _, text:
            keys = event_pages.query_event_keys(db, query, order.to_reversed(), size, order.decode_key(text))
            return keys[::-1] if len(keys) == size else event_pages.query_event_keys(db, query, order, size)
        case _ if cursor != _LAST_PAGE_CURSOR:
            raise ValueError(f"The cursor {cursor!r} has no direction.")
    row_count = event_pages.query_event_position(db, query, order, None).event_count
    return event_pages.query_event_keys(db, query, order.to_reversed(), row_count % size or size)[::-1]
