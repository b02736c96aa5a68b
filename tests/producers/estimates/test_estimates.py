import json
import pickle
from decimal import Decimal

import pytest

import tokenbook
from tests.producers.dialects.replay import replay_response
from tests.producers.tap import mock_responses, sdks
from tokenbook import delivery
from tokenbook.estimates import calls

REQUEST = {"model": "requested-model", "messages": sdks.MESSAGES}


def price_usage(fields):
    """A cent for each input token, a dollar for each output token, and a window of 100."""
    if fields["model"] == "unlisted":
        return None, None
    return Decimal(fields["billed_input_tokens"]) / 100 + fields.get("billed_output_tokens", 0), 100


@pytest.fixture
def create_completion(server, events):
    server.set_responses(mock_responses.CHAT.build_response())
    return sdks.SDKS_BY_NAME["openai-chat"].connect(server.url).chat.completions.create


def test_a_request_fits_if_input_plus_output_cap_is_within_the_context_window():
    tokens = tokenbook.estimate_request(REQUEST).estimated_input_tokens
    assert 11 <= tokens <= 15
    fitting = tokenbook.estimate_request(
        REQUEST | {"max_tokens": 100 - tokens, "n": 2}, provider="any", pricer=price_usage
    )
    assert (fitting.estimated_to_fit, fitting.estimated_cost_usd) == (True, Decimal(tokens) / 100 + 2 * (100 - tokens))
    oversized = tokenbook.estimate_request(REQUEST | {"max_tokens": 101 - tokens}, context_window=100)
    assert oversized.estimated_to_fit is False
    assert tokenbook.estimate_request(REQUEST).estimated_to_fit is None


def test_every_active_limit_applies_and_only_inside_its_block(create_completion, server):
    @tokenbook.limit(cost_usd=10, pricer=price_usage)
    def send_request(max_tokens):
        with tokenbook.limit(cost_usd=1000, pricer=price_usage):
            return create_completion(**REQUEST, max_tokens=max_tokens)

    send_request(9)
    with pytest.raises(tokenbook.Refused, match=r"estimated at 10\.1\d?, over its cost_usd limit of 10\.") as caught:
        send_request(10)
    assert pickle.loads(pickle.dumps(caught.value)).estimate.output_cap == 10
    create_completion(**REQUEST, max_tokens=10)
    assert len(server.requests) == 2


def test_a_limit_passed_to_init_covers_every_thread(server, events_api, monkeypatch):
    monkeypatch.setattr(calls, "process_limit", None)
    tokenbook.init(limit=tokenbook.limit(context_window=5))
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url)
    with tokenbook.ThreadPoolExecutor() as pool:
        assert pool.submit(sdks.call_chat_completions, client, False).exception().limit == "context_window"
    assert delivery.flush_events(60)
    assert ([json.loads(line)["status"] for line in events_api.lines], server.requests) == (["refused"], [])


def test_a_request_that_cannot_be_checked_is_sent(create_completion, server, get_log_messages):
    with tokenbook.limit(cost_usd=0, fit_context=True, pricer=price_usage):
        create_completion(**REQUEST | {"model": "unlisted"})
    assert len(get_log_messages()) == 2
    with tokenbook.limit(context_window=100):  # the context window applies to each text separately
        sdks.SDKS_BY_NAME["openai-chat"].connect(server.url).post(
            "/embeddings", body={"model": "requested-model", "input": [sdks.PROMPT] * 100}, cast_to=object
        )
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "options",
    [{}, {"cost_usd": 1}, {"fit_context": True}, {"input_tokens": "5"}, {"cost_usd": "nan", "pricer": price_usage}],
)
def test_invalid_limit_options_are_rejected(options):
    with pytest.raises(ValueError, match=r"need|must"):
        tokenbook.limit(**options)


@pytest.mark.parametrize(
    "name", ["openai-responses", "anthropic-async", "google", "boto3-converse", "cohere", "ollama"]
)
def test_a_running_cost_estimates_a_partial_stream_and_ends_with_the_reported_usage(name, server, events):
    sdk = sdks.SDKS_BY_NAME[name]

    async def check_running_cost(client):
        server.set_responses(sdk.responses.build_stream())
        async with tokenbook.running_cost(price_usage) as completed:
            async for _ in sdks.iter_stream(await sdks.await_if_awaitable(sdk.call(client, True))):
                pass
        assert (completed.estimated_input_tokens, completed.estimated_cost_usd) == (11, Decimal("7.11"))

        server.set_responses(sdk.responses.build_truncated_stream("stall"))
        with tokenbook.running_cost(price_usage) as running:
            stream = await sdks.await_if_awaitable(sdk.call(client, True))
            async for _ in sdks.iter_stream(stream):
                if running.estimated_output_tokens > 1:
                    break
        partial_cost = running.estimated_cost_usd
        assert (len(events), 3 < partial_cost < 7) == (1, True)
        await sdks.close_stream(stream)
        assert running.estimated_cost_usd == partial_cost

    sdks.run_scenario(sdk, server.url, check_running_cost)


def test_a_running_cost_sums_calls_excludes_rejections_and_is_none_if_any_is_unpriced(server, events):
    server.set_responses(mock_responses.build_error_response(429), mock_responses.CHAT.build_response())
    client = sdks.SDKS_BY_NAME["openai-chat"].connect(server.url, retries=1)
    with tokenbook.running_cost(price_usage) as priced, tokenbook.running_cost(lambda _: (None, None)) as unpriced:
        sdks.call_chat_completions(client, False)
        sdks.call_chat_completions(client, False)
    sdks.call_chat_completions(client, False)
    assert (priced.estimated_cost_usd, unpriced.estimated_cost_usd) == (Decimal("14.22"), None)
    assert unpriced.estimated_output_tokens == 14


def test_estimates_use_the_region_and_the_completion_window():
    dimensions = []

    def record_dimensions(fields):
        dimensions.append((fields.get("region"), fields.get("price_context")))
        return Decimal(0), None

    request = REQUEST | {"background_options": {"completion_window": "8h"}}
    tokenbook.estimate_request(request, provider="openai", region="eu", pricer=record_dimensions)
    with tokenbook.limit(cost_usd=1, pricer=record_dimensions), tokenbook.running_cost(record_dimensions) as cost:
        body = {"usage": {"input_tokens": 5, "output_tokens": 1}}
        replay_response("https://eu.api.openai.com/v1/responses", body, request=request)
    assert cost.estimated_cost_usd == 0
    tokenbook.estimate_request(REQUEST | {"inference_geo": "us"}, provider="anthropic", pricer=record_dimensions)
    assert dimensions == [*[("eu", "completion_window=8h")] * 3, ("us", None)]
