"""The results of reading the event feed."""

from typing import Literal

from tokenbook_ledger.reporting.results import EventFields
from tokenbook_ledger.results import ResultModel, Timestamp


class FeedEntry(EventFields):
    """Adds or retracts one version of the event with this `event_id` and `ts`."""

    entry_id: str
    """Unique, and the same in each response that has the entry."""
    sign: Literal[1, -1]
    """-1 retracts the event's previous entry. It repeats that entry, with negated counts and costs."""


class FeedPosition(ResultModel):
    next_cursor: str
    """The `cursor` of the next request."""
    has_more: bool
    """False if every change that was stored before the request has been returned. A page may be empty either way."""
    retained_from: Timestamp | None
    """Earlier events had expired when this consumer started, and are omitted. Null without a retention limit."""


class FeedPage(FeedPosition):
    events: list[FeedEntry]
