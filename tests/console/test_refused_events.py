"""A refused event is visible in every report, and changes no figure other than `refused_calls`."""

import json
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

import tokenbook
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_raw_records, store_usage_events
from tokenbook_ledger.billing.closing.inputs import query_month_costs
from tokenbook_ledger.billing.reconciliation.metered import query_metered_groups
from tokenbook_ledger.ingestion.decode import decode_records
from tokenbook_ledger.periods import DateRange

pytestmark = pytest.mark.slow

DAY = {"from": "2026-03-10", "to": "2026-03-11"}
REFUSAL = {"status": "refused", "error_type": "budget_spent", "tags": {"refused_by": "<each>"}}


def encode_refusal(**fields):
    event = {"event_id": str(uuid4()), "ts": DEFAULT_TIMESTAMP.isoformat(), "provider": "openai", "model": "gpt-4o"}
    return json.dumps(event | REFUSAL | fields).encode()


def store_refusals(db):
    values = [
        encode_refusal(tenant="acme", trace_id="t1", attempt=2, step="answer"),
        encode_refusal(tenant="globex", trace_id="t2", model="no-such-model"),
        encode_refusal(provider="unknown.example", usage_state="missing"),
        encode_refusal(
            tenant="globex", billed_input_tokens=0, reported_cost_usd="0", price_context="cost_source=proxy"
        ),
    ]
    store_raw_records(db, values)


def test_refusals_change_no_other_result(api, db):
    def query_results():
        month = DateRange(DEFAULT_TIMESTAMP.date(), DEFAULT_TIMESTAMP.date() + timedelta(days=1))
        responses = [
            *(api.get(path, params=DAY) for path in ("/v1/runs", "/v1/runs/findings", "/v1/rag/answers")),
            api.get("/v1/export", params=DAY | {"format": "focus"}),
            api.post("/v1/rates/what-if", json=DAY | {"model": "gpt-4o-mini"}),
        ]
        assert [response.status_code for response in responses] == [200] * len(responses)
        trace = api.get("/v1/traces/t1").json()
        return [
            *(response.text.splitlines()[-1] for response in responses),
            responses[3].text,
            [trace[name] for name in ("retries", "failed_attempts", "answer", "findings")],
            api.get("/v1/usage", params=DAY).json()["total"] | {"refused_calls": None},
            query_month_costs(db, month),
            query_metered_groups(db, {"openai", "unknown.example"}, month, by_hour=False),
        ]

    store_usage_events(db, [make_usage_event(tenant="acme", trace_id="t1")])
    expected = query_results()
    store_refusals(db)
    assert query_results() == expected
    prices = db.query_rows("SELECT DISTINCT billed_cost_usd, price_basis FROM usage_events WHERE status = 'refused'")
    assert prices == [{"billed_cost_usd": Decimal(0), "price_basis": "no_charge"}]


def test_reports_show_who_was_refused_and_why(api, cli, db):
    store_usage_events(db, [make_usage_event(tenant="acme", trace_id="t1")])
    assert "refused" not in cli("report").stdout + api.get("/explore", params=DAY).text.lower()
    store_refusals(db)
    lines = cli("report", "--by", "tenant,refused_by", "--where", "status=refused").stdout.splitlines()
    assert lines[0].split()[:4] == ["tenant", "refused_by", "calls", "refused"]
    assert {tuple(line.split()[:4]) for line in lines[2:5]} == {
        (tenant, "<each>", "0", count) for tenant, count in (("acme", "1"), ("globex", "2"), ("(none)", "1"))
    }
    for path, expected in (("/", "4 refused"), ("/calls", "4 refused"), ("/explore", "Refused")):
        assert expected in api.get(path, params=DAY).text
        assert api.get(path, params=DAY | {"status": "refused"}).status_code == 200
    assert "1 refused" in api.get("/trace", params={"id": "t1"}).text
    assert "1 refused" in api.get("/trace", params={"id": "t2"}).text
    assert cli("trace", "t2").exit_code == 0
    event_id = api.get("/v1/traces/t2").json()["events"][0]["event_id"]
    page = api.get(f"/calls/{event_id}").text
    assert ("never sent" in page, "&lt;each&gt;" in page, "<each>" in page) == (True, True, False)


@pytest.mark.parametrize(
    "fields",
    [
        {"billed_output_tokens": 1},
        {"billed_units": {"web_searches": 1}},
        {"reported_cost_usd": "0.01"},
        {"estimated_input_tokens": 1},
        {"usage_state": "partial"},
        {"prompt_tokens": 1},
        {"job_role": "result"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_refusal_with_usage_is_rejected(fields):
    (error,) = decode_records([encode_refusal(**fields), encode_refusal()]).rejected.values()
    assert (error.field, error.cause[:26]) == (next(iter(fields)), "a refused call has no usag")


def test_the_api_and_record_name_the_field_of_a_refusal_with_usage(api):
    response = api.post("/v1/events", content=encode_refusal(billed_input_tokens=5))
    assert (response.status_code, "billed_input_tokens" in response.text) == (422, True)
    with pytest.raises(ValueError, match="cost_usd: a refused call has no usage or cost"):
        tokenbook.record("openai", status="refused", cost_usd=1)


@pytest.mark.parametrize(
    ("fields", "expected_statuses"),
    [
        ({"from_span": "1", "status": "error", "usage_state": "missing"}, ["refused"]),
        ({"from_span": "1", "status": "cancelled", "usage_state": "missing"}, ["cancelled", "refused"]),
        ({"from_span": "1", "request_id": "request-of-the-caller"}, ["ok", "refused"]),
        ({"request_id": "request-of-the-caller"}, ["ok", "refused"]),
    ],
)
def test_a_refusal_supersedes_only_the_span_of_its_own_failure(fields, expected_statuses, db):
    proxy_fields = {"service": "proxy", "request_id": "request-of-the-caller", "tags": {"via": "proxy"}}
    store_usage_events(db, [make_usage_event(trace_id="t1", service="app", latency_ms=2, **fields)])
    store_raw_records(db, [encode_refusal(trace_id="t1", **proxy_fields)])
    assert [row["status"] for row in db.query_rows("SELECT status FROM usage_events ORDER BY 1")] == expected_statuses
