"""`limit_run` and budgets on WebSocket connections."""

import asyncio
from decimal import Decimal

import pytest

import tokenbook
from tests.producers.dialects.websocket.frames import (
    APPEND_AUDIO,
    CREATE,
    Sent,
    build_created,
    build_done,
    encode_frame,
)
from tests.producers.tap.scripted_budget import list_refusals
from tests.producers.tap.test_websocket import for_each_connector, server, shared_server  # noqa: F401
from tests.producers.tap.websocket_server import connect_asyncio, connect_legacy, play_client, split_message


def price_call(fields):
    return Decimal(1), None


def build_turns(turn_count, *sent):
    return [
        item for index in range(turn_count) for item in (*sent, build_created(f"r{index}"), build_done(f"r{index}"))
    ]


@for_each_connector
@pytest.mark.parametrize("limit", ["max_calls", "max_usd"])
def test_a_loop_on_one_connection_is_stopped(limit, connect, server, events):  # noqa: F811
    server.script = build_turns(3, CREATE)
    with pytest.raises(tokenbook.RunLimitExceeded), tokenbook.limit_run(**{limit: 2}, pricer=price_call) as run:  # noqa: PT012
        if connect is connect_legacy:  # its messages are observed after they are written
            play_client(connect, server.url, server.script)
        else:
            with pytest.RaisesGroup(tokenbook.RunLimitExceeded, allow_unwrapped=True, flatten_subgroups=True):
                play_client(connect, server.url, server.script)
        with pytest.raises(tokenbook.RunLimitExceeded):
            play_client(connect, server.url, ())
    call_count = 3 if connect is connect_legacy else 2
    assert [(event.status, event.trace_id) for event in events[:call_count]] == [("ok", run.trace_id)] * call_count
    assert list_refusals(events[call_count:]) == [("run_limit", limit)] * (4 - call_count)
    assert (run.spent_usd, len(server.paths)) == (call_count, 1)


def test_a_connection_that_outlives_a_stopped_run_remains_usable(server, events):  # noqa: F811
    server.script = build_turns(1, CREATE)

    async def share_connection():
        async with connect_asyncio(server.url) as websocket:
            with pytest.raises(tokenbook.RunLimitExceeded), tokenbook.limit_run(max_calls=0):
                await websocket.send(encode_frame(CREATE.frame))
            await websocket.send(encode_frame(CREATE.frame))
            await websocket.recv()
            await websocket.recv()

    asyncio.run(share_connection())
    assert [(event.status, event.trace_id) for event in events[1:]] == [("ok", None)]
    assert list_refusals(events[:1]) == [("run_limit", "max_calls")]


def test_audio_is_refused_after_the_server_starts_a_call_over_the_limit(server, events):  # noqa: F811
    server.script = [APPEND_AUDIO, *build_turns(2), Sent(APPEND_AUDIO.frame)]
    with pytest.raises(tokenbook.RunLimitExceeded), tokenbook.limit_run(max_calls=1):  # noqa: SIM117
        with pytest.raises(tokenbook.RunLimitExceeded):
            play_client(connect_asyncio, server.url, server.script)
    assert [event.status for event in events] == ["ok", "ok", "refused"]


@for_each_connector
def test_a_connection_and_each_turn_wait_for_the_budget(connect, server, events, budget):  # noqa: F811
    server.script, budget.waits_per_call = build_turns(2, CREATE), 2
    play_client(connect, server.url, server.script)
    assert [event.status for event in events] == [event["status"] for event in budget.unreserved_events] == ["ok"] * 2
    is_async = connect.__name__.endswith(("asyncio", "legacy", "aiohttp", "async"))
    check_count = 1 if connect is connect_legacy else 2
    assert budget.waits == ["async" if is_async else "sync"] * 2 * check_count
    assert (budget.list_settlements(), len(server.paths)) == ([[]] * check_count, 1)


@for_each_connector
@pytest.mark.parametrize("sent", [CREATE, APPEND_AUDIO], ids=["request", "audio"])
def test_a_budget_that_is_spent_during_a_session_refuses_the_next_turn(sent, connect, server, events, budget):  # noqa: F811
    if connect is connect_legacy:
        pytest.skip("its messages are observed after they are written")
    server.script = build_turns(2, sent)

    async def play_turns():
        async with connect(server.url) as websocket:
            await websocket.send(encode_frame(sent.frame))
            await websocket.recv()
            await websocket.recv()
            budget.spent_tenants.add("globex")
            for _ in range(2):
                with pytest.raises(tokenbook.BudgetExceeded):
                    await websocket.send(encode_frame(sent.frame))
            budget.spent_tenants.clear()
            await websocket.send(encode_frame(sent.frame))
            assert await websocket.recv() == encode_frame(build_created("r1"))
            await websocket.recv()

    with tokenbook.tags(tenant="globex"):
        asyncio.run(play_turns())
    assert [(event.status, event.tenant) for event in events] == [
        (status, "globex") for status in ("ok", "refused", "refused", "ok")
    ]


def test_a_fragmented_message_is_never_sent_again(server, events, budget):  # noqa: F811
    server.script, budget.waits_per_call = build_turns(2, CREATE), 1

    async def play_turns():
        async with connect_asyncio(server.url) as websocket:
            for _ in range(2):
                await websocket.send(iter(split_message(encode_frame(CREATE.frame))))
                await websocket.recv()
                await websocket.recv()

    asyncio.run(play_turns())
    assert ([event.status for event in events], budget.waits) == (["ok", "ok"], ["async"])
