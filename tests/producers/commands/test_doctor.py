"""`tokenbook doctor` on the plain install."""

import json
import sys

import pytest

from tests.support.processes import start_worker_thread
from tokenbook.commands.doctor import main
from tokenbook_console.local.ports import find_free_port
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background

PLAIN_LAUNCHER = """
import sys
sys.modules.update(dict.fromkeys(("typer", "rich", "httpx2", "polars", "tokenbook_ledger", "tokenbook_stream")))
from tokenbook_console.launch import main
main()
"""


@pytest.fixture
def run_doctor(journal, capsys):
    def run_command(*arguments):
        exit_code = main(["--format", "json", *map(str, arguments)])
        return exit_code, {finding["check"]: finding for finding in json.loads(capsys.readouterr().out)["findings"]}

    return run_command


@pytest.fixture
def console_url(services, monkeypatch):
    port = find_free_port()
    monkeypatch.setenv("TOKENBOOK_TOKEN", services.tokens.create_token("service", "ingest", None, "admin"))
    with serve_in_background(create_app(services), create_listener("127.0.0.1", port)):
        yield f"http://127.0.0.1:{port}"


def test_runs_without_the_server_packages_and_says_that_the_worker_is_not_checked(processes, read_kafka_records):
    result = processes.wait_for_exit(processes.spawn(sys.executable, "-c", PLAIN_LAUNCHER, "doctor", "--wait", 60))
    results = [line.split()[:2] for line in result.stdout.splitlines()[:4]]
    assert results == [["ok", "settings"], ["ok", "journal"], ["ok", "delivery"], ["warning", "worker"]]
    assert [json.loads(value)["tokenbook_notice"] for value in read_kafka_records()] == ["probe"]


@pytest.mark.slow
def test_an_ingest_token_follows_the_probe_into_the_ledger(run_doctor, console_url, db, builtin_broker, topic):
    exit_code, findings = run_doctor("--url", console_url, "--wait", 3)
    assert (exit_code, findings["delivery"]["result"], findings["worker"]["result"]) == (1, "ok", "failed")
    assert "Is a worker reading" in findings["worker"]["detail"]
    with start_worker_thread(db, builtin_broker.servers, topic):
        exit_code, findings = run_doctor("--url", console_url, "--wait", 60)
    assert (exit_code, findings["worker"]["result"]) == (0, "ok")


def test_names_the_cause_of_a_failed_delivery_and_leaves_no_journal(run_doctor, events_api, journal):
    events_api.status = 401
    exit_code, findings = run_doctor("--wait", 3)
    assert exit_code == 1
    assert "HTTP 401; check TOKENBOOK_TOKEN" in findings["delivery"]["detail"]
    assert [path.name for path in journal.glob("*/*")] == ["destination"]


def test_reports_an_unreachable_console(run_doctor, read_kafka_records, closed_port_address, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_URL", f"http://{closed_port_address}")
    monkeypatch.setenv("TOKENBOOK_TOKEN", "dummy")
    exit_code, findings = run_doctor("--wait", 60)
    assert (exit_code, findings["delivery"]["result"]) == (1, "ok")
    assert "ConnectionRefusedError" in findings["worker"]["detail"]


@pytest.mark.parametrize(("name", "value"), [("KAFKA", "http://broker"), ("HOSTS", "proxy"), ("ENFORCE_BUDGETS", "2")])
def test_reports_an_invalid_setting(run_doctor, monkeypatch, name, value):
    monkeypatch.setenv(f"TOKENBOOK_{name}", value)
    exit_code, findings = run_doctor()
    assert (exit_code, list(findings)) == (1, ["settings"])


def test_reports_a_journal_that_was_written_for_another_destination(run_doctor, processes, events_api):
    processes.run_script("start_call(); kill_self()", status=-9, TOKENBOOK_URL=f"{events_api.url}/old")
    assert f"{events_api.url}/old" in run_doctor()[1]["unshipped"]["detail"]
