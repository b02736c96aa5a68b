"""The event of every call outcome, with every real SDK, synchronous and asynchronous."""

import asyncio
import gc
import os
import signal
import socket
import threading
import time

import pytest

import tokenbook
from tests.producers.dialects.replay import sum_token_counters
from tests.producers.tap import mock_responses
from tests.producers.tap.sdks import MODEL, SDKS, await_if_awaitable, close_stream, iter_stream, run_scenario
from tests.producers.tap.server import MockResponse, reserve_closed_port_url


def parametrize_sdk(sdks):
    return pytest.mark.parametrize("sdk", sdks, ids=lambda sdk: sdk.name)


def describe_value(value):
    fields = value.model_dump(exclude={"sdk_http_response"}, warnings=False) if hasattr(value, "model_dump") else value
    return type(value), fields


def observe_call(sdk, server, stream, on_item=None, **options):
    """Return everything that the caller observes: types, values and the exception type."""

    async def scenario(client):
        observed = []
        try:
            result = await await_if_awaitable(sdk.call(client, stream))
            observed.append(type(result) if stream else describe_value(result))
            if stream:
                async for item in iter_stream(result):
                    observed.append(describe_value(item))
                    if on_item:
                        on_item()
        except Exception as error:
            observed.append(type(error))
        return observed

    return run_scenario(sdk, server.url, scenario, **options)


def meter_call(sdk, server, responses, stream, **options):
    """Return the events of a call, after asserting that metering changes neither its request nor its result."""
    server.set_responses(*responses)
    unmetered_result = observe_call(sdk, server, stream, **options)
    unmetered_requests = server.requests
    server.set_responses(*responses)
    with tokenbook.testing.capture() as events, tokenbook.tags(tenant="acme"):
        assert observe_call(sdk, server, stream, **options) == unmetered_result
    assert server.requests == unmetered_requests
    assert {event.tenant for event in events} == {"acme"}
    return events


def assert_truncated(sdk, event, status):
    assert event.status == status
    assert sum_token_counters(event) == sdk.responses.partial_counters
    assert event.usage_state == ("partial" if sdk.responses.partial_counters else "missing")
    assert bool(event.estimated_input_tokens) == (not sdk.responses.partial_counters)
    assert event.estimated_output_tokens + (event.billed_output_tokens or 0) == len(mock_responses.TEXT_DELTAS[0]) // 4


@pytest.fixture(autouse=True)
def _assert_no_log_messages(get_log_messages):
    yield
    assert get_log_messages() == []


@parametrize_sdk(SDKS)
@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
@pytest.mark.parametrize("compress", [False, True], ids=["identity", "gzip"])
def test_a_successful_call_has_complete_usage(sdk, server, stream, compress):
    compress = compress and not sdk.name.startswith("boto3")  # boto3 neither requests nor decodes compression
    build_response = sdk.responses.build_stream if stream else sdk.responses.build_response
    (event,) = meter_call(sdk, server, [build_response(compress=compress, headers={"x-request-id": "req_1"})], stream)
    assert (event.status, event.usage_state) == ("ok", "complete")
    assert sum_token_counters(event) == mock_responses.BILLED_COUNTERS
    assert (event.http_status, event.request_id, event.attempt, event.streamed) == (200, "req_1", 1, stream)
    assert (event.provider, event.requested_model) == (server.url.removeprefix("http://"), MODEL)
    keeps_requested_model = sdk.responses in (mock_responses.INVOKE, mock_responses.CONVERSE, mock_responses.COHERE)
    assert event.model == (MODEL if keeps_requested_model else "served")
    assert (event.ttft_ms is not None and event.ttft_ms <= event.latency_ms) == stream
    assert event.estimated_input_tokens is event.estimated_output_tokens is None


@parametrize_sdk(SDKS)
@pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
def test_an_http_error_has_missing_usage_and_no_estimate(sdk, server, stream):
    (event,) = meter_call(sdk, server, [mock_responses.build_error_response(400)], stream)
    assert (event.status, event.http_status, event.usage_state, event.model) == ("error", 400, "missing", MODEL)
    assert event.error_type in ("some_error", "http_400")
    assert event.estimated_input_tokens is None


@parametrize_sdk(SDKS)
def test_an_error_frame_in_a_200_stream_is_an_error(sdk, server):
    (event,) = meter_call(sdk, server, [sdk.responses.build_error_stream()], True)
    assert_truncated(sdk, event, "error")
    assert event.http_status == 200
    assert event.error_type != "incomplete_stream"


@parametrize_sdk(SDKS)
def test_a_connection_reset_during_a_stream_is_an_error(sdk, server):
    response = sdk.responses.build_truncated_stream("reset")
    (event,) = meter_call(sdk, server, [response], True, on_item=lambda: server.release_event.set())
    assert_truncated(sdk, event, "error")


@parametrize_sdk(SDKS)
def test_a_timeout_has_estimated_input_tokens(sdk, server, events):
    server.set_responses(MockResponse([], status=None, end_action="stall"))
    (error_type,) = observe_call(sdk, server, False, timeout=0.2)
    assert issubclass(error_type, Exception)
    (event,) = events
    assert (event.status, event.usage_state, event.http_status) == ("error", "missing", None)
    if server.requests:  # under load, the timeout may expire before the request is sent
        assert "Timeout" in event.error_type
        assert event.estimated_input_tokens > 0


@parametrize_sdk([sdk for sdk in SDKS if "aiohttp" not in sdk.name])  # that client sleeps for seconds before it retries
def test_a_refused_connection_is_not_sent(sdk, server, events):
    with socket.socket() as port_socket:
        server.url = reserve_closed_port_url(port_socket)
        observe_call(sdk, server, False)
    (event,) = events
    assert (event.status, event.error_type, event.estimated_input_tokens) == ("error", "not_sent", None)


@parametrize_sdk([sdk for sdk in SDKS if sdk.supports_retries])
def test_retries_inside_the_sdk_share_a_call_id(sdk, server, events, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": lambda _: None}))
    server.set_responses(
        mock_responses.build_error_response(429),
        mock_responses.build_error_response(503),
        sdk.responses.build_response(),
    )

    async def call_twice(client):
        for _ in range(2):
            await await_if_awaitable(sdk.call(client, False))

    run_scenario(sdk, server.url, call_twice, retries=2)
    assert [(event.attempt, event.http_status) for event in events] == [(1, 429), (2, 503), (3, 200), (1, 200)]
    assert events[0].call_id == events[1].call_id == events[2].call_id != events[3].call_id
    assert len({event.event_id for event in events}) == 4


@parametrize_sdk(SDKS)
@pytest.mark.parametrize("exit_method", ["close", "break"])
def test_a_stream_left_early_is_cancelled(sdk, server, events, exit_method):
    server.set_responses(sdk.responses.build_truncated_stream("stall"))

    async def scenario(client):
        stream = await await_if_awaitable(sdk.call(client, True))
        reader = aiter(stream) if sdk.is_async else iter(stream)
        await await_if_awaitable(anext(reader) if sdk.is_async else next(reader))
        if exit_method == "close":
            await close_stream(stream)
        del stream, reader
        deadline = time.monotonic() + 30
        while not events and time.monotonic() < deadline:  # garbage collection finishes an abandoned stream
            await asyncio.sleep(0.001)
            gc.collect(1 if events else 2)

    run_scenario(sdk, server.url, scenario)
    (event,) = events
    assert_truncated(sdk, event, "cancelled")


@parametrize_sdk(
    [sdk for sdk in SDKS if not sdk.name.startswith(("google", "cohere", "ollama"))]
)  # these send on first read
def test_an_unread_stream_is_cancelled(sdk, server, events):
    server.set_responses(sdk.responses.build_truncated_stream("stall"))

    async def scenario(client):
        await await_if_awaitable(sdk.call(client, True))

    run_scenario(sdk, server.url, scenario)
    if not events:
        gc.collect()
    (event,) = events
    assert (event.status, event.usage_state, event.http_status) == ("cancelled", "missing", 200)
    assert event.estimated_input_tokens > 0


@parametrize_sdk([sdk for sdk in SDKS if sdk.is_async])
@pytest.mark.parametrize("stream", [False, True], ids=["waiting", "streaming"])
def test_task_cancellation_propagates_and_cancels_the_event(sdk, server, events, stream):
    server.set_responses(
        sdk.responses.build_truncated_stream("stall") if stream else MockResponse([], status=None, end_action="stall")
    )
    observed = []

    async def consume(client):
        async for item in await await_if_awaitable(sdk.call(client, stream)):
            observed.append(item)

    async def scenario(client):
        task = asyncio.create_task(consume(client))
        while not (observed if stream else server.requests) and not task.done():
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    run_scenario(sdk, server.url, scenario)
    (event,) = events
    if stream:
        assert_truncated(sdk, event, "cancelled")
    else:
        assert (event.status, event.error_type, event.usage_state) == ("cancelled", "CancelledError", "missing")


@parametrize_sdk([sdk for sdk in SDKS if not sdk.is_async])
def test_keyboard_interrupt_before_the_response_cancels_the_event(sdk, server, events):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")

    def send_sigint(_):
        os.kill(os.getpid(), signal.SIGINT)
        return MockResponse([], status=None, end_action="stall")

    server.set_responses(send_sigint)
    client = sdk.connect(server.url, timeout=5)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sdk.call(client, False)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    (event,) = events
    assert (event.status, event.error_type, event.usage_state) == ("cancelled", "KeyboardInterrupt", "missing")
