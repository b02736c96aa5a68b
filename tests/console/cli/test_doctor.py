from datetime import UTC, datetime, timedelta

import pytest

from tests.stream.usage_topic import UsageTopic
from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, query_ledger_totals, store_usage_events
from tests.support.processes import start_worker_thread
from tokenbook import attribution, delivery
from tokenbook_console.local.ports import find_free_port
from tokenbook_ledger.diagnostics.results import TopicStatus
from tokenbook_ledger.storage.offsets import OffsetGap, save_gaps
from tokenbook_stream.kafka.topic import TopicAdmin

pytestmark = pytest.mark.slow


@pytest.fixture
def run_doctor(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_JOURNAL", str(tmp_path / "journal"))

    def run_command(timeout_s):
        result = cli("doctor", "--format", "json", "--wait", timeout_s)
        return result.exit_code, {finding["check"]: finding for finding in result.parse_json()["findings"]}

    yield run_command
    delivery.stop_delivery()
    attribution.set_default_labels(None, None, None)


def test_doctor_passes_each_stage_adds_no_spend_and_reports_unpriced_and_untagged_calls(
    run_doctor, db, builtin_broker, topic
):
    now = datetime.now(UTC)
    store_usage_events(
        db,
        [make_usage_event(ts=now, tenant="acme", model="brand-new"), make_usage_event(ts=now, service="nightly-eval")],
    )
    totals = query_ledger_totals(db)
    with start_worker_thread(db, builtin_broker.servers, topic):
        exit_code, findings = run_doctor(60)
    assert (exit_code, findings["worker"]["result"], query_ledger_totals(db)) == (0, "ok", totals)
    assert "brand-new" in findings["unpriced"]["detail"]
    assert "nightly-eval" in findings["untagged"]["detail"]


def test_doctor_reports_a_missing_worker(run_doctor):
    exit_code, findings = run_doctor(3)
    assert (exit_code, findings["delivery"]["result"], findings["worker"]["result"]) == (1, "ok", "failed")


def test_doctor_reports_an_unreachable_broker_and_an_unwritable_journal(run_doctor, monkeypatch, tmp_path):
    (tmp_path / "journal").write_text("a file")
    monkeypatch.setenv("TOKENBOOK_KAFKA", f"127.0.0.1:{find_free_port()}")
    exit_code, findings = run_doctor(0.5)
    assert (exit_code, findings["journal"]["result"], findings["delivery"]["result"]) == (1, "failed", "failed")


@pytest.mark.parametrize(
    ("partition_count", "config", "warnings"),
    [
        (6, {"retention.ms": "-1"}, {}),
        (1, {"retention.ms": "604800000"}, {"partitions": "only one worker", "retention": "7 days."}),
        (6, {"retention.bytes": "1000000"}, {"retention": "retention.bytes=1000000"}),
        (6, {"cleanup.policy": "compact"}, {"retention": "cleanup.policy=delete"}),
    ],
)
def test_doctor_checks_the_topics_settings(run_doctor, services, apache_kafka, db, partition_count, config, warnings):
    services.publisher.kafka = {"bootstrap.servers": apache_kafka.servers}
    usage = UsageTopic(db, apache_kafka, services.publisher.topic)
    usage.create(partition_count, **config)
    with usage.run_worker():
        exit_code, findings = run_doctor(60)
    assert (exit_code, findings["replication"]["detail"]) == (0, "1 replica on 1 broker.")
    checks = {check for check, finding in findings.items() if finding["result"] != "ok"}
    assert {check for check in checks if not check.startswith(("not metered", "pipeline"))} == set(warnings)
    for check, phrase in warnings.items():
        assert phrase in findings[check]["detail"]


def test_doctor_warns_of_one_replica_on_a_cluster_and_lists_offset_gaps(run_doctor, db, monkeypatch):
    undisclosed = dict.fromkeys(("retention_ms", "retention_bytes", "cleanup_policy"))
    status = TopicStatus(partition_count=6, replica_count=1, broker_count=3, **undisclosed)
    monkeypatch.setattr(TopicAdmin, "get_settings", lambda _: status)
    save_gaps(
        db,
        [OffsetGap("usage", "id", 2, 0, 10, "expired", 900, DEFAULT_TIMESTAMP, DEFAULT_TIMESTAMP + timedelta(hours=2))],
    )
    _, findings = run_doctor(0.5)
    assert "Raise it to 3" in findings["replication"]["detail"]
    assert "DescribeConfigs" in findings["retention"]["detail"]
    assert findings["offset gap"]["detail"] == (
        "900 records of usage partition 2 expired before a worker read them."
        " Totals from 2026-03-10 12:30 to 2026-03-10 14:30 UTC are partial."
    )
