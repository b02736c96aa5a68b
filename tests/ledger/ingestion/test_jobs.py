from datetime import timedelta
from itertools import permutations
from uuid import uuid4

import pytest

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tokenbook_ledger.storage import retention
from tokenbook_schemas.notices import JobOutput

SUBMISSION = make_usage_event(
    job_id="batch_1",
    job_role="submission",
    usage_state="complete",
    billed_input_tokens=None,
    billed_output_tokens=None,
    tenant="acme",
    account="research",
    tags={"run": "7"},
)
OUTPUT_NOTICE = JobOutput(
    event_id=uuid4(), ts=DEFAULT_TIMESTAMP, provider="openai", job_id="batch_1", output_id="file_1"
)
RESULT_ID = uuid4()


def make_result(days_later, job_id="file_1"):
    return make_usage_event(
        event_id=RESULT_ID, ts=DEFAULT_TIMESTAMP + timedelta(days=days_later), job_id=job_id, job_role="result"
    )


def load_result_rows(db):
    return db.query_rows("SELECT ts, tenant, account, tags FROM usage_events WHERE job_role = 'result'")


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_result_is_charged_once_to_its_submitter_in_any_order_of_arrival(db, order):
    records = [SUBMISSION, OUTPUT_NOTICE, make_result(1)]
    for index in order:
        store_usage_events(db, [records[index]])
    ts = DEFAULT_TIMESTAMP if order[-1] == 2 else DEFAULT_TIMESTAMP + timedelta(days=1)
    expected = [{"ts": ts, "tenant": "acme", "account": "research", "tags": {"run": "7"}}]
    assert load_result_rows(db) == expected
    store_usage_events(db, [make_result(2), make_result(40), SUBMISSION])
    assert load_result_rows(db) == expected
    assert query_ledger_totals(db) == (2, DEFAULT_COST)


def test_a_result_that_names_its_job_needs_no_notice(db):
    store_usage_events(db, [make_result(1, "batch_1"), SUBMISSION])
    assert [(row["ts"], row["tenant"]) for row in load_result_rows(db)] == [(DEFAULT_TIMESTAMP, "acme")]


def test_an_imported_result_and_a_fetched_one_are_the_same_event(db):
    store_usage_events(db, [make_result(1, None), make_result(2, None)])
    store_usage_events(db, [SUBMISSION, OUTPUT_NOTICE, make_result(3)])
    assert [row["tenant"] for row in load_result_rows(db)] == ["acme"]
    store_usage_events(db, [make_result(4, None)])
    assert [row["tenant"] for row in load_result_rows(db)] == ["acme"]
    assert query_ledger_totals(db) == (2, DEFAULT_COST)


def test_many_jobs_in_one_batch_are_each_attributed_to_their_submitter(db):
    job_ids = [f"resp_{index}" for index in range(450)]
    updates = [{"event_id": uuid4(), "job_id": job_id, "tenant": job_id} for job_id in job_ids]
    store_usage_events(db, [SUBMISSION.model_copy(update=update) for update in updates])
    next_day = DEFAULT_TIMESTAMP + timedelta(days=1)
    store_usage_events(db, [make_usage_event(job_id=job_id, job_role="result", ts=next_day) for job_id in job_ids])
    sql = "SELECT count() FROM usage_events WHERE job_role = 'result' AND tenant = job_id AND ts = {ts:DateTime64(6)}"
    assert db.query_value(sql, {"ts": DEFAULT_TIMESTAMP}) == 450


def test_only_a_snapshot_inherits_the_fields_that_determine_its_price(db):
    submitted = {"model": "gpt-4o", "service_tier": "priority", "speed": "fast", "region": "eu"}
    result = {"job_id": "batch_1", "job_role": "result", "model": ""}
    results = [make_usage_event(**result), make_usage_event(**result | {"region": "us"}, call_id="snapshot:1")]
    store_usage_events(db, [SUBMISSION.model_copy(update=submitted), *results])
    sql = f"SELECT {', '.join(submitted)} FROM usage_events WHERE job_role = 'result' ORDER BY call_id"
    assert db.query_rows(sql) == [dict.fromkeys(submitted, ""), submitted | {"region": "us"}]


def test_a_result_of_an_expired_job_is_a_dead_letter_and_leaves_the_sealed_totals(db, monkeypatch):
    store_usage_events(db, [SUBMISSION, make_usage_event(), make_usage_event()])
    seal_cold_hours(db, 0)
    db.execute("TRUNCATE TABLE usage_raw")
    monkeypatch.setattr(retention, "load_retention_cutoff", lambda _: DEFAULT_TIMESTAMP + timedelta(days=3))
    result = make_result(5, "batch_1")
    store_usage_events(db, [make_usage_event(ts=result.ts), result])
    assert db.query_value("SELECT sum(billed_cost_usd) FROM usage_hourly") == 3 * DEFAULT_COST
    assert db.query_rows("SELECT offset, field FROM dead_letters") == [{"offset": 1, "field": "job_id"}]
