import gc

import pytest

import tokenbook
from tests.producers.tap.server import MockProviderServer
from tokenbook import faults, tap


@pytest.fixture
def server():
    provider_server = MockProviderServer()
    yield provider_server
    provider_server.stop()
    tap.configure_gateways({})


@pytest.fixture
def events():
    with tokenbook.testing.capture() as captured:
        yield captured
        gc.collect(1)


@pytest.fixture
def get_log_messages(caplog, monkeypatch):
    """A function that returns the producer's log messages. The once-per-minute rate limit is disabled."""
    monkeypatch.setattr(faults, "LOG_INTERVAL_SECONDS", 0)
    caplog.set_level("DEBUG", "tokenbook")
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("tokenbook")]
