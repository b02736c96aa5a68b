from contextlib import closing

from tests.support.kafka import produce_records
from tests.support.processes import wait_until
from tokenbook_stream.kafka.reader import BatchReader


def test_a_short_backlog_is_read_in_few_batches_when_each_store_outlasts_the_batch_interval(builtin_broker, topic):
    produce_records(builtin_broker.servers, topic, [b"{}"] * 300, partition=0)
    errors, batch_sizes = [], []
    with closing(BatchReader({"bootstrap.servers": builtin_broker.servers}, topic, errors.append)) as reader:
        reader._topic = topic  # an explicit assignment needs no group
        reader.seek_offsets({0: 0})

        def read_overdue_batch():
            reader._next_batch_at = 0.0
            batch_sizes.extend(len(fetch.values) for fetch in reader.read_batch())
            return sum(batch_sizes) == 300 or len(batch_sizes) > 10

        wait_until(read_overdue_batch)
    assert (sum(batch_sizes), errors) == (300, [])
