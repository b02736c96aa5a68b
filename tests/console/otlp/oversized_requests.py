"""Posts small gzipped requests that decode to huge ones, under a memory cap, and prints the results as JSON.

The argument is the decompressed size of each body in bytes.
"""

import gzip
import json
import resource
import sys
import time
from types import SimpleNamespace

import psutil
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tokenbook_console.api import otlp
from tokenbook_console.api.bodies import BodyLimitMiddleware
from tokenbook_console.otlp.wire import JSON, PROTOBUF
from tokenbook_ledger.access.tokens import Principal

MEMORY_CAP_BYTES = 512 * 2**20
CALL = b'{"attributes":[{"key":"gen_ai.operation.name","value":{"stringValue":"chat"}}]},'
TAG = b'{"key":"tokenbook.tags.%d","value":{"stringValue":"' + b"x" * 512 + b'"}}'


def encode_field(number, payload):
    length, prefix = len(payload), [number << 3 | 2]
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + payload


def build_protobuf(size, *path):
    """Repeat the last field of `path`, empty, inside the fields before it."""
    body = encode_field(path[-1], b"") * (size // 2)
    for number in reversed(path[:-1]):
        body = encode_field(number, body)
    return PROTOBUF, body


def build_json(size, *path):
    """Repeat an empty object in the last array of `path`. A name that ends in `Value` or is `value` is an object."""
    body = b"{}," * (size // 3) + b"{}"
    for name in reversed(path):
        is_object = name.lower().endswith("value") or name == "resource"
        body = (b'{"%b":%b}' if is_object else b'{"%b":[%b]}') % (name.encode(), body)
    return JSON, body


def build_shared_resource(attribute_count, span_count):
    attributes = b",".join(TAG % index for index in range(attribute_count))
    spans = (CALL * span_count)[:-1]
    return JSON, b'{"resourceSpans":[{"resource":{"attributes":[%b]},"scopeSpans":[{"spans":[%b]}]}]}' % (
        attributes,
        spans,
    )


SPANS, LOGS = ("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords")
CASES = {
    "traces protobuf resources": lambda size: build_protobuf(size, 1),
    "traces protobuf scopes": lambda size: build_protobuf(size, 1, 2),
    "traces protobuf spans": lambda size: build_protobuf(size, 1, 2, 2),
    "traces protobuf attributes": lambda size: build_protobuf(size, 1, 2, 2, 9),
    "traces protobuf events": lambda size: build_protobuf(size, 1, 2, 2, 11),
    "traces protobuf links": lambda size: build_protobuf(size, 1, 2, 2, 13),
    "traces protobuf array values": lambda size: build_protobuf(size, 1, 2, 2, 9, 2, 5, 1),
    "traces protobuf resource attributes": lambda size: build_protobuf(size, 1, 1, 1),
    "traces protobuf scope attributes": lambda size: build_protobuf(size, 1, 2, 1, 3),
    "logs protobuf records": lambda size: build_protobuf(size, 1, 2, 2),
    "logs protobuf map values": lambda size: build_protobuf(size, 1, 2, 2, 5, 6, 1),
    "metrics protobuf resources": lambda size: build_protobuf(size, 1),
    "traces json resources": lambda size: build_json(size, "resourceSpans"),
    "traces json spans": lambda size: build_json(size, *SPANS),
    "traces json attributes": lambda size: build_json(size, *SPANS, "attributes"),
    "traces json events": lambda size: build_json(size, *SPANS, "events"),
    "traces json array values": lambda size: build_json(size, *SPANS, "attributes", "value", "arrayValue", "values"),
    "traces json spans below the object limit": lambda _: build_json(8_990_000, *SPANS),
    "traces json large resource": lambda _: build_shared_resource(20_000, 100_000),
    "logs json records": lambda size: build_json(size, *LOGS),
    "metrics json resources": lambda size: build_json(size, "resourceMetrics"),
}


def create_client():
    app = FastAPI()
    app.include_router(otlp.router)
    app.add_middleware(BodyLimitMiddleware)
    app.state.owner = Principal("owner", "admin")
    app.state.services = SimpleNamespace(publisher=SimpleNamespace(publish=len))
    return TestClient(app)


def post_body(client, signal, media_type, body):
    headers = {"Content-Type": media_type, "Content-Encoding": "gzip"}
    compressed = gzip.compress(body, 1)
    started_at = time.process_time()
    status = client.post(f"/v1/{signal}", content=compressed, headers=headers).status_code
    return {"status": status, "cpu_seconds": time.process_time() - started_at}


def main(size):
    with create_client() as client:
        post_body(client, "traces", *build_shared_resource(1, 1))  # starts the threads, whose stacks count as data
        limit = psutil.Process().memory_info().data + MEMORY_CAP_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        print(json.dumps({name: post_body(client, name.split()[0], *CASES[name](size)) for name in CASES}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
