import threading
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.support.console import ADMIN_TOKEN
from tests.support.processes import start_worker_thread
from tokenbook_console.demo import history, history_app
from tokenbook_console.demo.comparison import SERVICE
from tokenbook_console.demo.history_records import HistoryGenerator
from tokenbook_console.local.data_directory import StackAddresses
from tokenbook_console.local.stack import LocalStack
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import RulesFile

NOW = datetime(2027, 3, 17, 9, 30, tzinfo=UTC)  # a Wednesday


@pytest.fixture
def stack(services, builtin_broker, topic):
    with start_worker_thread(services.db, builtin_broker.servers, topic) as worker:
        yield LocalStack(
            StackAddresses("", builtin_broker.servers, topic, None), ADMIN_TOKEN, services, worker.outcome, None
        )


def test_history_is_deterministic_and_has_no_future_timestamps():
    today = NOW.replace(hour=0, minute=0)
    records = HistoryGenerator(NOW).generate_day(today)
    assert records == HistoryGenerator(NOW).generate_day(today)
    assert today <= min(record["ts"] for record in records) < max(record["ts"] for record in records) < NOW


def test_nights_and_weekends_have_less_traffic():
    def count_by_hour(day):
        records = HistoryGenerator(NOW).generate_day(datetime(2027, 3, day, tzinfo=UTC))
        return Counter(record["ts"].hour for record in records)

    tuesday, saturday = count_by_hour(16), count_by_hour(13)
    assert tuesday[14] > 3 * tuesday[3]
    assert tuesday.total() > 2 * saturday.total()


@pytest.mark.slow
def test_all_records_are_stored_and_every_page_has_data(stack, api, monkeypatch):
    db, publisher, published = stack.services.db, stack.services.publisher, []
    publish = publisher.publish
    monkeypatch.setattr(publisher, "publish", lambda records: (published.extend(records), publish(records)))
    history.seed_history(stack, threading.Event())

    row_counts = [
        db.query_value(f"SELECT count() FROM {name}") for name in ("usage_events", "outcome_notices", "dead_letters")
    ]
    assert (sum(row_counts), row_counts[2]) == (len(published), 1)
    assert not db.query_value(f"SELECT countIf(provider = 'openai' OR service = '{SERVICE}') FROM usage_events")
    assert db.query_rows("SELECT DISTINCT model FROM usage_hourly WHERE unpriced_calls") == [
        {"model": "qwen3-reranker-8b"}
    ]

    report = api.get("/v1/reconciliation").json()
    causes = {entry["cause"]: Decimal(entry["usd"]) for entry in report["causes"]}
    assert set(causes) == {"unmetered", "missing_usage"}
    assert causes["unmetered"] == 8 * (Decimal("2.6") * 1 + Decimal("0.24") * 5)

    assert [entry["kind"] for entry in api.get("/v1/rates").json()["revisions"]][1:] == ["apply", "fill"]
    assert {entry["kind"] for entry in api.get("/v1/rag/advice").json()["advice"]} >= {"reorder", "unused_tools"}
    assert api.get("/v1/rag/answers").json()["indexing"]

    findings = api.get("/v1/runs/findings").json()["findings"]
    assert [entry["kind"] for entry in findings] == ["loop", "fan_out", "uncached_history"]

    Evaluator(db, RulesFile(history.RULES_FILE)).run_round()
    firing = [row["summary"] for row in db.query_rows("SELECT summary FROM active_alerts")]
    assert any(f"tenant-spend-jump (tenant={history_app.SPIKE_TENANT})" in summary for summary in firing), firing
    assert api.get("/v1/budgets").json()["rows"]

    (closed_month,) = api.get("/v1/statements").json()["months"]
    statement_path = f"months/{closed_month['month']}"
    for path in ["", "explore", "calls", "rag", "reconciliation", statement_path, "alerts", "rates", "pipeline"]:
        assert 'class="empty"' not in api.get(f"/{path}").raise_for_status().text, path
