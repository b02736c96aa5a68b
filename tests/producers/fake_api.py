"""A fake of the events API, as a destination for the producer."""

import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.producers.events import deduplicate_records


class FakeApi(ThreadingHTTPServer):
    """`POST /v1/events`. Set `status`, or `status_override` to a function from the request body to a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status = 200
        self.status_override = lambda body: None
        self.requests = []
        self.lines = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_records(self):
        return deduplicate_records(self.lines)

    def handle_error(self, request, client_address):
        """Ignore connection errors: tests kill clients in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status_override(body) or self.server.status
        if status == 200:
            self.server.lines.extend(body.splitlines())
        self.server.requests.append((self.path, self.headers))
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass
