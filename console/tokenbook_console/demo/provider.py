"""A fake OpenAI and Anthropic server on loopback, which records what it bills for each request.

Request headers control it. `x-demo-tenant`, `x-demo-feature` and `x-demo-step` label the ledger entry.
`x-demo-fault` lists the HTTP status of each attempt that must fail: `429` fails once, and `500,500,500` exhausts the
SDKs' retries. `x-demo-stall-after: N` pauses a stream after N text chunks, so that a cancellation is deterministic.
"""

import json
import select
import socket
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import urlsplit

from tokenbook_console.demo import wire
from tokenbook_console.demo.billing import RATES, LedgerEntry, TokenCounts
from tokenbook_console.demo.model import TOKENS_PER_CHUNK, generate_completion
from tokenbook_console.demo.prompt_cache import PromptCache, count_tokens, parse_prompt_blocks
from tokenbook_console.local.ports import LOOPBACK

_CHUNK_INTERVAL_SECONDS = 0.001
_STALL_SECONDS = 30
_RETRY_AFTER_MS = "5"

_MESSAGES_PATH = "/v1/messages"
_RESPONSE_BUILDERS = frozendict(
    {
        "/v1/chat/completions": (wire.build_chat_body, wire.build_chat_stream),
        "/v1/responses": (wire.build_responses_body, wire.build_responses_stream),
        _MESSAGES_PATH: (wire.build_messages_body, wire.build_messages_stream),
    }
)


class FakeProvider(ThreadingHTTPServer):
    """Serves during a `with` block. OpenAI's base URL is `url + "/v1"`, and Anthropic's is `url`."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self._entries: list[LedgerEntry] = []
        self._cache = PromptCache()
        self._in_flight_count = 0
        self._condition = threading.Condition()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), name="fake-provider", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    @property
    def ledger(self) -> list[LedgerEntry]:
        """One entry per request, oldest first. Blocks until no request is in flight."""
        with self._condition:
            self._condition.wait_for(lambda: not self._in_flight_count)
            return sorted(self._entries, key=lambda entry: entry.time)

    @contextmanager
    def _track_request(self, handler: _Handler) -> Iterator[None]:
        """Append the final `handler.entry` to the ledger, even if the request raises."""
        with self._condition:
            self._in_flight_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._entries.append(handler.entry)
                self._in_flight_count -= 1
                self._condition.notify_all()

    def _read_prompt(self, entry: LedgerEntry, body: Mapping[str, Any]) -> tuple[TokenCounts, str]:
        """Return the prompt's token counts by class, and its last message."""
        blocks = parse_prompt_blocks(body)
        cache = self._cache
        process = cache.process_anthropic_prompt if entry.provider == "anthropic" else cache.process_openai_prompt
        with self._condition:
            return process(entry.model, blocks), blocks[-1].text


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeProvider
    entry: LedgerEntry

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        path = urlsplit(self.path).path
        raw_body = self.rfile.read(int(self.headers["content-length"] or 0))
        self.entry = LedgerEntry(
            request_id=f"req_{uuid.uuid4().hex}",
            time=datetime.now(UTC),
            provider="anthropic" if path.startswith(_MESSAGES_PATH) else "openai",
            model="",
            tenant=self.headers["x-demo-tenant"] or "",
            feature=self.headers["x-demo-feature"] or "",
            step=self.headers["x-demo-step"] or "",
            status="cancelled",
            http_status=200,
            tokens=TokenCounts(),
            reported_tokens=None,
        )
        with self.server._track_request(self):
            try:
                self._dispatch_request(path, json.loads(raw_body))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                self._send_error_response(400, f"The request is malformed: {error!r}")

    def _dispatch_request(self, path: str, body: Mapping[str, Any]) -> None:
        self._update_entry(model=body["model"])
        fault_statuses = [int(status) for status in (self.headers["x-demo-fault"] or "").split(",") if status]
        attempt = int(self.headers["x-stainless-retry-count"] or 0)
        if attempt < len(fault_statuses):
            self._send_error_response(fault_statuses[attempt], "The x-demo-fault header requested this error.")
        elif (self.entry.provider, self.entry.model) not in RATES:
            self._send_error_response(404, f"The fake provider has no model {self.entry.model}.")
        elif path == "/v1/embeddings":
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            tokens = TokenCounts(uncached=sum(map(count_tokens, texts)))
            self._send_success(wire.build_embeddings_body(self.entry.model, len(texts), tokens), tokens)
        elif path in _RESPONSE_BUILDERS:
            self._send_completion(path, body)
        else:
            self._send_error_response(404, f"The fake provider does not serve {path}.")

    def _send_completion(self, path: str, body: Mapping[str, Any]) -> None:
        prompt_tokens, last_message = self.server._read_prompt(self.entry, body)
        completion = generate_completion(body, last_message, prompt_tokens, int(self.entry.time.timestamp()))
        build_body, build_stream = _RESPONSE_BUILDERS[path]
        if body.get("stream"):
            self._send_stream(build_stream(completion), completion.tokens)
        else:
            self._send_success(build_body(completion), completion.tokens)

    def _send_stream(self, stream: wire.EventStream, tokens: TokenCounts) -> None:
        stall_after = int(self.headers["x-demo-stall-after"] or 0)
        self._send_headers({"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        self._update_entry(tokens=tokens._replace(output=min(tokens.output, tokens.reasoning + 1)))
        self.wfile.write(_encode_http_chunk(stream.initial_events))
        self._update_entry(reported_tokens=stream.initial_usage)
        for chunk_count, delta in enumerate(stream.deltas, 1):
            output_tokens = min(tokens.output, tokens.reasoning + chunk_count * TOKENS_PER_CHUNK)
            self._update_entry(tokens=tokens._replace(output=output_tokens))
            self.wfile.write(_encode_http_chunk(delta))
            self._sleep_unless_disconnected(_STALL_SECONDS if chunk_count == stall_after else _CHUNK_INTERVAL_SECONDS)
        self.wfile.write(_encode_http_chunk(stream.final_events) + _encode_http_chunk(b""))
        self._update_entry(status="ok", tokens=tokens, reported_tokens=stream.final_usage)

    def _sleep_unless_disconnected(self, seconds: float) -> None:
        """Raise `ConnectionAbortedError` as soon as the client disconnects."""
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        if poller.poll(seconds * 1000) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionAbortedError

    def _send_success(self, payload: wire.Json, tokens: TokenCounts) -> None:
        self._update_entry(tokens=tokens)
        self._send_json(payload)
        self._update_entry(status="ok", reported_tokens=tokens)

    def _send_error_response(self, status: int, message: str) -> None:
        payload = wire.build_error_body(self.entry.provider, status, message)
        self._update_entry(status="error", http_status=status)
        self._send_json(payload, {"retry-after-ms": _RETRY_AFTER_MS})

    def _send_json(self, payload: wire.Json, headers: Mapping[str, str] | None = None) -> None:
        data = json.dumps(payload).encode()
        self._send_headers({"content-type": "application/json", "content-length": str(len(data)), **(headers or {})})
        self.wfile.write(data)

    def _send_headers(self, headers: Mapping[str, str]) -> None:
        self.send_response(self.entry.http_status)
        self.send_header("request-id" if self.entry.provider == "anthropic" else "x-request-id", self.entry.request_id)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _update_entry(self, **changes: Any) -> None:
        self.entry = replace(self.entry, **changes)


def _encode_http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
