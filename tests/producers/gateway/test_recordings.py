"""The gateway gives the same events as the tap. Its upstream has the recorded host, and a proxy on loopback answers."""

import gzip
import json
from urllib.parse import urlsplit

import pytest

from tests.producers.dialects.replay import split_randomly
from tests.producers.dialects.test_recordings import iter_recordings, replay_recording
from tests.producers.dialects.websocket.frames import Sent
from tests.producers.gateway.harness import LAST_CHUNK, encode_chunk, encode_head
from tests.producers.tap.websocket_server import ScriptedServer, connect_sync, play_client
from tests.support.prerequisites import require_shared_file
from tests.support.processes import wait_until
from tokenbook.dialects import hosts
from tokenbook.tap import coverage

VARYING_FIELDS = {"event_id", "call_id", "attempt", "ts", "latency_ms", "ttft_ms"}


def pop_events(events):
    """Omit the tag `via`, which only the gateway sets."""
    fields = [event.model_dump(exclude=VARYING_FIELDS) for event in events]
    for event_fields in fields:
        event_fields["tags"].pop("via", None)
    events.clear()
    return fields


@pytest.mark.parametrize("name", ["replies", "uncertain"])
def test_http_recordings(name, gateway, upstream, events):
    for seed, (recording, body) in enumerate(iter_recordings(name)):
        replay_recording(recording, body)
        coverage.all_clients_metered = False
        url, expected_events = urlsplit(recording["url"]), pop_events(events)
        provider = expected_events[0]["provider"] if expected_events else hosts.find_provider(url.hostname, url.path)
        gateway.add_upstream(provider, f"http://{url.netloc}", proxy=upstream.url)
        header_lines = [f"Content-Type: {recording['content_type']}", "Transfer-Encoding: chunked"]
        if seed % 3 == 0:
            body, header_lines = gzip.compress(body), [*header_lines, "Content-Encoding: gzip"]
        chunks = map(encode_chunk, split_randomly(body, seed))
        upstream.scripts = [[encode_head(recording["status"], *header_lines), *chunks, LAST_CHUNK]]
        request_body = json.dumps(recording["request"] or {}, ensure_ascii=False, separators=(",", ":")).encode()

        response = gateway.send_request(f"/{provider}{url.path}?{url.query}", request_body, method=recording["method"])

        assert pop_events(events) == expected_events, recording["id"]
        has_added_include_usage = upstream.requests.pop().body != request_body
        assert response.body == body or has_added_include_usage, recording["id"]


def test_websocket_recordings(gateway, events, monkeypatch):
    server = ScriptedServer()
    for recording in map(json.loads, require_shared_file("recordings/websocket.jsonl").read_bytes().splitlines()):
        url, provider = urlsplit(recording["url"]), recording["provider"]
        server.script = [
            Sent(item["data"]) if item["direction"] == "sent" else item["data"] for item in recording["messages"]
        ]
        with monkeypatch.context() as patch:
            patch.setattr(coverage, "all_clients_metered", True)
            patch.setattr(coverage, "get_gateway_provider", lambda *_, provider=provider: provider)
            play_client(connect_sync, f"ws://{server.address}{url.path}?{url.query}", server.script)
        expected_events = pop_events(events)
        gateway.add_upstream(provider, f"http://{server.address}")
        play_client(connect_sync, f"ws://127.0.0.1:{gateway.port}/{provider}{url.path}?{url.query}", server.script)
        wait_until(lambda: not gateway.server.request_count)
        assert pop_events(events) == expected_events != []
    server.stop()
