import random
from datetime import timedelta
from itertools import product
from uuid import uuid4

import pytest
from clickhouse_connect.driver.exceptions import OperationalError
from hypothesis import given
from hypothesis import strategies as st

from tests.console.otlp.spans import CALL_ATTRIBUTES, CHAT_ATTRIBUTES, TRACE_ID, build_span_event
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    store_usage_events,
)
from tokenbook_ledger.ingestion import spans
from tokenbook_ledger.storage.seal import seal_cold_hours

ID = "chatcmpl-9f8e7d6c5b4a39281706"
END_OF_HOUR = DEFAULT_TIMESTAMP.replace(minute=59, second=59, microsecond=999_000)
SERVICE = {"service.name": "api"}
OTHER_TRACE = "1" * 32
NO_USAGE = {"usage_state": "missing"}


def with_id(response_id, attributes=CHAT_ATTRIBUTES):
    return attributes | {"gen_ai.response.id": response_id}


def cases():
    """Each is a name, the events that must count, and those that must not. `tap` and `span` are a few ms apart."""
    at = END_OF_HOUR

    def tap(later=0.005, **fields):
        return make_usage_event(ts=at + timedelta(seconds=later), **{"trace_id": TRACE_ID} | fields)

    def span(attributes=CHAT_ATTRIBUTES, later=0, **options):
        return build_span_event(attributes, start_time=at + timedelta(duration_seconds=later), **options)

    parent = "a" * 16
    failed = {"status": {"code": 2}}
    other_counts = CHAT_ATTRIBUTES | {"gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 3}
    reasoned = {"billed_output_tokens": 130, "billed_reasoning_tokens": 30}
    makers = {
        "response id": lambda: ([tap(response_id=ID)], [span(with_id(ID))]),
        "own trace id, other host": lambda: (
            [tap(-20, response_id=ID, trace_id="ans_1", provider="gateway:4000", model="other")],
            [span(with_id(ID))],
        ),
        "reply that the tap could not read": lambda: ([tap(response_id=ID, **NO_USAGE)], [span(with_id(ID))]),
        "stream whose usage only the tap saw": lambda: ([tap(response_id=ID)], [span(with_id(ID, CALL_ATTRIBUTES))]),
        "no response id": lambda: ([tap()], [span()]),
        "no response id, own trace id": lambda: ([tap(trace_id="ans_1", service="api")], [span(resource=SERVICE)]),
        "id made up by a framework": lambda: ([tap(response_id=ID)], [span(with_id("aitxt-0123456789abcdefgh"))]),
        "shortened model": lambda: ([tap(model="us.openai.gpt-4o")], [span()]),
        "errors": lambda: ([tap(n, status="error", **NO_USAGE) for n in (0.01, 1)], [span(CALL_ATTRIBUTES, **failed)]),
        "an error beside a call with an id": lambda: (
            [tap(status="error", **NO_USAGE), tap(0.02, response_id=ID)],
            [span(CALL_ATTRIBUTES, **failed), span(with_id(ID, CALL_ATTRIBUTES), 0.01)],
        ),
        "cancel": lambda: ([tap(status="cancelled", usage_state="partial")], [span(CALL_ATTRIBUTES)]),
        "retried for minutes": lambda: ([tap(status="error", **NO_USAGE), tap(200)], [span(seconds=210)]),
        "ollama": lambda: (
            [
                tap(response_id="chatcmpl-7"),
                span(with_id("chatcmpl-7"), 5),
                span(with_id("chatcmpl-7", other_counts)),
            ],
            [span(with_id("chatcmpl-7"), traceId=OTHER_TRACE)],
        ),
        "same id much later": lambda: ([tap(response_id=ID), span(with_id(ID), 60)], []),
        "other id": lambda: ([tap(response_id=ID), span(with_id(ID + "0"))], []),
        "other counts": lambda: ([tap(), span(other_counts)], []),
        "same output only": lambda: ([tap(), span(CHAT_ATTRIBUTES | {"gen_ai.usage.input_tokens": 7})], []),
        "same input only": lambda: ([tap(), span(CHAT_ATTRIBUTES | {"gen_ai.usage.output_tokens": 7})], []),
        "span without the cache or reasoning": lambda: (
            [tap(billed_input_tokens=1500, billed_cache_read_tokens=500, **reasoned)],
            [span()],
        ),
        "other model": lambda: ([tap(model="gpt-4o-mini"), span()], []),
        "other trace and service": lambda: ([tap(service="jobs"), span(resource=SERVICE, traceId=OTHER_TRACE)], []),
        "next call of the trace": lambda: ([tap(), span(later=1)], []),
        "equal calls side by side": lambda: ([span(), span(), span(later=0.001)], []),
        "two instrumentations": lambda: ([span(later=0.002)], [span(scope="langchain")]),
        "equal calls under two instrumentations": lambda: (
            [span(later=n + 0.002) for n in (0, 0.01, 0.02)],
            [span(later=n, scope="langchain") for n in (0, 0.01, 0.02)],
        ),
        "two spans of one response": lambda: ([span(with_id(ID), 0.1)], [span(with_id(ID), traceId=OTHER_TRACE)]),
        "parent that sums its children": lambda: (
            [span(later=n, parentSpanId=parent) for n in (0.1, 1)],
            [
                span(
                    CHAT_ATTRIBUTES | {"gen_ai.usage.input_tokens": 2000, "gen_ai.usage.output_tokens": 200},
                    spanId=parent,
                )
            ],
        ),
        "child without usage": lambda: ([span(spanId="b" * 16)], [span(CALL_ATTRIBUTES, 0.001, parentSpanId="b" * 16)]),
        "all three": lambda: ([tap()], [span(later=0.002), span(scope="langchain")]),
    }
    for name, make in makers.items():
        yield name, *make()
        at += timedelta(hours=2)


def counted(db):
    return {row["event_id"] for row in db.query_rows("SELECT event_id FROM usage_events")}


@pytest.mark.parametrize("order", ["winner first", "loser first", "together"])
def test_a_call_counts_once_and_two_calls_count_twice(unmerged_db, order):
    db, table = unmerged_db, list(cases())
    winners, losers = ([one for case in table for one in case[side]] for side in (1, 2))
    batches = {"winner first": [winners, losers], "loser first": [losers, winners], "together": [winners + losers]}
    for batch in batches[order]:
        store_usage_events(db, batch)
        seal_cold_hours(db, 0)
    found = counted(db)
    wrong = [name for name, kept, hidden in table if found & ids(kept + hidden) != ids(kept)]
    assert wrong == []
    before = query_ledger_totals(db)
    assert before[0] == len(winners)
    store_usage_events(db, losers)
    assert query_ledger_totals(db) == before


@pytest.mark.parametrize("seed", range(3))
def test_equal_calls_of_which_some_are_tapped_all_count_in_any_order(db, seed):
    """As during a roll-out: one service, no response ids, and only some of its processes have the tap."""
    chance, records = random.Random(seed), []
    for number in range(12):
        at = END_OF_HOUR + timedelta(seconds=chance.uniform(-2, 2))
        records.append(build_span_event(start_time=at, resource=SERVICE, traceId=f"{number + 1:032x}", spanId="c" * 16))
        if number % 2:
            records.append(make_usage_event(ts=at + timedelta(milliseconds=5), service="api", trace_id=f"ans_{number}"))
    chance.shuffle(records)
    for first in range(0, len(records), 5):
        store_usage_events(db, records[first : first + 5])
    assert query_ledger_totals(db) == (12, 12 * DEFAULT_COST)
    store_usage_events(db, [make_usage_event(ts=END_OF_HOUR + timedelta(seconds=seconds)) for seconds in (-61, 61)])
    store_usage_events(db, records)
    assert query_ledger_totals(db) == (14, 14 * DEFAULT_COST)


@given(st.lists(st.lists(st.integers(0, 4), unique=True, max_size=3), max_size=6))
def test_no_pairing_has_more_spans_or_earlier_ones(choices):
    def possible(group):
        return any(len(set(picked)) == len(group) for picked in product(*(choices[span] for span in group)))

    expected = []
    for span in range(len(choices)):
        expected += [span] if possible([*expected, span]) else []
    assert sorted(spans._find_maximum_matching(list(range(len(choices))), dict(enumerate(choices)))) == expected


def ids(events):
    return {one.event_id for one in events}


def pair():
    tap = make_usage_event(ts=END_OF_HOUR + timedelta(milliseconds=5), response_id=ID, tenant="acme")
    return tap, build_span_event(with_id(ID), start_time=END_OF_HOUR)


def test_a_span_stays_hidden_through_repricing_merges_and_replay(db, cli, tmp_path):
    tap, span = pair()
    store_usage_events(db, [span])
    store_usage_events(db, [tap])
    card = tmp_path / "card.toml"
    card.write_text('[[rate]]\nprovider = "openai"\nmodel = "gpt-4o"\ninput_mtok = 5\noutput_mtok = 20\n')
    repriced = cli(
        "rates", "reprice", "--card", card, "--from", "2026-03", "--to", "2026-04", "--reason", "deal", "--yes"
    )
    assert repriced.exit_code == 0, repriced.stderr
    assert query_ledger_totals(db) == (1, 2 * DEFAULT_COST)
    db.execute("OPTIMIZE TABLE usage_raw FINAL")
    store_usage_events(db, [span])
    assert query_ledger_totals(db) == (1, 2 * DEFAULT_COST)
    assert counted(db) == {tap.event_id}


def test_a_failure_before_the_bump_is_mended_by_the_replay(db, monkeypatch):
    tap, span = pair()
    store_usage_events(db, [span])
    seal_cold_hours(db, 0)

    def fail(*_):
        raise OperationalError("down")

    with monkeypatch.context() as patch:
        patch.setattr(spans, "invalidate_hours", fail)
        with pytest.raises(OperationalError):
            store_usage_events(db, [tap])
    store_usage_events(db, [tap])
    assert query_ledger_totals(db) == (1, DEFAULT_COST)


@pytest.mark.parametrize("step", [1, -1])
def test_two_workers_that_overlap_still_find_each_other(db, monkeypatch, step):
    """The other worker does all of its work between this one's announcement and its write."""
    mine, theirs = pair()[::step]
    record_span_minutes = spans.record_span_minutes

    def interrupted(*arguments):
        record_span_minutes(*arguments)
        monkeypatch.undo()
        store_usage_events(db, [theirs])

    monkeypatch.setattr(spans, "record_span_minutes", interrupted)
    store_usage_events(db, [mine])
    assert query_ledger_totals(db) == (1, DEFAULT_COST)


def test_events_far_from_any_span_start_no_search(db, monkeypatch):
    store_usage_events(db, [build_span_event()])
    monkeypatch.setattr(spans, "_MATCHES_SQL", "not SQL")
    store_usage_events(
        db,
        [
            make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(minutes=minutes), response_id=str(uuid4()))
            for minutes in (-5, 5)
        ],
    )
    assert query_ledger_totals(db) == (3, 3 * DEFAULT_COST)
