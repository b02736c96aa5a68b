"""Runs the guide's code blocks in this process, with captured events in place of Kafka."""

import re
import runpy
import shlex
import sys

import pytest

import tokenbook
from tests.docs.test_guides import Guide
from tests.support.ledger import store_usage_events
from tokenbook.testing import capture
from tokenbook_console.demo.provider import FakeProvider
from tokenbook_console.demo.traffic import create_openai_client
from tokenbook_ledger.formatting import format_amount


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as provider, create_openai_client(provider.url) as client:
        monkeypatch.setattr("openai.OpenAI", lambda: client)
        yield provider


def test_agent_run(cli, db, provider, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tokenbook, "init", lambda service: None)
    guide = Guide("agent-run.md", tmp_path, (), None)

    def run_next():
        program, *arguments = shlex.split(guide.commands.pop(0))
        if program == "tokenbook":
            return cli(*arguments).stdout
        with capture() as events:
            runpy.run_path(*arguments, run_name="__main__")
        store_usage_events(db, events)
        return capsys.readouterr().out

    run_next()
    assert "trace_id=ticket-42, agent=researcher, tool=search" in run_next()
    cost = re.escape(format_amount(sum(entry.cost_usd for entry in provider.ledger)))
    assert re.search(rf"^  researcher +24 +{cost} ", run_next(), re.M)
    assert re.search(r"long-run.*ticket-42", run_next())
    assert run_next().startswith("Stopped after 10 calls")
    del sys.modules["agent"]
    assert (len(provider.ledger), guide.commands) == (34, [])
