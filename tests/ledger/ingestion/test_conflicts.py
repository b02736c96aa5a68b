from datetime import timedelta

import pytest

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_raw_records,
    store_usage_events,
)
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.ingestion.dead_letter_queries import DeadLetterFilter
from tokenbook_ledger.ingestion.dead_letters import replay_corrected_record, replay_records
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch

COMPARED_FIELDS = ("event_id", "ts", "tenant", "model", "usage_state", "billed_input_tokens", "prompt_profile")
OTHER_CONTENT = {"tenant": "globex", "model": "gpt-4o-mini", "billed_input_tokens": 7, "prompt_profile": '{"b":1}'}
CHANGES = (
    OTHER_CONTENT,
    {"tenant": "globex", "prompt_profile": None},
    {"usage_state": "partial"},
    {"ts": DEFAULT_TIMESTAMP + timedelta(seconds=5)},
    OTHER_CONTENT | {"ts": DEFAULT_TIMESTAMP - timedelta(hours=23)},
)


def copy_event(event, **fields):
    return event.model_copy(update=fields)


def assert_stored_events(db, events):
    expected = {tuple(getattr(event, name) or "" for name in COMPARED_FIELDS) for event in events}
    rows = db.query_rows(f"SELECT {', '.join(COMPARED_FIELDS)} FROM usage_events")
    assert {tuple(row.values()) for row in rows} == expected
    assert query_ledger_totals(db)[0] == len(expected)


def list_rejected_fields(db):
    return sorted(row["field"] for row in db.query_rows("SELECT field FROM dead_letters"))


def make_proxied_call(response_id, **caller_fields):
    """Return the events of a service and of its proxy."""
    caller = make_usage_event(response_id=response_id * 20, service="app", tenant="acme", **caller_fields)
    return caller, make_usage_event(response_id=response_id * 20, service="gateway", tags={"via": "proxy"})


def test_a_higher_revision_replaces_every_field_whatever_is_replayed_merged_or_repriced(db, api):
    originals = [make_usage_event(tenant="acme", prompt_profile="{}") for _ in CHANGES * 2]
    corrected = [
        copy_event(event, event_revision=1, **change) for event, change in zip(originals, CHANGES * 2, strict=True)
    ]
    count = len(CHANGES)
    store_usage_events(db, [*corrected[:count], *originals])
    request = {"text": '[[discount]]\nprovider = "openai"\npercent = 50\n', "from": "2026-03", "to": "2026-04"}
    confirmation = api.post("/v1/rates/reprice/preview", json=request).json()["confirm"]
    api.post("/v1/rates/reprice", json=request | confirmation | {"reason": "test"}).raise_for_status()
    seal_cold_hours(db, 0)
    db.execute("TRUNCATE TABLE event_times")
    store_usage_events(db, corrected)
    assert_stored_events(db, corrected)
    db.execute("OPTIMIZE TABLE usage_raw FINAL")
    store_usage_events(db, originals)
    assert_stored_events(db, corrected)
    assert list_rejected_fields(db) == []


def test_a_changed_copy_of_the_same_revision_becomes_a_dead_letter_and_changes_nothing(db):
    first, second, third = events = [make_usage_event(tenant="acme", latency_ms=0.1) for _ in range(3)]
    # The fast path of the decoder does not accept this offset, so the decoded batch has another order.
    slow_record = first.model_dump_json().replace("12:30:00Z", "13:30:00+01:00").encode()
    records = [event.model_dump_json().encode() for event in (copy_event(first, tenant="globex"), second, third)]
    store_raw_records(db, [slow_record, *records])
    store_usage_events(db, [copy_event(second, **OTHER_CONTENT), copy_event(third, tags={"retry": "1"}), *events])
    assert_stored_events(db, events)
    assert list_rejected_fields(db) == ["model", "tenant"]
    assert db.query_value("SELECT sum(length(tags)) FROM usage_events") == 0


def test_a_retry_in_another_trace_and_a_second_observer_are_no_dead_letters_unless_their_usage_differs(db):
    recorded = make_usage_event(trace_id="first-run")
    observed = make_usage_event(response_id="resp_1", call_id="first-connection", tenant="acme")
    second_observer = copy_event(observed, call_id="second-connection", tenant="globex")
    copies = [
        copy_event(recorded, trace_id="retry"),
        second_observer,
        copy_event(second_observer, billed_input_tokens=7),
    ]
    store_usage_events(db, [recorded, observed, *copies])
    assert_stored_events(db, [recorded, observed])
    assert list_rejected_fields(db) == ["billed_input_tokens"]


def test_a_conflicting_dead_letter_is_replayed_only_with_a_higher_revision(db):
    event, published = make_usage_event(tenant="acme"), []
    store_usage_events(db, [event, changed := copy_event(event, tenant="globex")])
    letter_id = db.query_value("SELECT id FROM dead_letters")
    assert replay_records(db, published.extend, DeadLetterFilter(), "ada").still_invalid == 1
    with pytest.raises(UserError, match="higher event_revision"):
        replay_corrected_record(db, published.extend, letter_id, changed.model_dump_json().encode(), "ada")
    corrected = copy_event(changed, event_revision=1).model_dump_json().encode()
    replay_corrected_record(db, published.extend, letter_id, corrected, "ada")
    assert (published, list_rejected_fields(db)) == ([corrected], [])


def test_a_replayed_copy_that_differs_from_the_stored_row_is_no_dead_letter(db):
    """Release 0.1.0 kept the last of two copies."""
    first = make_usage_event(tenant="acme")
    store_usage_events(db, [last := copy_event(first, tenant="globex")])
    records = [event.model_dump_json().encode() for event in (first, last, copy_event(last, step="new"))]
    Pipeline(db).store_fetches([Fetch("usage", 0, [0, 1, 2], records, end=3, replay_end=2)])
    assert_stored_events(db, [last])
    assert list_rejected_fields(db) == ["step"]


def test_a_changed_copy_adds_nothing_to_a_merged_call(db):
    (caller, proxy), (partial_caller, other_proxy) = (
        make_proxied_call("a"),
        make_proxied_call("b", usage_state="partial"),
    )
    proxy, other_proxy = (
        copy_event(proxy, tenant="key-owner", step="own"),
        copy_event(other_proxy, usage_state="partial"),
    )
    store_usage_events(db, events := [caller, proxy, partial_caller, other_proxy])
    changed = [copy_event(caller, **OTHER_CONTENT), copy_event(proxy, step="other", prompt_profile="{}")]
    store_usage_events(db, [*events, *changed, copy_event(partial_caller, usage_state="complete", tenant="globex")])
    assert_stored_events(db, [copy_event(event, tenant="acme") for event in (proxy, other_proxy)])
    assert list_rejected_fields(db) == ["model", "step", "tenant"]


@pytest.mark.slow
def test_a_corrected_record_of_a_merged_call_is_merged_again_after_the_indexes_expired(db):
    calls = [make_proxied_call(letter) for letter in "abcd"]
    store_usage_events(db, originals := [event for call in calls for event in call])
    for statement in ("TRUNCATE TABLE call_ids", "TRUNCATE TABLE event_times", "OPTIMIZE TABLE usage_raw FINAL"):
        db.execute(statement)
    moved = {"ts": DEFAULT_TIMESTAMP + timedelta(seconds=1)}
    changes = [
        (0, {"tenant": "globex"}),
        (0, moved | {"tenant": "globex"}),
        (1, {"billed_output_tokens": 450}),
        (1, moved),
    ]
    corrected = [
        copy_event(call[index], event_revision=1, **fields)
        for call, (index, fields) in zip(calls, changes, strict=True)
    ]
    for batch in (corrected, originals):
        store_usage_events(db, batch)
        rows = db.query_rows("SELECT tenant FROM usage_events ORDER BY response_id")
        assert [row["tenant"] for row in rows] == ["globex", "globex", "acme", "acme"]
        assert query_ledger_totals(db) == (4, 5 * DEFAULT_COST)
