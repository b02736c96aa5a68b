"""One topic on Apache Kafka with its ledger, and fixtures for tests of the worker."""

from uuid import uuid4

import pytest
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.kafka import KAFKA_TIMEOUT_SECONDS as TIMEOUT_SECONDS
from tests.support.kafka import fetch_committed_offsets, fetch_end_offsets, produce_records
from tests.support.ledger import make_usage_event
from tests.support.processes import start_worker_thread, wait_until
from tokenbook_ledger.storage.offsets import get_default_group
from tokenbook_stream import app


class UsageTopic:
    def __init__(self, db, broker, name):
        self.db, self.servers, self.name, self.group = db, broker.servers, name, f"group-{uuid4().hex}"
        self.admin = AdminClient({"bootstrap.servers": self.servers, "log_level": 0})

    def create(self, partition_count=1, **config):
        def try_create():
            try:
                self.admin.create_topics([NewTopic(self.name, partition_count, config=config)])[self.name].result()
            except KafkaException:  # the deletion of its predecessor is still in progress
                return False
            return True

        wait_until(try_create)

    def delete(self):
        self.admin.delete_topics([self.name])[self.name].result(TIMEOUT_SECONDS)

    def expire_records(self, before_offset):
        (future,) = self.admin.delete_records([TopicPartition(self.name, 0, before_offset)]).values()
        future.result(TIMEOUT_SECONDS)

    def send_events(self, count, fields=None, **options):
        events = [make_usage_event(**fields or {}) for _ in range(count)]
        produce_records(
            self.servers, self.name, [(str(event.event_id), event.model_dump_json()) for event in events], **options
        )

    def run_worker(self, **options):
        return start_worker_thread(self.db, self.servers, self.name, self.group, **options)

    def get_committed_offsets(self):
        return fetch_committed_offsets(self.servers, self.name, self.group or get_default_group(self.db))

    def wait_for_commits(self):
        end_offsets = fetch_end_offsets(self.servers, self.name)
        wait_until(lambda: self.get_committed_offsets() == end_offsets)

    def run_until_committed(self):
        with self.run_worker() as worker:
            wait_until(lambda: worker.health.state == "ok")
            self.wait_for_commits()


def fail_inserts(patch, db, table, error, *, after=False, method="insert"):
    """Return a list that grows with each failure."""
    original, failures = getattr(db, method), []

    def insert(name, rows, **options):
        if name != table or after:
            original(name, rows, **options)
        if name == table:
            failures.append(len(rows))
            raise error

    patch.setattr(db, method, insert)
    return failures


@pytest.fixture
def usage_topic(unmerged_db, apache_kafka, topic, monkeypatch):
    monkeypatch.setattr(app, "_PROGRESS_INTERVAL_SECONDS", 0.3)
    return UsageTopic(unmerged_db, apache_kafka, topic)
