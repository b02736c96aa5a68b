import socket

import pytest

from tests.producers.fake_api import FakeApi
from tests.producers.processes import ProcessRunner
from tests.producers.tap.scripted_budget import ScriptedBudget
from tests.support.kafka import read_topic
from tokenbook import attribution, budgets, delivery, faults
from tokenbook.prompts import sampling
from tokenbook.tap import nesting


@pytest.fixture(autouse=True)
def _allow_deferred_calls(monkeypatch):
    """A custom transport in an earlier test must not decide which code meters this test's calls."""
    monkeypatch.setattr(nesting, "has_indirect_sends", False)


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """The journal directory of this process and its children. Stops delivery after the test."""
    monkeypatch.setenv("TOKENBOOK_JOURNAL", str(tmp_path / "journal"))
    monkeypatch.setenv("TOKENBOOK_SEGMENT_SAMPLE", "0")  # a sampled call would emit a second record
    monkeypatch.setattr(sampling, "configured", False)
    monkeypatch.setattr(sampling, "_sampler", sampling.Sampler(0))
    monkeypatch.setattr(faults, "_logged_at", {})
    monkeypatch.setattr(attribution, "_default_labels", {})
    delivery.stop_delivery()
    yield tmp_path / "journal"
    delivery.stop_delivery()


@pytest.fixture
def budget(monkeypatch):
    """Enforces a `ScriptedBudget`, which the tenant `acme` has spent."""
    scripted_budget = ScriptedBudget()
    monkeypatch.setattr(budgets, "enforcing", True)
    monkeypatch.setattr(budgets, "admit_call", scripted_budget.admit_call)
    monkeypatch.setattr(budgets, "add_usage", scripted_budget.unreserved_events.extend)
    return scripted_budget


@pytest.fixture
def processes(tmp_path, journal):
    runner = ProcessRunner(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def events_api(journal, monkeypatch):
    """Makes a fake API the destination."""
    with FakeApi() as api:
        monkeypatch.setenv("TOKENBOOK_URL", api.url)
        yield api
        api.status, api.status_override = 200, lambda body: None
        delivery.stop_delivery()
        api.shutdown()


@pytest.fixture
def read_kafka_records(journal, builtin_broker, topic, monkeypatch):
    """Makes the built-in broker the destination, and returns a function that reads every value in the topic."""
    monkeypatch.setenv("TOKENBOOK_KAFKA", builtin_broker.servers)
    monkeypatch.setenv("TOKENBOOK_TOPIC", topic)
    return lambda: [message.value() for message in read_topic(builtin_broker.servers, topic)]


@pytest.fixture
def closed_port_address():
    """The address of a port that is bound but not listening, so connections to it are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"
