"""Replays a response through the tap under its real URL, using a mock transport."""

import json
import random
import struct
import zlib
from base64 import b64encode

import httpx2

import tokenbook
from tokenbook_schemas.limits import TOKEN_COUNTERS

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com/v1"
GEMINI = "https://generativelanguage.googleapis.com/v1beta"
BEDROCK = "https://bedrock-runtime.eu-central-2.amazonaws.com/model"
JSON = "application/json"
SSE = "text/event-stream"
AWS = "application/vnd.amazon.eventstream"


def encode_sse(*frames, newline="\n"):
    lines = []
    for frame in frames:
        if isinstance(frame, dict) and "type" in frame:
            lines.append(f"event: {frame['type']}")
        lines += [f"data: {frame if isinstance(frame, str) else json.dumps(frame, separators=(',', ':'))}", ""]
    return "".join(line + newline for line in lines).encode()


def encode_json_lines(*lines):
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def encode_aws_frame(name, payload, message_type="event"):
    fields = {f":{message_type}-type": name, ":content-type": JSON, ":message-type": message_type}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + b"\x07" + struct.pack(">H", len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def encode_aws_chunk(payload):
    return encode_aws_frame("chunk", {"bytes": b64encode(json.dumps(payload).encode()).decode()})


def split_randomly(body, seed=0):
    rng = random.Random(seed)
    max_chunk_bytes = max(rng.choice((3, 40, 700, 20_000)), len(body) // 500)
    chunks, offset = [], 0
    while offset < len(body):
        chunks.append(body[offset : offset + rng.randint(1, max_chunk_bytes)])
        offset += len(chunks[-1])
    return chunks


def replay_response(
    url, body, *, request=None, content_type=None, method="POST", status=200, headers=None, seed=0, **options
):
    """Return the events of one request. `body` is JSON, bytes to split at random, or a tuple of chunks."""
    with tokenbook.testing.capture() as events:
        send_mock_request(url, body, request, content_type, method, status, headers, seed, **options)
    return events


def send_mock_request(url, body, request, content_type, method, status, headers, seed, cancel=False):
    """Return the bytes that the caller receives. With `cancel`, the response is closed before its end is read."""
    if isinstance(body, dict | list):
        body, content_type = json.dumps(body).encode(), content_type or JSON
    chunks = body if isinstance(body, tuple) else split_randomly(body, seed)
    headers = {"content-type": content_type or SSE, **(headers or {})}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(status, headers=headers, content=iter(chunks)))
    if request is None and method == "POST":
        request = {"model": "requested", "messages": [{"role": "user", "content": "Name three rivers, briefly."}]}
    with httpx2.Client(transport=transport) as client, client.stream(method, url, json=request) as response:
        if not cancel:
            return response.read()
        received = response.iter_raw()
        return b"".join(next(received) for _ in chunks)


def replay_single_event(*args, **options):
    (event,) = replay_response(*args, **options)
    return event


def sum_token_counters(*events):
    """Return the sums of input, cache read, cache write, output and reasoning tokens, or None if no event has any."""
    billed = [event for event in events if event.billed_input_tokens is not None]
    return tuple(sum(getattr(event, name) for event in billed) for name in TOKEN_COUNTERS) if billed else None
