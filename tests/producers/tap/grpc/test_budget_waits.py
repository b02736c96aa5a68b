"""gRPC calls that must wait for their budget."""

import asyncio

import grpc
import pytest
from xai_sdk.proto import chat_pb2_grpc

import tokenbook
from tests.producers.tap.grpc.channels import (
    both_modes,
    collect,
    resolve,
    run_with_channel,
    run_with_client,
    run_with_stub,
)
from tests.producers.tap.grpc.messages import CHUNKS, COUNTERS, REQUEST, assert_fields, build_completion, create_chat
from tests.producers.tap.scripted_budget import list_refusals


@pytest.fixture(autouse=True)
def _make_calls_wait(budget, server):
    server.set_responses(build_completion())
    budget.waits_per_call = 2


@both_modes
def test_a_call_starts_or_is_refused_after_its_waits(is_async, server, events, budget):
    server.set_responses(build_completion(), CHUNKS)

    async def scenario(client):
        with tokenbook.tags(tenant="acme"):
            with pytest.raises(tokenbook.BudgetExceeded):
                await resolve(create_chat(client).sample())
            with pytest.raises(tokenbook.BudgetExceeded):
                await collect(create_chat(client).stream())
        await resolve(create_chat(client).sample())
        await collect(create_chat(client).stream())

    run_with_client(is_async, server.address, scenario)
    assert list_refusals(events[:2]) == [("budget_spent", "each")] * 2
    for event in events[2:]:
        assert_fields(event, status="ok", attempt=1, **COUNTERS)
    assert (budget.list_settlements(), len(server.requests)) == ([["ok"], ["ok"]], 2)
    assert budget.waits == ["async" if is_async else "sync"] * 8


def test_a_call_that_is_refused_after_a_wait_is_done(server, events):
    async def scenario(stub):
        with tokenbook.tags(tenant="acme"):
            call = stub.GetCompletionChunk(REQUEST)
        assert await call.code() == grpc.StatusCode.CANCELLED
        for read in (call.read, call.wait_for_connection):
            with pytest.raises(tokenbook.BudgetExceeded):
                await read()

    run_with_stub(True, server.address, scenario)
    assert (len(list_refusals(events)), server.requests) == (1, [])


@pytest.mark.parametrize("method", ["GetCompletion", "GetCompletionChunk"])
def test_a_cancelled_wait_cancels_the_call(method, server, events, budget):
    budget.blocks_waits = True

    async def scenario(stub):
        call = getattr(stub, method)(REQUEST)
        task = asyncio.ensure_future(call if method == "GetCompletion" else collect(call))
        budget.on_wait = lambda: asyncio.get_running_loop().call_soon(task.cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
        assert call.cancelled()

    run_with_stub(True, server.address, scenario)
    assert (budget.is_wait_cancelled.is_set(), events, budget.reservations, server.requests) == (True, [], [], [])


def test_a_channel_that_closes_during_the_wait_ends_the_call(server, events, budget):
    async def scenario(channel):
        call = chat_pb2_grpc.ChatStub(channel).GetCompletion(REQUEST)
        await channel.close()
        with pytest.raises((asyncio.CancelledError, grpc.RpcError)):
            await call

    run_with_channel(True, server.address, scenario)
    assert server.requests == []
    assert [status for statuses in budget.list_settlements() for status in statuses] == [
        event.status for event in events
    ]
