import subprocess
import sys
from contextlib import closing

from confluent_kafka import Consumer

from tests.support.kafka import fetch_committed_offsets, fetch_end_offsets, produce_records, read_topic
from tokenbook_console.local.builtin_broker import BuiltinBroker
from tokenbook_console.local.ports import is_port_free

PRODUCER_SCRIPT = """
import sys
from confluent_kafka import Producer
producer = Producer({"bootstrap.servers": sys.argv[1]})
producer.produce(sys.argv[2], b"from another process")
sys.exit(producer.flush(60))
"""


def test_serves_another_process_without_logging_and_releases_its_port(topic, capfd):
    with BuiltinBroker() as broker:
        subprocess.run([sys.executable, "-c", PRODUCER_SCRIPT, broker.servers, topic], check=True, capture_output=True)
        assert [message.value() for message in read_topic(broker.servers, topic)] == [b"from another process"]
    host, port = broker.servers.split(":")
    assert host == "127.0.0.1"
    assert is_port_free(int(port))
    assert capfd.readouterr() == ("", "")


def test_consumer_group_reads_and_commits(topic):
    with BuiltinBroker() as broker:
        produce_records(broker.servers, topic, [(b"key", b"first"), None], partition=2)
        config = {"bootstrap.servers": broker.servers, "group.id": "group", "auto.offset.reset": "earliest"}
        with closing(Consumer(config | {"enable.auto.commit": False})) as consumer:
            consumer.subscribe([topic])
            message = consumer.poll(60)
            consumer.commit(message, asynchronous=False)
        assert (message.key(), message.value()) == (b"key", b"first")
        assert fetch_committed_offsets(broker.servers, topic, "group") == {2: 1}
        assert fetch_end_offsets(broker.servers, topic) == {2: 2}
