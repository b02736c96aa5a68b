"""Writes records with the producer of commit c6683ea. `write_fixture` runs it with that release's interpreter.

It must stay valid Python 3.11, and its imports keep that commit's module names.

    python old_producer.py kafka|journal KAFKA_PORT < events.json
"""

import json
import os
import sys
from pathlib import Path

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, OffsetSpec

import tokenbook
from tokenbook import delivery
from tokenbook_console.local.apache_kafka import ApacheKafka

TOPIC = "tokenbook.usage"


def disable_retention(admin):
    """Kafka deletes by record timestamp, so the unread records would expire 30 days after the fixture was written."""
    entry = ConfigEntry("retention.ms", "-1", incremental_operation=AlterConfigOpType.SET)
    [future] = admin.incremental_alter_configs([ConfigResource("topic", TOPIC, incremental_configs=[entry])]).values()
    future.result()


def delete_consumed_records(admin):
    """Delete all of partition 0 and the first half of the others, as retention does on a long-running ledger.

    A worker that ignores the consumer group's offsets then finds records missing.
    """
    partitions = [TopicPartition(TOPIC, index) for index in admin.list_topics(TOPIC).topics[TOPIC].partitions]
    limits = []
    for partition, future in admin.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest())).items():
        end_offset = future.result().offset
        assert end_offset >= 2, f"partition {partition.partition} has only {end_offset} records"
        limits.append(TopicPartition(TOPIC, partition.partition, end_offset // (2 if partition.partition else 1)))
    for future in admin.delete_records(limits).values():
        future.result()


def write_to_kafka(port, events):
    """Run the broker of the stopped stack without a worker, so `events` stay unread."""
    with ApacheKafka(Path("data/kafka"), port) as broker:
        admin = AdminClient({"bootstrap.servers": broker.servers, "log_level": 0})
        disable_retention(admin)
        delete_consumed_records(admin)
        tokenbook.init(kafka=broker.servers, journal="shipped-journal")
        for event in events:
            delivery.emit(event)
        assert tokenbook.flush(60)
        delivery.stop()


def write_to_journal(port, events):
    """Exit without cleanup while the broker is down. An event without a status is a call still in flight."""
    tokenbook.init(kafka=f"127.0.0.1:{port}", journal="journal")
    for event in events:
        (delivery.emit if "status" in event else delivery.begin)(event)
    os._exit(0)


if __name__ == "__main__":
    write_events = {"kafka": write_to_kafka, "journal": write_to_journal}[sys.argv[1]]
    write_events(int(sys.argv[2]), json.load(sys.stdin))
