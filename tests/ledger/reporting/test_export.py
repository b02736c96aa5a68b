import csv
import io
import json
import random
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import polars as pl
import pyarrow.parquet
import pytest

from tests.ledger.billing.sample_bills import make_timestamp, run_reconciliation
from tests.support.console import build_auth_headers
from tests.support.ledger import DEFAULT_COST, DEFAULT_TIMESTAMP, make_usage_event, seal_cold_hours, store_usage_events
from tokenbook_console.terminal import progress
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting import export_parquet
from tokenbook_ledger.reporting.event_pages import EventOrder
from tokenbook_ledger.reporting.export import generate_export
from tokenbook_ledger.reporting.export_csv import encode_csv
from tokenbook_ledger.reporting.export_format import ExportFormat
from tokenbook_ledger.reporting.ordered_export import iter_ordered_pages
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.serialization import FORMULA_PREFIXES
from tokenbook_ledger.storage import scan


@pytest.fixture
def events(db, monkeypatch):
    monkeypatch.setattr(scan, "MAX_ROWS", 2)
    unique_events = [
        make_usage_event(
            ts=make_timestamp(1 + index % 2), tenant="=1+1" if index < 5 else "acme", tags={"plan": "free"}
        )
        for index in range(7)
    ]
    store_usage_events(db, unique_events + unique_events[:2])
    return unique_events


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_csv_has_each_event_once_and_no_formula(cli, events):
    rows = parse_csv(cli("export").stdout)
    assert sorted(row["event_id"] for row in rows) == sorted(str(event.event_id) for event in events)
    assert {(row["tenant"], row["tags"], Decimal(row["billed_cost_usd"])) for row in rows} == {
        (tenant, '{"plan":"free"}', DEFAULT_COST) for tenant in ("'=1+1", "acme")
    }
    assert cli("export", "--from", "2020-01", "--to", "2020-02").stdout.count("\n") == 1


def generate_text(rng):
    return "".join(
        rng.choices(["a", "é", " ", ",", '"', "'", "\\", "\\N", "$1", *FORMULA_PREFIXES], k=rng.randrange(4))
    )


def test_both_formats_equal_the_view_when_later_pages_populate_more_columns(db, monkeypatch):
    monkeypatch.setattr(scan, "MAX_ROWS", 70)
    rng, names = random.Random(1), ("tenant", "feature", "raw_usage", "price_context")
    rows = [{"ts": DEFAULT_TIMESTAMP - timedelta(days=1, microseconds=index)} for index in range(10)]
    rows += [
        {"ts": DEFAULT_TIMESTAMP + timedelta(seconds=rng.randrange(60)), "latency_ms": rng.choice([None, 0, 1.5])}
        | {"billed_cost_usd": rng.choice([None, Decimal("1e-12"), Decimal("12345678901234.000000000001")])}
        | {"tags": {key: generate_text(rng) for key in rng.sample(["agent", "plan"], rng.randrange(3))}}
        | {name: generate_text(rng) for name in names}
        for _ in range(100)
    ]
    for part in (rows[:10], rows[10:50], rows[50:]):
        db.insert_rows("usage_raw", [row | {"event_id": uuid4()} for row in part])
    [page] = iter_ordered_pages(db, UsageQuery(), EventOrder())
    expected = page.sort("ts", "event_id")

    def export(export_format):
        return b"".join(generate_export(db, UsageQuery(), export_format))

    parquet = pl.read_parquet(export(ExportFormat.parquet))
    assert parquet["ts"].is_sorted()
    assert parquet.sort("ts", "event_id").equals(expected)
    actual_csv, expected_csv = (
        pl.read_csv(text, schema=expected.schema) for text in (export(ExportFormat.csv), *encode_csv([expected]))
    )
    assert actual_csv["ts"].is_sorted()
    assert actual_csv.sort("ts", "event_id").equals(expected_csv)


def test_a_parquet_export_that_fails_midway_is_not_readable(db, events, monkeypatch):
    chunks = generate_export(db, UsageQuery(), ExportFormat.parquet)
    received = [next(chunks)]
    monkeypatch.setattr(export_parquet, "_add_empty_columns", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        received.extend(chunks)
    with pytest.raises(pyarrow.ArrowInvalid):
        pyarrow.parquet.read_table(io.BytesIO(b"".join(received)))


def test_parquet_keeps_text_and_exact_money(cli, events, tmp_path):
    assert cli("export", "-o", tmp_path / "out.parquet", "--where", "tenant==1+1").exit_code == 0
    rows = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [(row["tenant"], row["billed_cost_usd"]) for row in rows] == [("=1+1", DEFAULT_COST)] * 5


def test_focus_sums_days_and_is_rejected_as_a_bill(cli, db, events):
    text = cli("export", "--format", "focus").stdout
    first = parse_csv(text)[0]
    assert (first["ChargePeriodEnd"], first["x_Tenant"], json.loads(first["Tags"])) == (
        "2026-03-02T00:00:00Z",
        "'=1+1",
        {"tenant": "=1+1"},
    )
    with pytest.raises(UserError, match="Tokenbook's own export"):
        run_reconciliation(db, text)
    report = run_reconciliation(db, text.replace("x_CostBasis", "x_Other"))
    assert (report.invoiced_usd, report.gap_usd, report.gap_tokens, report.causes) == (
        7 * DEFAULT_COST,
        0,
        0,
        [],
    )


@pytest.mark.parametrize("filters", [{}, {"status": "ok"}])
def test_focus_counts_each_event_once_across_partial_hours_and_days(api, db, filters):
    times = [DEFAULT_TIMESTAMP + timedelta(minutes=345 * index) for index in range(10)]
    store_usage_events(db, [make_usage_event(ts=ts) for ts in times])
    seal_cold_hours(db, 0)
    params = {"format": "focus", "from": times[1].isoformat(), "to": times[8].isoformat()} | filters
    rows = parse_csv(api.get("/v1/export", params=params).raise_for_status().text)
    assert [(row["ChargePeriodStart"][:10], row["x_Requests"]) for row in rows] == [
        ("2026-03-10", "1"),
        ("2026-03-11", "5"),
        ("2026-03-12", "1"),
    ]


@pytest.fixture
def expired_events(db):
    """Events at 12:30 and 13:30 are only in the rollup. Those at 15:10 and 15:30 are after the cutoff, 15:00."""
    offsets = [timedelta(minutes=minutes) for minutes in (0, 60, 160, 180)]
    store_usage_events(db, [make_usage_event(ts=DEFAULT_TIMESTAMP + offset, tenant="acme") for offset in offsets])
    seal_cold_hours(db, 0)
    db.execute("ALTER TABLE usage_raw DELETE WHERE ts < '2026-03-10 15:00:00'", settings={"mutations_sync": 2})
    db.insert_rows("retention_floors", [{"kept_from": DEFAULT_TIMESTAMP.replace(hour=15, minute=0)}])
    assert db.query_value("SELECT count() FROM usage_events") == 2


@pytest.mark.usefixtures("expired_events")
@pytest.mark.parametrize(
    ("params", "expected_calls"),
    [
        ({"from": "2026-03-10T11:45", "to": "2026-03-10T15:20"}, 3),
        ({"from": "2026-03-10T11:45", "to": "2026-03-10T14:20", "tenant": "acme"}, 2),
        ({"from": "2026-03-10T13:00", "to": "2026-03-10T15:20"}, 2),
        ({"from": "2026-03-10T15:20"}, 1),
        ({"from": "2026-03-10T14:00", "status": "ok"}, 2),
        ({"from": "2026-03-10T12:10", "status": "ok", "tenant": "zeta"}, 0),
        ({}, 4),
    ],
)
@pytest.mark.slow
def test_focus_includes_whole_hours_whose_raw_events_have_expired(api, params, expected_calls):
    rows = parse_csv(api.get("/v1/export", params={"format": "focus"} | params).raise_for_status().text)
    assert sum(int(row["x_Requests"]) for row in rows) == expected_calls
    assert sum(Decimal(row["BilledCost"]) for row in rows) == expected_calls * DEFAULT_COST


@pytest.mark.usefixtures("expired_events")
@pytest.mark.parametrize(
    "params",
    [
        {"from": "2026-03-10T12:10"},
        {"to": "2026-03-10T13:45"},
        {"from": "2026-03-10T12:10", "to": "2026-03-10T12:45"},
        {"status": "ok"},
        {"from": "2026-03-10T13:00", "tags.plan": "", "tenant": "acme"},
    ],
)
@pytest.mark.slow
def test_focus_rejects_a_partial_hour_or_filter_that_needs_expired_events(api, params):
    response = api.get("/v1/export", params={"format": "focus"} | params)
    assert response.status_code == 400
    assert "Raw events before 2026-03-10T15:00Z have expired" in response.json()["detail"]


@pytest.mark.usefixtures("expired_events")
def test_another_tenants_expired_events_do_not_fail_a_focus_export(api, services):
    headers = build_auth_headers(services.tokens.create_token("zeta", "read", "zeta", "test"))
    assert parse_csv(api.get("/v1/export?format=focus&status=ok", headers=headers).raise_for_status().text) == []


@pytest.mark.usefixtures("expired_events")
def test_an_event_export_rejects_a_period_before_the_retention_cutoff(api):
    response = api.get("/v1/export")
    assert response.status_code == 400
    assert "Raw events before 2026-03-10T15:00Z have expired" in response.json()["detail"]


@pytest.mark.parametrize(("export_format", "column"), [("csv", "tenant"), ("focus", "x_Tenant")])
def test_a_tenants_token_gets_only_its_rows(api, events, export_format, column):
    response = api.post("/v1/tokens", json={"name": "t", "scope": "read", "tenant": "acme"})
    headers = build_auth_headers(response.json()["token"])
    assert {row[column] for row in parse_csv(api.get(f"/v1/export?format={export_format}", headers=headers).text)} == {
        "acme"
    }
    assert (
        parse_csv(api.get("/v1/export", params={"format": export_format, "tenant": "=1+1"}, headers=headers).text) == []
    )


def test_a_long_export_prints_progress_to_stderr(cli, events, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0.001)
    result = cli("export")
    assert (len(parse_csv(result.stdout)), "Exported 0 MB" in result.stderr) == (7, True)


def test_focus_usage_without_a_model_has_a_sku_id(api, db):
    store_usage_events(db, [make_usage_event(), make_usage_event(model="", provider="pinecone", category="vector_db")])
    rows = parse_csv(api.get("/v1/export?format=focus").raise_for_status().text)
    assert [row["SkuId"] for row in rows] == ["gpt-4o", "vector_db"]
