import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient

from tests.support.kafka import build_client_config, fetch_partitions, produce_records, read_topic, start_secured_kafka
from tests.support.prerequisites import require_programs
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ports import is_port_free
from tokenbook_ledger.errors import UserError

pytestmark = pytest.mark.slow


def list_listening_addresses(pid):
    sockets = {link.resolve().name for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [table for name in ("tcp", "tcp6") if (table := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@pytest.fixture(autouse=True)
def _require_java_and_maven():
    require_programs("java", "mvn")


def test_acknowledged_records_survive_sigkill_a_moved_directory_and_a_new_port(tmp_path, topic):
    values = [b"%d" % index for index in range(500)]
    with ApacheKafka(tmp_path / "old") as broker:
        produce_records(broker.servers, topic, values, partition=3)
        assert fetch_partitions(AdminClient({"bootstrap.servers": broker.servers}), topic) == [0, 1, 2, 3]
        if sys.platform == "linux":
            assert list_listening_addresses(broker.pid) == ["0100007F"] * 2
        broker.kill()
        assert not broker.is_alive
    moved_directory = (tmp_path / "old").rename(tmp_path / "new, with spaces é")
    with ApacheKafka(moved_directory) as broker:
        assert [message.value() for message in read_topic(broker.servers, topic)] == values
    assert is_port_free(broker.port)


def test_sasl_over_tls(tmp_path, topic):
    with start_secured_kafka(tmp_path) as variables:
        servers, config = variables["TOKENBOOK_KAFKA"], build_client_config(variables)
        produce_records(servers, topic, [b"secret"], **config)
        [message] = read_topic(servers, topic, **config | {"sasl.mechanism": "SCRAM-SHA-512"})
        assert message.value() == b"secret"

        errors = []
        invalid_config = {
            "bootstrap.servers": servers,
            "sasl.password": "wrong",
            "error_cb": errors.append,
            "log_level": 0,
        }
        unauthenticated_client = AdminClient(config | invalid_config)
        while not errors:
            unauthenticated_client.poll(0.05)
        assert "_AUTHENTICATION" in [error.name() for error in errors]


def test_a_second_process_cannot_use_the_directory(tmp_path):
    script = "import pathlib, tokenbook_console.local.apache_kafka as k; k.ApacheKafka(pathlib.Path()).start()"
    with ApacheKafka(tmp_path) as broker:
        result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
        assert "Another process is running Kafka" in result.stderr
        assert broker.is_alive
        assert "Kafka Server started" in broker.log_file.read_text()


def test_the_error_names_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(UserError, match=f"127.0.0.1:{port}: the port is in use"):
            ApacheKafka(tmp_path, port).start()


def test_a_startup_failure_reports_the_cause_and_the_log_path(tmp_path):
    (tmp_path / "data").mkdir()
    broker = ApacheKafka(tmp_path, properties={"num.partitions": "several"})
    with pytest.raises(UserError, match=rf"(?s)several.*num\.partitions.*{re.escape(str(broker.log_file))}"):
        broker.start()
    assert not broker.is_alive
