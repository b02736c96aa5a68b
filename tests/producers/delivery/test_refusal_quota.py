"""Refusals in a hot loop never displace an event with spend, and never appear as lost spend."""

import json

import pytest

import tokenbook
from tests.producers.tap.scripted_budget import SPENT_STATUS
from tokenbook import delivery
from tokenbook.delivery import directories, frames, refusal_quota
from tokenbook.tap.refusal_events import record_refusal
from tokenbook_schemas.limits import MAX_TAGS
from tokenbook_schemas.records import parse_record


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Stands still, and starts every rate limit anew."""
    now = [1000.0]
    monkeypatch.setattr(refusal_quota, "monotonic", lambda: now[0])
    monkeypatch.setattr(refusal_quota, "_key_buckets", {})
    monkeypatch.setattr(refusal_quota._process_bucket, "full_at", 0.0)
    return now


def refuse_calls(count, tenant="acme", **fields):
    for _ in range(count):
        event = {"event_id": delivery.generate_id(), "ts": delivery.format_current_time(), "tenant": tenant}
        record_refusal(
            event | {"provider": "openai", "model": "gpt-4o", **fields}, tokenbook.BudgetExceeded(SPENT_STATUS)
        )


def read_records(events_api):
    assert delivery.flush_events(60)
    return list(map(json.loads, events_api.lines))


def test_a_hot_loop_is_sampled_and_hides_no_other_tenant(events_api, clock, caplog):
    refuse_calls(1500)
    refuse_calls(1, "globex")
    clock[0] += 1
    refuse_calls(1)
    *burst, other, latest = read_records(events_api)
    assert len(burst) == pytest.approx(1000, abs=1)
    assert (other["tenant"], other["tags"]) == ("globex", {"refused_by": "each"})
    assert len(burst) + int(latest["tags"]["omitted_refusals"]) == 1500
    assert "their count is a lower bound" in caplog.text


def test_many_callers_share_the_limit_of_the_process(monkeypatch):
    monkeypatch.setattr(refusal_quota, "MAX_KEYS", 100)
    slots = [refusal_quota.take_refusal_slot(key) for key in range(12_000)]
    assert (slots.count(0), len(refusal_quota._key_buckets)) == (pytest.approx(10_000, abs=1), 100)


def test_an_outage_leaves_the_journal_to_events_with_spend(events_api, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_JOURNAL_MAX_MB", "1")
    events_api.status = 503
    for index in range(8):  # 1.6 MB of events
        refuse_calls(900, f"tenant-{index}")
    tokenbook.record("search", cost_usd=1)
    events_api.status = 200
    records = {record["event_id"]: record for record in read_records(events_api)}.values()
    *refusals, spend = [record["status"] for record in records]
    assert (set(refusals), spend) == ({"refused"}, "ok")
    assert len(refusals) < 60
    refuse_calls(1, "globex")
    assert read_records(events_api)[-1]["tenant"] == "globex"


@pytest.mark.parametrize("cause", ["half_full", "unwritable"])
def test_a_refusal_that_is_not_journaled_is_not_reported_as_lost(cause, events_api, monkeypatch):
    tokenbook.record("search", cost_usd=1)
    shipper = delivery._ensure_shipper()
    if cause == "half_full":
        monkeypatch.setattr(directories, "measure_used_bytes", lambda _: shipper.settings.journal_max_bytes // 2 + 1)
    else:
        monkeypatch.setattr(shipper.writer, "append_frame", lambda _: False)
    refuse_calls(3)
    assert [record["status"] for record in read_records(events_api)] == ["ok"]


def test_a_truncated_refusal_is_not_reported_as_lost(monkeypatch):
    encoded = []
    monkeypatch.setattr(delivery, "emit_refusal", lambda event: encoded.append(frames.encode_event_frame(event)))
    refuse_calls(1, tags={f"key{index}": "value" for index in range(MAX_TAGS)}, usage_flag="unknown_endpoint")
    assert frames.scan_frames(encoded[0][:-20], {}) == ([], [])
    assert parse_record(frames.parse_frame(encoded[0])[1]).tags["refused_by"] == "each"
