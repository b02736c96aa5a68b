"""A request that starts while another is being sent has its own event, unless it only forwards the other."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import aiohttp
import httpx2
import openai
import pytest
import requests
import urllib3

import tokenbook
from tests.producers.dialects.replay import SSE, encode_sse, sum_token_counters
from tests.producers.tap import mock_responses
from tests.producers.tap.sdks import TLS_CONTEXT
from tests.producers.tap.server import MockProviderServer
from tokenbook import delivery, tap
from tokenbook.delivery import frames

PATH = "/v1/chat/completions"
BILLED = mock_responses.BILLED_COUNTERS


@pytest.fixture(autouse=True, params=[{}, "openai"], ids=["unknown host", "known provider"])
def _configure_provider(request, server):
    server.set_responses(mock_responses.CHAT.build_response())
    tap.configure_gateways(request.param and {server.url: request.param})


def build_request(model):
    return {"model": model, "messages": [{"role": "user", "content": "Hello"}]}


def list_attempts(events):
    return sorted((event.attempt, event.http_status, sum_token_counters(event)) for event in events)


def list_models(events):
    return sorted(event.requested_model for event in events)


@pytest.mark.parametrize("http_client", [openai.DefaultAsyncHttpxClient, openai.DefaultAioHttpClient])
def test_tasks_that_share_a_context_each_have_an_event(server, events, http_client):
    async def main():
        async with openai.AsyncOpenAI(api_key="dummy", base_url=server.url, http_client=http_client()) as client:
            context = copy_context()
            calls = (client.chat.completions.create(**build_request("same")) for _ in range(5))
            await asyncio.gather(*(asyncio.create_task(call, context=context) for call in calls))

    asyncio.run(main())
    assert list_models(events) == ["same"] * 5


class RequestsTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def handle_request(self, request):
        response = requests.post(str(request.url), data=request.content)
        return httpx2.Response(response.status_code, json=response.json())

    async def handle_async_request(self, request):
        return await asyncio.to_thread(self.handle_request, request)


@pytest.mark.parametrize("transport", [None, RequestsTransport()])
@pytest.mark.parametrize("hook", ["request", "response"])
def test_a_call_from_an_httpx_hook_has_its_own_event(server, events, hook, transport):
    hooks = {hook: [lambda _: httpx2.post(server.url + PATH, json=build_request("guardrail"))]}
    with httpx2.Client(event_hooks=hooks, transport=transport) as client:
        client.post(server.url + PATH, json=build_request("answer"))
    assert list_models(events) == ["answer", "guardrail"]


def test_a_call_from_a_requests_hook_has_its_own_event(server, events):
    def call_judge(response, **_):
        requests.post(server.url + PATH, json=build_request("judge"))

    requests.post(server.url + PATH, json=build_request("answer"), hooks={"response": call_judge})
    assert list_models(events) == ["answer", "judge"]


def test_a_requests_hook_that_resends_after_a_401_is_charged_once(server, events):
    server.set_responses(mock_responses.build_error_response(401), mock_responses.CHAT.build_response())
    session = requests.Session()

    def resend_after_401(response, **_):
        return session.send(response.request) if response.status_code == 401 else response

    assert session.post(server.url + PATH, json=build_request("answer"), hooks={"response": resend_after_401}).ok
    assert list_attempts(events) == [(1, 401, None), (2, 200, BILLED)]


def test_an_embedding_call_from_a_caching_transport_has_its_own_event(server, events):
    class CachingTransport(httpx2.HTTPTransport):
        def handle_request(self, request):
            httpx2.post(f"{server.url}/v1/embeddings", json={"model": "embedder", "input": "Hello"})
            return super().handle_request(request)

    httpx2.Client(transport=CachingTransport()).post(server.url + PATH, json=build_request("answer"))
    assert list_models(events) == ["answer", "embedder"]


def test_a_transport_that_forwards_from_another_thread_produces_one_event(server, events):
    asyncio.run(httpx2.AsyncClient(transport=RequestsTransport()).post(server.url + PATH, json=build_request("answer")))
    assert list_models(events) == ["answer"]


def send_with_httpx(url, intercept, request):
    """`intercept(send)` returns the response. `send(model, url)` sends the request, or one for `model`."""

    class Transport(httpx2.HTTPTransport):
        def handle_request(self, original):
            def send(model=None, url=None):
                changed = httpx2.Request("POST", url or original.url, json=build_request(model))
                response = httpx2.HTTPTransport.handle_request(self, changed if model else original)
                response.read()
                return response

            return intercept(send)

    return httpx2.Client(transport=Transport(verify=TLS_CONTEXT)).post(url, json=request).status_code


def send_with_requests(url, intercept, request):
    class Adapter(requests.adapters.HTTPAdapter):
        def send(self, original, **options):
            def send(model=None, url=None):
                changed = requests.Request("POST", url or original.url, json=build_request(model)).prepare()
                response = requests.adapters.HTTPAdapter.send(self, changed if model else original, **options)
                assert response.content
                return response

            return intercept(send)

    session = requests.Session()
    session.mount("http://", Adapter())
    return session.post(url, json=request).status_code


def send_with_aiohttp(url, intercept, request):
    async def middleware(original, handler):
        async def send_async(model, url):
            if model:
                response = await original.session.post(url or original.url, json=build_request(model), middlewares=())
            else:
                response = await handler(original)
            await response.read()
            return response

        def send(model=None, url=None):
            return context.copy().run(asyncio.run_coroutine_threadsafe, send_async(model, url), loop).result()

        loop, context = asyncio.get_running_loop(), copy_context()
        return await asyncio.to_thread(intercept, send)

    async def main():
        async with aiohttp.ClientSession(middlewares=[middleware]) as session:
            return (await session.post(url, json=request)).status

    return asyncio.run(main())


parametrize_client = pytest.mark.parametrize("send_call", [send_with_httpx, send_with_requests, send_with_aiohttp])


@parametrize_client
@pytest.mark.parametrize(
    ("intercept", "expected_models"),
    [
        (lambda send: send(), ["answer"]),
        (lambda send: [send("guard"), send()][1], ["answer", "guard"]),
        (lambda send: [send(), send("judge")][0], ["answer", "judge"]),
        (lambda send: send("rewritten"), ["rewritten"]),
        (lambda send: [send("classifier"), send("routed")][1], ["classifier", "routed"]),
    ],
    ids=["forward", "guard", "judge", "rewrite", "route"],
)
def test_each_request_that_a_transport_sends_has_one_event(server, events, send_call, intercept, expected_models):
    earlier_call_ids = set(delivery._captured_calls)  # a test that injects a fault leaves its call in flight
    assert send_call(server.url + PATH, intercept, build_request("answer")) == 200
    assert list_models(events) == expected_models
    assert [sum_token_counters(event) for event in events] == [BILLED] * len(server.requests)
    assert set(delivery._captured_calls) <= earlier_call_ids


@parametrize_client
@pytest.mark.parametrize("first_status", [200, 503])
def test_a_retry_inside_a_transport_is_another_attempt_of_the_call(server, events, send_call, first_status):
    server.set_responses(mock_responses.CHAT.build_response(status=first_status), mock_responses.CHAT.build_response())
    send_call(server.url + PATH, lambda send: [send(), send()][1], build_request("answer"))
    assert list_attempts(events) == [(1, first_status, BILLED if first_status == 200 else None), (2, 200, BILLED)]
    assert len({event.call_id for event in events}) == 1


@parametrize_client
def test_a_hedge_from_a_thread_pool_is_another_attempt_with_the_callers_tags(server, events, send_call):
    def hedge(send):
        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(send), pool.submit(send)][0].result()

    with tokenbook.tags(tenant="acme"):
        send_call(server.url + PATH, hedge, build_request("answer"))
    assert list_attempts(events) == [(1, 200, BILLED), (2, 200, BILLED)]
    assert {event.tenant for event in events} == {"acme"}


@parametrize_client
def test_a_fallback_is_billed_by_the_other_provider(server, events, send_call):
    fallback = MockProviderServer()
    fallback.set_responses(mock_responses.CHAT.build_response())
    server.set_responses(mock_responses.build_error_response(503))
    tap.configure_gateways({server.url: "openai", fallback.url: "groq"})
    send_call(server.url + PATH, lambda send: [send(), send("other", fallback.url + PATH)][1], build_request("answer"))
    fallback.stop()
    assert [(event.provider, sum_token_counters(event)) for event in events] == [("openai", None), ("groq", BILLED)]


@parametrize_client
def test_an_error_response_to_a_rewritten_request_has_one_event(server, events, send_call):
    server.set_responses(mock_responses.build_error_response(429))
    assert send_call(server.url + PATH, lambda send: send("rewritten"), build_request("answer")) == 429
    assert [(event.requested_model, event.http_status) for event in events] == [("rewritten", 429)]


def post_through_handler(url, handler, **request):
    return httpx2.Client(transport=httpx2.MockTransport(handler)).post(url, json=build_request("answer") | request)


def test_a_translation_to_another_api_is_counted_once(server, events):
    def translate(_):
        usage = requests.post(f"{server.url}/v1/messages", json=build_request("claude")).json()["usage"]
        counts = {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
        return httpx2.Response(200, json={"id": "generated", "model": "answer", "choices": [], "usage": counts})

    server.set_responses(mock_responses.MESSAGES.build_response())
    with tokenbook.running_cost() as running_cost:
        post_through_handler(server.url + PATH, translate)
    assert [(event.operation, sum_token_counters(event)) for event in events] == [("messages", BILLED)]
    assert running_cost.estimated_output_tokens == 7


def test_a_translated_stream_without_usage_is_counted_once(server, events):
    def translate(_):
        lines = requests.post(f"{server.url}/v1/messages", json=build_request("claude"), stream=True).iter_lines()
        chunks = (encode_sse(mock_responses.build_chat_chunk({"content": "text"})) for _ in lines)
        return httpx2.Response(200, headers={"content-type": SSE}, content=chunks)

    server.set_responses(mock_responses.MESSAGES.build_stream())
    post_through_handler(server.url + PATH, translate, stream=True)
    assert [(event.operation, sum_token_counters(event)) for event in events] == [("messages", BILLED)]


def test_a_stream_that_calls_the_provider_on_its_first_read_is_counted_once(server, events):
    def iter_frames():
        requests.post(f"{server.url}/v1/messages", json=build_request("claude"))
        yield from mock_responses.CHAT.build_stream().chunks

    server.set_responses(mock_responses.MESSAGES.build_response())
    response = httpx2.Response(200, headers={"content-type": SSE}, content=iter_frames())
    client = httpx2.Client(transport=httpx2.MockTransport(lambda _: response))
    with client.stream("POST", server.url + PATH, json=build_request("answer") | {"stream": True}) as stream:
        stream.read()
    assert [(event.operation, sum_token_counters(event)) for event in events] == [("messages", BILLED)]


def test_a_duplicate_leaves_no_marker_in_the_journal(server, journal, closed_port_address):
    tokenbook.init(url=f"http://{closed_port_address}")
    send_with_httpx(server.url + PATH, lambda send: send("rewritten"), build_request("answer"))
    journal_bytes = b"".join(path.read_bytes() for path in journal.rglob("*") if path.is_file())
    in_flight = {}
    assert len(frames.scan_frames(journal_bytes, in_flight).records) == 1
    assert (journal_bytes.count(b"\t?"), in_flight) == (2, {})


@pytest.mark.parametrize("usage", [mock_responses.CHAT_USAGE, None], ids=["same counts", "no usage"])
def test_a_guard_call_does_not_hide_a_call_through_an_untapped_library(server, events, usage):
    def guard_and_answer(_):
        requests.post(server.url + PATH, json=build_request("guard"))
        return httpx2.Response(200, json={"id": "other", "model": "answer", "choices": [], "usage": usage})

    post_through_handler(server.url + PATH, guard_and_answer)
    assert list_models(events) == ["answer", "guard"]


def test_a_response_from_an_untapped_fallback_is_another_attempt(server, events):
    def fall_back(request):
        requests.post(str(request.url), data=request.content)
        return httpx2.Response(200, json=mock_responses.CHAT.json_body)

    server.set_responses(mock_responses.build_error_response(503))
    post_through_handler(server.url + PATH, fall_back)
    assert list_attempts(events) == [(1, 503, None), (2, 200, BILLED)]


def test_a_client_in_a_thread_without_the_context_is_counted_once(server, events):
    def forward(request):
        with ThreadPoolExecutor(1) as pool:
            response = pool.submit(requests.post, str(request.url), json=json.loads(request.content)).result()
        return httpx2.Response(200, json=response.json())

    post_through_handler(server.url + PATH, forward)
    assert list_attempts(events) == [(1, 200, BILLED)]


def test_a_transport_that_redirects_to_a_proxy_keeps_the_provider_and_account(server, events):
    class ProxyTransport(httpx2.HTTPTransport):
        def handle_request(self, request):
            return super().handle_request(httpx2.Request("POST", server.url + PATH, content=request.content))

    tap.configure_gateways({})
    client = openai.OpenAI(api_key="dummy", http_client=httpx2.Client(transport=ProxyTransport(verify=TLS_CONTEXT)))
    client.base_url = "http://127.0.0.2:1/v1"
    tokenbook.wrap(client, provider="openai", account="prod")
    client.chat.completions.create(**build_request("answer"))
    assert [(event.provider, event.account) for event in events] == [("openai", "prod")]


def test_each_retry_of_urllib3_is_an_attempt(server, events):
    no_response = mock_responses.MockResponse([], status=None)
    server.set_responses(mock_responses.build_error_response(503), no_response, mock_responses.CHAT.build_response())
    session, retry = requests.Session(), urllib3.Retry(2, allowed_methods=None, status_forcelist=[503])
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    session.post(server.url + PATH, json=build_request("answer"))
    assert list_attempts(events) == [(1, 503, None), (2, None, None), (3, 200, BILLED)]
    assert len({event.call_id for event in events}) == 1


def test_a_redirect_through_a_custom_transport_is_not_an_attempt(server, events):
    redirect = mock_responses.MockResponse([b"{}"], status=307, headers={"location": f"/region{PATH}"})
    server.set_responses(redirect, mock_responses.CHAT.build_response())
    assert send_with_requests(server.url + PATH, lambda send: send(), build_request("answer")) == 200
    assert list_attempts(events) == [(1, 200, BILLED)]
