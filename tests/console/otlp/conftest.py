import pytest

from tests.support.kafka import read_topic
from tests.support.ledger import store_raw_records


@pytest.fixture
def drain_topic(db, builtin_broker, topic):
    """A function that stores the topic's records, as the worker does, and returns them."""

    def store_topic_records():
        records = [message.value() for message in read_topic(builtin_broker.servers, topic)]
        store_raw_records(db, records)
        return records

    return store_topic_records
