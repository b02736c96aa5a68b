"""Calls each framework as its documentation does. Runs in a subprocess, because the imports are slow."""

import asyncio
import inspect
import os
import sys
from contextlib import suppress

import tokenbook
from tests.producers.tap.sdks import API_KEY, MESSAGES, PROMPT, await_if_awaitable


async def collect_stream(stream):
    return [item async for item in (await stream if inspect.isawaitable(stream) else stream)]


def iter_langchain_calls(url):
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    gpt = ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key=API_KEY)
    claude = ChatAnthropic(model="claude-haiku-4-5", base_url=url, api_key=API_KEY)
    yield lambda: gpt.invoke(PROMPT)
    yield lambda: collect_stream(gpt.astream(PROMPT))
    yield lambda: list(claude.stream(PROMPT))
    yield lambda: claude.ainvoke(PROMPT)


def iter_llama_index_calls(url):
    from llama_index.llms.openai import OpenAI

    llm = OpenAI(model="gpt-4o", api_base=f"{url}/v1", api_key=API_KEY)
    yield lambda: llm.complete(PROMPT)
    yield lambda: list(llm.stream_complete(PROMPT))
    yield lambda: llm.acomplete(PROMPT)


def iter_pydantic_ai_calls(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=API_KEY)))

    async def run_streaming_agent():
        async with agent.run_stream(PROMPT) as result:
            await result.get_output()

    yield lambda: agent.run(PROMPT)
    yield run_streaming_agent


def iter_litellm_calls(url):
    import litellm

    litellm.telemetry = False
    gpt = {"model": "openai/gpt-4o", "api_base": f"{url}/v1", "api_key": API_KEY, "messages": MESSAGES}
    claude = {**gpt, "model": "anthropic/claude-haiku-4-5", "api_base": url}
    yield lambda: litellm.completion(**gpt)
    yield lambda: litellm.acompletion(**gpt)
    yield lambda: collect_stream(litellm.acompletion(**gpt, stream=True))
    yield lambda: list(litellm.completion(**claude, stream=True))
    yield lambda: litellm.acompletion(**claude)
    yield lambda: collect_stream(litellm.acompletion(**claude, stream=True))


async def check_error_in_refusal_handler_is_preserved(url):
    import litellm

    litellm.suppress_debug_info = True
    request = {"model": "openai/gpt-4o", "api_base": f"{url}/v1", "api_key": API_KEY, "messages": MESSAGES}
    try:
        with tokenbook.limit(input_tokens=1):
            litellm.completion(**request, num_retries=3)
    except tokenbook.LimitExceeded:
        with suppress(litellm.BadRequestError):
            litellm.completion(**request | {"model": "nobody/nothing"})


def reject_non_loopback_lookup(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError("a framework tried to resolve a non-loopback host")


def main(url):
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", LITELLM_OFFLINE_MODE="True")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    sys.addaudithook(reject_non_loopback_lookup)

    async def call_all_frameworks():
        for iter_calls in (iter_langchain_calls, iter_llama_index_calls, iter_pydantic_ai_calls, iter_litellm_calls):
            for index, call in enumerate(iter_calls(url)):
                step = f"{iter_calls.__name__}-{index}"
                print("step", step, flush=True)
                with tokenbook.tags(step=step):
                    await await_if_awaitable(call())
                try:
                    with tokenbook.limit(input_tokens=1):
                        await await_if_awaitable(call())
                except tokenbook.LimitExceeded:
                    print("refused", step, flush=True)
        await check_error_in_refusal_handler_is_preserved(url)

    asyncio.run(call_all_frameworks())
