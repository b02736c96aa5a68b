"""A loopback HTTP server that receives the requests of every kind of alert channel."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest

SECRETS = {"HOOK_SECRET": "whsec_ZHVtbXktZHVtbXktZHVtbXktZHVtbXktZHVtbXk=", "ROUTING_KEY": "dummy-routing-key"}
SLACK_PATH = "/services/dummy-slack-secret"
CHANNEL_PATHS = {"hook": "/hook", "chat": SLACK_PATH, "pager": "/v2/enqueue", "manager": "/api/v2/alerts"}


class ReceivedRequest(NamedTuple):
    path: str
    headers: dict
    body: bytes
    received_at: float

    def parse_json(self):
        return json.loads(self.body)


class Receiver:
    """`responses[path]` lists the (status, headers) to return before 200. `blocked_paths` respond only at shutdown."""

    def __init__(self):
        self.received, self.responses, self.blocked_paths, self.shutdown_event = [], {}, set(), threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                receiver.received.append(ReceivedRequest(self.path, headers, body, time.time()))
                if self.path in receiver.blocked_paths:
                    receiver.shutdown_event.wait()
                status, headers = (receiver.responses.get(self.path) or [(200, {})]).pop(0)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = SECRETS | {"SLACK_URL": self.url + SLACK_PATH}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self._server.shutdown()
        self._server.server_close()

    def get_requests(self, channel):
        return [request for request in self.received if request.path == CHANNEL_PATHS[channel]]

    def build_channels_toml(self, *names):
        keys = {
            "hook": f'kind = "webhook"\nurl = "{self.url}/hook"\nsecret_env = "HOOK_SECRET"',
            "chat": 'kind = "slack"\nurl_env = "SLACK_URL"',
            "pager": f'kind = "pagerduty"\nurl = "{self.url}/v2/enqueue"\nsecret_env = "ROUTING_KEY"',
            "manager": f'kind = "alertmanager"\nurl = "{self.url}"',
        }
        return "".join(f'[[channel]]\nname = "{name}"\n{keys[name]}\n' for name in names or keys)


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
