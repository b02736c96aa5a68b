import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import tokenbook


def record_event(*arguments, **fields):
    with tokenbook.testing.capture() as events:
        event_id = tokenbook.record(*arguments, **fields)
    (event,) = events
    assert str(event.event_id) == event_id
    return event


def test_spend_without_a_model_gets_the_current_tags():
    with tokenbook.tags(tenant="acme", step="outer", team="search"):
        event = record_event(
            provider="pinecone", category="vector_search", cost_usd="0.00002", step=2, tags={"index": "a"}
        )
    assert (event.model, event.category, event.usage_state) == ("", "vector_search", "complete")
    assert (event.tenant, event.step, event.tags) == ("acme", "2", {"team": "search", "index": "a"})


@pytest.mark.parametrize("cost", ["0.00002", 0.00002, Decimal("2E-5")])
def test_a_cost_is_exact_for_every_input_type(cost):
    assert record_event("pinecone", cost_usd=cost).reported_cost_usd == Decimal("0.00002")


def test_token_counters_and_units_are_recorded():
    event = record_event("openai", model="gpt-4o", input_tokens=10, billed_output_tokens=0, units={"web_searches": 2})
    assert (event.billed_input_tokens, event.billed_output_tokens, event.billed_units) == (10, 0, {"web_searches": 2})
    assert record_event("openai", model="gpt-4o").usage_state == "missing"


def test_an_explicit_id_and_timestamp_are_preserved():
    event = record_event("pinecone", cost_usd=0, event_id=uuid.UUID(int=5), ts="2026-03-01T02:00:00+02:00")
    assert (event.event_id, event.ts) == (uuid.UUID(int=5), datetime(2026, 3, 1, tzinfo=UTC))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"cost_usd": "-1"}, ValueError, "cost_usd: Input should be greater"),
        ({"cost_usd": float("nan")}, ValueError, "cost_usd: .*finite"),
        ({"input_tokens": "12"}, ValueError, "invalid input_tokens: .*integer"),
        ({"units": {"pages": -1}}, ValueError, "units.pages"),
        ({"ts": "2026-03-01T02:00:00"}, ValueError, "ts: .*timezone"),
        ({"input_tokens": 7, "cache_read_tokens": 100}, ValueError, r"\(7\), which must include .*\(100\)"),
        ({"input_token": 1}, TypeError, "did you mean 'input_tokens'"),
        ({"zone": "a"}, TypeError, "pass tags="),
        ({"cost_usd": 1, "reported_cost_usd": 2}, TypeError, "the same field"),
        ({"event_id": uuid.UUID(int=5)}, TypeError, "needs ts"),
    ],
)
def test_an_invalid_field_is_named_and_nothing_is_recorded(fields, error, message):
    with tokenbook.testing.capture() as events, pytest.raises(error, match=message):
        tokenbook.record("pinecone", **fields)
    assert events == []
