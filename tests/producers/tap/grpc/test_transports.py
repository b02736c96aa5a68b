"""How a call ends, for blocking and asyncio channels, and what the caller sees."""

import asyncio
import gc
import socket
from textwrap import dedent
from threading import Thread

import grpc
import pytest
from xai_sdk.proto import chat_pb2_grpc

import tokenbook
from tests.producers.tap.grpc.channels import (
    both_modes,
    collect,
    read_next,
    resolve,
    run_with_channel,
    run_with_client,
    run_with_stub,
)
from tests.producers.tap.grpc.messages import (
    CHUNKS,
    COUNTERS,
    MODEL,
    REQUEST,
    assert_fields,
    build_chunk,
    build_completion,
    create_chat,
)
from tests.producers.tap.grpc.server import TIMEOUT_SECONDS, WAIT_FOR_CANCEL, Abort
from tests.producers.tap.scripted_budget import list_refusals
from tests.producers.tap.test_in_subprocess import PRINT_EVENTS_PRELUDE, parse_printed_events, run_python
from tokenbook.dialects.grpc import messages
from tokenbook.tap import coverage, grpc_aio_transport, unknown_endpoints
from tokenbook_ledger.pricing.card_file import load_card
from tokenbook_ledger.pricing.quote import quote_call

Code = grpc.StatusCode


def get_price_basis(event):
    return quote_call(load_card(None), **event.model_dump(exclude_none=True)).price_basis


@both_modes
def test_unary_and_streamed_calls_have_usage_and_tags(is_async, server, events):
    server.set_responses(build_completion(), CHUNKS)

    async def scenario(client):
        with tokenbook.tags(tenant="acme"):
            assert (await resolve(create_chat(client, reasoning_effort="high").sample())).content == "Paris"
            assert len(events) == 1
            assert len(await collect(create_chat(client).stream())) == len(CHUNKS)
            assert len(events) == 2

    run_with_client(is_async, server.address, scenario)
    for event in events:
        assert_fields(event, provider="x-ai", model=MODEL, operation="chat", status="ok", tenant="acme", **COUNTERS)
        assert_fields(event, usage_state="complete", usage_flag=None, request_id="request-1", response_id="response-1")
    assert [(event.streamed, event.effort, event.ttft_ms is None) for event in events] == [
        (False, "high", True),
        (True, None, False),
    ]


def test_with_call_and_future_return_grpc_objects(server, events):
    server.set_responses(build_completion())
    with grpc.insecure_channel(f"dns:///{server.address}") as channel:
        method = chat_pb2_grpc.ChatStub(channel).GetCompletion
        response, call = method.with_call(request=REQUEST, metadata=[("key", "value"), ("key-bin", b"\xff")])
        future = method.future(REQUEST, TIMEOUT_SECONDS)
        assert future.result() == response == build_completion()
    assert type(call) is type(future) is grpc._channel._MultiThreadedRendezvous
    assert dict(call.initial_metadata()) == {"x-request-id": "request-1"}
    assert server.requests[0][1] == [REQUEST.SerializeToString()]
    assert server.requests[0][2]["key"] == "value"
    assert [(event.provider, event.billed_output_tokens) for event in events] == [("x-ai", 250)] * 2


def test_single_threaded_stream(server, events):
    server.set_responses(CHUNKS)
    options = [(grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1)]
    assert (
        run_with_stub(False, server.address, lambda stub: collect(stub.GetCompletionChunk(REQUEST)), options) == CHUNKS
    )
    (event,) = events
    assert_fields(event, status="ok", **COUNTERS)


def test_concurrent_async_streams_keep_their_last_chunk(server, events):
    server.set_responses(CHUNKS[-3:])

    async def read_all(call):
        while await call.read() is not grpc.aio.EOF:
            await asyncio.sleep(0)

    async def scenario(stub):
        await asyncio.gather(*(read(stub.GetCompletionChunk(REQUEST)) for read in (read_all, collect) * 15))

    run_with_stub(True, server.address, scenario)
    assert [(event.status, event.billed_output_tokens) for event in events] == [("ok", 250)] * 30


@both_modes
@pytest.mark.parametrize(
    ("step", "http_status", "error_type", "price_basis"),
    [
        (Abort(Code.INVALID_ARGUMENT), 400, "INVALID_ARGUMENT", "no_charge"),
        (Abort(Code.RESOURCE_EXHAUSTED), 429, "RESOURCE_EXHAUSTED", "no_charge"),
        (Abort(Code.UNAVAILABLE, trailing_metadata=(("stats-bin", b"1"),)), 503, "UNAVAILABLE", "no_charge"),
        (Abort(Code.UNAVAILABLE), None, "UNAVAILABLE", "no_usage"),
        (Abort(Code.INTERNAL), None, "INTERNAL", "no_usage"),
        (Abort(Code.DEADLINE_EXCEEDED), None, "DEADLINE_EXCEEDED", "no_usage"),
        (b"x" * 2000, None, "RESOURCE_EXHAUSTED", "no_usage"),
    ],
    ids=["invalid", "rate_limit", "overloaded", "unavailable", "internal", "deadline", "oversized_response"],
)
def test_only_a_proven_rejection_is_free(is_async, step, http_status, error_type, price_basis, server, events):
    server.set_responses(step)

    async def scenario(stub):
        with pytest.raises(grpc.RpcError) as unary_error:
            await resolve(stub.GetCompletion(REQUEST))
        with pytest.raises(grpc.RpcError) as stream_error:
            await collect(stub.GetCompletionChunk(REQUEST))
        assert unary_error.value.code() == stream_error.value.code() == Code[error_type]

    run_with_stub(is_async, server.address, scenario, [("grpc.max_receive_message_length", 1000)])
    assert len(events) == 2
    for event in events:
        assert_fields(event, status="error", http_status=http_status, error_type=error_type, usage_state="missing")
        assert (get_price_basis(event), event.estimated_input_tokens is None) == (price_basis, bool(http_status))
        assert "secret" not in event.model_dump_json()


@both_modes
def test_refused_connection_and_closed_channel_are_not_sent(is_async, closed_port_address, server, events):
    async def scenario(channel):
        method = chat_pb2_grpc.ChatStub(channel).GetCompletion
        with pytest.raises(grpc.RpcError):
            await resolve(method(REQUEST))
        await resolve(channel.close())
        with pytest.raises((ValueError, grpc.aio.UsageError)):
            await resolve(method(REQUEST))

    run_with_channel(is_async, closed_port_address, scenario)
    assert [(event.provider, event.error_type) for event in events] == [(closed_port_address, "not_sent")] * 2


def test_connection_lost_after_the_request_may_be_billed(server, events):
    server.set_responses(WAIT_FOR_CANCEL)
    host, port = server.address.split(":")

    def forward(source, destination):
        while data := source.recv(65536):
            destination.sendall(data)

    with socket.create_server((host, 0)) as proxy, grpc.insecure_channel(f"{host}:{proxy.getsockname()[1]}") as channel:
        future = chat_pb2_grpc.ChatStub(channel).GetCompletion.future(REQUEST)
        with proxy.accept()[0] as downstream, socket.create_connection((host, port)) as upstream:
            threads = [Thread(target=forward, args=pair) for pair in ((downstream, upstream), (upstream, downstream))]
            for thread in threads:
                thread.start()
            assert server.received.wait(TIMEOUT_SECONDS)
            for connection in (downstream, upstream):
                connection.shutdown(socket.SHUT_RD)
            for thread in threads:
                thread.join()
        assert future.code() == Code.UNAVAILABLE
    (event,) = events
    assert (event.error_type, get_price_basis(event)) == ("UNAVAILABLE", "no_usage")


@both_modes
def test_client_deadline(is_async, server, events):
    server.set_responses(WAIT_FOR_CANCEL)

    async def scenario(stub):
        with pytest.raises(grpc.RpcError):
            await resolve(stub.GetCompletion(REQUEST, timeout=0.05))

    run_with_stub(is_async, server.address, scenario)
    (event,) = events
    assert_fields(event, status="error", error_type="DEADLINE_EXCEEDED", estimated_input_tokens=36)


@both_modes
def test_error_inside_a_stream_keeps_the_running_usage(is_async, server, events):
    usage = {"prompt_tokens": 40, "completion_tokens": 1, "total_tokens": 41}
    server.set_responses([build_chunk(usage=usage), Abort(Code.INVALID_ARGUMENT)])

    async def scenario(stub):
        with pytest.raises(grpc.RpcError):
            await collect(stub.GetCompletionChunk(REQUEST))

    run_with_stub(is_async, server.address, scenario)
    (event,) = events
    assert_fields(event, error_type="INVALID_ARGUMENT", http_status=200, usage_state="partial", billed_input_tokens=40)


@both_modes
@pytest.mark.parametrize("ending", ["cancel", "close_channel"])
def test_cancelled_stream_is_estimated(is_async, ending, server, events):
    server.set_responses([*CHUNKS[:3], WAIT_FOR_CANCEL])

    async def scenario(channel):
        call = chat_pb2_grpc.ChatStub(channel).GetCompletionChunk(REQUEST)
        for _ in range(3):
            await read_next(call)
        await resolve(call.cancel() if ending == "cancel" else channel.close())
        assert await resolve(call.code()) == Code.CANCELLED
        assert len(events) == 1

    run_with_channel(is_async, server.address, scenario)
    (event,) = events
    assert_fields(
        event, status="cancelled", usage_state="missing", estimated_input_tokens=36, estimated_output_tokens=3
    )


def test_abandoned_stream_is_reported_when_it_is_released(xai, server, events):
    server.set_responses([*CHUNKS[:3], WAIT_FOR_CANCEL])
    gc.disable()  # the tap must not add a reference cycle, which would delay the cancellation
    try:
        next(create_chat(xai).stream())
    finally:
        gc.enable()
    (event,) = events
    assert_fields(event, status="cancelled", estimated_output_tokens=1)


@pytest.mark.parametrize(("is_read", "status"), [(False, "cancelled"), (True, "error")])
def test_late_failure_of_an_unread_async_stream_is_an_abandonment(is_read, status, server, events, monkeypatch):
    server.set_responses(Abort(Code.DEADLINE_EXCEEDED))

    async def scenario(stub):
        call = stub.GetCompletionChunk(REQUEST)
        later = grpc_aio_transport.monotonic() + 3600
        monkeypatch.setattr(grpc_aio_transport, "monotonic", lambda: later)
        if is_read:
            with pytest.raises(grpc.RpcError):
                await collect(call)
        await call.code()

    run_with_stub(True, server.address, scenario)
    assert [event.status for event in events] == [status]


def test_existing_stubs_are_metered_and_an_open_stream_is_reported_at_exit(server):
    server.set_responses(build_completion(), build_completion(), [*CHUNKS[:3], WAIT_FOR_CANCEL])
    before_init = """
        import asyncio, sys, grpc
        from xai_sdk.proto import chat_pb2, chat_pb2_grpc
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        stub = chat_pb2_grpc.ChatStub(grpc.insecure_channel(sys.argv[1]))
        async_stub = chat_pb2_grpc.ChatStub(grpc.aio.insecure_channel(sys.argv[1]))
    """
    after_init = """
        request = chat_pb2.GetCompletionsRequest(model="grok-4")
        stub.GetCompletion(request)
        loop.run_until_complete(async_stub.GetCompletion(request))
        next(stream := stub.GetCompletionChunk(request))
    """
    process = run_python(dedent(before_init) + PRINT_EVENTS_PRELUDE + dedent(after_init), server.address)
    assert [event["status"] for event in parse_printed_events(process)] == ["ok", "ok", "cancelled"]


def test_method_declared_free_has_no_event(server, events, monkeypatch):
    server.set_responses(b"")
    monkeypatch.setattr(unknown_endpoints, "_declarations", ())
    unknown_endpoints.configure_free_endpoints(["x-ai POST /Music/Compose"])
    with grpc.insecure_channel(server.address) as channel:
        for method in ("Compose", "Remix"):
            channel.unary_unary(f"/xai_api.Music/{method}")(b"")
    assert [event.operation for event in events] == ["POST /Music/Remix"]


def test_task_cancellation(server, events):
    server.set_responses(WAIT_FOR_CANCEL)

    async def scenario(client):
        task = asyncio.create_task(create_chat(client).sample())
        assert await asyncio.to_thread(server.received.wait, TIMEOUT_SECONDS)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert [event.status for event in events] == ["cancelled"]

    run_with_client(True, server.address, scenario)


@both_modes
def test_refusal_reaches_the_caller_and_sends_nothing(is_async, server, events, budget):
    server.set_responses(build_completion())

    async def scenario(client):
        for scope, error_type in (
            (tokenbook.tags(tenant="acme"), tokenbook.BudgetExceeded),
            (tokenbook.limit(input_tokens=10), tokenbook.LimitExceeded),
        ):
            with scope:
                with pytest.raises(error_type):
                    await resolve(create_chat(client).sample())
                with pytest.raises(error_type):
                    await collect(create_chat(client).stream())

    run_with_client(is_async, server.address, scenario)
    assert server.requests == []
    assert list_refusals(events) == [("budget_spent", "each")] * 2 + [("request_limit", "input_tokens")] * 2


@both_modes
def test_wrap_without_init_meters_only_that_client(is_async, server, events, monkeypatch):
    monkeypatch.setattr(coverage, "all_clients_metered", False)
    server.set_responses(build_completion())

    async def scenario(client):
        await resolve(create_chat(client).sample())
        assert tokenbook.wrap(client, provider="azure", account="production") is client
        await resolve(create_chat(client).sample())

    run_with_client(is_async, server.address, scenario)
    (event,) = events
    assert_fields(event, provider="azure", account="production", **COUNTERS)


@both_modes
def test_other_services_and_free_methods_have_no_event(is_async, server, events):
    server.set_responses(b"response")

    async def scenario(channel):
        for method in ("/google.pubsub.v1.Publisher/Publish", "/xai_api.Tokenize/TokenizeText"):
            assert await resolve(channel.unary_unary(method)(b"request")) == b"response"
            assert await collect(channel.unary_stream(method)(b"request")) == [b"response"]

    run_with_channel(is_async, server.address, scenario)
    assert events == []


@both_modes
def test_unknown_method_is_flagged_in_every_call_shape(is_async, server, events):
    server.set_responses(b"response")
    method = "/xai_api.Music/Compose"

    async def scenario(channel):
        await resolve(channel.unary_unary(method)(b"request"))
        await collect(channel.unary_stream(method)(b"request"))
        await resolve(channel.stream_unary(method)(iter([b"request"])))
        await collect(channel.stream_stream(method)(iter([b"request"])))

    run_with_channel(is_async, server.address, scenario)
    assert len(events) == 4
    for event in events:
        assert_fields(
            event, operation="POST /Music/Compose", status="ok", usage_flag="unknown_endpoint", usage_state="missing"
        )


@both_modes
def test_conversion_faults_do_not_reach_the_caller(is_async, server, events, monkeypatch):
    server.set_responses(build_completion())
    monkeypatch.setattr(messages, "convert_message", lambda *_: 1 / 0)
    response = run_with_stub(is_async, server.address, lambda stub: resolve(stub.GetCompletion(REQUEST)))
    (event,) = events
    assert response == build_completion()
    assert_fields(event, model=MODEL, usage_state="missing", usage_flag="unreadable_reply")
