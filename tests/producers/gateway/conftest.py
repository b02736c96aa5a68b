from contextlib import closing

import pytest

import tokenbook
from tests.producers.gateway.harness import GatewayThread, ScriptedUpstream
from tokenbook import faults
from tokenbook.tap import coverage, usage_option


@pytest.fixture
def events(monkeypatch, caplog):
    """The gateway's events. The tap is off, as in the gateway's own process."""
    monkeypatch.setattr(faults, "_logged_at", {})
    monkeypatch.setattr(usage_option, "_unsupported_models", set())
    with tokenbook.testing.capture() as captured_events:
        monkeypatch.setattr(coverage, "all_clients_metered", False)
        yield captured_events
    assert [record.message for record in caplog.get_records("call") if record.levelname == "ERROR"] == []
    assert not [record for record in caplog.get_records("call") if "metering failed" in record.message]


@pytest.fixture
def upstream():
    with ScriptedUpstream() as server:
        yield server


@pytest.fixture
def gateway(events, upstream):
    with closing(GatewayThread()) as thread:
        for name in ("openai", "anthropic", "google"):
            thread.add_upstream(name, upstream.url)
        yield thread


@pytest.fixture
def small_buffer_gateway(events, upstream):
    """A gateway whose responses to a slow client stay in its own buffers, and not in the kernel's."""
    with closing(GatewayThread(send_buffer_bytes=4096)) as thread:
        thread.add_upstream("openai", upstream.url)
        yield thread
