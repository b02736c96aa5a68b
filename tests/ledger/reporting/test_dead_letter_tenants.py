import json
import re
from datetime import UTC, datetime

import polars as pl
import pytest

from tests.ledger.corrections.helpers import run_erasure, run_retag
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_raw_records, store_usage_events
from tokenbook_ledger.ingestion.dead_letter_rows import extract_record_tenant
from tokenbook_ledger.periods import DAY, Period
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.reporting.dead_letter_tenants import summarize_dead_letters
from tokenbook_ledger.reporting.export import generate_export
from tokenbook_ledger.reporting.export_format import ExportFormat
from tokenbook_ledger.reporting.usage import UsageQuery, query_usage
from tokenbook_schemas.limits import MAX_RECORD_BYTES


def build_invalid_record(tenant, timestamp=DEFAULT_TIMESTAMP, **fields):
    return json.dumps({"ts": timestamp and timestamp.isoformat(), "tenant": tenant, **fields}).encode()


def count_dead_letters(db, tenant=None, filters=frozendict()):
    return summarize_dead_letters(db, Period(), tenant, filters).letter_count


@pytest.mark.parametrize(
    "payload",
    [
        *(None, b"", b"\xff", b"[" * 100_000, b'["acme"]', b'{"tenant": "acme"', b'{"tenant": "acme"}{"tenant": "b"}'),
        *(b"{}", b'{"tenant": "acme", "tenant": "b"}', b'{"tags": {"tenant": "acme"}}', b'{"tenant": "\\ud800"}'),
        *(build_invalid_record(tenant) for tenant in ("", None, 42, ["acme"], "a" * 513)),
        *(build_invalid_record("acme", **{name: 2}) for name in ("event_revision", "schema_version")),
        *(build_invalid_record("acme", **{name: "x"}) for name in ("job_id", "from_span", "tokenbook_notice")),
        build_invalid_record("acme", padding="x" * MAX_RECORD_BYTES),
    ],
    ids=lambda payload: str(payload)[-40:],
)
def test_an_unreadable_or_ambiguous_tenant_is_unknown(payload):
    assert extract_record_tenant(payload) is None


def test_a_dead_letter_makes_only_its_tenants_totals_partial(db):
    store_usage_events(db, [make_usage_event(tenant=tenant) for tenant in ("acme", "zeta", None)])
    store_raw_records(db, [build_invalid_record("zeta", event_revision=0), build_invalid_record("zeta", None)])
    report = query_usage(db, UsageQuery(["tenant"]))
    assert {row["tenant"]: row.cost_is_partial for row in report.rows} == {"acme": False, "zeta": True, "": False}
    assert (report.total.cost_is_partial, report.total.dead_letters) == (True, 2)
    for query in (UsageQuery(tenant="acme"), UsageQuery(filters={"tenant": ["acme", ""]})):
        total = query_usage(db, query).total
        assert (total.cost_is_partial, total.partial_reasons, total.dead_letters) == (False, [], 0)
    assert [count_dead_letters(db, filters={key: ["zeta"]}) for key in ("tags.tenant", "tenant!", "feature")] == [
        2,
        0,
        2,
    ]
    assert count_dead_letters(db, "zeta", {"tenant!": ["acme"]}) == 2


def test_a_dead_letter_makes_the_focus_rows_of_its_tenant_and_day_partial(db):
    times = (DEFAULT_TIMESTAMP, DEFAULT_TIMESTAMP + 2 * DAY)
    store_usage_events(db, [make_usage_event(tenant=tenant, ts=ts) for ts in times for tenant in ("acme", "zeta")])
    store_raw_records(db, [build_invalid_record("zeta")])
    rows = pl.read_csv(b"".join(generate_export(db, UsageQuery(), ExportFormat.focus)))
    expected = [("acme", False), ("zeta", True), ("acme", False), ("zeta", False)]
    assert rows.select("x_Tenant", "x_CostIsPartial").rows() == expected


@pytest.mark.slow
def test_no_report_of_a_tenants_token_mentions_another_tenants_dead_letter(api, db, services):
    event = make_usage_event(tenant="acme", trace_id="run", ts=datetime.now(UTC))
    store_usage_events(db, [event])
    store_raw_records(db, [build_invalid_record("zeta", event.ts)])
    budgets = (
        json.dumps({"name": name, "tenant": name, "period": "month", "limit_usd": 1}) for name in ("acme", "zeta")
    )
    api.put("/v1/budgets", content="\n".join(budgets)).raise_for_status()
    rows = api.get("/v1/budgets").json()["rows"]
    assert {row["tenant"]: row["spent_is_partial"] for row in rows} == {"acme": False, "zeta": True}
    reader = build_auth_headers(services.tokens.create_token("acme", "read", "acme", "test"))
    for url in ("/v1/traces/run", "/v1/runs", "/v1/runs/findings", "/v1/budgets", "/"):
        text = api.get(url, headers=reader).raise_for_status().text
        assert not re.search(r'could not be read|is_partial": ?true|class="lower-bound"', text), url


def test_a_dead_letter_of_an_earlier_release_makes_every_total_partial(db):
    db.insert_rows("dead_letter_records", [{"id": "old", "payload": build_invalid_record("zeta")}])
    assert query_ingestion_gaps(db, Period(), tenant="acme").has_gaps_for_tenant("acme")


def test_a_conflicting_copy_has_a_tenant_only_if_the_stored_event_has_the_same(db):
    event = make_usage_event(tenant="acme")
    store_usage_events(db, [event])
    store_usage_events(db, [event.model_copy(update={"model": "gpt-5"})])
    assert [count_dead_letters(db, tenant) for tenant in ("acme", "zeta")] == [1, 0]
    store_usage_events(db, [event.model_copy(update={"model": "gpt-5", "tenant": "zeta"})])
    assert [count_dead_letters(db, tenant) for tenant in ("acme", "zeta")] == [2, 1]


def test_a_dead_letter_also_counts_for_the_tenants_that_retags_would_move_it_to(db):
    store_raw_records(db, [build_invalid_record("a"), build_invalid_record("late", DEFAULT_TIMESTAMP + 9 * DAY)])
    period = {"kind": "retag", "start": DEFAULT_TIMESTAMP, "end": DEFAULT_TIMESTAMP + DAY}
    moves = [({"tenant": "b"}, "x"), ({"tenant": "a"}, "b"), ({"tenant": "b"}, "c"), ({"feature": "f"}, "d")]
    moves.append(({"tenant": "late"}, "y"))
    rows = [
        period | {"revision": revision, "conditions": conditions, "labels": {"tenant": target}}
        for revision, (conditions, target) in enumerate(moves, 1)
    ]
    db.insert_rows("corrections", rows)
    assert summarize_dead_letters(db, Period(), None, {}).tenants == {"a", "b", "c", "d", "late"}
    assert [count_dead_letters(db, tenant) for tenant in ("c", "x")] == [1, 0]


def test_a_dead_letter_keeps_its_tenant_after_an_erasure_and_follows_a_retag(db):
    store_usage_events(db, [make_usage_event(tenant="zeta", user_id="u")])
    store_raw_records(db, [build_invalid_record("zeta", user_id="u")])
    run_erasure(db, "zeta", "u")
    store_raw_records(db, [build_invalid_record("zeta", user_id="u")], first_offset=1)
    assert db.query_rows("SELECT tenant, payload FROM dead_letters") == [{"tenant": "zeta", "payload": None}] * 2
    assert count_dead_letters(db, "acme") == 0
    run_retag(db, {"tenant": "zeta"}, {"tenant": "acme"})
    assert count_dead_letters(db, "acme") == 2
