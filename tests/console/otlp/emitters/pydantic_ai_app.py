"""Runs one pydantic-ai agent for each case on standard input. The exporter reads its settings from OTEL_*."""

import asyncio
import json
import sys
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from pydantic_ai import Agent, AgentRunError, Embedder
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.native_tools import AdvisorTool, CodeExecutionTool, FileSearchTool
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

PROMPT = "the launch code is swordfish"
TOOLS_BY_CASE = {
    "advisor": AdvisorTool(model="claude-opus-4-6"),
    "code execution": CodeExecutionTool(),
    "file search": FileSearchTool(file_store_ids=["vs_1"]),
}
MODEL_CLASSES = {
    "chat": (OpenAIChatModel, OpenAIProvider),
    "responses": (OpenAIResponsesModel, OpenAIProvider),
    "embeddings": (OpenAIEmbeddingModel, OpenAIProvider),
    "messages": (AnthropicModel, AnthropicProvider),
    "generate_content": (GoogleModel, GoogleProvider),
}


async def run_case(case):
    model_class, provider_class = MODEL_CLASSES[case["api"]]
    url = case["url"] if provider_class is OpenAIProvider else case["url"].removesuffix("/v1")
    model = model_class(case["model"], provider=provider_class(base_url=url, api_key="dummy"))
    if case["api"] == "embeddings":
        await Embedder(model, instrument=True).embed_query(PROMPT)
        return
    tools = [NativeTool(TOOLS_BY_CASE[case["name"]])] if case["name"] in TOOLS_BY_CASE else []
    agent = Agent(model, capabilities=tools, model_settings={"max_tokens": 9000}, retries=0)
    if case["stream"]:
        async with agent.run_stream(PROMPT) as result:
            await result.get_output()
    else:
        await agent.run(PROMPT)


async def run_nested_agents(case):
    """`TestModel` calls each tool once, and then answers."""
    model = OpenAIChatModel(case["model"], provider=OpenAIProvider(base_url=case["url"], api_key="dummy"))
    triage = Agent(TestModel(), name="triage")

    @triage.tool_plain
    async def search() -> str:
        return (await Agent(model, name="reader").run(PROMPT)).output

    with trace.get_tracer("app").start_as_current_span("request", attributes={"user.id": "nested agents"}):
        await triage.run(PROMPT, conversation_id="conversation-1")


async def main(cases):
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(tracer_provider)
    Agent.instrument_all()
    for case in cases:
        span = trace.get_tracer("app").start_as_current_span("request", attributes={"user.id": case["name"]})
        with span, suppress(AgentRunError):
            await run_case(case)
    await run_nested_agents(next(case for case in cases if case["name"] == "chat"))
    assert tracer_provider.force_flush()


if __name__ == "__main__":
    asyncio.run(main(json.load(sys.stdin)))
