"""A gateway in this process, and an upstream and a client that control every byte."""

import asyncio
import http.client
import json
import socket
import socketserver
import threading
from contextlib import suppress
from typing import NamedTuple

import uvloop
from yarl import URL

from tests.producers.dialects.replay import encode_sse
from tokenbook.gateway.dispatcher import Dispatcher
from tokenbook.gateway.server import GatewayServer
from tokenbook.gateway.upstreams import Upstream

CHAT_PATH = "/openai/v1/chat/completions"
CHAT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Name three rivers."}]}
STREAM_REQUEST = CHAT_REQUEST | {"stream": True, "stream_options": {"include_usage": True}}
USAGE = {"prompt_tokens": 12, "completion_tokens": 5}
CHAT_BODY = json.dumps({"id": "chatcmpl-1", "model": "gpt-4o", "choices": [], "usage": USAGE}).encode()


def encode_chat_chunk(text=None, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text} if text else {}, "finish_reason": finish_reason}
    return encode_sse({"id": "chatcmpl-1", "model": "gpt-4o", "choices": [choice]})


TEXT_CHUNK, FINISH_CHUNK = encode_chat_chunk("Nile"), encode_chat_chunk(finish_reason="stop")
USAGE_CHUNK, DONE_CHUNK = encode_sse({"id": "chatcmpl-1", "choices": [], "usage": USAGE}), encode_sse("[DONE]")
LAST_CHUNK = b"0\r\n\r\n"


def encode_head(status=200, *header_lines):
    return "".join(f"{line}\r\n" for line in (f"HTTP/1.1 {status} Reason", *header_lines, "")).encode()


def encode_response(body=CHAT_BODY, status=200, *header_lines, content_type="application/json"):
    return encode_head(status, f"Content-Type: {content_type}", f"Content-Length: {len(body)}", *header_lines) + body


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def encode_stream(*chunks, content_type="text/event-stream", headers=()):
    """Return the start of a chunked response."""
    head = encode_head(200, f"Content-Type: {content_type}", "Transfer-Encoding: chunked", *headers)
    return head + b"".join(map(encode_chunk, chunks))


class Request(NamedTuple):
    line: str
    headers: list
    body: bytes


class ScriptedUpstream(socketserver.ThreadingTCPServer):
    """Answers each request with the next of `scripts`, or with a chat response.

    A script is bytes, or a list of steps: bytes to send, an event to wait for, or None to close the connection.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _UpstreamHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.scripts, self.requests = [], []
        self.disconnected = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _UpstreamHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            while line := self.rfile.readline():
                headers = http.client.parse_headers(self.rfile)
                self.server.requests.append(Request(line.decode().strip(), headers.items(), self._read_body(headers)))
                script = self.server.scripts.pop(0) if self.server.scripts else encode_response()
                for step in [script] if isinstance(script, bytes) else script:
                    if step is None:
                        return
                    self.wfile.write(step) if isinstance(step, bytes) else step.wait(60)
        self.server.disconnected.set()

    def _read_body(self, headers):
        if headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(headers["content-length"] or 0))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body


class GatewayClient:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def open_request(self, path=CHAT_PATH, body=CHAT_REQUEST, headers=(), method="POST"):
        """Send only `headers`, `Host` and `Content-Length`. Return the connection, without reading the response."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.putrequest(method, path, skip_accept_encoding=True)
        for name, value in headers.items() if isinstance(headers, dict) else headers:
            connection.putheader(name, value)
        if body is not None:
            connection.putheader("Content-Length", len(body))
        connection.endheaders(body)
        return connection

    def open_slow_request(self, body):
        """Like `open_request`, with a small receive buffer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.settimeout(60)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", self.port))
        connection.request("POST", CHAT_PATH, json.dumps(body))
        return connection

    def send_request(self, *args, **options):
        """Return the response, with its whole body in `body`."""
        connection = self.open_request(*args, **options)
        try:
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()


async def _cancel_other_tasks():
    """As `asyncio.run` does. A pending task would log an error in whichever test collects it."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class GatewayThread(GatewayClient):
    """`upstreams` may be changed while it runs."""

    def __init__(self, tokens=None, requires_token=False, send_buffer_bytes=None):
        listening_socket = socket.create_server(("127.0.0.1", 0))
        if send_buffer_bytes:
            listening_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_buffer_bytes)
        super().__init__(listening_socket.getsockname()[1])
        self.upstreams = {}
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

        async def start_server():
            self.server = GatewayServer(Dispatcher(self.upstreams, tokens, requires_token=requires_token))
            await self.server.start(listening_socket)

        self._run_coroutine(start_server())

    def add_upstream(self, name, url, proxy=None):
        self.upstreams[name.lower()] = Upstream(name, URL(url), proxy)

    def start_draining(self):
        """Return the future of `drain_requests`, once it has begun."""
        future = asyncio.run_coroutine_threadsafe(self.server.drain_requests(), self._loop)
        self._run_coroutine(asyncio.sleep(0))
        return future

    def close(self):
        self._run_coroutine(self.server.close())
        self._run_coroutine(_cancel_other_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_coroutine(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)
