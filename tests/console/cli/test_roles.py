"""`up`, `demo`, `migrate` and `serve` as real processes."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from tests.support.clickhouse_server import ClickHouseServer
from tests.support.console import ADMIN_TOKEN, build_auth_headers
from tests.support.ledger import make_usage_event
from tests.support.prerequisites import REPOSITORY_ROOT, require_programs
from tests.support.processes import (
    TOKENBOOK_COMMAND,
    is_healthy,
    run_tokenbook,
    start_stack_process,
    start_tokenbook_process,
    wait_until,
)
from tokenbook_console.local.ports import find_free_port

pytestmark = pytest.mark.slow

METERED_SCRIPT = "import tokenbook; tokenbook.record(provider='pinecone', category='vector_search', cost_usd='0.25')"


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_up_listens_on_loopback_stops_every_child_and_keeps_its_data(tmp_path):
    require_programs("java", "mvn")
    data_directory = tmp_path / ("deep" * 30)  # too long a path for a Unix socket
    with start_stack_process(data_directory, env={"TOKENBOOK_TOKEN": ""}) as up:
        token = (data_directory / "token").read_text().strip()
        assert up.api.get("/v1/usage").status_code == 401
        up.api.headers.update(build_auth_headers(token))
        assert up.api.post("/v1/events", content=make_usage_event(tenant="acme").model_dump_json()).status_code == 200
        wait_until(lambda: up.get_usage_total()["calls"] == 1)
        assert "acme" in run_tokenbook("report").stdout
        assert "using" in run_tokenbook("up", "--data", data_directory, "--port", 0).stderr

        processes = [parent := psutil.Process(up.process.pid), *parent.children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections()]
        listening = [connection for connection in connections if connection.status == "LISTEN"]
        assert len(processes) > 1
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        private_paths = (data_directory, data_directory / "token", data_directory / "owner.sock")
        assert [path.stat().st_mode & 0o077 for path in private_paths] == [0, 0, 0]
        kafka = json.loads((data_directory / "stack.json").read_text())["kafka"]
        up.process.send_signal(signal.SIGINT)
        assert up.process.wait(60) == 0
        assert all(map(has_exited, processes))

    assert up.run_cli("sql", "SELECT tenant FROM usage_events", "--format", "csv").stdout.split() == ["tenant", "acme"]
    producer_env = {"TOKENBOOK_KAFKA": kafka, "TOKENBOOK_JOURNAL": str(tmp_path / "journal")}
    assert run_tokenbook("run", "--", sys.executable, "-c", METERED_SCRIPT, env=producer_env).exit_code == 0

    rules_file = REPOSITORY_ROOT / "deploy/rules.toml"
    with start_stack_process(data_directory, "--rules", rules_file, env={"TOKENBOOK_TOKEN": ""} | producer_env) as up:
        up.api.headers.update(build_auth_headers(token))
        findings = run_tokenbook("doctor", "--format", "json", "--wait", 60, env=producer_env).parse_json()["findings"]
        # The `pipeline` check is a warning until the first alert round, which may come before or after it.
        assert {finding["check"] for finding in findings if finding["result"] == "ok"} - {"pipeline"} == {
            "ledger",
            "journal",
            "delivery",
            "worker",
            "retention",
            "partitions",
            "replication",
        }
        wait_until(lambda: up.get_usage_total()["calls"] == 2)
        assert up.get_usage_total()["billed_cost_usd"] == "0.2535"
        wait_until(lambda: up.api.get("/v1/alerts").json()["rules"])
        up.process.terminate()
        assert up.process.wait(60) == 0
    assert "Traceback" not in data_directory.with_suffix(".log").read_text()


def test_up_without_java_suggests_installing_it_or_passing_kafka(tmp_path):
    result = run_tokenbook("up", "--data", tmp_path, "--port", 0, env={"PATH": str(tmp_path)})
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "Java" in result.stderr
    assert "--kafka" in result.stderr


def test_up_on_a_port_in_use_starts_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_tokenbook("up", "--data", tmp_path, "--port", listener.getsockname()[1])
    assert result.exit_code == 2
    assert "--port" in result.stderr
    assert not (tmp_path / "kafka").exists()


def test_up_with_invalid_rules_starts_nothing(tmp_path):
    (tmp_path / "rules.toml").write_text("[[rule")
    result = run_tokenbook("up", "--data", tmp_path / "data", "--rules", tmp_path / "rules.toml", env={"PATH": ""})
    assert (result.exit_code, "not valid TOML" in result.stderr, (tmp_path / "data").exists()) == (2, True, False)


def test_up_stops_on_sigterm_during_the_maven_download(tmp_path):
    require_programs("java")
    (tmp_path / "mvn").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/pid\nexec sleep 600\n")
    (tmp_path / "mvn").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    with start_tokenbook_process(tmp_path / "log", "up", "--data", tmp_path / "data", "--port", 0, env=env) as up:
        maven = psutil.Process(int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())))
        up.terminate()
        assert up.wait(60) == 0
        assert wait_until(lambda: has_exited(maven))


def test_two_workers_and_serve_run_as_separate_processes(tmp_path, apache_kafka, topic):
    with ClickHouseServer(tmp_path / "clickhouse") as clickhouse:
        env = {"TOKENBOOK_CLICKHOUSE": f"{clickhouse.url}/ledger", "TOKENBOOK_KAFKA": apache_kafka.servers}
        env |= {"TOKENBOOK_TOPIC": topic}
        assert "CREATE TABLE" in run_tokenbook("migrate", "--dry-run", env=env).stdout
        assert "tokenbook migrate" in run_tokenbook("worker", env=env).stderr
        assert "applied" in run_tokenbook("migrate", env=env).stdout
        assert "needs a token" in run_tokenbook("serve", "--port", 0, env=env).stderr
        env |= {"TOKENBOOK_TOKEN": ADMIN_TOKEN}
        ports = [find_free_port() for _ in range(3)]
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        with (
            start_tokenbook_process(tmp_path / "serve.log", "serve", "--port", ports[0], env=env),
            start_tokenbook_process(tmp_path / "worker-1.log", "worker", "--port", ports[1], env=env),
            start_tokenbook_process(tmp_path / "worker-2.log", "worker", "--port", ports[2], env=env),
            httpx2.Client(
                base_url=urls[0], headers=build_auth_headers(ADMIN_TOKEN), trust_env=False, timeout=60
            ) as api,
        ):
            for url in urls:
                wait_until(lambda url=url: is_healthy(url) and api.get(f"{url}/healthz").json()["status"] == "ok")
            lines = "\n".join(make_usage_event(tenant=f"t{index % 3}").model_dump_json() for index in range(300))
            api.post("/v1/events", content=f"{lines}\n{lines}").raise_for_status()
            wait_until(lambda: api.get("/v1/usage").json()["total"]["calls"] == 300)
            remote = {"TOKENBOOK_URL": urls[0], "TOKENBOOK_TOKEN": ADMIN_TOKEN}
            for environment in (env, remote):
                report = run_tokenbook("report", "--format", "json", env=environment).parse_json()
                assert report["total"]["billed_cost_usd"] == "1.05"
            assert "never served over TCP" in run_tokenbook("sql", "SELECT 1", env=remote).stderr
            assert run_tokenbook("sql", "SELECT count() FROM usage_events", env=env).stdout.split()[-1] == "300"


def test_demo_matches_the_provider_and_keeps_serving_in_a_terminal(tmp_path):
    terminal, child_terminal = pty.openpty()
    env = os.environ | {"TMPDIR": str(tmp_path), "TOKENBOOK_KAFKA": f"127.0.0.1:{find_free_port()}"}
    demo = subprocess.Popen(
        [*TOKENBOOK_COMMAND, "demo", "--port", "0"], stdout=child_terminal, stderr=child_terminal, env=env
    )
    os.close(child_terminal)
    try:
        output = ""
        while "Ctrl-C" not in output:
            output += os.read(terminal, 65536).decode(errors="replace")
        for phrase in (
            "synthetic",
            "temporary",
            "They match exactly",
            "as 1 call",
            "Found, to the last digit",
            "1. Loop",
        ):
            assert phrase in output
        kafka = re.search(r"TOKENBOOK_KAFKA=(\S+)", output)[1]
        script = METERED_SCRIPT.replace("pinecone", "mine")
        run_tokenbook("run", "--", sys.executable, "-c", script, env={"TOKENBOOK_KAFKA": kafka})
        wait_until(lambda: "$0.25" in run_tokenbook("report", "--where", "provider=mine").stdout)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
        assert list(Path(tmp_path).glob("tokenbook-demo-*")) == []
    finally:
        demo.kill()
        os.close(terminal)
