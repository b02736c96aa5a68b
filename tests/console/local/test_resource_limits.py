"""Heavy queries and a full disk, against real `tokenbook` processes."""

import signal
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from uuid import uuid4

import httpx2
import psutil
import pytest

from tests.support.clickhouse_server import ClickHouseServer
from tests.support.free_sql import ENDLESS_COUNT_SQL, ENDLESS_SQL, LARGE_MEMORY_SQL, count_endless_queries
from tests.support.ledger import make_usage_event
from tests.support.processes import is_healthy, run_tokenbook, start_stack_process, start_tokenbook_process, wait_until
from tests.support.small_disk import mount_small_disk
from tokenbook_console.local.data_directory import DataDirectory
from tokenbook_console.local.ledger import prepare_ledger
from tokenbook_ledger.storage.database import Database

pytestmark = pytest.mark.slow

CPU_BOUND_SQL = "SELECT sum(sipHash64(number)) FROM system.numbers"
ALERT_RULES = '[[rule]]\nname = "calls"\nmeasure = "calls"\nwindow = "1h"\nabove = 0\n'


@pytest.fixture(autouse=True)
def _enable_sigint():
    """A shell's background job ignores SIGINT, and its child processes inherit that."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def post_event(up, **fields):
    return up.api.post("/v1/events", content=make_usage_event(**fields).model_dump_json())


def post_sql(data_directory, sql):
    """Like `tokenbook sql`, without the start of a process."""
    with DataDirectory(data_directory).create_short_socket_path() as path:
        client = httpx2.Client(transport=httpx2.HTTPTransport(uds=path), timeout=90)
        with client:
            return client.post("http://local/v1/sql", json={"sql": sql})


def count_running_queries(data_directory):
    return post_sql(data_directory, ENDLESS_COUNT_SQL).json()["data"][0][0]


def test_up_survives_a_heavy_query_a_ctrl_c_and_a_full_disk(tmp_path, builtin_broker, topic):
    """One test, because the start of `up` takes most of its time."""
    with (
        mount_small_disk(tmp_path / "disk", 64) as disk,
        start_stack_process(
            disk.path / "data",
            *("--kafka", builtin_broker.servers, "--topic", topic),
            env={"TOKENBOOK_QUERY_MEMORY_MIB": "128"},
        ) as up,
    ):
        (owner_directory := tmp_path / "owner").mkdir()
        (owner_directory / "owner.sock").symlink_to(disk.external_path / "data/owner.sock")
        refusal = post_sql(owner_directory, LARGE_MEMORY_SQL)
        assert (refusal.status_code, "memory limit of 128 MiB" in refusal.text) == (400, True)

        with start_tokenbook_process(tmp_path / "sql.log", "sql", ENDLESS_SQL, "--data", up.data_directory) as command:
            wait_until(lambda: count_running_queries(owner_directory))
            assert post_event(up).status_code == 200
            wait_until(lambda: up.get_usage_total()["calls"] == 1)
            command.send_signal(signal.SIGINT)
            assert command.wait(30) == 130
        wait_until(lambda: not count_running_queries(owner_directory), 30)

        disk.fill()
        assert post_event(up).status_code == 200  # this broker is not on the disk
        wait_until(lambda: up.api.get("/healthz").json().get("failures", {}).get("storing events") == "a full disk")
        refusal = up.api.post("/v1/tokens", json={"name": "ci", "scope": "read"})
        assert (refusal.status_code, "disk is full" in refusal.text) == (503, True)
        disk.free_space()
        wait_until(lambda: up.get_usage_total()["calls"] == 2)
    log = (disk.path / "data.log").read_text()
    assert ("Storing events fails with a full disk" in log, "Traceback" in log) == (True, False)


@pytest.mark.timeout(600)
def test_ingestion_alerts_and_reports_continue_during_many_heavy_queries(tmp_path, builtin_broker, topic):
    (rules := tmp_path / "rules.toml").write_text(ALERT_RULES)
    arguments = ("--kafka", builtin_broker.servers, "--topic", topic, "--rules", rules)
    env = {"TOKENBOOK_QUERY_MEMORY_MIB": "512", "TOKENBOOK_QUERY_TIMEOUT_SECONDS": "500"}
    with start_stack_process(tmp_path / "data", *arguments, env=env) as up, ExitStack() as stack:

        def start_sql_commands(sql, count):
            logs = [tmp_path / f"{uuid4()}.log" for _ in range(count)]
            contexts = {log: start_tokenbook_process(log, "sql", sql, "--data", up.data_directory) for log in logs}
            return {log: stack.enter_context(context) for log, context in contexts.items()}

        for log, command in start_sql_commands(LARGE_MEMORY_SQL, 4).items():
            assert (command.wait(120), "memory limit of 512 MiB" in log.read_text()) == (2, True)

        commands = start_sql_commands(CPU_BOUND_SQL, 3)
        refused_log = wait_until(lambda: next((log for log, command in commands.items() if command.poll()), None))
        assert "TOKENBOOK_QUERY_CONCURRENCY" in refused_log.read_text()
        assert post_event(up, ts=datetime.now(UTC)).status_code == 200
        wait_until(lambda: up.get_usage_total()["calls"] == 1)
        assert up.api.get("/metrics").status_code == 200
        wait_until(lambda: '"firing"' in up.api.get("/v1/alerts/history").text, 200)
        assert is_healthy(up.url)
        assert [command.poll() for command in commands.values()].count(None) == 2
        assert psutil.Process(up.process.pid).memory_info().rss < 2 * 2**30

        up.process.terminate()
        assert up.process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "data.log").read_text()


def test_ctrl_c_stops_a_command_that_opened_an_embedded_ledger(tmp_path, stack):
    stack.process.terminate()
    stack.process.wait(60)
    arguments = ("sql", ENDLESS_SQL, "--timeout", 200, "--data", stack.data_directory)
    with start_tokenbook_process(log := tmp_path / "sql.log", *arguments) as command:
        wait_until(lambda: "Running" in log.read_text())
        command.send_signal(signal.SIGINT)
        assert command.wait(30) == 130
    assert "Traceback" not in log.read_text()
    assert stack.run_cli("sql", "SELECT 1 FORMAT CSV").stdout == "1\n"


def test_a_server_applies_the_limits_and_ctrl_c_cancels_its_query(tmp_path):
    with ClickHouseServer(tmp_path / "server") as server, closing(Database.from_url(url := f"{server.url}/db")) as db:
        prepare_ledger(db)
        result = run_tokenbook("sql", LARGE_MEMORY_SQL, "--clickhouse", url, env={"TOKENBOOK_QUERY_MEMORY_MIB": "64"})
        assert (result.exit_code, "memory limit of 64 MiB" in result.stderr) == (2, True), result.stderr
        with start_tokenbook_process(log := tmp_path / "sql.log", "sql", CPU_BOUND_SQL, "--clickhouse", url) as command:
            wait_until(lambda: count_endless_queries(db))
            command.send_signal(signal.SIGINT)
            assert command.wait(30) == 130
        assert (count_endless_queries(db), "Traceback" in log.read_text()) == (0, False)
