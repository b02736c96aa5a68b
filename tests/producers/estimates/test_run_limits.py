"""`limit_run`: its counts, its scope and the cost of each kind of call."""

import asyncio
import inspect
import json
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from decimal import Decimal
from unittest.mock import Mock

import httpx2
import pytest

import tokenbook
from tests.producers.tap import mock_responses, sdks
from tests.producers.tap.server import MockResponse
from tokenbook import RunLimitExceeded, limit_run
from tokenbook.estimates import list_prices, run_threads
from tokenbook.estimates.run_costs import ASSUMED_OUTPUT_TOKENS

REQUEST = {"model": sdks.MODEL, "messages": sdks.MESSAGES}
URL = "http://127.0.0.1:9/v1/chat/completions"
"""Only a mock transport receives requests for it."""

pytestmark = pytest.mark.usefixtures("events")


def price_output(fields):
    """A dollar for each output token. A mock response has 7."""
    return (None if fields["model"] == "unlisted" else Decimal(fields["billed_output_tokens"])), None


class MockProvider:
    def __init__(self):
        self.requests, self.response = [], dict(mock_responses.CHAT.json_body)
        self.client = httpx2.Client(transport=httpx2.MockTransport(self.respond))

    def respond(self, request):
        self.requests.append(request)
        return httpx2.Response(200, json=self.response)

    def call(self, **options):
        return self.client.post(URL, json=REQUEST | options)

    def call_in_loop(self):
        for _ in range(1000):
            self.call()


@pytest.fixture
def provider():
    return MockProvider()


def test_max_usd_defaults_to_the_list_prices(provider, events):
    provider.response |= {"model": "gpt-4o", "usage": {"prompt_tokens": 100_000, "completion_tokens": 5000}}
    tokenbook.wrap(provider.client, provider="openai")
    with pytest.raises(tokenbook.Refused) as caught, tokenbook.limit_run(max_usd=1):
        provider.call_in_loop()
    (trace_id,) = {event.trace_id for event in events}
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert str(refusal) == f"Run {trace_id} was stopped after 4 calls and $1.2: it reached max_usd=1."
    assert (refusal.limit, refusal.allowed, refusal.spent_usd) == ("max_usd", 1, Decimal("1.2"))
    assert (len(provider.requests), [event.status for event in events]) == (4, ["ok"] * 4 + ["refused"])
    assert (events[-1].error_type, events[-1].tags) == ("run_limit", {"refused_by": "max_usd"})
    assert list_prices.load_list_pricer() is list_prices.load_list_pricer()


def test_missing_list_prices_are_an_error_only_for_max_usd(monkeypatch):
    monkeypatch.setattr(list_prices, "_pricer", None)
    monkeypatch.setattr(list_prices, "_ENTRY_POINT_NAME", "absent")
    limit_run(max_calls=1)
    limit_run(max_usd=1, pricer=price_output)
    with pytest.raises(ImportError, match=r"Install tokenbook\[prices\]"):
        limit_run(max_usd=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs max_usd or max_calls"),
        *(({"max_usd": value}, "max_usd must be an amount") for value in (-1, "$1", float("nan"), float("inf"), True)),
        *(({"max_calls": value}, "max_calls must be a non-negative integer") for value in (-1, 1.5, "3", True)),
        ({"max_usd": 1, "pricer": "rates.toml"}, "pricer must be a callable"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        limit_run(**arguments)


def test_a_run_without_init_logs_a_warning(get_log_messages, monkeypatch):
    monkeypatch.setattr(tokenbook.delivery, "is_active", lambda: False)
    monkeypatch.setattr(tokenbook.sampling, "configured", False)
    with limit_run(max_calls=1):
        assert "call tokenbook.init()" in get_log_messages()[0]


def test_a_run_that_reaches_its_limit_with_its_last_call_succeeds(provider):
    with limit_run(max_usd=10, max_calls=2, pricer=price_output) as run:
        provider.call()
        provider.call()
    assert (run.call_count, run.spent_usd, run.refusal) == (2, 14, None)
    assert provider.call().is_success


def test_a_run_keeps_an_existing_trace_id_and_otherwise_gets_its_own(provider, events):
    run_limit = limit_run(max_calls=1)
    for trace_id in ("request-1", None, None):
        with tokenbook.tags(trace_id=trace_id), run_limit as run:
            provider.call()
        assert events[-1].trace_id == run.trace_id == (trace_id or run.trace_id)
    assert len({event.trace_id for event in events}) == 3


@pytest.mark.parametrize("error", [None, KeyError(), ExceptionGroup("tasks", [KeyError()])], ids=repr)
def test_leaving_the_block_raises_a_swallowed_refusal(error, provider):
    with pytest.raises(RunLimitExceeded) as caught, limit_run(max_calls=1):  # noqa: PT012
        for _ in range(3):
            with suppress(Exception):
                provider.call()
        if error:
            raise error
    assert (caught.value.__context__, len(provider.requests)) == (error, 1)


def test_a_refusal_does_not_replace_a_cancellation(provider):
    with pytest.raises(asyncio.CancelledError), limit_run(max_calls=0):  # noqa: PT012
        with suppress(RunLimitExceeded):
            provider.call()
        raise asyncio.CancelledError


def test_nested_limits_all_apply_and_a_refused_call_counts_in_none(provider, events):
    with pytest.raises(RunLimitExceeded, match="max_usd=30"), limit_run(max_usd=30, pricer=price_output) as outer:  # noqa: PT012
        with pytest.raises(RunLimitExceeded, match="max_calls=2"), limit_run(max_calls=2):
            provider.call_in_loop()
        with pytest.raises(tokenbook.LimitExceeded), tokenbook.limit(input_tokens=1):
            provider.call()
        assert (outer.call_count, outer.spent_usd) == (2, 14)
        with limit_run(max_calls=100) as inner, tokenbook.running_cost(price_output) as running:
            provider.call_in_loop()
    assert (outer.call_count, inner.call_count, len(provider.requests)) == (5, 3, 5)
    assert running.estimated_input_tokens == sum(event.billed_input_tokens or 0 for event in events[2:])
    assert {event.trace_id for event in events} == {outer.trace_id}


def consume_result(result):
    async def collect_items():
        return [item async for item in result]

    if inspect.isgenerator(result):
        return list(result)
    return asyncio.run(collect_items() if inspect.isasyncgen(result) else result) if result else None


@pytest.mark.parametrize("is_indirect", [False, True])
@pytest.mark.parametrize("kind", ["function", "coroutine", "generator", "async_generator"])
def test_each_call_of_a_decorated_function_is_a_new_run(kind, is_indirect, provider):
    def function(call_count):
        for _ in range(call_count):
            with suppress(RunLimitExceeded):
                provider.call()

    async def coroutine(call_count):
        function(call_count)

    def generator(call_count):
        yield
        function(call_count)

    async def async_generator(call_count):
        yield
        function(call_count)

    original = locals()[kind]
    decorated = limit_run(max_calls=2)((lambda call_count: original(call_count)) if is_indirect else original)
    consume_result(decorated(2))
    with pytest.raises(RunLimitExceeded):
        consume_result(decorated(3))
    consume_result(decorated(2))
    assert len(provider.requests) == 6
    for is_kind in (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction):
        assert is_kind(decorated) == (is_kind(original) and not is_indirect)


def test_a_decorated_generator_does_not_limit_its_consumer(provider):
    @limit_run(max_calls=1)
    def generate():
        yield provider.call()

    assert [provider.call().is_success for _ in generate()] == [True]


def test_max_calls_is_exact_among_200_tasks_and_max_usd_overshoots_by_the_calls_in_flight(provider):
    async def respond(request):
        await asyncio.sleep(0)
        return provider.respond(request)

    async def call_in_loop(client):
        while True:
            await client.post(URL, json=REQUEST)

    async def run_tasks(run_limit):
        client = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
        async with run_limit:
            errors.extend(await asyncio.gather(*(call_in_loop(client) for _ in range(200)), return_exceptions=True))

    errors = []
    with pytest.raises(RunLimitExceeded):
        asyncio.run(run_tasks(limit_run(max_calls=250)))
    assert len(provider.requests) == 250
    provider.requests.clear()
    with pytest.raises(RunLimitExceeded):
        asyncio.run(run_tasks(limit_run(max_usd=7 * 10, pricer=price_output)))
    assert 200 <= len(provider.requests) < 10 + 200
    assert [type(error) for error in errors] == [RunLimitExceeded] * 400


@pytest.mark.parametrize("uses_pool", [False, True])
def test_max_calls_is_exact_among_200_plain_threads(uses_pool, provider, events):
    barrier = threading.Barrier(200, timeout=60)

    def call_until_refused():
        barrier.wait()
        with suppress(RunLimitExceeded):
            provider.call_in_loop()

    with pytest.raises(RunLimitExceeded), limit_run(max_calls=250) as run, ThreadPoolExecutor(200) as pool:  # noqa: PT012
        threads = [threading.Thread(target=call_until_refused) for _ in range(0 if uses_pool else 200)]
        for thread in threads:
            thread.start()
        for _ in range(200 - len(threads)):
            pool.submit(call_until_refused)
        for thread in threads:
            thread.join()
    assert (len(provider.requests), run.call_count) == (250, 250)
    assert {event.trace_id for event in events} == {run.trace_id}


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_shared_worker_applies_the_run_of_each_tasks_caller(is_daemon, provider):
    tasks = queue.SimpleQueue()
    worker = threading.Thread(target=lambda: [task() for task in iter(tasks.get, None)], daemon=is_daemon)
    unrelated_context = copy_context()
    tasks.put(lambda: unrelated_context.run(provider.call))  # as anyio and asyncio do
    tasks.put(tokenbook.carry(provider.call))
    with limit_run(max_calls=9) as other_run, ThreadPoolExecutor(1) as pool:
        tasks.put(pool.submit(tokenbook.carry, provider.call).result())
    tasks.put(None)
    with limit_run(max_calls=0) as run:
        worker.start()
        worker.join()
    assert (len(provider.requests), run.call_count, other_run.call_count) == (3, 0, 1)


def test_threads_that_inherit_the_context_do_not_keep_a_run(provider, monkeypatch):
    monkeypatch.setattr(run_threads, "sys", Mock(flags=Mock(thread_inherit_context=1), modules={}))
    test_a_worker_that_outlives_a_run_is_not_limited_by_it(provider)


def test_a_worker_that_outlives_a_run_is_not_limited_by_it(provider):
    has_run_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RunLimitExceeded), limit_run(max_calls=0):  # noqa: PT012
            worker = threading.Thread(target=lambda: has_run_ended.wait(60) and provider.call(), daemon=True)
            worker.start()
            pool.submit(provider.call).result()
        pool.submit(provider.call).result()
    has_run_ended.set()
    worker.join()
    assert len(provider.requests) == 2


def test_a_task_that_outlives_the_block_is_still_limited(provider):
    async def call_in_loop():
        provider.call_in_loop()

    async def start_task():
        with limit_run(max_calls=2):
            task = asyncio.create_task(call_in_loop())
        await task

    with pytest.raises(RunLimitExceeded, match="after 2 calls"):
        asyncio.run(start_task())


def test_each_call_is_priced_once_and_is_not_retained(provider):
    priced = []
    with limit_run(max_usd=10_000, pricer=lambda fields: priced.append(1) or price_output(fields)) as run:
        for _ in range(100):
            provider.call()
            assert len(run._pending_usage) == 1
    assert (len(priced), run.spent_usd) == (100, 700)


@pytest.mark.parametrize("pricer", [price_output, lambda _: 1 / 0, lambda _: ("NaN", None)])
def test_an_unpriced_call_stops_the_run_only_if_it_has_max_usd(pricer, provider, get_log_messages):
    provider.response["model"] = "unlisted"
    with (
        pytest.raises(RunLimitExceeded, match=r"1 call: \S+/unlisted has no price"),
        limit_run(max_usd=9, pricer=pricer),
    ):
        provider.call_in_loop()
    assert any("unlisted has no price" in message for message in get_log_messages())
    with pytest.raises(RunLimitExceeded, match="after 3 calls: it reached"), limit_run(max_calls=3, pricer=pricer):
        provider.call_in_loop()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, ASSUMED_OUTPUT_TOKENS), ({"max_tokens": 50, "n": 2}, 100), ({"max_tokens": 64_000}, ASSUMED_OUTPUT_TOKENS)],
)
def test_missing_usage_is_estimated(options, expected, provider):
    del provider.response["usage"]
    priced = []
    with limit_run(max_usd=1, pricer=lambda fields: priced.append(fields) or price_output(fields)) as run:
        provider.call(**options)
    assert run.spent_usd == expected
    assert priced[0]["billed_input_tokens"] == tokenbook.estimate_request(REQUEST).estimated_input_tokens


def test_a_cancelled_stream_and_a_dropped_connection_are_estimated(server):
    server.set_responses(mock_responses.CHAT.build_truncated_stream("stall"), MockResponse([], status=None))
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url)
    with limit_run(max_usd=1000, pricer=price_output) as run:
        with client.chat.completions.create(**REQUEST, stream=True, max_tokens=100) as stream:
            next(stream)
        assert run.spent_usd == 100
        with pytest.raises(Exception, match="Connection error"):
            client.chat.completions.create(**REQUEST, max_tokens=20)
    assert run.spent_usd == 120


def test_sdk_retries_count_as_calls_and_rejected_attempts_are_free(server):
    server.set_responses(MockResponse([b"{}"], status=429))
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url, retries=10)
    with pytest.raises(RunLimitExceeded) as caught, limit_run(max_calls=3, max_usd=1, pricer=price_output):
        sdks.call_chat_completions(client, False)
    assert (caught.value.limit, caught.value.spent_usd, len(server.requests)) == ("max_calls", 0, 3)


def test_a_batch_has_an_unknown_cost_and_free_requests_are_never_refused(server):
    server.set_responses(MockResponse([json.dumps({"id": "batch_1", "object": "batch"}).encode()]))
    batches = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url).batches
    with pytest.raises(RunLimitExceeded, match="has no price"), limit_run(max_usd=1):  # noqa: PT012
        for _ in range(2):
            with suppress(RunLimitExceeded):
                batches.create(completion_window="24h", endpoint="/v1/chat/completions", input_file_id="file_1")
        batches.retrieve("batch_1")
    assert len(server.requests) == 2


def test_recorded_costs_count_towards_max_usd_and_are_never_refused(provider, events):
    with pytest.raises(RunLimitExceeded) as caught, limit_run(max_usd=5, max_calls=1, pricer=price_output):  # noqa: PT012
        tokenbook.record("acme", model="local", output_tokens=3)
        for _ in range(3):
            tokenbook.record("search", category="tool", cost_usd="1.5")
        provider.call()
    assert (caught.value.spent_usd, caught.value.call_count, len(events)) == (Decimal("7.5"), 0, 5)
