"""Tests that need their own interpreter: the import hook, process exit, the journal, and slow framework imports."""

import json
import os
import socket
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.producers.dialects.replay import encode_sse
from tests.producers.tap import mock_responses
from tests.producers.tap.server import MockResponse, reserve_closed_port_url
from tests.support.prerequisites import REPOSITORY_ROOT

CANARY = "canary7f3a"
PRINT_EVENTS_PRELUDE = """
import tokenbook, tokenbook.tap
from tokenbook import delivery
delivery.capture_callbacks.append(lambda raw: print(raw.decode(), flush=True))
tokenbook.tap.install_patches()
"""


def run_python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=REPOSITORY_ROOT, env={**os.environ, **env}, check=False
    )
    assert process.returncode == 0, process.stderr
    return process


def parse_printed_events(process):
    return [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]


def test_install_imports_no_http_library_and_patches_later_imports(server):
    server.set_responses(mock_responses.CHAT.build_response())
    script = """
        import sys
        assert not {"httpx", "httpx2", "aiohttp", "botocore", "requests", "pydantic"} & set(sys.modules)
        import httpx, requests
        assert type(httpx.__spec__.loader) is type(httpx.__loader__) is type(tokenbook.__loader__)
        for library in (httpx, requests):
            library.post(sys.argv[1] + "/v1/chat/completions", json={})
        assert "pydantic" not in sys.modules
    """
    events = parse_printed_events(run_python(PRINT_EVENTS_PRELUDE + dedent(script), server.url))
    assert [event["billed_output_tokens"] for event in events] == [7, 7]


def test_aiohttp_is_metered_when_imported_after_install(server):
    server.set_responses(mock_responses.CHAT.build_response())
    script = """
        import asyncio, sys
        import aiohttp

        async def main():
            async with aiohttp.ClientSession() as session:
                await (await session.post(sys.argv[1] + "/v1/chat/completions", json={})).read()

        asyncio.run(main())
    """
    process = run_python(PRINT_EVENTS_PRELUDE + dedent(script), server.url)
    assert "metering failed" not in process.stderr
    assert [event["billed_output_tokens"] for event in parse_printed_events(process)] == [7]


def test_a_stream_open_at_exit_is_reported_once_and_not_by_a_forked_child(server):
    server.set_responses(mock_responses.MESSAGES.build_truncated_stream("stall"))
    script = """
        import httpx2, os, sys
        client = httpx2.Client()
        request = client.build_request("POST", sys.argv[1] + "/v1/messages", json={"model": "m", "messages": []})
        chunks = client.send(request, stream=True).iter_raw()
        next(chunks)
        if os.fork():
            os.wait()
    """
    (event,) = parse_printed_events(run_python(PRINT_EVENTS_PRELUDE + dedent(script), server.url))
    assert (event["status"], event["usage_state"], event["billed_input_tokens"]) == ("cancelled", "partial", 11)


def test_a_canary_reaches_no_event_journal_or_log(server, tmp_path):
    error = {"error": {"message": CANARY, "code": f"bad key {CANARY}", "type": CANARY, "param": CANARY}}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 99, "note": CANARY}
    server.set_responses(
        MockResponse([json.dumps(mock_responses.build_chat_chunk({"content": CANARY}, "stop", usage=usage)).encode()]),
        MockResponse([json.dumps(error).encode()], status=401),
        MockResponse([CANARY.encode()], status=502),
        MockResponse([encode_sse(mock_responses.build_chat_chunk({"content": CANARY}), error)]),
        MockResponse([encode_sse(mock_responses.build_chat_chunk({"content": CANARY}))]),
    )
    script = """
        import logging, os, sys, httpx2, tokenbook
        url, kafka, canary = sys.argv[1:]
        logging.basicConfig()
        logging.getLogger("tokenbook").setLevel("DEBUG")
        tokenbook.init(kafka=kafka)

        def call(**options):
            target = url.replace("//", f"//{canary}:{canary}@") + f"/{canary}/v1/chat/completions?key={canary}"
            body = {"model": "m", "messages": [{"role": "user", "content": canary}], "user": canary}
            httpx2.Client(**options).post(target, json=body, headers={"x-api-key": canary})

        def fail(*_):
            raise ValueError(canary)

        for _ in range(5):
            call()
        try:
            call(transport=httpx2.MockTransport(fail))
        except ValueError:
            from tokenbook.dialects import streams
            streams.LineStreamReader.feed = fail
        call()
        tokenbook.prompts.sampling.drain_backlog(60)
        os._exit(0)
    """
    with socket.socket() as port_socket:
        kafka = reserve_closed_port_url(port_socket).removeprefix("http://")
        process = run_python(dedent(script), server.url, kafka, CANARY, TOKENBOOK_JOURNAL=str(tmp_path))
    journal = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert journal.count(b'"latency_ms"') == 8  # the call with usage is emitted again with its prompt segments
    assert b"raw_usage" in journal
    assert "metering failed" in process.stderr
    assert CANARY not in process.stdout + process.stderr + journal.decode("latin-1")


@pytest.mark.slow
def test_unmodified_frameworks_produce_one_event_per_call_and_propagate_refusals(server):
    def build_response(body):
        request = json.loads(body)
        factory = mock_responses.MESSAGES if "claude" in request["model"] else mock_responses.CHAT
        if not request.get("stream"):
            return factory.build_response()
        if factory is mock_responses.CHAT:
            return mock_responses.build_chat_stream_for_request(body)
        return factory.build_stream()

    server.set_responses(build_response)
    script = f"""
        tokenbook.tap.configure_gateways({{{server.url!r}: "openai"}})
        from tests.producers.tap import frameworks
        frameworks.main({server.url!r})
    """
    process = run_python(PRINT_EVENTS_PRELUDE + dedent(script))
    lines = process.stdout.splitlines()
    steps = [line.removeprefix("step ") for line in lines if line.startswith("step ")]
    assert len(steps) == len(server.requests) == 15
    assert [line.removeprefix("refused ") for line in lines if line.startswith("refused ")] == steps
    outcomes = [
        (event.get("step"), event["status"], event.get("billed_output_tokens"))
        for event in parse_printed_events(process)
    ]
    assert outcomes == [outcome for step in steps for outcome in ((step, "ok", 7), (None, "refused", None))] + [
        (None, "refused", None)
    ]
