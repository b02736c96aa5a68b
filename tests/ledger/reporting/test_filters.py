from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import product

import pytest

from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.corrections.requests import RetagRequest
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.event_pages import EVENT_SORT_KEYS, EventOrder, query_event_keys
from tokenbook_ledger.reporting.filters import COST_GAP_MEASURES, build_filter_key
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_ledger.runs.listing import query_runs
from tokenbook_ledger.runs.query import RunQuery, convert_label_filters

START = datetime(2026, 3, 10, tzinfo=UTC)


def count_matches(db, filters, tenant=None, table="usage_events"):
    binder = QueryBinder(db, tenant)
    return db.query_value(f"SELECT count() FROM {table} WHERE {binder.build_filter_condition(filters)}", binder.params)


def test_a_negation_selects_the_complement_within_the_tenant(db):
    labels = [("acme", "ann", {"x!": "1"}), ("acme", "bob", {"x": "1"}), ("acme", "", {}), ("zeta", "cy", {})]
    store_usage_events(db, [make_usage_event(tenant=tenant, user_id=user, tags=tags) for tenant, user, tags in labels])
    assert count_matches(db, {"user_id!": ["ann", "bob"]}) == 2
    assert count_matches(db, {"user_id!": [""]}) == 3
    assert count_matches(db, {"user_id": ["ann", "bob"], "user_id!": ["bob"]}) == 1
    assert count_matches(db, {"tenant!": ["acme"]}, tenant="acme") == 0
    assert count_matches(db, {"cost_gap!": ["unpriced", "approximate"]}, tenant="zeta") == 1
    assert count_matches(db, {build_filter_key("tags.x!"): ["1"]}) == 1
    assert query_usage(db, UsageQuery(filters={"tenant!": ["acme"]})).total.calls == 1


def test_cost_gap_selects_the_events_of_its_measure_in_every_view(db):
    models = ("gpt-4o", "unlisted-model", "claude-sonnet-4-5-foo")
    outcomes = [{}, {"status": "error", "http_status": 429}, {"status": "cancelled"}]
    extras = [{}, {"part": 1}, {"reported_cost_usd": Decimal(1)}, {"billed_units": {"web_searches": 1}}]
    events = [make_usage_event(status="refused", usage_state="missing", model="unlisted-model")]
    for model, state, outcome, extra in product(models, ("complete", "partial", "missing"), outcomes, extras):
        provider = "anthropic" if model.startswith("claude") else "openai"
        if state != "missing" or extra.keys() <= {"part"}:
            events.append(make_usage_event(provider=provider, model=model, usage_state=state, **outcome, **extra))
    store_usage_events(db, events)
    for gap, measure in COST_GAP_MEASURES.items():
        condition = QueryBinder(db).build_filter_condition({"cost_gap": [gap]})
        (row,) = db.query_rows(
            f"SELECT sum({measure}) AS expected, countIf(({condition}) != {measure}) AS mismatches FROM usage_measures"
        )
        assert row["expected"] > 0, gap
        assert (row["mismatches"], count_matches(db, {"cost_gap": [gap]})) == (0, row["expected"]), gap
    assert count_matches(db, {"cost_gap!": [""]}) == count_matches(db, {"cost_gap": list(COST_GAP_MEASURES)})


@pytest.mark.parametrize("name", ["price_basis", "usage_state", "status", "unpriced"])
def test_a_filter_by_unpriced_names_the_filter_that_finds_those_calls(db, name):
    with pytest.raises(UserError, match="`cost_gap=unpriced`"):
        count_matches(db, {name: ["unpriced"]})


@pytest.mark.parametrize("key", ["tenant!", "tags.plan!"])
def test_a_retag_rejects_a_negation(key):
    with pytest.raises(UserError, match="cannot use the negated condition"):
        RetagRequest(where={key: "a"}, set={"tenant": "b"}).resolve_conditions()


@pytest.mark.slow
def test_runs_and_answers_accept_negations(db):
    store_usage_events(
        db,
        [
            make_usage_event(trace_id=name, tenant=name, workflow=name, user_id=name, step="generate")
            for name in ("a", "b")
        ],
    )
    for key in ("tenant!", "user_id!", "run_workflow!"):
        assert [row.trace_id for row in query_runs(db, RunQuery(UsageQuery(filters={key: ["a"]}))).rows] == ["b"], key
    assert convert_label_filters({"run_workflow!": ["a"]}) == {"workflow!": ["a"]}
    answers = query_answer_costs(db, UsageQuery(["tenant"], {"trace_id!": ["a"]}))
    assert [row.workflow for row in answers.workflows] == ["b"]


@pytest.mark.parametrize("sort_keys", [("model", "cost"), pytest.param(EVENT_SORT_KEYS, marks=pytest.mark.slow)])
def test_a_key_continues_each_order_across_ties_and_unknown_values(db, sort_keys):
    events = [
        make_usage_event(
            ts=START + timedelta(microseconds=index % 2),
            tenant=["", "a_b", "é"][index % 3],
            model="gpt-4o" if index % 4 else "unlisted-model",
            billed_input_tokens=index % 5,
        )
        for index in range(12)
    ]
    store_usage_events(db, events)
    for order in map(EventOrder, sort_keys):
        keys = query_event_keys(db, UsageQuery(), order, 12)
        key = order.decode_key(keys[5].encode())
        assert len(set(keys)) == 12
        assert query_event_keys(db, UsageQuery(), order, 12, key) == keys[6:]
        assert query_event_keys(db, UsageQuery(), order.to_reversed(), 12, key) == keys[4::-1]
