"""Adapters for the real SDKs: `connect(url, timeout, retries)` returns a client; `call(client, stream)` calls it."""

import asyncio
import inspect
import json
import ssl
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

from tests.producers.tap import mock_responses

MODEL = "requested"
PROMPT = "Name three rivers, briefly."
MESSAGES = [{"role": "user", "content": PROMPT}]
API_KEY = "dummy-key"
TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # saves each client from loading the system certificates


@dataclass
class Sdk:
    name: str
    responses: mock_responses.ResponseFactory
    connect: Callable
    call: Callable
    supports_retries: bool = True

    @property
    def is_async(self):
        return "async" in self.name


def make_stainless_connector(package, class_name, path="", http="httpx2", **options):
    def connect(url, timeout=30, retries=0):
        library = import_module(http)
        http_client = (library.AsyncClient if class_name.startswith("Async") else library.Client)(verify=TLS_CONTEXT)
        create_client = partial(getattr(import_module(package), class_name), **(options or {"api_key": API_KEY}))
        return create_client(base_url=url + path, timeout=timeout, max_retries=retries, http_client=http_client)

    return connect


def make_google_adapter(is_async, aiohttp=False):
    def connect(url, timeout=30, retries=0):
        import httpx2
        from google import genai

        options = {
            "base_url": url,
            "timeout": int(timeout * 1000),
            "client_args": {"verify": TLS_CONTEXT},
            "async_client_args": {"verify": TLS_CONTEXT, "ssl": TLS_CONTEXT},
            "retry_options": {"attempts": retries + 1, "initial_delay": 0.001, "max_delay": 0.001, "jitter": 0.001},
        }
        if is_async and not aiohttp:
            options["httpx_async_client"] = httpx2.AsyncClient(verify=TLS_CONTEXT)
        return genai.Client(api_key=API_KEY, http_options=options)

    def call(client, stream):
        models = client.aio.models if is_async else client.models
        return (models.generate_content_stream if stream else models.generate_content)(model=MODEL, contents=PROMPT)

    return connect, call


@cache
def _get_boto_session():
    return import_module("boto3").Session(
        aws_access_key_id=API_KEY, aws_secret_access_key=API_KEY, region_name="eu-west-1"
    )


def connect_boto(url, timeout=30, retries=0):
    from botocore.config import Config

    config = Config(read_timeout=timeout, retries={"mode": "standard", "total_max_attempts": retries + 1})
    return _get_boto_session().client("bedrock-runtime", endpoint_url=url, config=config)


def call_converse(client, stream):
    request = {"modelId": MODEL, "messages": [{"role": "user", "content": [{"text": PROMPT}]}]}
    return client.converse_stream(**request)["stream"] if stream else client.converse(**request)["output"]


def call_invoke_model(client, stream):
    request = {"modelId": MODEL, "body": json.dumps({"messages": MESSAGES, "max_tokens": 9})}
    if stream:
        return client.invoke_model_with_response_stream(**request)["body"]
    return json.load(client.invoke_model(**request)["body"])


def make_cohere_adapter(is_async):
    def connect(url, timeout=30, retries=0):
        import cohere
        import httpx

        client_type = cohere.AsyncClientV2 if is_async else cohere.ClientV2
        http_client = (httpx.AsyncClient if is_async else httpx.Client)(verify=TLS_CONTEXT)
        return client_type(API_KEY, base_url=url, timeout=timeout, max_retries=retries, httpx_client=http_client)

    def call(client, stream):
        return (client.chat_stream if stream else client.chat)(model=MODEL, messages=MESSAGES)

    return connect, call


def make_mistral_adapter(is_async):
    def connect(url, timeout=30, retries=0):
        import httpx2
        from mistralai.client import Mistral

        clients = {"client": httpx2.Client(verify=TLS_CONTEXT), "async_client": httpx2.AsyncClient(verify=TLS_CONTEXT)}
        return Mistral(api_key=API_KEY, server_url=url, timeout_ms=int(timeout * 1000), **clients)

    def call(client, stream):
        method = ("stream" if stream else "complete") + ("_async" if is_async else "")
        return getattr(client.chat, method)(model=MODEL, messages=MESSAGES)

    return connect, call


def make_ollama_connector(class_name):
    def connect(url, timeout=30, retries=0):
        return getattr(import_module("ollama"), class_name)(url, timeout=timeout, verify=TLS_CONTEXT)

    return connect


def call_chat_completions(client, stream):
    return client.chat.completions.create(model=MODEL, messages=MESSAGES, stream=stream)


def call_responses(client, stream):
    return client.responses.create(model=MODEL, input=PROMPT, stream=stream)


def call_messages(client, stream):
    return client.messages.create(model=MODEL, messages=MESSAGES, max_tokens=9, stream=stream)


def call_ollama_chat(client, stream):
    return client.chat(MODEL, MESSAGES, stream=stream)


_AWS_OPTIONS = {"aws_access_key": API_KEY, "aws_secret_key": API_KEY, "aws_region": "eu-west-1"}
_VERTEX_OPTIONS = {"access_token": API_KEY, "project_id": "project", "region": "europe-west1"}
_connect_openai = make_stainless_connector("openai", "OpenAI", "/v1")
_connect_openai_async = make_stainless_connector("openai", "AsyncOpenAI", "/v1")
_connect_anthropic = make_stainless_connector("anthropic", "Anthropic")
_connect_anthropic_async = make_stainless_connector("anthropic", "AsyncAnthropic")
_connect_anthropic_bedrock = make_stainless_connector("anthropic", "AnthropicBedrock", **_AWS_OPTIONS)
_connect_anthropic_vertex = make_stainless_connector("anthropic", "AnthropicVertex", "/v1", **_VERTEX_OPTIONS)
_connect_groq = make_stainless_connector("groq", "Groq", http="httpx")
_connect_groq_async = make_stainless_connector("groq", "AsyncGroq", http="httpx")
_connect_ollama = make_ollama_connector("Client")
_connect_ollama_async = make_ollama_connector("AsyncClient")
SDKS = [
    Sdk("openai-chat", mock_responses.CHAT, _connect_openai, call_chat_completions),
    Sdk("openai-chat-async", mock_responses.CHAT, _connect_openai_async, call_chat_completions),
    Sdk("openai-responses", mock_responses.RESPONSES, _connect_openai, call_responses),
    Sdk("openai-responses-async", mock_responses.RESPONSES, _connect_openai_async, call_responses),
    Sdk("anthropic", mock_responses.MESSAGES, _connect_anthropic, call_messages),
    Sdk("anthropic-async", mock_responses.MESSAGES, _connect_anthropic_async, call_messages),
    Sdk("anthropic-bedrock", mock_responses.INVOKE, _connect_anthropic_bedrock, call_messages),
    Sdk("anthropic-vertex", mock_responses.MESSAGES, _connect_anthropic_vertex, call_messages),
    Sdk("google", mock_responses.GEMINI, *make_google_adapter(False)),
    Sdk("google-async", mock_responses.GEMINI, *make_google_adapter(True)),
    Sdk("google-async-aiohttp", mock_responses.GEMINI, *make_google_adapter(True, aiohttp=True)),
    Sdk("boto3-converse", mock_responses.CONVERSE, connect_boto, call_converse),
    Sdk("boto3-invoke", mock_responses.INVOKE, connect_boto, call_invoke_model),
    Sdk("groq", mock_responses.CHAT, _connect_groq, call_chat_completions),
    Sdk("groq-async", mock_responses.CHAT, _connect_groq_async, call_chat_completions),
    Sdk("cohere", mock_responses.COHERE, *make_cohere_adapter(False)),
    Sdk("cohere-async", mock_responses.COHERE, *make_cohere_adapter(True)),
    Sdk("mistral", mock_responses.CHAT, *make_mistral_adapter(False), supports_retries=False),
    Sdk("mistral-async", mock_responses.CHAT, *make_mistral_adapter(True), supports_retries=False),
    Sdk("ollama", mock_responses.OLLAMA, _connect_ollama, call_ollama_chat, supports_retries=False),
    Sdk("ollama-async", mock_responses.OLLAMA, _connect_ollama_async, call_ollama_chat, supports_retries=False),
]
SDKS_BY_NAME = {sdk.name: sdk for sdk in SDKS}


async def await_if_awaitable(value):
    return await value if inspect.isawaitable(value) else value


async def iter_stream(stream):
    if hasattr(stream, "__aiter__"):
        async for item in stream:
            yield item
    else:
        for item in stream:
            yield item


async def close_stream(stream):
    if hasattr(stream, "aclose") or hasattr(stream, "close"):
        await await_if_awaitable((getattr(stream, "aclose", None) or stream.close)())
    else:
        await await_if_awaitable((getattr(stream, "__aexit__", None) or stream.__exit__)(None, None, None))


def run_scenario(sdk, url, scenario, **options):
    """Return `await scenario(client)`. A synchronous SDK blocks the event loop."""

    async def main():
        client = sdk.connect(url, **options)
        async with AsyncExitStack() as stack:
            if sdk.name == "google-async-aiohttp":
                stack.push_async_callback(client.aio.aclose)
            return await scenario(client)

    return asyncio.run(main())
