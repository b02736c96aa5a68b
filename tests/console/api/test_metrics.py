import subprocess
from datetime import timedelta

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.ledger.alerts.harness import EvaluatorHarness, build_rule_toml, insert_bulk_events, make_cost_event
from tests.support.console import build_auth_headers
from tests.support.ledger import (
    DEFAULT_TIMESTAMP,
    make_usage_event,
    query_ledger_totals,
    seal_cold_hours,
    store_usage_events,
)
from tests.support.prerequisites import require_programs
from tokenbook_console.api.context import LedgerCaches
from tokenbook_console.api.metrics import LedgerCollector
from tokenbook_ledger.reporting.totals import TotalsCache
from tokenbook_ledger.storage.metric_pairs import MAX_MODEL_PAIRS
from tokenbook_ledger.storage.query_limits import QueryLimits


def parse_samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def sum_samples(samples, name):
    return sum(sample.value for sample in samples if sample.name == f"tokenbook_{name}")


def get_model_pairs(samples):
    return {
        (sample.labels["provider"], sample.labels["model"]) for sample in samples if sample.name == "tokenbook_calls"
    }


def test_billed_and_estimated_totals_are_separate_and_follow_replays_and_late_events(api, db):
    assert sum_samples(parse_samples(api.get("/metrics").text), "calls") == 0
    events = [
        make_cost_event(2, DEFAULT_TIMESTAMP),
        make_usage_event(usage_state="missing", status="cancelled", estimated_input_tokens=100_000),
    ]
    for _ in range(2):
        store_usage_events(db, events)
        samples = parse_samples(api.get("/metrics").text)
        assert [sum_samples(samples, name) for name in ("calls", "billed_cost_usd", "estimated_cost_usd")] == [
            2,
            2,
            0.25,
        ]
        seal_cold_hours(db, 0)
    store_usage_events(
        db, [make_cost_event(1, DEFAULT_TIMESTAMP), make_cost_event(4, DEFAULT_TIMESTAMP - timedelta(days=40))]
    )
    assert sum_samples(parse_samples(api.get("/metrics").text), "billed_cost_usd") == 7


def test_scrape_does_not_query_unchanged_days(db, monkeypatch):
    store_usage_events(db, [make_cost_event(1, DEFAULT_TIMESTAMP - timedelta(days=days_ago)) for days_ago in range(5)])
    cache = TotalsCache(db)
    cache.read_totals()
    store_usage_events(db, [make_cost_event(1, DEFAULT_TIMESTAMP)])
    queries, query_frame = [], db.query_frame
    monkeypatch.setattr(db, "query_frame", lambda *args: queries.append(args) or query_frame(*args))
    assert cache.read_totals()["model"]["calls"].sum() == 6
    assert [args[1]["days"] for args in queries if len(args) > 1] == [[DEFAULT_TIMESTAMP.date()]]


def test_series_stay_under_the_cap_and_totals_match_the_ledger(api, db):
    labels = [{"provider": f"p{n}", "model": f"m{n}", "service": f"s{n}", "feature": f"f{n}"} for n in range(120)]
    store_usage_events(db, [make_usage_event(**fields) for fields in labels])
    initial_pairs = get_model_pairs(parse_samples(api.get("/metrics").text))
    columns = {"tenant": "concat('tenant', toString(number))", "feature": "hex(sipHash64(number % 10000))"}
    columns |= {"provider": "concat('p', toString(number % 120))", "model": "concat('m', toString(number % 127))"}
    insert_bulk_events(db, 100_000, DEFAULT_TIMESTAMP, billed_cost_usd="toDecimal128('0.001', 12)", **columns)

    text = api.get("/metrics").text
    samples = parse_samples(text)
    assert len(samples) + 2 * 50 <= 5000  # the documented limit, with two series for each of up to 50 channels
    assert {name for sample in samples for name in sample.labels} == {
        "provider",
        "model",
        "feature",
        "service",
        "severity",
    }
    calls, cost = query_ledger_totals(db)
    for prefix in ("", "feature_", "service_"):
        assert sum_samples(samples, f"{prefix}calls") == calls == 100_120
        assert sum_samples(samples, f"{prefix}billed_cost_usd") == pytest.approx(float(cost), rel=1e-12)
    pairs = get_model_pairs(samples)
    assert initial_pairs < pairs
    assert MAX_MODEL_PAIRS <= len(pairs) <= MAX_MODEL_PAIRS + 1
    usage = text.split("# HELP tokenbook_data_through")[0]
    assert generate_latest(LedgerCollector(db, LedgerCaches(db, QueryLimits()))).decode().startswith(usage), (
        "another console must return the same values"
    )


def test_scrape_does_not_write_to_the_database(api, db, monkeypatch):
    store_usage_events(db, [make_usage_event()])
    insert_bulk_events(db, 1, DEFAULT_TIMESTAMP, provider="'unregistered'", model="'gpt-4o'")
    writes = []
    with monkeypatch.context() as patch:
        for method in ("insert", "insert_rows", "execute"):
            patch.setattr(db, method, lambda *args, **_: writes.append(args))
        samples = parse_samples(api.get("/metrics").text)
    assert writes == []
    assert get_model_pairs(samples) == {("openai", "gpt-4o"), ("other", "gpt-4o")}


def test_earliest_pairs_keep_their_names_when_later_pairs_cost_more(api, db):
    pairs = [(f"p{provider}", f"m{model}") for provider in range(20) for model in range(10)]
    earliest, latest = pairs[:MAX_MODEL_PAIRS], pairs[MAX_MODEL_PAIRS:]
    for dollars, batch in ((1, earliest[:100]), (2, earliest), (100, latest)):
        events = [make_usage_event(provider=pair[0], model=pair[1], reported_cost_usd=str(dollars)) for pair in batch]
        store_usage_events(db, events)
    samples = parse_samples(api.get("/metrics").text)
    assert get_model_pairs(samples) == {*earliest, ("other", "other")}
    assert sum_samples(samples, "calls") == 300


def test_promtool_accepts_the_exposition(api, db, tmp_path, receiver):
    require_programs("promtool")
    harness = EvaluatorHarness(db, tmp_path, build_rule_toml() + receiver.build_channels_toml("hook"))
    harness.store_cost_event(11, feature='a"b\\c\nd', model="ünï", latency_ms=1500)
    harness.run_step()
    response = api.get("/metrics")
    result = subprocess.run(["promtool", "check", "metrics"], input=response.content, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
    samples = parse_samples(response.text)
    assert [sum_samples(samples, name) for name in ("alerts_firing", "alert_deliveries", "latency_seconds")] == [
        1,
        1,
        1.5,
    ]
    assert sum_samples(samples, "pipeline_lag_seconds") > 86_400, "no worker has run since the test's events"


def test_scrape_requires_a_reader_of_all_tenants(api, services):
    def get_status(scope, tenant=None):
        token = services.tokens.create_token(f"{scope}{tenant}", scope, tenant, "test")
        return api.get("/metrics", headers=build_auth_headers(token)).status_code

    assert [get_status("read"), get_status("read", "acme"), get_status("ingest")] == [200, 403, 403]
    assert api.get("/metrics", headers={"Authorization": ""}).status_code == 401
