"""Batches, commits and rebalances on Apache Kafka."""

import asyncio
import threading

import pytest
from clickhouse_connect.driver.exceptions import OperationalError
from confluent_kafka import Producer

from tests.stream.usage_topic import fail_inserts
from tests.support.kafka import produce_records
from tests.support.ledger import DEFAULT_COST, make_usage_event, query_ledger_totals
from tests.support.processes import wait_until
from tokenbook_ledger.ingestion.pipeline import Pipeline
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_stream import ingestor
from tokenbook_stream.kafka import reader
from tokenbook_stream.kafka.transport import BatchApp

pytestmark = pytest.mark.slow


def test_a_rebalance_during_shutdown_logs_no_error(usage_topic, monkeypatch, caplog):
    stop_app = BatchApp.on_stop

    async def rebalance_and_stop(app):
        consumer, poll_times = app.batch_consumer, set()
        consumer.request_seek()
        while len(poll_times) < 3 and not consumer.crashed:  # the assignment is announced between two polls
            poll_times.add(consumer.polled_at)
            await asyncio.sleep(0.05)
        await stop_app(app)

    monkeypatch.setattr(BatchApp, "on_stop", rebalance_and_stop)
    usage_topic.send_events(1)
    usage_topic.run_until_committed()
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


def test_commits_continue_when_a_partitions_first_batch_is_offset_zero_alone(usage_topic):
    usage_topic.send_events(1, partition=0)
    with usage_topic.run_worker():
        usage_topic.wait_for_commits()
        usage_topic.send_events(300, partition=0)
        wait_until(lambda: usage_topic.get_committed_offsets() == {0: 301})
        wait_until(lambda: load_freshness(usage_topic.db).data_through)


def test_commits_pass_transaction_markers(usage_topic):
    usage_topic.create()
    producer = Producer(
        {"bootstrap.servers": usage_topic.servers, "transactional.id": usage_topic.name, "log_level": 0}
    )
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(usage_topic.name, make_usage_event().model_dump_json())
    producer.commit_transaction(60)
    with usage_topic.run_worker():
        wait_until(lambda: usage_topic.get_committed_offsets() == {0: 2})
        wait_until(lambda: load_freshness(usage_topic.db).data_through)
    assert query_ledger_totals(usage_topic.db) == (1, DEFAULT_COST)


def test_commits_resume_when_partitions_leave_and_return_under_load(usage_topic):
    sent, done = [0], threading.Event()

    def send_until_done():
        while not done.wait(0.05):
            usage_topic.send_events(20)
            sent[0] += 20

    sender = threading.Thread(target=send_until_done)
    with usage_topic.run_worker() as first:
        sender.start()
        try:
            wait_until(usage_topic.get_committed_offsets)
            with usage_topic.run_worker() as second:
                wait_until(lambda: second.health.state == "ok" and second._app.consumer.assignment())
                wait_until(lambda: not first._app.consumer.assignment() & second._app.consumer.assignment())
        finally:
            done.set()
            sender.join()
        usage_topic.send_events(20)
        usage_topic.wait_for_commits()
    assert query_ledger_totals(usage_topic.db) == (sent[0] + 20, (sent[0] + 20) * DEFAULT_COST)


def test_the_worker_rejoins_the_group_after_an_outage_longer_than_the_poll_interval(usage_topic, monkeypatch):
    monkeypatch.setitem(reader._DEFAULT_SETTINGS, "max.poll.interval.ms", 4000)
    monkeypatch.setattr(ingestor, "_MAX_RETRY_SECONDS", 0.25)
    usage_topic.send_events(3)
    with usage_topic.run_worker():
        usage_topic.wait_for_commits()
        with pytest.MonkeyPatch.context() as patch:
            fail_inserts(patch, usage_topic.db, "usage_raw", OperationalError("down"))
            usage_topic.send_events(3)
            wait_until(
                lambda: (
                    not usage_topic.admin.describe_consumer_groups([usage_topic.group])[usage_topic.group]
                    .result()
                    .members
                )
            )
        usage_topic.send_events(3)
        usage_topic.wait_for_commits()
    assert query_ledger_totals(usage_topic.db) == (9, 9 * DEFAULT_COST)


def test_every_compression_codec_is_read(usage_topic):
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        usage_topic.send_events(50, **{"compression.type": codec})
    usage_topic.run_until_committed()
    assert query_ledger_totals(usage_topic.db) == (200, 200 * DEFAULT_COST)


def test_a_highly_compressed_fetch_is_stored_in_bounded_batches(usage_topic, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BATCH_BYTES", 1_000_000)
    padded = [make_usage_event(raw_usage="x" * 4000).model_dump_json(exclude_none=True) for _ in range(3000)]
    producer_settings = {
        "compression.type": "zstd",
        "batch.size": 5_000_000,
        "message.max.bytes": 6_000_000,
        "linger.ms": 500,
    }
    produce_records(usage_topic.servers, usage_topic.name, padded, partition=0, **producer_settings)
    store_batch, sizes = Pipeline.store_fetches, []

    def record_size(pipeline, fetches):
        sizes.append(sum(len(fetch.values) for fetch in fetches))
        store_batch(pipeline, fetches)

    monkeypatch.setattr(Pipeline, "store_fetches", record_size)
    usage_topic.run_until_committed()
    assert max(sizes) < 600
    assert (sum(sizes), query_ledger_totals(usage_topic.db)) == (3000, (3000, 3000 * DEFAULT_COST))
