from collections.abc import Iterator
from contextlib import contextmanager

from tokenbook import delivery, tap
from tokenbook_schemas.event import UsageEvent
from tokenbook_schemas.records import InvalidRecord, parse_record


@contextmanager
def capture() -> Iterator[list[UsageEvent]]:
    """Collect the events of every thread in a list, instead of journaling and shipping them. Needs no `init`.

    If the ledger would reject an event, raises `InvalidRecord` when the block ends.
    """
    events: list[UsageEvent] = []
    errors: list[InvalidRecord] = []

    def collect_event(raw_record: bytes) -> None:
        try:
            if isinstance(record := parse_record(raw_record), UsageEvent):
                events.append(record)
        except InvalidRecord as error:
            errors.append(error)

    tap.install_patches()
    delivery.capture_callbacks.append(collect_event)
    try:
        yield events
    finally:
        delivery.capture_callbacks.remove(collect_event)
    if errors:
        raise errors[0]
