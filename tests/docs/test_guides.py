"""Runs every code block of each guide, in order, against a real stack."""

import csv
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

from tests.support.ledger import make_usage_event
from tests.support.prerequisites import REPOSITORY_ROOT, require_programs
from tests.support.processes import start_stack_process, wait_until
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.local.ports import find_free_port
from tokenbook_ledger.formatting import format_amount


class Guide:
    """Saves the guide's files. Each `run_*` or `start_*` call takes the guide's next shell block."""

    def __init__(self, name, directory, stack_arguments, exit_stack):
        text = (REPOSITORY_ROOT / "docs/guides" / name).read_text()
        blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)
        self.commands = [code.strip() for language, code in blocks if language == "sh"]
        for language, code in blocks:
            if language != "sh":
                (directory / ("bill.csv" if language == "csv" else code.split()[1])).write_text(code)
        self._directory, self._stack_arguments, self._exit_stack = directory, stack_arguments, exit_stack

    def run_next(self):
        result = subprocess.run(["bash", "-c", self.commands.pop(0)], capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, result
        return result.stdout

    def start_stack(self, *arguments):
        return self._exit_stack.enter_context(
            start_stack_process(self._directory / "data", *self._stack_arguments, *arguments)
        )

    def start_next_stack(self):
        program, command, *arguments = shlex.split(self.commands.pop(0))
        assert (program, command) == ("tokenbook", "up")
        return self.start_stack(*arguments)

    def start_next_server(self):
        port = find_free_port()
        self.commands = [command.replace("8000", str(port)) for command in self.commands]
        server = self._exit_stack.enter_context(subprocess.Popen(shlex.split(self.commands.pop(0))))
        self._exit_stack.callback(server.send_signal, signal.SIGTERM)
        wait_until(lambda: is_listening(port))


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def open_guide(tmp_path, builtin_broker, topic, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TOKENBOOK_KAFKA", builtin_broker.servers)
    monkeypatch.setenv("TOKENBOOK_TOPIC", topic)
    monkeypatch.setenv("TOKENBOOK_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    stack_arguments = ("--kafka", builtin_broker.servers, "--topic", topic)
    with ExitStack() as exit_stack:
        yield lambda name: Guide(name, tmp_path, stack_arguments, exit_stack)


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as provider:
        monkeypatch.setenv("OPENAI_API_KEY", "dummy")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
        monkeypatch.setenv("TOKENBOOK_HOSTS", f"{provider.url.removeprefix('http://')}=openai")
        yield provider


@pytest.mark.slow
def test_first_report(open_guide, provider):
    guide = open_guide("first-report.md")
    stack = guide.start_next_stack()
    guide.run_next()
    wait_until(lambda: stack.get_usage_total()["calls"] == 2)
    report, sql_output = guide.run_next(), guide.run_next()
    for tenant, billed in zip(("acme", "globex"), provider.ledger, strict=True):
        assert re.search(rf"^{tenant} .*{re.escape(format_amount(billed.cost_usd))}", report, re.M)
        assert Decimal(re.search(rf"^{tenant} +(\S+)", sql_output, re.M)[1]) == billed.cost_usd
    assert "probe" in guide.run_next()
    assert guide.commands == []


@pytest.mark.slow
def test_fastapi_service(open_guide, provider, monkeypatch, tmp_path):
    require_programs("curl")
    guide = open_guide("fastapi-service.md")
    stack = guide.start_stack()
    assert "1 passed" in guide.run_next()
    monkeypatch.setenv("TOKENBOOK_ENVIRONMENT", "production")
    monkeypatch.setenv("TOKENBOOK_JOURNAL", str(tmp_path / "journal"))
    guide.start_next_server()
    assert guide.run_next()
    wait_until(lambda: stack.get_usage_total()["calls"])
    cost = re.escape(format_amount(provider.ledger[-1].cost_usd))
    assert re.search(rf"^acme +help-center +generate +1 .*{cost}", guide.run_next(), re.M)
    assert guide.commands == []


@pytest.mark.slow
def test_slack_alert(open_guide, receiver, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK_URL", os.environ["SLACK_URL"])
    guide = open_guide("slack-alert.md")
    guide.run_next()
    stack = guide.start_next_stack()
    wait_until(lambda: "runaway-tenant" in stack.api.get("/v1/alerts").text)
    assert "sent" in guide.run_next()
    guide.run_next()
    (message,) = wait_until(lambda: [sent.body for sent in receiver.get_requests("chat") if b"runaway" in sent.body])
    assert all(text in message for text in (b"tenant=acme", b"$12.50", b"agent"))
    assert "runaway-tenant (tenant=acme)" in guide.run_next()
    assert "runaway-tenant" in guide.run_next()
    assert guide.commands == []


@pytest.mark.slow
def test_monthly_reconciliation(open_guide, tmp_path):
    guide = open_guide("monthly-reconciliation.md")
    stack = guide.start_stack()
    for tenant, day, cost in (("acme", 1, 60), ("globex", 31, 40)):
        event = make_usage_event(tenant=tenant, ts=datetime(2026, 12, day, 12, tzinfo=UTC), reported_cost_usd=cost)
        stack.api.post("/v1/events", content=event.model_dump_json()).raise_for_status()
    wait_until(lambda: stack.get_usage_total()["billed_cost_usd"] == "100")
    for report in (guide.run_next(), guide.run_next()):
        assert re.search(r"unmetered.*\$1\.50|\$1\.50.*unmetered", report, re.I)
    assert "$101.50" in guide.run_next()
    guide.run_next()
    rows = csv.DictReader((tmp_path / "statement.csv").read_text().splitlines())
    assert {row["tenant"]: Decimal(row["total_usd"]) for row in rows} == {
        "acme": Decimal("60.90"),
        "globex": Decimal("40.60"),
    }
    assert guide.commands == []
