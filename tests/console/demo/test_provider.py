from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest

from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.provider import FakeProvider

QUESTION = [{"role": "user", "content": "When is my refund due?"}]


@pytest.fixture
def provider():
    with FakeProvider() as provider:
        yield provider


@pytest.fixture
def openai_client(provider):
    with openai.OpenAI(
        base_url=f"{provider.url}/v1", api_key="k", http_client=httpx2.Client(trust_env=False)
    ) as client:
        yield client


@pytest.fixture
def anthropic_client(provider):
    with anthropic.Anthropic(base_url=provider.url, api_key="k", http_client=httpx2.Client(trust_env=False)) as client:
        yield client


def test_an_entry_has_the_request_id_labels_and_cost(provider, openai_client):
    labels = {"x-demo-tenant": "acme", "x-demo-feature": "search", "x-demo-step": "embed"}
    response = openai_client.embeddings.create(
        model="text-embedding-3-small", input=["word" * 30, "word" * 20], extra_headers=labels
    )
    [entry] = provider.ledger
    assert (len(response.data), response.usage.prompt_tokens) == (2, 50)
    assert (entry.request_id, entry.tenant, entry.feature, entry.step) == (response._request_id, *labels.values())
    assert (entry.cost_usd, entry.usage_sent) == (Decimal("0.000001"), True)


@pytest.mark.parametrize("include_usage", [True, False])
def test_a_chat_stream_reports_usage_only_on_request_and_is_always_billed(provider, openai_client, include_usage):
    response = openai_client.chat.completions.create(model="gpt-5.2", messages=QUESTION)
    options = {"include_usage": include_usage}
    chunks = list(
        openai_client.chat.completions.create(model="gpt-5.2", messages=QUESTION, stream=True, stream_options=options)
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert text == response.choices[0].message.content
    assert [chunk.usage for chunk in chunks if chunk.usage] == [response.usage] * include_usage
    first, second = provider.ledger
    assert (second.tokens, second.usage_sent) == (first.tokens, include_usage)
    assert first.tokens.output == response.usage.completion_tokens


def test_the_responses_stream_helper_assembles_a_response_with_reasoning(provider, openai_client):
    with openai_client.responses.stream(model="gpt-5.2", input="Why?", reasoning={"effort": "low"}) as stream:
        response = stream.get_final_response()
    [entry] = provider.ledger
    assert response.output_text.startswith("This reply is synthetic")
    assert response.usage.output_tokens == entry.tokens.output > entry.tokens.reasoning
    assert response.usage.output_tokens_details.reasoning_tokens == entry.tokens.reasoning > 0


def test_the_messages_stream_helper_reports_a_cache_write_and_then_a_read(provider, anthropic_client):
    system = [{"type": "text", "text": "word" * 2000, "cache_control": {"type": "ephemeral"}}]
    request = {"model": "claude-sonnet-5", "max_tokens": 50, "system": system, "messages": QUESTION}
    first = anthropic_client.messages.create(**request)
    with anthropic_client.messages.stream(**request) as stream:
        second = stream.get_final_message().usage
    written, read = provider.ledger
    assert first._request_id == written.request_id
    assert first.usage.cache_creation_input_tokens == second.cache_read_input_tokens == 2003
    assert (second.input_tokens, second.cache_creation_input_tokens, second.output_tokens) == (8, 0, 50)
    assert written.cost_usd == Decimal("0.0055235")  # 8 x $2 + 2,003 x $2.50 + 50 x $10, per million tokens
    assert read.cost_usd == Decimal("0.0009166")


def test_a_cancelled_stream_is_billed_for_the_generated_tokens(provider, anthropic_client):
    request = {"model": "claude-sonnet-5", "max_tokens": 999, "messages": QUESTION}
    with anthropic_client.messages.stream(**request, extra_headers={"x-demo-stall-after": "2"}) as stream:
        next(stream.text_stream), next(stream.text_stream)
    [entry] = provider.ledger
    assert (entry.status, entry.usage_sent) == ("cancelled", False)
    assert (entry.tokens, entry.reported_tokens) == (TokenCounts(8, output=32), TokenCounts(8, output=1))
    assert (entry.cost_usd, entry.reported_cost_usd) == (Decimal("0.000336"), Decimal("0.000026"))


def test_the_sdk_retries_and_only_the_success_is_billed(provider, openai_client):
    openai_client.chat.completions.create(model="gpt-5.2", messages=QUESTION, extra_headers={"x-demo-fault": "429,500"})
    attempts = [(entry.http_status, entry.cost_usd > 0) for entry in provider.ledger]
    assert attempts == [(429, False), (500, False), (200, True)]


@pytest.mark.parametrize(
    ("overrides", "error_class"),
    [({"model": "gpt-5.2"}, anthropic.NotFoundError), ({"messages": [7]}, anthropic.BadRequestError)],
)
def test_an_invalid_request_is_neither_retried_nor_billed(provider, anthropic_client, overrides, error_class):
    with pytest.raises(error_class):
        anthropic_client.messages.create(
            **{"model": "claude-sonnet-5", "max_tokens": 9, "messages": QUESTION} | overrides
        )
    assert [(entry.status, entry.cost_usd) for entry in provider.ledger] == [("error", 0)]
