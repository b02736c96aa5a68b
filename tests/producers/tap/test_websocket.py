"""The WebSocket transports and the SDKs that use them, against a server on loopback."""

import asyncio
import gc
import json
import select
import signal
import socket
import threading
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
import pytest
import websockets.asyncio.client
import websockets.sync.client
from google import genai

import tokenbook
from tests.producers.dialects.websocket import test_openai_live
from tests.producers.dialects.websocket.frames import (
    APPEND_AUDIO,
    AUDIO_DELTA,
    CREATE,
    GEMINI_PATH,
    REALTIME_TURN,
    REALTIME_URL,
    TURN_COMPLETE,
    Sent,
    build_created,
    build_done,
    build_gemini_audio,
    build_gemini_usage,
    build_session,
    encode_frame,
    list_outcomes,
    open_connection,
)
from tests.producers.dialects.websocket.test_responses import build_completed
from tests.producers.tap.scripted_budget import list_refusals
from tests.producers.tap.websocket_server import (
    CONNECTORS,
    Close,
    Fragments,
    ScriptedServer,
    connect_websocket_client,
    create_certificate,
    play_client,
    split_message,
)
from tests.support.prerequisites import require_programs, require_shared_file
from tokenbook import tap
from tokenbook.dialects.websocket.realtime import RealtimeSession
from tokenbook.tap import coverage

REALTIME_PATH = "/v1/realtime?model=gpt-realtime"
COMPLETE, CUT_OFF = ("ok", None, "complete"), ("cancelled", None, "missing")
for_each_connector = pytest.mark.parametrize("connect", CONNECTORS, ids=lambda connect: connect.__name__)


@pytest.fixture(scope="module")
def shared_server():
    scripted_server = ScriptedServer()
    yield scripted_server
    scripted_server.stop()


@pytest.fixture
def server(shared_server):
    shared_server.script, shared_server.http_status, shared_server.paths = REALTIME_TURN, None, []
    shared_server.url = f"ws://{shared_server.address}{REALTIME_PATH}"
    tap.configure_gateways({shared_server.address: "openai"})
    yield shared_server
    tap.configure_gateways({})


def sum_session(events):
    responses, parts = ([event for event in events if event.part == part] for part in (0, 1))
    (model,) = {event.model for event in responses}
    counters = ("input_tokens", "cache_read_tokens", "output_tokens")
    units = ("input_audio_tokens", "output_audio_tokens")
    return {
        "model": model,
        "responses": len(responses),
        **{name: sum(getattr(event, f"billed_{name}") for event in responses) for name in counters},
        **{name: sum(event.billed_units.get(name, 0) for event in responses) for name in units},
        "transcription_seconds": sum(event.billed_units["audio_seconds"] for event in parts),
    }


@for_each_connector
def test_recorded_sessions_give_their_expected_counters(connect, server, events, get_log_messages):
    lines = require_shared_file("recordings/websocket.jsonl").read_bytes().splitlines()
    assert len(lines) == 17
    for recording in map(json.loads, lines):
        url, messages = urlsplit(recording["url"]), recording["messages"]
        server.script = [Sent(item["data"]) if item["direction"] == "sent" else item["data"] for item in messages]
        tap.configure_gateways({server.address: recording["provider"]})
        events.clear()
        play_client(connect, url._replace(scheme="ws", netloc=server.address).geturl(), server.script)
        assert sum_session(events) == recording["expect"]
        assert {(event.status, event.usage_state, event.usage_flag) for event in events} == {("ok", "complete", None)}
    assert get_log_messages() == []


@for_each_connector
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ((Fragments(build_created()), Fragments(build_done())), [COMPLETE]),
        ((Sent(encode_frame(CREATE.frame).encode()), encode_frame(build_done()).encode(), CREATE), [COMPLETE, CUT_OFF]),
        ((CREATE, build_created(), AUDIO_DELTA), [CUT_OFF]),
        ((CREATE, build_created(), Close(None)), [CUT_OFF]),
        ((CREATE, build_created(), Close(1011)), [("cancelled", "close_1011", "missing")]),
        ((APPEND_AUDIO,), [CUT_OFF]),
    ],
    ids=["fragments", "binary", "client closes", "drop", "server closes", "only audio"],
)
def test_outcomes(connect, script, expected, server, events, get_log_messages):
    server.script = (build_session(), *script)
    play_client(connect, server.url, server.script)
    assert (list_outcomes(events), get_log_messages()) == (expected, [])


@for_each_connector
def test_skipping_audio_loses_no_usage_and_no_start_of_a_call(connect, server, events):
    audio, usage = build_gemini_audio(), build_gemini_usage()
    server.script = (audio, audio, audio | usage, audio, TURN_COMPLETE, audio, audio, TURN_COMPLETE | usage, audio)
    play_client(connect, f"ws://{server.address}{GEMINI_PATH}", server.script)
    assert list_outcomes(events) == [COMPLETE, COMPLETE, CUT_OFF]
    events.clear()
    tap.configure_gateways({server.address: "x-ai"})
    server.script = (*(APPEND_AUDIO, APPEND_AUDIO, build_created(), *[AUDIO_DELTA] * 3, build_done()) * 2, APPEND_AUDIO)
    play_client(connect, server.url, server.script)
    assert [(event.status, bool(event.ttft_ms)) for event in events] == [("ok", True)] * 2 + [("cancelled", False)]


@for_each_connector
def test_usage_that_the_caller_never_reads_is_counted(connect, server, events):
    async def wait_without_reading():
        async with connect(server.url) as client, asyncio.timeout(60):
            if connect is connect_websocket_client:  # it reads only on close, so wait until the frame has arrived
                assert select.select([client.socket], [], [], 60)[0]
                return
            while not events:
                await asyncio.sleep(0.001)

    server.script = (build_done(),)
    asyncio.run(wait_without_reading())
    assert list_outcomes(events) == [COMPLETE]


@for_each_connector
def test_a_failed_connection_is_an_unbilled_error(connect, server, events, closed_port_address):
    server.http_status = 429
    with pytest.raises(Exception, match="429"):
        play_client(connect, server.url, ())
    assert (list_outcomes(events), events[0].http_status) == ([("error", "http_429", "complete")], 429)
    tap.configure_gateways({closed_port_address: "openai"})
    with pytest.raises((OSError, httpx2.ConnectError)):
        play_client(connect, f"ws://{closed_port_address}{REALTIME_PATH}", ())
    assert [event.error_type for event in events[1:]] == ["not_sent"]


@for_each_connector
@pytest.mark.usefixtures("budget")
def test_a_spent_budget_refuses_a_connection_to_a_provider_only(connect, server, events):
    with tokenbook.tags(tenant="acme"):
        with pytest.raises(tokenbook.BudgetExceeded):
            play_client(connect, server.url, ())
        assert server.paths == []
        tap.configure_gateways({})
        play_client(connect, f"ws://{server.address}/chat", server.script)
    assert (list_refusals(events), events[0].model) == ([("budget_spent", "each")], "gpt-realtime")


@for_each_connector
def test_an_unknown_endpoint_is_flagged_even_if_the_server_closes_at_once(connect, server, events):
    server.script = (Close(1000),)
    play_client(connect, f"ws://{server.address}/v1/new", server.script)
    assert [(event.usage_flag, event.usage_state) for event in events] == [("unknown_endpoint", "missing")]


@for_each_connector
def test_a_fault_in_the_tap_does_not_reach_the_caller(connect, server, events, monkeypatch, get_log_messages):
    monkeypatch.setattr(RealtimeSession, "_on_response", lambda *_: 1 / 0)
    play_client(connect, server.url, server.script)
    assert (list_outcomes(events), len(get_log_messages())) == ([CUT_OFF], 2)


@for_each_connector
def test_the_tags_of_the_sender_extend_those_of_the_connection(connect, server, events):
    async def run_session():
        with tokenbook.tags(tenant="acme", user_id="ann"):
            connection = connect(server.url)
            websocket = await connection.__aenter__()
        await websocket.recv()
        for tags in ({"step": "greet"}, {}, {"tenant": "globex"}):
            with tokenbook.tags(**tags):
                await websocket.send(encode_frame(CREATE.frame))
            await websocket.recv()
        await connection.__aexit__(None, None, None)

    server.script = (build_done(), *(CREATE, build_done()) * 3)
    with tokenbook.running_cost() as running_cost:
        asyncio.run(run_session())
    assert [(event.tenant, event.user_id, event.step) for event in events] == [
        ("acme", "ann", None),
        ("acme", "ann", "greet"),
        ("acme", "ann", None),
        ("globex", None, None),
    ]
    assert running_cost.estimated_output_tokens == 4 * 500


@for_each_connector
def test_the_tags_of_a_skipped_audio_frame_apply_to_the_next_response(connect, server, events):
    async def stream_audio():
        async with connect(server.url) as websocket:
            for step in ("first", "skipped"):
                with tokenbook.tags(step=step):
                    await websocket.send(encode_frame(APPEND_AUDIO.frame))
            await websocket.recv()

    server.script = (APPEND_AUDIO, APPEND_AUDIO, build_done())
    asyncio.run(stream_audio())
    assert [event.step for event in events] == ["skipped"]


def test_a_reply_on_another_thread_waits_until_its_request_is_recorded(events, monkeypatch):
    def receive_and_record_request(*arguments):
        receiver.start()
        receiver.join(0.05)
        record_request(*arguments)

    connection, record_request = open_connection(REALTIME_URL), RealtimeSession._on_sent_frame
    receiver = threading.Thread(target=connection.on_received, args=(encode_frame(build_done()),))
    monkeypatch.setattr(RealtimeSession, "_on_sent_frame", receive_and_record_request)
    connection.on_sent(encode_frame(CREATE.frame))
    receiver.join()
    connection.on_close()
    assert list_outcomes(events) == [COMPLETE]


def test_wrap_takes_the_clients_of_websocket_client_and_httpx2(server, events, monkeypatch):
    library, _ = pytest.importorskip("websocket"), pytest.importorskip("wsproto")
    monkeypatch.setattr(coverage, "all_clients_metered", False)
    server.script, request = (CREATE, build_done()), encode_frame(CREATE.frame)
    app = library.WebSocketApp(server.url, on_open=lambda app: app.send(request), on_message=lambda app, _: app.close())
    tokenbook.wrap(app, account="app").run_forever(http_no_proxy=["*"])
    websocket = tokenbook.wrap(library.WebSocket(), account="reused")
    for _ in range(2):
        websocket.connect(server.url, http_no_proxy=["*"])
        websocket.send(request)
        websocket.recv()
        websocket.close()
    client = tokenbook.wrap(httpx2.Client(base_url=f"ws://{server.address}/v1", trust_env=False), account="httpx2")
    with client, client.websocket("realtime", params={"model": "a"}) as session:
        session.send_text(request)
        session.receive_text(60)
    assert list_outcomes(events) == [COMPLETE] * 4
    assert [event.account for event in events] == ["app", "reused", "reused", "httpx2"]
    assert events[3].requested_model == "a"


def test_reconnection_streaming_reads_and_fragmented_writes(server, events):
    async def reconnect_once():
        async for websocket in websockets.asyncio.client.connect(server.url, proxy=None):
            await websocket.recv(decode=False)
            await websocket.send(split_message(json.dumps(CREATE.frame | {"response": {"metadata": {"step": "a"}}})))
            for _ in range(3):
                assert [fragment async for fragment in websocket.recv_streaming()]
            if len(events) == 2:
                return

    asyncio.run(reconnect_once())
    assert [(event.status, event.step) for event in events] == [("ok", "a")] * 2


def test_the_provider_comes_from_the_uri_and_not_from_the_socket(server, events):
    """As through a proxy. The socket is already connected to loopback, so the URI's host is never contacted."""
    tunnel = socket.create_connection(("127.0.0.1", int(server.address.partition(":")[2])))
    with websockets.sync.client.connect(f"ws://api.x.ai{REALTIME_PATH}", sock=tunnel) as websocket:
        websocket.send(encode_frame(CREATE.frame))
    assert [event.provider for event in events] == ["x-ai"]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("library", ["websockets", "aiohttp", "websocket"])
def test_a_connection_that_is_never_closed_is_reported_when_collected(library, server, events):
    async def abandon_connection():
        if library == "aiohttp":
            await (await aiohttp.ClientSession().ws_connect(server.url)).send_json(CREATE.frame)
        elif library == "websocket":
            pytest.importorskip(library).create_connection(server.url, http_no_proxy=["*"]).send(
                encode_frame(CREATE.frame)
            )
        else:
            await (await websockets.asyncio.client.connect(server.url, proxy=None)).send(encode_frame(CREATE.frame))

    server.script = ()
    asyncio.run(abandon_connection())
    gc.collect()
    assert list_outcomes(events) == [CUT_OFF]


def test_open_responses_are_reported_once_after_exit_fork_and_sigkill(server, processes, events_api):
    server.script = (build_done(),)
    script = f"""
        tokenbook.init(hosts={{"{server.address}": "openai"}})
        from websockets.sync.client import connect
        with tokenbook.tags(step=os.environ["ENDING"]):
            websocket = connect("{server.url}", proxy=None, legacy=True)
        websocket.recv()
        websocket.send('{{"type": "response.create"}}')
        if os.environ["ENDING"] == "kill":
            kill_self()
        if pid := os.fork():
            os.waitpid(pid, 0)
    """
    processes.run_script(script, -signal.SIGKILL, ENDING="kill")
    processes.run_script(script, ENDING="exit")
    assert sorted((event.step, event.status, event.error_type) for event in events_api.get_records()) == [
        ("exit", "cancelled", None),
        ("exit", "ok", None),
        ("kill", "error", "process_died"),
        ("kill", "ok", None),
    ]


def create_openai_client(server, client_type=openai.OpenAI, **options):
    urls = {"base_url": f"http://{server.address}/v1", "websocket_base_url": f"ws://{server.address}/v1"}
    return client_type(api_key="dummy", **urls | options)


def request_response(client):
    with client.realtime.connect(model="gpt-realtime") as connection:
        connection.response.create()
        return next(event for event in connection if event.type == "response.done")


def test_the_openai_clients_are_metered(server, events):
    async def request_async():
        async with create_openai_client(server, openai.AsyncOpenAI).realtime.connect(model="gpt-realtime") as realtime:
            await realtime.response.create()
            await anext(event async for event in realtime if event.type == "response.done")

    client = create_openai_client(server)
    assert request_response(client).response.usage.input_tokens == 1000
    asyncio.run(request_async())
    request_response(create_openai_client(server, openai.AzureOpenAI, api_version="2025-04-01-preview"))
    server.script = (CREATE, build_created(), build_completed())
    with client.responses.connect() as connection:
        connection.response.create(model="gpt-5", input="Hello")
        next(event for event in connection if event.type == "response.completed")
    server.script = (*test_openai_live.START[:2], test_openai_live.CLOSED)
    with client.live.connect() as connection:
        connection.send({"type": "session.start", "session": {"model": "gpt-live-1"}})
        next(event for event in connection if event.type == "session.closed")
    assert list_outcomes(events) == [COMPLETE] * 5
    assert [(event.operation, event.requested_model) for event in events] == [
        *[("realtime", "gpt-realtime")] * 3,
        ("responses", "gpt-5"),
        ("live", "gpt-live-1"),
    ]


def test_wrap_alone_meters_only_the_wrapped_clients(server, events, monkeypatch):
    async def request_async():
        client = tokenbook.wrap(create_openai_client(server, openai.AsyncOpenAI), account="async")
        async with client.realtime.connect(model="gpt-realtime") as realtime:
            await realtime.response.create()
        session = tokenbook.wrap(aiohttp.ClientSession(), provider="openai", account="aiohttp")
        async with session, session.ws_connect(f"ws://{server.address}/realtime", params={"model": "a"}) as websocket:
            await websocket.send_json(CREATE.frame)
        session = tokenbook.wrap(aiohttp.ClientSession(), provider="openai")
        tap.configure_gateways({})
        async with session, session.ws_connect(f"ws://{server.address}/notifications"):
            pass
        connector = websockets.asyncio.client.connect(server.url, proxy=None)
        async with tokenbook.wrap(connector, provider="x-ai", account="connector") as websocket:
            await websocket.send(encode_frame(CREATE.frame))

    monkeypatch.setattr(coverage, "all_clients_metered", False)
    first = tokenbook.wrap(create_openai_client(server), provider="azure", account="first")
    second = tokenbook.wrap(first.with_options(api_key="other-dummy"), account="second")
    for client in (first, create_openai_client(server), second):
        request_response(client)
    asyncio.run(request_async())
    assert [(event.provider, event.account) for event in events] == [
        ("azure", "first"),
        ("openai", "second"),
        ("openai", "async"),
        ("openai", "aiohttp"),
        ("x-ai", "connector"),
    ]
    assert events[3].requested_model == "a"


def test_the_google_client_is_metered_with_init_and_with_wrap(events, tmp_path, monkeypatch):
    async def run_session(client):
        async with client.aio.live.connect(model="gemini-3.8-live") as session:
            await session.send_client_content(turns={"parts": [{"text": "Hello"}]})
            assert len([message async for message in session.receive()]) == 2

    require_programs("openssl")  # the SDK always uses TLS
    monkeypatch.setenv("SSL_CERT_FILE", str(create_certificate(tmp_path)))
    server = ScriptedServer(tmp_path)
    server.script = (
        Sent({}),
        {"setupComplete": {}},
        Sent({}),
        build_gemini_audio(),
        TURN_COMPLETE | build_gemini_usage(),
    )
    options = {"api_key": "dummy", "http_options": {"base_url": f"https://{server.address}"}}
    try:
        asyncio.run(run_session(genai.Client(**options)))
        monkeypatch.setattr(coverage, "all_clients_metered", False)
        asyncio.run(run_session(genai.Client(**options)))
        asyncio.run(run_session(tokenbook.wrap(genai.Client(vertexai=True, **options), provider="google", account="a")))
    finally:
        server.stop()
    assert [(event.provider, event.account, event.model, event.billed_output_tokens) for event in events] == [
        (server.address, None, "gemini-3.8-live", 50),
        ("google", "a", "gemini-3.8-live", 50),
    ]
