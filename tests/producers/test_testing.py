import threading

import pytest

import tokenbook
from tests.producers.events import make_event
from tokenbook import delivery
from tokenbook_schemas.records import InvalidRecord


def test_capture_includes_other_threads_and_excludes_notices(events_api, journal):
    with tokenbook.testing.capture() as outer:
        assert delivery.is_active()
        with tokenbook.testing.capture() as inner:
            thread = threading.Thread(target=tokenbook.record, args=("first",))
            thread.start()
            thread.join()
        tokenbook.record("second")
        delivery.emit_event(make_event(tokenbook_notice="probe"))
    assert [[event.provider for event in events] for events in (inner, outer)] == [["first"], ["first", "second"]]
    assert not delivery.is_active()
    assert not journal.exists()


def test_a_call_that_outlives_the_capture_is_not_journaled(events_api, journal):
    event = make_event()
    with tokenbook.testing.capture() as events:
        delivery.begin_call(event)
    delivery.emit_event(event)
    assert len(events) == 1
    assert not journal.exists()


def test_an_invalid_event_fails_the_test_but_not_the_call():
    with pytest.raises(InvalidRecord, match="status"), tokenbook.testing.capture():
        delivery.emit_event(make_event(status="fine"))
