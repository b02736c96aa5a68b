"""The RAG reports give the same result from the rollups as from raw events."""

import random
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from tests.ledger.corrections.helpers import run_erasure
from tests.ledger.rag.test_answers import EMBEDDING, EXPECTED_STEPS_TOML, make_recorded_event
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.diagnostics.verify import verify_hour_aggregates
from tokenbook_ledger.periods import DAY, HOUR, Period
from tokenbook_ledger.rag import answer_plan, settings, sources
from tokenbook_ledger.rag.activity import Activity
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.rag.call_totals import find_selectable_calls
from tokenbook_ledger.rag.shares import query_segment_shares
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage import rollups
from tokenbook_ledger.storage.sealer import seal_finished_periods
from tokenbook_schemas.notices import Outcome

MIDNIGHT = datetime(2026, 4, 1, tzinfo=UTC)
HOURS = [MIDNIGHT + offset * HOUR for offset in (-50, -2, -1, 0, 1, 30)]
QUERIES = [
    UsageQuery(),
    UsageQuery(period=Period(MIDNIGHT - HOUR, MIDNIGHT + HOUR), filters={"tenant": ["large", "a"]}),
    UsageQuery(period=Period(MIDNIGHT - 1.5 * HOUR, MIDNIGHT + 1.5 * HOUR), tenant="a"),
    UsageQuery(filters={"tenant!": ["a"]}, group_by=["k", "prompt_version"]),
    UsageQuery(period=Period(MIDNIGHT), tenant="large"),
]


@pytest.fixture(autouse=True)
def _seal_only_rag_rollups(monkeypatch):
    selected = [rollup for rollup in rollups.ROLLUPS if rollup.name.startswith(("answer_", "samples"))]
    monkeypatch.setattr("tokenbook_ledger.storage.sealer.ROLLUPS", selected)


def read_from_rollups(read):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(answer_plan, "MIN_SEALED_CALLS", 1)
        return read()


def make_outcome(trace_id, correct, ts):
    return Outcome(event_id=uuid4(), ts=ts, trace_id=trace_id, correct=correct)


def make_random_event(generator, trace_id, hour):
    labels = {
        "trace_id": trace_id,
        "ts": hour + timedelta(seconds=generator.choice([0, 1799, 1800, 3599.999999])),
        "tenant": generator.choice(["a", "a", "a", "b", "large", None]),
        "workflow": generator.choice(["support", "support", "search", None]),
        "step": generator.choice(["generate", "generate", "index", None]),
        "index_version": generator.choice(["v1", None, None]),
        "prompt_version": generator.choice(["p1", "p2", None]),
        "tags": generator.choice([{}, {"k": "4"}, {"k": "8", "chunk_size": "256"}]),
    }
    if generator.random() < 0.25:
        return make_recorded_event(generator.choice(["vector_search", "rerank"]), "0.001", **labels)
    sampled = {"estimated_question_tokens": generator.randrange(1000), "prompt_profile": '{"weight":4}'}
    return make_usage_event(**labels | generator.choice([EMBEDDING, sampled, {}, {"model": "unknown"}]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_reports_equal_the_raw_events_after_late_events_outcomes_and_settings(db, monkeypatch, seed):
    generator, stored = random.Random(seed), []
    home_hours = {f"t{index}": generator.choice(HOURS) for index in range(120)} | {None: MIDNIGHT}

    def store_records(event_count, outcome_count):
        for trace_id in generator.choices(list(home_hours), [1] * 120 + [12], k=event_count):
            hour = home_hours[trace_id] if trace_id and generator.random() < 0.85 else generator.choice(HOURS)
            stored.append(make_random_event(generator, trace_id, hour))
        outcomes = [
            make_outcome(f"t{generator.randrange(120)}", generator.random() < 0.7, generator.choice(HOURS) + 40 * DAY)
            for _ in range(outcome_count)
        ]
        store_usage_events(db, [*stored[len(stored) - event_count :], *outcomes])

    def check_answers(queries):
        for query in queries:
            expected = query_answer_costs(db, query)
            assert expected.workflows
            assert read_from_rollups(lambda query=query: query_answer_costs(db, query)) == expected

    large = {"tenant": "large", "workflow": "support", "tags": {"k": "4"}}
    store_usage_events(db, [make_usage_event(trace_id=f"t{100 + n}", ts=MIDNIGHT, **large) for n in range(220)])
    store_records(200, 60)
    seal_finished_periods(db)
    assert db.query_value("SELECT uniqExact(scope) FROM usage_answer_totals") == 3
    settings.save_settings(db, EXPECTED_STEPS_TOML, "test")
    check_answers(QUERIES)

    # An hour that was never sealed continues sealed traces, and an event moves to another trace.
    continued = [make_random_event(generator, f"t{index}", MIDNIGHT + 3 * DAY) for index in range(2)]
    store_usage_events(db, [*continued, stored[0].model_copy(update={"trace_id": "t3", "event_revision": 1})])
    store_records(0, 3)
    check_answers(QUERIES)
    assert verify_hour_aggregates(db, HOURS, repair=False) == []
    store_records(5, 5)
    seal_finished_periods(db)
    check_answers(QUERIES)
    for read in (
        lambda: Activity(db, QUERIES[0]).query_monthly_answers(),
        lambda: find_selectable_calls(db, QUERIES[4], query_answer_costs(db, QUERIES[4])),
    ):
        assert read_from_rollups(read) == read()

    query = generator.choice([QUERIES[1], QUERIES[2]])
    from_rollup = query_segment_shares(db, query)
    monkeypatch.setattr(sources, "_SAMPLE_FIELDS", frozenset())
    assert from_rollup.total
    assert from_rollup == query_segment_shares(db, query)


def test_a_late_call_or_outcome_changes_a_sealed_answer_before_and_after_it_is_linked(db):
    def read_answer():
        (row,) = read_from_rollups(lambda: query_answer_costs(db, UsageQuery())).workflows
        return row.answers, row.calls, row.judged_answers, row.correct_answers

    events = [make_usage_event(trace_id=name, ts=hour) for name, hour in zip("abc", HOURS, strict=False)]
    store_usage_events(db, [*events, make_outcome("a", True, MIDNIGHT)])
    seal_finished_periods(db)
    late_call = make_usage_event(trace_id="b", ts=MIDNIGHT + 20 * DAY)
    store_usage_events(db, [late_call, make_outcome("a", False, MIDNIGHT + 9 * DAY)])
    assert read_answer() == (3, 4, 1, 0)
    seal_finished_periods(db)
    db.execute("TRUNCATE TABLE usage_raw")
    assert read_answer() == (3, 4, 1, 0)


@pytest.mark.slow
def test_an_erasure_removes_a_deleted_outcome_from_the_totals_of_another_hour(db):
    store_usage_events(db, [make_usage_event(trace_id="a", ts=HOURS[0]), make_outcome("a", True, MIDNIGHT)])
    seal_finished_periods(db)
    store_usage_events(db, [make_usage_event(trace_id="a", ts=MIDNIGHT, tenant="acme", user_id="user-42")])
    run_erasure(db, "acme", "user-42")
    seal_finished_periods(db)
    sql = "SELECT (sum(answers), sum(judged_answers)) FROM usage_answer_totals"
    assert db.query_value(sql) == (1, 0)
