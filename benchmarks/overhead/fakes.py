"""A fake OpenAI and an OTLP collector that counts model spans, on one loopback port."""

import gzip
import json
from base64 import b64encode
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random
from struct import pack

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

COMPLETION_FIELDS = {
    "id": "chatcmpl-0123456789",
    "created": 1790000000,
    "model": "gpt-4o-2024-08-06",
    "service_tier": "default",
}
USAGE = {
    "prompt_tokens": 19,
    "completion_tokens": 10,
    "total_tokens": 29,
    "prompt_tokens_details": {"cached_tokens": 0, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 0, "audio_tokens": 0},
}
HEADERS = b"x-request-id: req_0123456789\r\n" + b"".join(b"x-ratelimit-%d: 1000\r\n" % index for index in range(18))


def _encode_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _build_http_response(content_type: bytes, body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n" % (content_type, len(body))
    return head + HEADERS + b"\r\n" + body


def build_completion_response() -> bytes:
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hello there."}, "finish_reason": "stop"}
    body = {**COMPLETION_FIELDS, "object": "chat.completion", "choices": [choice], "usage": USAGE}
    return _build_http_response(b"application/json", _encode_json(body))


def build_stream_parts(with_usage: bool) -> tuple[bytes, bytes, bytes]:
    """Return the head of a streamed response, one chunk of text, and its end."""
    delta = {"index": 0, "delta": {"content": " word"}, "finish_reason": None}
    frames = [{"choices": [delta]}, {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}]
    if with_usage:
        frames = [*({**frame, "usage": None} for frame in frames), {"choices": [], "usage": USAGE}]
    events = [_encode_json({**COMPLETION_FIELDS, "object": "chat.completion.chunk", **frame}) for frame in frames]
    chunks = [*(b"data: %b\n\n" % event for event in (*events, b"[DONE]")), b""]
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
    text_chunk, *last_chunks = (b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    return head + HEADERS + b"\r\n", text_chunk, b"".join(last_chunks)


def _build_stream_response(with_usage: bool) -> bytes:
    head, text_chunk, end = build_stream_parts(with_usage)
    return head + text_chunk * 199 + end


def _build_embeddings_response(dimensions: int) -> bytes:
    rng = Random(0)
    vector = b64encode(pack(f"{dimensions}f", *(rng.uniform(-1, 1) for _ in range(dimensions)))).decode()
    vectors = [{"object": "embedding", "index": index, "embedding": vector} for index in range(2048)]
    usage = {"prompt_tokens": 14_336, "total_tokens": 14_336}
    body = {"object": "list", "data": vectors, "model": "text-embedding-3-small", "usage": usage}
    return _build_http_response(b"application/json", _encode_json(body))


class FakeServer(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.span_counts: Counter[str] = Counter()
        """By the first segment of the exporter's URL path."""
        self.completion_response = build_completion_response()
        self.embeddings_response = _build_embeddings_response(256)
        self.stream_responses = {with_usage: _build_stream_response(with_usage) for with_usage in (False, True)}

    def handle_error(self, *_: object) -> None:
        """Ignore connection errors: an SDK closes its connection at the end of a stream."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FakeServer

    def do_POST(self) -> None:
        self.wfile.write(self._handle_request_body(self.rfile.read(int(self.headers["content-length"]))))

    def _handle_request_body(self, body: bytes) -> bytes:
        if self.path == "/v1/embeddings":
            return self.server.embeddings_response
        if self.path == "/v1/chat/completions":
            return (
                self.server.stream_responses[b"include_usage" in body]
                if b'"stream":true' in body
                else self.server.completion_response
            )
        if self.path.endswith("/traces"):
            export = ExportTraceServiceRequest.FromString(
                gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
            )
            scopes = (scope for resource in export.resource_spans for scope in resource.scope_spans)
            spans = (span for scope in scopes for span in scope.spans)
            self.server.span_counts[self.path.split("/")[1]] += sum(
                any("model" in attribute.key for attribute in span.attributes) for span in spans
            )
        return _build_http_response(b"application/x-protobuf", b"")
