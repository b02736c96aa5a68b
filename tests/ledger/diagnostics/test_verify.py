from datetime import UTC, datetime, timedelta

import pytest

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tokenbook_ledger.diagnostics import verify
from tokenbook_ledger.storage.rollups import ROLLUPS
from tokenbook_ledger.storage.sealer import seal_finished_periods

pytestmark = pytest.mark.slow

CORRUPTIONS = {
    "spend moved to another tenant": (
        "INSERT INTO usage_raw SELECT * REPLACE ('zeta' AS tenant) FROM usage_raw WHERE feature = 'chat'"
    ),
    "a sealed sum changed": "ALTER TABLE metrics_sealed UPDATE calls = 9 WHERE feature = 'chat'",
    "a day's sum changed": "ALTER TABLE daily_sealed UPDATE calls = 9 WHERE feature = 'chat'",
    "an hour's counter is missing": "ALTER TABLE hour_bumps DELETE WHERE hour = '2026-03-10 12:00:00'",
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_verify_finds_and_repairs_a_corrupt_hour(cli, db, monkeypatch, corruption):
    monkeypatch.setattr(verify, "_RECHECK_DELAY_S", 0)
    store_usage_events(
        db,
        [make_usage_event(tenant="acme", feature="chat"), make_usage_event(ts=DEFAULT_TIMESTAMP + timedelta(hours=1))],
    )
    seal_cold_hours(db, 0)
    db.execute(CORRUPTIONS[corruption], settings={"mutations_sync": 2})

    result = cli("verify", "--repair", "--format", "json")
    assert (result.exit_code, {row["hour"] for row in result.parse_json()["differences"]}) == (
        0,
        {"2026-03-10T12:00:00Z"},
    )
    assert cli("verify").stdout == "Checked 2 hours: all agree.\n"
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)


@pytest.mark.parametrize("grains", [("minute", "hour"), ("day",)])
def test_verify_finds_and_repairs_a_corrupt_seal_of_each_rollup(db, monkeypatch, grains):
    monkeypatch.setattr(verify, "_RECHECK_DELAY_S", 0)
    hour = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(days=1)
    labels = {"tenant": "acme", "user_id": "user-1", "trace_id": "run-1"}
    store_usage_events(db, [make_usage_event(ts=hour, estimated_question_tokens=1000, **labels)])
    seal_finished_periods(db)
    rollups = [rollup for rollup in ROLLUPS if rollup.grain in grains]
    # Each of these is compared with the corrupt seal that it is computed from.
    derived_names = ("answer_totals", "model_hours")
    for rollup in rollups:
        columns = f"* REPLACE (seal + 1 AS seal, {81 if rollup.name in derived_names else 9} * calls AS calls)"
        db.insert_select(f"INSERT INTO {rollup.table} SELECT {columns} FROM {rollup.table}")

    differences = verify.verify_hour_aggregates(db, [hour], repair=True)
    assert {(row.view, row.view_calls, row.raw_calls) for row in differences} == {
        (f"usage_{rollup.name}", *((81, 9) if rollup.name in derived_names else (9, 1))) for rollup in rollups
    }
    assert verify.verify_hour_aggregates(db, [hour], repair=False) == []


def test_verify_fails_if_a_difference_remains(cli, db, monkeypatch):
    monkeypatch.setattr(verify, "_RECHECK_DELAY_S", 0)
    store_usage_events(db, [make_usage_event()])
    db.execute("TRUNCATE TABLE hour_bumps")
    assert cli("verify").exit_code == 1


def test_repair_skips_an_hour_whose_raw_events_have_expired(api, db):
    store_usage_events(db, [make_usage_event()])
    seal_cold_hours(db, 0)
    db.execute("TRUNCATE TABLE usage_raw")
    db.insert_rows("retention_floors", [{"kept_from": DEFAULT_TIMESTAMP + timedelta(days=1)}])
    assert api.post("/v1/verify", json={"hours": ["2026-03-10T12:00:00Z"], "repair": True}).json()["differences"] == []
    assert db.query_value("SELECT sum(billed_cost_usd) FROM usage_hourly") == DEFAULT_COST
