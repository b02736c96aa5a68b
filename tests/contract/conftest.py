"""Each scenario runs once, whichever tests are selected. The tests compare its recorded responses."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx2
import pytest

from tests.contract import dataset
from tests.contract.scenario import EMPTY_LEDGER_STEPS, POPULATED_LEDGER_STEPS, Session
from tests.support.processes import start_stack_process

DAY_S = 86_400
MAX_SCENARIO_DURATION_S = 100


class MockHandler(BaseHTTPRequestHandler):
    """GET is OpenAI's admin API, with one cost row. POST is the alert webhook."""

    def do_GET(self):
        start = int(dataset.START.replace(hour=0, minute=0).timestamp())
        cost = {"amount": {"value": 0.1, "currency": "usd"}, "line_item": "gpt-4o, output"}
        bucket = {"start_time": start, "end_time": start + DAY_S, "results": [cost] if "/costs" in self.path else []}
        self._send_json({"data": [bucket], "has_more": False})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self._send_json({})

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def mock_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="package")
def session_cache():
    return {}


@pytest.fixture
def empty_session(request, session_cache, mock_url, monkeypatch):
    """The responses of the in-process API. They are cached because the `api` fixture has function scope."""
    if "empty" not in session_cache:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("OPENAI_ADMIN_KEY", "dummy-admin-key")
        monkeypatch.setenv("TOKENBOOK_OPENAI_ADMIN_URL", mock_url)
        session = Session(request.getfixturevalue("api"))
        session.run_steps(EMPTY_LEDGER_STEPS)
        session_cache["empty"] = session
    return session_cache["empty"]


@pytest.fixture(scope="package")
def populated_session(tmp_path_factory, builtin_broker, mock_url):
    """The responses of a `tokenbook up` process, which stays available for SQL queries."""
    directory = tmp_path_factory.mktemp("contract")
    rules_path = directory / "rules.toml"
    rules_path.write_text(f"rule = []\n{dataset.CHANNEL}")
    environment = {
        "CONTRACT_WEBHOOK_URL": mock_url,
        "CONTRACT_WEBHOOK_SECRET": f"whsec_{base64.b64encode(b'dummy' * 6).decode()}",
        "OPENAI_ADMIN_KEY": "",
        "ANTHROPIC_ADMIN_KEY": "",
        "no_proxy": "127.0.0.1",
    }
    arguments = ("--kafka", builtin_broker.servers, "--topic", f"test.{uuid4().hex}", "--rules", rules_path)
    with (
        start_stack_process(directory / "data", *arguments, env=environment) as stack,
        TemporaryDirectory(dir="/tmp") as link_directory,  # a Unix socket's path is limited to about 100 bytes
    ):
        Path(link_directory, "data").symlink_to(directory / "data")
        transport = httpx2.HTTPTransport(uds=f"{link_directory}/data/owner.sock")
        with httpx2.Client(transport=transport, base_url="http://localhost", trust_env=False, timeout=90) as owner:
            session = Session(stack.api, owner, rules_path)
            wait_past_midnight()
            session.run_steps(POPULATED_LEDGER_STEPS)
            yield session


def wait_past_midnight():
    """Budgets reset at midnight UTC, so the scenario must start and end on the same date."""
    remaining_s = DAY_S - time.time() % DAY_S
    if remaining_s < MAX_SCENARIO_DURATION_S:
        time.sleep(remaining_s + 1)
