"""Incidents on Apache Kafka: each ends with every record stored, or with the loss recorded."""

import shutil
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from clickhouse_connect.driver.exceptions import OperationalError
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from tests.docs import read_sql_statements
from tests.stream.usage_topic import UsageTopic, fail_inserts
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.kafka import produce_records
from tests.support.ledger import DEFAULT_COST, make_usage_event, query_ledger_totals
from tests.support.prerequisites import REPOSITORY_ROOT, require_programs
from tests.support.processes import start_stack_process, start_worker_thread, wait_until
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_ledger.ingestion.topic import TopicDescription
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations
from tokenbook_ledger.storage.progress import ProgressRecorder, load_freshness
from tokenbook_stream import ingestor, progress
from tokenbook_stream.kafka import reader
from tokenbook_stream.kafka.topic import TopicAdmin
from tokenbook_stream.tasks.alerts import create_alert_tasks


def get_gaps(db):
    return [tuple(row.values()) for row in db.query_rows("SELECT reason, first_offset, record_count FROM offset_gaps")]


def count_calls(db):
    return db.query_value("SELECT count() FROM usage_events")


def wait_until_current(db):
    now = datetime.now(UTC)
    wait_until(lambda: (load_freshness(db).data_through or datetime.min.replace(tzinfo=UTC)) > now)


def send_now(usage_topic, count, **options):
    usage_topic.send_events(count, {"ts": datetime.now(UTC)}, **options)


@pytest.mark.parametrize(
    ("rules", "alert"),
    [
        ((REPOSITORY_ROOT / "deploy/rules.toml").read_text(), "offset-gap"),
        ("", "tokenbook-offset-gap"),
    ],
    ids=["default rules", "no rules"],
)
@pytest.mark.slow
def test_expired_records_are_counted_make_their_period_partial_and_fire_an_alert(
    usage_topic, api, cli, tmp_path, rules, alert
):
    (tmp_path / "rules.toml").write_text(rules)
    usage_topic.create()
    send_now(usage_topic, 10)
    with usage_topic.run_worker():
        wait_until_current(usage_topic.db)
    assert not api.get("/v1/usage").json()["total"]["cost_is_partial"]
    sent_at = datetime.now(UTC)
    send_now(usage_topic, 1000)
    usage_topic.expire_records(910)
    for _ in range(2):
        with usage_topic.run_worker(
            tasks=create_alert_tasks(usage_topic.db, tmp_path / "rules.toml" if rules else None)
        ):
            wait_until_current(usage_topic.db)
            firing = wait_until(lambda: usage_topic.db.query_rows("SELECT rule, severity FROM active_alerts"))
        assert (count_calls(usage_topic.db), get_gaps(usage_topic.db)) == (110, [("expired", 10, 900)])
        assert firing == [{"rule": alert, "severity": "critical"}]

    (gap,) = usage_topic.db.query_rows("SELECT start, end FROM offset_gaps")
    assert sent_at - timedelta(minutes=62) < gap["start"] < sent_at < gap["end"] < datetime.now(UTC)
    total = api.get("/v1/usage", params={"since": "1h"}).json()["total"]
    assert (total["cost_is_partial"], total["lost_records"]) == (True, 900)
    assert "900 records expired in Kafka" in cli("report").stdout
    assert "tokenbook_lost_records 900.0" in api.get("/metrics").text
    for period in ({"to": (sent_at - timedelta(hours=2)).isoformat()}, {"from": datetime.now(UTC).isoformat()}):
        assert not api.get("/v1/usage", params=period).json()["total"]["cost_is_partial"]


@pytest.mark.slow
def test_records_that_expire_under_a_running_worker_are_counted(usage_topic, monkeypatch):
    monkeypatch.setitem(reader._DEFAULT_SETTINGS, "queued.max.messages.kbytes", 1)
    monkeypatch.setattr(ingestor, "_MAX_RETRY_SECONDS", 0.25)
    usage_topic.create()
    with usage_topic.run_worker():
        wait_until_current(usage_topic.db)
        with pytest.MonkeyPatch.context() as patch:
            failures = fail_inserts(patch, usage_topic.db, "usage_raw", OperationalError("down"))
            usage_topic.send_events(1)
            wait_until(lambda: failures)
            usage_topic.send_events(5000)
            usage_topic.expire_records(4901)
        usage_topic.wait_for_commits()
    ((reason, first_offset, record_count),) = get_gaps(usage_topic.db)
    assert (reason, first_offset + record_count) == ("expired", 4901)
    assert count_calls(usage_topic.db) == 5001 - record_count


@pytest.mark.slow
def test_a_new_ledger_counts_the_records_that_expired_before_its_first_worker(usage_topic):
    usage_topic.create()
    usage_topic.send_events(1000)
    usage_topic.expire_records(900)
    usage_topic.run_until_committed()
    assert (count_calls(usage_topic.db), get_gaps(usage_topic.db)) == (100, [("expired", 0, 900)])


def test_a_new_group_replays_the_topic_and_stored_records_that_expired_are_no_gap(usage_topic):
    usage_topic.create()
    usage_topic.send_events(10)
    usage_topic.run_until_committed()
    usage_topic.expire_records(6)
    usage_topic.group += "-replay"
    usage_topic.run_until_committed()
    assert (usage_topic.db.query_value("SELECT count() FROM usage_raw"), get_gaps(usage_topic.db)) == (14, [])
    assert query_ledger_totals(usage_topic.db) == (10, 10 * DEFAULT_COST)


@pytest.mark.slow
def test_a_replay_keeps_the_changed_rows_of_an_older_release_without_dead_letters(usage_topic):
    usage_topic.create()
    usage_topic.send_events(10)
    usage_topic.run_until_committed()
    usage_topic.db.insert_select("INSERT INTO usage_raw SELECT * REPLACE ('changed' AS tenant) FROM usage_raw")
    usage_topic.group += "-replay"
    usage_topic.run_until_committed()
    assert usage_topic.db.query_value("SELECT countIf(tenant = 'changed') FROM usage_events") == 10
    assert usage_topic.db.query_value("SELECT count() FROM dead_letters") == 0


@pytest.mark.parametrize("is_paused", [False, True], ids=["while fetching", "while waiting for ClickHouse"])
@pytest.mark.slow
def test_a_topic_that_is_recreated_under_a_running_worker_is_read_from_its_start(
    usage_topic, api, monkeypatch, is_paused
):
    monkeypatch.setattr(ingestor, "_MAX_RETRY_SECONDS", 0.25)
    usage_topic.create(3)
    send_now(usage_topic, 599, partition=0)
    with usage_topic.run_worker() as worker:
        usage_topic.wait_for_commits()
        with pytest.MonkeyPatch.context() as patch:
            failures = fail_inserts(patch, usage_topic.db, "usage_raw", OperationalError("down")) if is_paused else []
            send_now(usage_topic, 1, partition=0)
            wait_until(lambda: failures or count_calls(usage_topic.db) == 600)
            usage_topic.delete()
            usage_topic.create(2)
            send_now(usage_topic, 6000, partition=0)
        wait_until(lambda: count_calls(usage_topic.db) == 6600)
        wait_until_current(usage_topic.db)  # the third partition is gone, and must not hold `data_through` back
        wait_until(lambda: worker.health.state == "ok")
    assert query_ledger_totals(usage_topic.db) == (6600, 6600 * DEFAULT_COST)
    assert {reason for reason, _, _ in get_gaps(usage_topic.db)} == {"topic_deleted"}
    assert "unknown number of records" in api.get("/v1/usage").json()["total"]["partial_reasons"][0]


@pytest.mark.slow
def test_the_leader_keeps_running_its_tasks_while_the_topic_is_missing(usage_topic):
    with usage_topic.run_worker() as worker:
        wait_until(lambda: worker.health.state == "ok")
        usage_topic.delete()
        wait_until(lambda: worker.health.state == "waiting for Kafka" and not worker._app.consumer.assignment())
        assert worker._app.is_leader()


@pytest.mark.slow
def test_a_recreated_topic_is_detected_on_a_broker_without_topic_ids(usage_topic, monkeypatch):
    monkeypatch.setattr(TopicAdmin, "describe_topic", lambda _: TopicDescription("AAAAAAAAAAAAAAAAAAAAAA", 1))
    usage_topic.create()
    usage_topic.send_events(600)
    usage_topic.run_until_committed()
    usage_topic.delete()
    usage_topic.create()
    usage_topic.send_events(1000)
    usage_topic.run_until_committed()
    assert (count_calls(usage_topic.db), get_gaps(usage_topic.db)) == (1600, [("log_replaced", 600, None)])


@pytest.mark.slow
def test_a_restored_broker_and_a_recreated_topic_are_read_although_the_leader_epoch_went_back(db, topic, tmp_path):
    require_programs("java", "mvn")
    with ApacheKafka(tmp_path / "kafka") as broker:
        usage_topic = UsageTopic(db, broker, topic)
        usage_topic.create()
        usage_topic.send_events(10)
        shutil.copytree(broker.directory / "data", tmp_path / "backup")
        for _ in range(2):  # each restart raises the leader epoch
            broker.kill()
            broker.start()
            usage_topic.send_events(5)
        with usage_topic.run_worker():
            usage_topic.wait_for_commits()
            broker.kill()
            shutil.rmtree(broker.directory / "data")
            (tmp_path / "backup").rename(broker.directory / "data")
            broker.start()
            usage_topic.send_events(5)
            wait_until(lambda: count_calls(db) == 25)
            assert get_gaps(db) == [("log_replaced", 20, None)]
            usage_topic.delete()
            usage_topic.create()
            usage_topic.send_events(300)
            wait_until(lambda: count_calls(db) == 325)


@pytest.mark.slow
def test_a_consumer_that_stops_fetching_is_replaced(usage_topic, monkeypatch, caplog):
    monkeypatch.setattr(progress, "STALL_TIMEOUT_SECONDS", 1)
    usage_topic.create()
    with usage_topic.run_worker() as worker:
        wait_until_current(usage_topic.db)
        worker._app.consumer._reader._consumer.pause([TopicPartition(usage_topic.name, 0)])
        usage_topic.send_events(5)
        usage_topic.wait_for_commits()
    assert "partitions [0] have unread records" in caplog.text


def test_a_topic_that_returns_has_its_gaps_retracted_and_the_others_can_be_dismissed(usage_topic, builtin_broker):
    def get_deleted_ids():
        return {row["topic_id"] for row in usage_topic.db.query_rows("SELECT topic_id FROM offset_gaps")}

    def start_worker(servers):
        with start_worker_thread(usage_topic.db, servers, usage_topic.name) as worker:
            wait_until(lambda: worker.health.state == "ok")

    usage_topic.create()
    topic_id, other_id = (
        TopicAdmin({"bootstrap.servers": servers}, usage_topic.name).describe_topic().topic_id
        for servers in (usage_topic.servers, builtin_broker.servers)
    )
    start_worker(usage_topic.servers)
    start_worker(builtin_broker.servers)
    assert get_deleted_ids() == {topic_id}
    start_worker(usage_topic.servers)
    assert get_deleted_ids() == {other_id}
    _, dismiss = read_sql_statements("kafka.md", "Offset gaps")
    usage_topic.db.execute(dismiss.replace("'ID'", f"'{other_id}'"))
    assert get_deleted_ids() == set()
    usage_topic.delete()
    start_worker(usage_topic.servers)
    assert get_deleted_ids() == {topic_id}


@pytest.mark.slow
def test_gaps_after_a_run_on_another_cluster_start_when_the_returning_topic_was_last_read(usage_topic, builtin_broker):
    usage_topic.create()
    usage_topic.send_events(1)
    with usage_topic.run_worker():
        wait_until_current(usage_topic.db)
    switched_at = datetime.now(UTC)
    with start_worker_thread(usage_topic.db, builtin_broker.servers, usage_topic.name):
        wait_until_current(usage_topic.db)
    send_now(usage_topic, 10)
    usage_topic.expire_records(6)
    usage_topic.run_until_committed()
    rows = usage_topic.db.query_rows("SELECT reason, min(start) AS first FROM offset_gaps GROUP BY reason")
    starts = {row["reason"]: row["first"] + timedelta(hours=1) for row in rows}
    assert starts.keys() == {"expired", "topic_deleted"}
    assert max(starts.values()) < switched_at


@pytest.mark.parametrize("event_count_during_outage", [pytest.param(0, marks=pytest.mark.slow), 60])
@pytest.mark.slow
def test_clickhouse_restored_under_a_running_worker_gets_the_later_events_again(
    apache_kafka, topic, tmp_path, event_count_during_outage
):
    with (
        ClickHouseServer(tmp_path / "clickhouse") as clickhouse,
        closing(Database.from_url(f"{clickhouse.url}/ledger")) as db,
    ):
        apply_migrations(db)
        usage_topic = UsageTopic(db, apache_kafka, topic)
        usage_topic.send_events(100)
        usage_topic.run_until_committed()
        clickhouse.stop()
        shutil.copytree(clickhouse.directory / "data", tmp_path / "snapshot", symlinks=True)
        clickhouse.start()
        with usage_topic.run_worker():
            usage_topic.send_events(500)
            usage_topic.wait_for_commits()
            clickhouse.kill()
            shutil.rmtree(clickhouse.directory / "data")
            (tmp_path / "snapshot").rename(clickhouse.directory / "data")
            usage_topic.send_events(event_count_during_outage)
            clickhouse.start()
            wait_until_current(db)
            assert count_calls(db) == 600 + event_count_during_outage


@pytest.mark.slow
def test_a_restored_snapshot_reads_the_later_events_again_by_itself(apache_kafka, topic, tmp_path):
    data_directory, arguments = tmp_path / "data", ("--kafka", apache_kafka.servers, "--topic", topic)

    def run_until_total(new_event_count, expected_calls):
        with start_stack_process(data_directory, *arguments) as stack:
            produce_records(
                apache_kafka.servers, topic, [make_usage_event().model_dump_json() for _ in range(new_event_count)]
            )
            sent_at = datetime.now(UTC).isoformat()
            wait_until(lambda: (stack.api.get("/v1/status").json()["data_through"] or "") > sent_at)
            total = stack.get_usage_total(**{"from": "2026-03"})
            assert total["calls"] == expected_calls
            return total

    run_until_total(100, 100)
    shutil.copytree(data_directory, tmp_path / "snapshot", symlinks=True, ignore=shutil.ignore_patterns("*.sock"))
    expected = run_until_total(500, 600)
    shutil.rmtree(data_directory)
    (tmp_path / "snapshot").rename(data_directory)
    assert run_until_total(0, 600) == expected
    assert not expected["cost_is_partial"]


@pytest.mark.slow
def test_data_through_waits_for_added_partitions(usage_topic, monkeypatch):
    usage_topic.create()
    usage_topic.send_events(1)
    is_rebalance_allowed, read_batch = threading.Event(), reader.BatchReader.read_batch
    is_rebalance_allowed.set()
    monkeypatch.setattr(
        reader.BatchReader, "read_batch", lambda self: read_batch(self) if is_rebalance_allowed.wait(0.1) else []
    )
    with usage_topic.run_worker():
        wait_until_current(usage_topic.db)
        is_rebalance_allowed.clear()
        usage_topic.admin.create_partitions([NewPartitions(usage_topic.name, 3)])[usage_topic.name].result(60)
        wait_until(
            lambda: len(usage_topic.admin.list_topics(usage_topic.name, 60).topics[usage_topic.name].partitions) == 3
        )
        usage_topic.send_events(50, partition=2)
        sent_at = datetime.now(UTC)
        wait_until(lambda: load_freshness(usage_topic.db).worker_seen_at > sent_at + timedelta(seconds=1))
        assert count_calls(usage_topic.db) == 1
        assert load_freshness(usage_topic.db).data_through < sent_at
        is_rebalance_allowed.set()
        wait_until_current(usage_topic.db)
        assert count_calls(usage_topic.db) == 51


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_ledger_without_offsets_adopts_the_groups_as_far_as_its_own_progress(usage_topic, is_restored):
    """The first five records stand for those that the ledger already has, so reading one again would show."""
    now = datetime.now(UTC)
    usage_topic.create()
    producer = Producer({"bootstrap.servers": usage_topic.servers, "log_level": 0})
    for age_hours in [3] * 5 + [1] * 5 + [0] * 5:
        sent_at = now - timedelta(hours=age_hours)
        producer.produce(
            usage_topic.name, make_usage_event().model_dump_json(), timestamp=int(sent_at.timestamp() * 1000)
        )
    assert producer.flush(60) == 0
    commit = ConsumerGroupTopicPartitions(usage_topic.group, [TopicPartition(usage_topic.name, 0, 10)])
    wait_until(lambda: not usage_topic.admin.alter_consumer_group_offsets([commit])[usage_topic.group].exception())
    through = now - (timedelta(hours=2) if is_restored else timedelta(minutes=30))
    ProgressRecorder(usage_topic.db, usage_topic.name).record_offsets(through, {0: 0}, {0: 0})
    usage_topic.run_until_committed()
    assert (count_calls(usage_topic.db), get_gaps(usage_topic.db)) == (10 if is_restored else 5, [])


def test_a_ledger_that_no_worker_has_filled_is_partial(api):
    assert api.get("/v1/usage").json()["total"]["partial_reasons"] == ["no worker has read the topic yet"]


def test_a_new_ledger_is_partial_until_its_worker_has_recorded_progress(usage_topic, api, monkeypatch):
    monkeypatch.setattr(ProgressRecorder, "record_offsets", lambda *_: None)
    usage_topic.send_events(3)
    usage_topic.run_until_committed()
    total = api.get("/v1/usage").json()["total"]
    assert (total["calls"], total["partial_reasons"]) == (3, ["the worker has not caught up with the topic yet"])


def test_an_old_backup_without_offsets_records_a_gap_if_its_position_has_expired(usage_topic):
    usage_topic.create()
    usage_topic.send_events(10)
    usage_topic.expire_records(4)
    through = datetime.now(UTC) - timedelta(days=40)
    ProgressRecorder(usage_topic.db, usage_topic.name).record_offsets(through, {0: 0}, {0: 0})
    usage_topic.run_until_committed()
    assert (count_calls(usage_topic.db), get_gaps(usage_topic.db)) == (6, [("expired", 4, None)])
