import json
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from tests.support.console import build_auth_headers
from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    store_raw_records,
    store_usage_events,
)
from tokenbook_ledger.rag import settings
from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES

EMBEDDING = {"model": "text-embedding-3-small", "operation": "embeddings", "billed_output_tokens": None}
EMBEDDING_COST = Decimal("0.00002")
EXPECTED_STEPS_TOML = '[workflows.support]\nsteps = ["embedding", "vector_search", "generate"]'


def make_recorded_event(category, cost, **fields):
    no_usage = {"model": "", "billed_input_tokens": None, "billed_output_tokens": None}
    return make_usage_event(provider="vendor", category=category, reported_cost_usd=cost, **no_usage | fields)


def make_answer_events(trace_id, *, search=True, **generation):
    labels = {"trace_id": trace_id, "workflow": "support", "tenant": generation.pop("tenant", "acme")}
    return [
        make_usage_event(**EMBEDDING, index_version="v1", **labels),
        *([make_recorded_event("vector_search", "0.001", **labels)] if search else []),
        make_usage_event(**{"step": "generate", "ts": DEFAULT_TIMESTAMP + timedelta(seconds=2)} | labels | generation),
    ]


def store_outcomes(db, outcomes):
    """Timestamps increase in the order of `outcomes`, and start 40 days after the answers."""
    notices = [
        {"tokenbook_notice": "outcome", "event_id": str(uuid4()), "trace_id": trace_id, "correct": correct}
        | {"ts": (DEFAULT_TIMESTAMP + timedelta(days=40, seconds=index)).isoformat()}
        for index, (trace_id, correct) in enumerate(outcomes)
    ]
    store_raw_records(db, [json.dumps(notice).encode() for notice in reversed(notices)])


def get_json(api, path="/v1/rag/answers", headers=None, **params):
    response = api.get(path, params=params, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_trace_has_line_items_without_step_tags(api, db):
    rerank = make_recorded_event("model", "0.002", operation="rerank", trace_id="a")
    store_usage_events(
        db, [*make_answer_events("a", step=None), rerank, make_recorded_event("compute", "0.0004", trace_id="a")]
    )
    trace = get_json(api, "/v1/traces/a")
    assert {line["line"]: line["cost_per_answer_usd"] for line in trace["answer"]["lines"]} == {
        "embedding": "0.00002",
        "vector_search": "0.001",
        "rerank": "0.002",
        "generation": "0.0035",
        "compute": "0.0004",
    }
    assert len(trace["steps"]) == 5
    assert trace["covers"] == trace["answer"]["covers"] == ["compute", "model", "vector_search"]
    assert trace["total"]["billed_cost_usd"] == trace["answer"]["billed_cost_usd"] == "0.00692"
    assert not trace["total"]["cost_is_partial"]


def test_a_dead_letter_makes_every_line_item_a_lower_bound(api, db):
    store_usage_events(db, make_answer_events("a"))
    store_raw_records(db, [b"not an event"], first_offset=3)
    (row,) = get_json(api)["workflows"]
    assert [line["cost_is_partial"] for line in row["lines"]] == [True] * 3


def test_a_missing_step_makes_the_cost_partial(api, db, cli):
    store_usage_events(db, make_answer_events("complete") + make_answer_events("incomplete", search=False))
    assert not get_json(api, "/v1/traces/incomplete")["total"]["cost_is_partial"]
    settings.save_settings(db, EXPECTED_STEPS_TOML, "test")
    complete, incomplete = get_json(api, "/v1/traces/complete"), get_json(api, "/v1/traces/incomplete")
    assert (complete["total"]["cost_is_partial"], complete["model_calls_only"]) == (False, False)
    assert (incomplete["total"]["cost_is_partial"], incomplete["model_calls_only"]) == (True, True)
    assert incomplete["missing_steps"] == ["vector_search"]
    (row,) = get_json(api)["workflows"]
    assert (row["answers"], row["incomplete_answers"], row["cost_is_partial"]) == (2, 1, True)
    assert (
        "lower bound: the workflow expects steps that have no event (vector_search)"
        in cli("trace", "incomplete").stdout
    )


def test_an_unpriced_line_is_unknown_and_model_calls_only_is_labelled(db, cli):
    store_usage_events(db, make_answer_events("a", search=False, model="in-house"))
    stdout = cli("rag", "answers").stdout
    assert "embedding $0.00002, generation unknown" in stdout
    assert "A lower bound: 1 call with no price" in stdout
    assert "Model calls only, not the pipeline's cost" in stdout


def test_corpus_embedding_is_attributed_to_its_index_and_not_to_answers(api, db):
    untraced = make_usage_event(**EMBEDDING, index_version="v1")
    in_its_own_trace = make_usage_event(**EMBEDDING, index_version="v1", trace_id="job")
    during_an_answer = make_usage_event(step="index", index_version="v2", trace_id="a")
    store_usage_events(
        db,
        [*make_answer_events("a"), untraced, in_its_own_trace, during_an_answer, make_usage_event(index_version="v1")],
    )
    report = get_json(api)
    (row,) = report["workflows"]
    assert (row["answers"], row["cost_per_answer_usd"]) == (1, "0.00452")
    indexing_costs = {spend["index_version"]: Decimal(spend["billed_cost_usd"]) for spend in report["indexing"]}
    assert indexing_costs == {"v1": 2 * EMBEDDING_COST, "v2": DEFAULT_COST}
    assert Decimal(report["untraced"]["billed_cost_usd"]) == DEFAULT_COST
    assert get_json(api, "/v1/traces/job")["answer"] is None


def test_cost_per_correct_answer_uses_judged_answers_and_the_latest_outcome(api, db):
    tags = {"k": "12", "chunk_size": "256", "rerank_depth": "50"}
    events = [event for name in "abcd" for event in make_answer_events(name, tags=tags, prompt_version="v7")]
    events += make_answer_events("e", tags={"k": "4"})
    store_usage_events(db, events + events)
    store_outcomes(db, [("a", False), ("a", True), ("b", True), ("b", False), ("c", True), ("unknown", True)])
    report = get_json(api)
    assert [row["k"] for row in report["by"]["k"]] == ["4", "12"]
    assert report["by"]["k"][0]["cost_per_correct_answer_usd"] is None
    for name in ("k", "chunk_size", "rerank_depth", "prompt_version"):
        row = report["by"][name][-1]
        assert (row["answers"], row["judged_answers"], row["correct_answers"]) == (4, 3, 2)
        assert (row["cost_per_answer_usd"], row["cost_per_correct_answer_usd"]) == ("0.00452", "0.00678")
    rows = get_json(api, group_by="k,tenant")["by"]["k,tenant"]
    assert [(row["k"], row["tenant"], row["answers"]) for row in rows] == [("4", "acme", 1), ("12", "acme", 4)]


def test_filters_and_periods_select_complete_answers(api, db):
    store_usage_events(db, make_answer_events("a") + make_answer_events("b", model="gpt-4o-mini"))
    boundary = (DEFAULT_TIMESTAMP + timedelta(seconds=1)).isoformat()
    (row,) = get_json(api, model="gpt-4o", to=boundary)["workflows"]
    assert (row["answers"], row["cost_per_answer_usd"]) == (1, "0.00452")
    assert get_json(api, **{"from": boundary})["workflows"] == []


@pytest.mark.parametrize(("correct_count", "expects_advice"), [(32, True), (38, False)])
def test_a_larger_k_gets_advice_unless_it_is_more_accurate(api, db, correct_count, expects_advice):
    sizes = {"4": 1000, "12": 3000}
    events = [
        make_answer_events(f"{k}-{n}", tags={"k": k}, billed_input_tokens=sizes[k]) for k in sizes for n in range(40)
    ]
    store_usage_events(db, [event for trace in events for event in trace])
    store_outcomes(db, [(f"{k}-{n}", n < count) for k, count in (("4", 32), ("12", correct_count)) for n in range(40)])
    advice = [
        (entry["advice"], entry["estimated_saving_usd"], entry["evidence"]["smaller_judged_answers"])
        for entry in get_json(api, "/v1/rag/advice")["advice"]
    ]
    assert advice == [("Retrieve 4 chunks instead of 12.", "0.2", 40)] * expects_advice
    if expects_advice:
        store_usage_events(db, [make_usage_event(trace_id="later", ts=DEFAULT_TIMESTAMP + timedelta(days=21))])
        assert get_json(api, "/v1/rag/advice")["advice"] == []


def test_a_tenant_token_reads_only_its_tenants_rows(api, db, services):
    sampled = {"estimated_question_tokens": 1000, "prompt_profile": '{"counted":900}'}
    other_tenant_events = [
        *make_answer_events("b", tenant="other", **sampled),
        make_recorded_event("secret", "1", tenant="other", trace_id="a"),
    ]
    store_usage_events(db, make_answer_events("a", **sampled) + other_tenant_events)
    headers = build_auth_headers(services.tokens.create_token("reader", "read", "acme", "test"))
    report = get_json(api, "/v1/rag", headers)
    assert [(row["answers"], row["billed_cost_usd"]) for row in report["answers"]["workflows"]] == [(1, "0.00452")]
    assert report["segments"]["total"]["sampled_calls"] == 1
    assert get_json(api, "/v1/rag/calibration", headers)["rows"][0]["sampled_calls"] == 1
    assert get_json(api, "/v1/rag", headers, tenant="other")["answers"]["workflows"] == []
    assert api.get("/v1/rag/settings", headers=headers).status_code == 403
    assert api.put("/v1/rag/settings", json={"text": ""}, headers=headers).status_code == 403


def test_answers_can_be_grouped_by_workflow(api, db):
    store_usage_events(db, make_answer_events("a", tags={"k": "4"}))
    (row,) = get_json(api, group_by="k,workflow")["by"]["k,workflow"]
    assert (row["k"], row["workflow"], row["answers"]) == ("4", "support", 1)


@pytest.mark.parametrize(("report", "tag"), [("answers", "lines"), ("segments", "sampled_calls")])
def test_a_tag_with_the_name_of_a_result_field_needs_its_prefix(api, db, report, tag):
    store_usage_events(db, make_answer_events("a", tags={tag: "x"}))
    response = api.get(f"/v1/rag/{report}", params={"group_by": tag})
    assert (response.status_code, f"use tags.{tag}" in response.json()["detail"]) == (400, True)
    get_json(api, f"/v1/rag/{report}", group_by=f"tags.{tag}")


@pytest.mark.slow
def test_segments_can_be_grouped_by_each_dimension(api, db):
    store_usage_events(db, [make_usage_event(estimated_question_tokens=1000, prompt_profile='{"counted":900}')])
    for name in DIMENSION_NAMES:
        (row,) = get_json(api, "/v1/rag/segments", group_by=name)["rows"]
        assert (type(row[name]), row["sampled_calls"]) == (str, 1)
