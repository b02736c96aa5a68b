"""Spans and log events of a call that a proxy also recorded."""

from datetime import timedelta
from itertools import permutations
from uuid import uuid4

from tests.ledger.ingestion.test_duplicate_calls import (
    CALLER,
    END_OF_MONTH,
    GATEWAY,
    OTHER_COUNTS,
    REJECTED,
    REQUEST_ID,
    load_events,
    make_event,
    make_pair,
)
from tests.support.ledger import DEFAULT_COST, query_ledger_totals, store_usage_events
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card

USER = {"user_id": "u1", "response_id": None, "latency_ms": 1000, "from_span": "1"}
CLAUDE_LOG = USER | {"request_id": REQUEST_ID, "tags": {"otel.scope": "claude_code.events", "session_id": "s1"}}
CLAUDE_SPAN = USER | {"request_id": REQUEST_ID, "tags": {"otel.scope": "claude_code.tracing"}, "user_id": None}
CODEX_LOG = USER | {"latency_ms": None, "tags": {"otel.scope": "codex_otel"}}
PROXY = GATEWAY | {"request_id": REQUEST_ID}
SLOW_PROXY = PROXY | {"latency_ms": 300_000}

# The events of a case, and the expected rows and rows of the user.
CASES = {
    "request id": ([(0, CLAUDE_LOG | {"model": "alias"}), (20, PROXY)], (1, 1)),
    "error": ([(0, CLAUDE_LOG | REJECTED), (0.002, PROXY | REJECTED)], (1, 1)),
    "log and span": ([(0, CLAUDE_LOG), (0.001, CLAUDE_SPAN)], (1, 1)),
    "log, span and gateway": ([(0, CLAUDE_LOG), (0.001, CLAUDE_SPAN), (0.002, PROXY)], (1, 1)),
    "part": ([(0, CLAUDE_LOG), (0.002, PROXY), (0.002, PROXY | {"part": 1})], (2, 2)),
    "other request id": ([(0, CLAUDE_LOG), (0.002, PROXY | {"request_id": REQUEST_ID + "0"})], (2, 1)),
    "constant request id": ([(0, CLAUDE_LOG), (0.001, CLAUDE_LOG), (0.002, PROXY)], (2, 2)),
    "Codex": ([(300.1, CODEX_LOG), (0, SLOW_PROXY)], (1, 1)),
    "two equal Codex calls": ([(1, CODEX_LOG), (1.1, CODEX_LOG), (0, PROXY)], (2, 2)),
    "Codex during a longer call": ([(100, CODEX_LOG), (0, SLOW_PROXY)], (2, 1)),
    "Codex with other counts": ([(1, CODEX_LOG | OTHER_COUNTS), (0, PROXY)], (2, 1)),
    "Codex with another cache count": ([(1, CODEX_LOG | {"billed_cache_read_tokens": 1}), (0, PROXY)], (2, 1)),
    "Codex with another model": ([(1, CODEX_LOG | {"model": "o3"}), (0, PROXY)], (2, 1)),
    "Codex beside a service's tap": ([(1, CODEX_LOG), (0, {"latency_ms": 990})], (2, 1)),
}


def test_a_log_event_is_superseded_in_every_order_and_keeps_its_user(db):
    batches, expected = [[] for _ in range(3)], {}
    for name, (events, counts) in CASES.items():
        for order in permutations(range(len(events))):
            label, start_time = f"{name} {order}", END_OF_MONTH - timedelta(hours=len(expected))
            expected[label] = counts
            for batch_index, (seconds, fields) in zip(order, events, strict=True):
                batches[batch_index].append(make_event(seconds, fields | {"environment": label}, start_time))
    for batch in batches:
        store_usage_events(db, batch)
    rows = db.query_rows("SELECT environment, count(), countIf(user_id = 'u1') FROM usage_events GROUP BY environment")
    assert {label: tuple(counts) for label, *counts in map(dict.values, rows)} == expected


def test_a_span_only_fills_the_gaps_in_the_labels(db):
    log = make_event(0, CLAUDE_LOG | {"tenant": "other", "feature": "review"})
    store_usage_events(db, [log, *make_pair(CALLER, PROXY)])
    tags = {"via": "gateway", "session_id": "s1", "otel.filled_labels": "feature,tags.session_id,user_id"}
    assert load_events(db, "tenant", "feature", "user_id", "tags") == [("acme", "review", "u1", tags)]


def test_a_span_that_an_earlier_release_superseded_keeps_its_event_from_hiding_another(db):
    """Such a row has no link."""
    call = {"trace_id": "a" * 32, "response_id": None, "latency_ms": 1000}
    spans = [make_event(seconds, call | {"from_span": uuid4().hex}) for seconds in (0.1, 0)]
    store_usage_events(db, spans[:1])
    db.execute("INSERT INTO usage_raw SELECT * REPLACE (1 AS superseded) FROM usage_raw")
    store_usage_events(db, [make_event(0.2, call), spans[1]])
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)


def test_a_worker_that_has_seen_no_span_finds_one_that_another_worker_stored(db):
    ensure_first_card(db)
    pipeline = Pipeline(db)
    events = make_event(-3600, {}), make_event(0, CLAUDE_LOG), make_event(0.002, PROXY)
    for worker, event in zip((pipeline, Pipeline(db), pipeline), events, strict=True):
        worker.store_fetches([Fetch("usage", 0, [0], [event.model_dump_json().encode()], 1)])
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)
