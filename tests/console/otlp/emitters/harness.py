"""Runs a real emitter against mock providers, and converts the spans that it exports."""

import json
import os
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response

from tests.producers.tap.server import MockProviderServer, MockResponse
from tests.support.node import run_node_script
from tokenbook_console.local.ports import LOOPBACK
from tokenbook_console.otlp import wire
from tokenbook_console.otlp.requests import encode_spans
from tokenbook_console.server.listener import serve_in_background
from tokenbook_schemas.event import UsageEvent


def collect_spans(script, replies):
    """Return the spans of one call for each of `replies`, with the provider's real host in place of the mock's."""
    spans, cases, hosts_by_port = [], [], {}
    collector = FastAPI()

    @collector.post("/v1/traces")
    async def post_traces(request: Request):
        spans.extend(wire.read_spans(await request.body(), request.headers["content-type"]))
        return Response()

    with ExitStack() as stack:
        listener = socket.create_server((LOOPBACK, 0))
        stack.enter_context(serve_in_background(collector, listener))
        for name, reply in replies.items():
            server = MockProviderServer()
            stack.callback(server.stop)
            end_action = "stall" if name == "aborted" else "end"
            server.set_responses(MockResponse([reply.encode_body()], reply.content_type, reply.status, end_action))
            hosts_by_port[server.server_port] = urlsplit(reply.url).hostname
            case = {"name": name, "provider": reply.provider, "api": reply.api, "model": reply.model}
            cases.append(case | {"stream": reply.is_stream, "url": f"{server.url}/v1"})
        _run_script(script, json.dumps(cases), f"http://{LOOPBACK}:{listener.getsockname()[1]}")
    for span in spans:
        if "server.port" in span.attributes:
            span.attributes["server.address"] = hosts_by_port[span.attributes.pop("server.port")]
    return spans


def _run_script(script, cases, collector_url):
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "60000",
    }
    if script.endswith(".js"):
        run_node_script(script, cases, environment=environment)
    else:
        command = [sys.executable, Path(__file__).with_name(script)]
        subprocess.run(command, input=cases, text=True, env=os.environ | environment, check=True, timeout=200)


def group_events(spans, group_field):
    """Return the events of `spans` by `group_field` and case name, which each script passes as the user id."""
    request = encode_spans(spans)
    assert request.first_error == ""
    assert not any(b"swordfish" in record for record in request.records + request.notices)
    groups = defaultdict(list)
    for event in map(UsageEvent.model_validate_json, request.records):
        groups[getattr(event, group_field), event.user_id].append(event)
    return dict(groups)
