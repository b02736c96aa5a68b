"""The health status, log and exit code of a `tokenbook worker` process."""

import os
import signal
from contextlib import closing

import pytest

from tests.chaos.processes import ServiceProcess
from tests.support.clickhouse_server import ClickHouseServer
from tests.support.kafka import produce_records
from tests.support.ledger import DEFAULT_COST, make_usage_event, query_ledger_totals
from tests.support.prerequisites import require_programs
from tests.support.processes import wait_until
from tokenbook_console.local.apache_kafka import ApacheKafka
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage.database import Database


@pytest.fixture
def clickhouse(tmp_path):
    with ClickHouseServer(tmp_path / "clickhouse") as server, closing(Database.from_url(f"{server.url}/ledger")) as db:
        prepare_ledger(db)
        server.db = db
        yield server


def create_worker_process(servers, topic, clickhouse):
    variables = {"KAFKA": servers, "TOPIC": topic, "CLICKHOUSE": f"{clickhouse.url}/ledger"}
    variables["KAFKA_SESSION_TIMEOUT_MS"] = 4000
    environment = {f"TOKENBOOK_{name}": value for name, value in variables.items()}
    return ServiceProcess(clickhouse.directory / "worker.log", environment, "worker")


def wait_for_exit_code(worker):
    wait_until(lambda: worker.exit_code is not None)
    return worker.exit_code


@pytest.mark.slow
def test_worker_waits_for_its_dependencies_survives_a_broker_restart_and_stops_without_kafka(
    tmp_path, clickhouse, topic
):
    require_programs("java", "mvn")
    broker = ApacheKafka(tmp_path / "kafka")
    clickhouse.kill()

    def produce_and_wait_for_total(total):
        produce_records(broker.servers, topic, [make_usage_event().model_dump_json()])
        sql = "SELECT sum(calls) FROM usage_hourly"
        wait_until(lambda: worker.get_health_status() == "ok" and clickhouse.db.query_value(sql) == total)

    with create_worker_process(broker.servers, topic, clickhouse) as worker:
        wait_until(lambda: worker.get_health_status() and "Waiting for ClickHouse" in worker.log_file.read_text())
        clickhouse.start()
        wait_until(lambda: worker.get_health_status() == "waiting for Kafka")
        with broker:
            produce_and_wait_for_total(1)
            broker.kill()
            broker.start()
            produce_and_wait_for_total(2)
            broker.kill()
            wait_until(lambda: worker.get_health_status() == "waiting for Kafka")
        os.kill(worker.pid, signal.SIGTERM)
        assert wait_for_exit_code(worker) == 0
    assert query_ledger_totals(clickhouse.db) == (2, 2 * DEFAULT_COST)
    log = worker.log_file.read_text()
    assert log.count("Waiting for Kafka") <= 5
    assert "Traceback" not in log


@pytest.mark.slow
def test_unexpected_error_is_logged_and_exits_with_code_1(clickhouse, builtin_broker, topic):
    clickhouse.db.execute("CREATE OR REPLACE VIEW metric_labels AS SELECT 'unknown' AS dimension, '' AS value")
    produce_records(builtin_broker.servers, topic, [make_usage_event().model_dump_json()])
    with create_worker_process(builtin_broker.servers, topic, clickhouse) as worker:
        assert wait_for_exit_code(worker) == 1
    assert "KeyError: 'unknown'" in worker.log_file.read_text()
