"""A multi-tenant RAG app that calls the fake provider through the real OpenAI and Anthropic SDKs."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import anthropic
import httpx2
import openai

import tokenbook
from tokenbook_console.demo.answer_specs import AnswerSpec, generate_answer_specs

SEARCH_COST_USD = "0.00002"
"""Recorded once for each answer. The tap does not meter this spend, and it is not in the fake provider's ledger."""

_DUMMY_API_KEY = "not-a-real-key"
_API_STATUS_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


class _Clients(NamedTuple):
    openai: Any
    anthropic: Any


def send_traffic(provider_url: str, *, answer_count: int, seed: int) -> None:
    """Make three SDK calls and one vector search per answer. The caller calls `tokenbook.init` and `flush`."""
    specs = list(generate_answer_specs(answer_count, seed))
    clients = _create_clients(provider_url, openai.OpenAI, anthropic.Anthropic, httpx2.Client)
    with clients.openai, clients.anthropic:
        for answer in specs:
            if not answer.asynchronous:
                _run_answer(clients, answer)
    asyncio.run(_serve_tenants(provider_url, [answer for answer in specs if answer.asynchronous]))


async def _serve_tenants(provider_url: str, specs: Sequence[AnswerSpec]) -> None:
    clients = _create_clients(provider_url, openai.AsyncOpenAI, anthropic.AsyncAnthropic, httpx2.AsyncClient)

    async def serve_tenant(tenant: str) -> None:
        for answer in specs:
            if answer.tenant == tenant:
                await _run_answer_async(clients, answer)

    async with clients.openai, clients.anthropic:
        await asyncio.gather(*map(serve_tenant, {answer.tenant for answer in specs}))


def create_openai_client(url: str, sdk_class: Any = openai.OpenAI, http_class: Any = httpx2.Client) -> Any:
    return _create_client("openai", f"{url}/v1", sdk_class, http_class)


def _create_clients(url: str, openai_class: Any, anthropic_class: Any, http_class: Any) -> _Clients:
    anthropic_client = _create_client("anthropic", url, anthropic_class, http_class)
    return _Clients(create_openai_client(url, openai_class, http_class), anthropic_client)


def _create_client(provider: str, base_url: str, sdk_class: Any, http_class: Any) -> Any:
    """The HTTP client ignores proxy variables, and an explicit key keeps the SDK from reading a real one."""
    client = sdk_class(base_url=base_url, api_key=_DUMMY_API_KEY, http_client=http_class(trust_env=False, timeout=60))
    return tokenbook.wrap(client, provider=provider)


def _run_answer(clients: _Clients, answer: AnswerSpec) -> None:
    for step, call in _iter_sdk_calls(clients, answer):
        with _enter_step(answer, step):
            response = call()
            if step == "generate" and answer.streamed:
                with response:
                    chunk_count = 0
                    for event in response:
                        chunk_count += _is_text_chunk(answer, event)
                        if 0 < answer.fault.cancel_after_chunks <= chunk_count:
                            break


async def _run_answer_async(clients: _Clients, answer: AnswerSpec) -> None:
    for step, call in _iter_sdk_calls(clients, answer):
        with _enter_step(answer, step):
            response = await call()
            if step == "generate" and answer.streamed:
                async with response:
                    chunk_count = 0
                    async for event in response:
                        chunk_count += _is_text_chunk(answer, event)
                        if 0 < answer.fault.cancel_after_chunks <= chunk_count:
                            break


@contextmanager
def _enter_step(answer: AnswerSpec, step: str) -> Iterator[None]:
    labels = {"tenant": answer.tenant, "user_id": answer.user_id, "trace_id": answer.trace_id, "step": step}
    labels |= {"feature": answer.feature.name, "workflow": "rag-answer", "prompt_version": answer.prompt_version}
    expected_errors = _API_STATUS_ERRORS if step == "generate" and answer.fault.error_statuses else ()
    with tokenbook.tags(**labels), suppress(*expected_errors):
        yield


def _iter_sdk_calls(clients: _Clients, answer: AnswerSpec) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yield each step's name and its SDK call. The vector search is recorded between the first two."""
    embed = partial(clients.openai.embeddings.create, model="text-embedding-3-small", input=answer.question)
    yield "embed", partial(embed, extra_headers=_build_demo_headers(answer, "embed"))

    with _enter_step(answer, "search"):
        tokenbook.record(provider="pinecone", category="vector_search", cost_usd=SEARCH_COST_USD)

    candidates = "\n".join([answer.question, *(chunk[:400] for chunk in answer.chunks)])
    messages = [{"role": "system", "content": "Rank the passages."}, {"role": "user", "content": candidates}]
    rerank = partial(clients.openai.chat.completions.create, model="gpt-4.1-nano", max_completion_tokens=24)
    yield "rerank", partial(rerank, messages=messages, extra_headers=_build_demo_headers(answer, "rerank"))

    headers = _build_demo_headers(answer, "generate")
    headers["x-demo-fault"] = answer.fault.error_statuses
    headers["x-demo-stall-after"] = str(answer.fault.cancel_after_chunks)
    generate = _build_generation_call(clients, answer)
    yield "generate", partial(generate, model=answer.feature.model, stream=answer.streamed, extra_headers=headers)


def _build_generation_call(clients: _Clients, answer: AnswerSpec) -> Callable[..., Any]:
    user_message = {"role": "user", "content": "\n\n".join([*answer.chunks, answer.question])}
    match answer.feature.api:
        case "chat":
            options = {"stream_options": {"include_usage": True}} if answer.streamed else {}
            messages = [{"role": "system", "content": answer.system_prompt}, user_message]
            return partial(clients.openai.chat.completions.create, messages=messages, **options)
        case "responses":
            create = clients.openai.responses.create
            return partial(create, instructions=answer.system_prompt, input=[user_message], reasoning={"effort": "low"})
        case "messages":
            system = [{"type": "text", "text": answer.system_prompt, "cache_control": {"type": "ephemeral"}}]
            return partial(clients.anthropic.messages.create, system=system, messages=[user_message], max_tokens=1024)


def _build_demo_headers(answer: AnswerSpec, step: str) -> dict[str, str]:
    return {"x-demo-tenant": answer.tenant, "x-demo-feature": answer.feature.name, "x-demo-step": step}


def _is_text_chunk(answer: AnswerSpec, event: Any) -> bool:
    if answer.feature.api == "chat":
        return bool(event.choices and event.choices[0].delta.content)
    return event.type in ("response.output_text.delta", "content_block_delta")
