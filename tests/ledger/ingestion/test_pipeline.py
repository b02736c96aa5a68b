import json
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from tests.support.ledger import (
    DEFAULT_COST,
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    store_raw_records,
    store_usage_events,
)
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.timeline import ensure_first_card
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.retention import set_retention
from tokenbook_schemas.notices import Drop, Outcome, Probe


def encode_event(**fields):
    return json.dumps(make_usage_event().model_dump(mode="json") | fields).encode()


def test_an_invalid_record_is_dead_lettered_once_with_its_offset_payload_and_field(db):
    ensure_first_card(db)
    negative_record = encode_event(billed_input_tokens=-1)
    fetches = [
        Fetch("usage", 0, [4, 5], [encode_event(), b"\xff{"], 6),
        Fetch("usage", 1, [], [], 2),
        Fetch("usage", 1, [2, 7, 9], [None, negative_record, encode_event()], 10),
    ]
    Pipeline(db).store_fetches(fetches)
    Pipeline(db).store_fetches(fetches)
    rows = db.query_rows(
        "SELECT partition, offset, field, ts, hex(payload) FROM dead_letters ORDER BY partition, offset"
    )
    assert [tuple(row.values()) for row in rows] == [
        (0, 5, "", None, "FF7B"),
        (1, 2, "", None, None),
        (1, 7, "billed_input_tokens", DEFAULT_TIMESTAMP, negative_record.hex().upper()),
    ]
    assert query_ledger_totals(db) == (2, 2 * DEFAULT_COST)


def test_notices_are_stored_separately_and_add_no_call(db):
    notices = [
        Probe(event_id=uuid4(), ts=datetime.now(UTC)),
        Drop(event_id=uuid4(), ts=DEFAULT_TIMESTAMP, until=DEFAULT_TIMESTAMP, count=3, reason="full"),
        Outcome(event_id=uuid4(), ts=DEFAULT_TIMESTAMP, trace_id="ans_1", correct=True),
    ]
    store_usage_events(db, notices)
    store_usage_events(db, notices)
    for kind in ("probe", "drop", "outcome"):
        assert db.query_value(f"SELECT count() FROM {kind}_notices FINAL") == 1, kind
    assert query_ledger_totals(db) == (0, 0)


def test_the_largest_valid_values_are_stored_exactly(db):
    text = "😀'\\\x00\n" * 100
    max_values = {
        "billed_input_tokens": 10**12,
        "attempt": 65535,
        "latency_ms": 1e10,
        "reported_cost_usd": "999999999.999999999999",
    }
    store_raw_records(db, [encode_event(tenant=text, tags={"k": text}, **max_values)])
    (row,) = db.query_rows(f"SELECT tenant, tags['k'] AS tag, {', '.join(max_values)} FROM usage_events")
    assert row | {"reported_cost_usd": str(row["reported_cost_usd"])} == max_values | {"tenant": text, "tag": text}


def test_with_retention_an_event_for_an_expired_hour_is_dead_lettered(empty_db):
    apply_migrations(empty_db)
    set_retention(empty_db, 30)
    old, recent = (make_usage_event(ts=datetime.now(UTC) - timedelta(days=days)) for days in (31, 29))
    store_usage_events(empty_db, [old, recent])
    assert query_ledger_totals(empty_db) == (1, DEFAULT_COST)
    assert "older" in empty_db.query_value("SELECT reason FROM dead_letters")
    set_retention(empty_db, 0)
    store_usage_events(empty_db, [old])
    assert query_ledger_totals(empty_db) == (2, 2 * DEFAULT_COST)
