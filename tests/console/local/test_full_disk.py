"""`tokenbook up` with its Apache Kafka or its ClickHouse on a file system that is really full."""

import json
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from threading import Event

import psutil
import pytest

from tests.support.clickhouse_server import ClickHouseServer
from tests.support.ledger import DEFAULT_COST, make_usage_event
from tests.support.prerequisites import require_programs
from tests.support.processes import is_healthy, run_tokenbook, start_stack_process, wait_until
from tests.support.small_disk import mount_small_disk
from tokenbook_console.local.data_directory import StackAddresses
from tokenbook_console.local.ports import find_free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RETAG_ARGUMENTS = ("retag", "--where", "tenant=acme", "--set", "tenant=zenith", "--yes", "--reason", "Renamed")
SPAN_ATTRIBUTES = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-4o"}
SPAN = {
    "traceId": "1" * 32,
    "spanId": "2" * 16,
    "startTimeUnixNano": "1773145800000000000",
    "endTimeUnixNano": "1773145801000000000",
    "attributes": [{"key": key, "value": {"stringValue": value}} for key, value in SPAN_ATTRIBUTES.items()],
}


@pytest.fixture
def disk(tmp_path):
    require_programs("java", "mvn")
    with mount_small_disk(tmp_path / "disk", 200) as disk:
        # Stacks of parallel tests would all choose the default port for Kafka.
        (disk.external_path / "data").mkdir()
        addresses = StackAddresses("", "", "", own_kafka_port=find_free_port())
        (disk.external_path / "data/stack.json").write_text(json.dumps(asdict(addresses)))
        yield disk


def start_stack_on_disk(disk):
    """The temporary directory is on the same disk, as on a machine with one file system."""
    return start_stack_process(disk.path / "data", env={"TMPDIR": str(disk.path)})


def build_batch(event_count=200):
    return "\n".join(make_usage_event(tenant="acme").model_dump_json(exclude_none=True) for _ in range(event_count))


def post_until_accepted(up, batch, refusals):
    while (response := up.api.post("/v1/events", content=batch)).status_code != 200:
        refusals.append((response.status_code, response.json()["detail"]))
        Event().wait(0.5)


def wait_for_exact_total(up, call_count):
    wait_until(lambda: up.get_usage_total()["calls"] >= call_count, 200)
    wait_until(lambda: is_healthy(up.url), 200)
    sql = "SELECT count(), uniqExact(event_id), sum(billed_cost_usd) FROM usage_events FORMAT CSV"
    expected = f"{call_count},{call_count},{(call_count * DEFAULT_COST).normalize():f}"
    assert up.run_cli("sql", sql).stdout.strip().replace('"', "") == expected
    wait_until(lambda: not up.get_usage_total()["cost_is_partial"], 60)  # the worker records its progress periodically
    assert up.get_usage_total()["calls"] == call_count


def test_events_that_are_sent_while_the_disk_fills_and_empties_count_once(disk):
    refusals, accepted_batches, stop = [], [], Event()

    def send_batches():
        while not stop.wait(0.05):
            post_until_accepted(up, batch := build_batch(), refusals)
            accepted_batches.append(batch)

    with start_stack_on_disk(disk) as up, ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send_batches)
        try:
            for free_bytes in (0, 2**20, 17 * 2**20):  # the last is used up by ingestion itself
                batch_count = len(accepted_batches)
                wait_until(lambda: len(accepted_batches) > batch_count + 5, 200)  # noqa: B023
                refusals.clear()
                disk.fill(free_bytes)
                wait_until(lambda: any("disk of the data directory is full" in detail for _, detail in refusals), 200)
                assert {status for status, _ in refusals} == {503}
                disk.free_space()
        finally:
            stop.set()
            (disk.external_path / "filler").unlink(missing_ok=True)
        sender.result()
        wait_for_exact_total(up, 200 * len(accepted_batches))
        assert up.run_cli("verify").exit_code == 0
    assert "Traceback" not in (disk.path / "data.log").read_text()


def test_every_interface_names_the_full_disk_and_works_again_with_space(disk):
    with start_stack_on_disk(disk) as up:
        post_until_accepted(up, build_batch(), [])
        wait_for_exact_total(up, 200)
        disk.fill()
        wait_until(lambda: "writing to the data directory" in up.api.get("/healthz").json().get("failures", {}))

        assert up.get_usage_total()["calls"] == 200
        assert "disk of the data directory is full" in up.api.get("/pipeline").text
        assert "disk of the data directory is full" in up.run_cli("doctor", "--format", "json").stdout
        for response in (
            up.api.post("/v1/events", content=build_batch(1)),
            up.api.post("/v1/traces", json={"resourceSpans": [{"scopeSpans": [{"spans": [SPAN]}]}]}),
            up.api.post("/v1/tokens", json={"name": "ci", "scope": "read"}),
            up.api.put("/v1/budgets", content=json.dumps({"name": "cap", "limit_usd": "5", "period": "month"})),
            up.api.get("/v1/events", params={"cursor": "start"}),
        ):
            assert (response.status_code, "is full" in response.text) == (503, True), response.text
        for arguments in (RETAG_ARGUMENTS, ("sql", "--write", "CREATE TABLE t ENGINE = Log AS SELECT 1")):
            result = up.run_cli(*arguments)
            assert (result.exit_code, "disk is full" in result.stderr) == (2, True), result.stderr

        disk.free_space()
        post_until_accepted(up, build_batch(), [])
        wait_for_exact_total(up, 400)
        assert up.run_cli(*RETAG_ARGUMENTS).exit_code == 0
        assert up.get_usage_total(tenant="zenith")["calls"] == 400
    log = (disk.path / "data.log").read_text()
    assert ("disk of the data directory is full" in log, "Traceback" in log) == (True, False)


def test_a_broker_that_has_exited_is_started_again(disk):
    """Kafka exits at a failed write, and the disk may have space again before `up` checks it."""
    with start_stack_on_disk(disk) as up:
        post_until_accepted(up, build_batch(), [])
        (broker,) = (child for child in psutil.Process(up.process.pid).children() if child.name() == "java")
        broker.kill()
        post_until_accepted(up, build_batch(), [])
        wait_for_exact_total(up, 400)


def test_a_stack_that_stops_on_a_full_disk_starts_again_only_with_space(disk):
    with start_stack_on_disk(disk) as up:
        post_until_accepted(up, build_batch(), [])
        disk.fill()
        up.process.terminate()
        assert up.process.wait(120) == 0
    token = (disk.external_path / "data/token").read_text()

    for result in (run_tokenbook("up", "--data", up.data_directory, "--port", 0), up.run_cli("report")):
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1), result.stderr
        assert "disk of the data directory is full" in result.stderr

    disk.free_space()
    assert (disk.external_path / "data/token").read_text() == token
    with start_stack_on_disk(disk) as up:
        wait_for_exact_total(up, 200)


def test_events_wait_in_kafka_while_the_disk_of_a_server_is_full(disk, tmp_path, builtin_broker, topic):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {shlex.join([*disk.command_prefix, sys.executable])} "$@"'
    )
    python.chmod(0o755)
    with ClickHouseServer(disk.path / "server", python) as server:
        arguments = ("--kafka", builtin_broker.servers, "--topic", topic, "--clickhouse", f"{server.url}/ledger")
        with start_stack_process(tmp_path / "data", *arguments) as up:
            disk.fill()
            assert up.api.post("/v1/events", content=build_batch()).status_code == 200
            wait_until(lambda: "a full disk" in up.api.get("/healthz").json().get("failures", {}).values())
            result = up.run_cli("tokens", "create", "ci", "--scope", "read")
            assert (result.exit_code, "disk is full" in result.stderr) == (2, True), result.stderr
            disk.free_space()
            wait_for_exact_total(up, 200)
