"""`tokenbook gateway` as a process, with real clients."""

import json
import re
import signal
import socket
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import pytest

from tests.producers.events import deduplicate_records
from tests.producers.gateway.harness import (
    CHAT_PATH,
    CHAT_REQUEST,
    DONE_CHUNK,
    LAST_CHUNK,
    STREAM_REQUEST,
    TEXT_CHUNK,
    USAGE_CHUNK,
    GatewayClient,
    encode_chunk,
    encode_stream,
)
from tests.support.node import run_node_script
from tests.support.prerequisites import require_programs
from tests.support.processes import TOKENBOOK_COMMAND, is_healthy, run_tokenbook, wait_until
from tokenbook_console.demo.provider import FakeProvider


@pytest.fixture
def start_gateway(processes):
    def start_process(upstream_url, *arguments):
        upstreams = [f"--upstream={name}={upstream_url}" for name in ("openai", "anthropic")]
        process = processes.spawn(*TOKENBOOK_COMMAND, "gateway", "--port=0", *upstreams, *arguments)
        line = next((line for line in process.stdout if "listening" in line), None) or pytest.fail(
            process.stderr.read()
        )
        return process, GatewayClient(int(re.search(r":(\d+)", line)[1]))

    return start_process


def run_curl_scenarios(url):
    require_programs("curl")

    def start_curl(step, *options, **body):
        body = json.dumps(CHAT_REQUEST | {"model": "gpt-4.1-nano"} | body)
        headers = ["-H", "X-Tokenbook-Tenant: curl", "-H", f"X-Tokenbook-Step: {step}"]
        command = ["curl", "-sN", "--noproxy", "*", *headers, *options, "--json", body, url + CHAT_PATH]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    assert b'"usage"' in start_curl("plain").communicate()[0]
    assert start_curl("streamed", stream=True).communicate()[0].endswith(b"data: [DONE]\n\n")
    start_curl("retried", "-H", "x-demo-fault: 500", "--fail", "--retry", "1").communicate()
    with start_curl("cancelled", "-H", "x-demo-stall-after: 1", stream=True) as curl:
        curl.stdout.readline()
        curl.kill()


@pytest.mark.slow
def test_node_sdks_and_curl_are_metered_as_the_provider_bills_them(start_gateway, read_kafka_records):
    with FakeProvider() as provider:
        process, client = start_gateway(provider.url)
        run_node_script("gateway_clients.js", client.url)
        run_curl_scenarios(client.url)
        bill = {entry.request_id: entry for entry in provider.ledger}
    process.terminate()
    assert (process.wait(60), process.stderr.read()) == (0, "")

    events = deduplicate_records(read_kafka_records())
    assert sorted(event.request_id for event in events) == sorted(bill)
    for event in events:
        entry = bill[event.request_id]
        assert (event.provider, event.status, event.service) == (entry.provider, entry.status, "gateway")
        assert event.billed_output_tokens == (entry.reported_tokens and entry.reported_tokens.output)
    scenarios = [("plain", 1, "ok"), ("streamed", 1, "ok"), ("cancelled", 1, "cancelled")]
    scenarios += [("retried", 1, "error"), ("retried", 2, "error")]
    expected = {"node": [*scenarios, ("retried", 3, "ok")] * 3, "curl": scenarios}
    for tenant, attempts in expected.items():
        own_events = [event for event in events if event.tenant == tenant]
        assert Counter((event.step, event.attempt, event.status) for event in own_events) == Counter(attempts)
    assert len({event.call_id for event in events}) == 16


def test_sigterm_drains_calls_and_cancels_those_that_outlast_the_timeout(start_gateway, upstream, events_api):
    process, client = start_gateway(upstream.url, "--drain-timeout=2")
    may_finish = threading.Event()
    upstream.scripts = [[encode_stream(TEXT_CHUNK), may_finish, encode_chunk(USAGE_CHUNK + DONE_CHUNK), LAST_CHUNK]]
    upstream.scripts.append(encode_stream(TEXT_CHUNK))
    finishing, stalled = (client.open_request(body=STREAM_REQUEST).getresponse() for _ in range(2))
    process.terminate()
    wait_until(lambda: not is_healthy(client.url))
    may_finish.set()
    assert finishing.read() == TEXT_CHUNK + USAGE_CHUNK + DONE_CHUNK
    assert (process.wait(60), process.stderr.read()) == (0, "")
    assert [event.status for event in events_api.get_records()] == ["ok", "cancelled"]
    stalled.close()


def test_calls_go_on_without_kafka_and_a_killed_gateway_loses_none(
    start_gateway, upstream, read_kafka_records, builtin_broker
):
    with socket.socket() as bootstrap_socket:
        bootstrap_socket.bind(("127.0.0.1", 0))
        kafka_option = f"--kafka=127.0.0.1:{bootstrap_socket.getsockname()[1]}"
        process, client = start_gateway(upstream.url, kafka_option)
        assert [client.send_request().status for _ in range(50)] == [200] * 50
        upstream.scripts = [encode_stream(TEXT_CHUNK)]
        with client.open_request(body=STREAM_REQUEST).getresponse():
            process.kill()
            assert process.wait(60) == -signal.SIGKILL
        with forward_connections(bootstrap_socket, builtin_broker.servers):
            start_gateway(upstream.url, kafka_option)
            events = wait_until(lambda: len(events := deduplicate_records(read_kafka_records())) > 50 and events)
    assert Counter(event.error_type for event in events) == {None: 50, "process_died": 1}


@contextmanager
def forward_connections(bound_socket, address):
    """Start to listen on `bound_socket`, and forward each connection to `address`."""

    def copy_bytes(source, destination):
        with suppress(OSError), source:
            while data := source.recv(65536):
                destination.sendall(data)

    def accept_connections():
        with suppress(OSError):
            while True:
                pair = bound_socket.accept()[0], socket.create_connection(address.split(":"))
                for sockets in (pair, pair[::-1]):
                    threading.Thread(target=copy_bytes, args=sockets, daemon=True).start()

    bound_socket.listen()
    threading.Thread(target=accept_connections, daemon=True).start()
    yield
    bound_socket.shutdown(socket.SHUT_RDWR)


def test_on_another_address_a_token_is_required(start_gateway, upstream, events_api, monkeypatch):
    monkeypatch.setenv("TOKENBOOK_TOKEN", "dummy")
    _, client = start_gateway(upstream.url, "--host=0.0.0.0")
    assert (client.send_request().status, upstream.requests) == (401, [])


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--host=0.0.0.0"], "must send an ingest token"),
        (["--enforce-budgets"], "TOKENBOOK_URL and TOKENBOOK_TOKEN"),
        (["--upstream=openai"], "NAME=URL"),
        (["--drain-timeout=nan"], "0 or more seconds"),
        (["--port=70000"], "from 0 to 65535"),
    ],
)
def test_an_invalid_setting_is_explained(arguments, expected_text, journal):
    result = run_tokenbook("gateway", "--port=0", *arguments)
    assert (result.exit_code, expected_text in result.stderr, "Traceback" in result.stderr) == (2, True, False)
