"""One multi-agent program, written for each framework. A builder imports its framework, which is slow.

`triage` has the tools `search`, which runs the sub-agent `reader`, and `lookup`, which calls the builder's `lookup`
function. After the turns of its script it passes control to `writer`. The session id of a run is its prompt.
"""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from tests.support.agent_programs import API_KEY, build_script, build_scripted_response, call_tool

MODEL = "gpt-4o"
SEARCH, LOOKUP = call_tool("search", query="$prompt"), call_tool("lookup", query="$prompt")


@dataclass
class Team:
    """Each function takes a prompt. `stream` returns an async iterator."""

    run: Callable
    stream: Callable
    run_sync: Callable


def build_lookup_tool(lookup):
    """Frameworks run a sync tool in a thread, and an async one in a task."""

    def call_lookup(query: str) -> str:
        """Look up."""
        lookup(query)
        return "found"

    async def await_lookup(query: str) -> str:
        """Look up."""
        await lookup(query)
        return "found"

    tool = await_lookup if inspect.iscoroutinefunction(lookup) else call_lookup
    tool.__name__ = "lookup"
    return tool


def build_openai_agents_team(clients, lookup, turns):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

    def create_agent(name, **options):
        return Agent(name=name, model=OpenAIResponsesModel(MODEL, clients.async_client), **options)

    triage = create_agent(
        "triage",
        instructions=build_script(*turns, [call_tool("transfer_to_writer")]),
        tools=[function_tool(build_lookup_tool(lookup))],
        handoffs=[create_agent("writer")],
    )
    reader = create_agent("reader")

    async def search(query: str) -> str:
        return (await Runner.run(reader, query)).final_output

    triage.tools.append(function_tool(search))
    return Team(
        lambda prompt: Runner.run(triage, prompt, run_config=RunConfig(group_id=prompt)),
        lambda prompt: Runner.run_streamed(triage, prompt, run_config={"group_id": prompt}).stream_events(),
        lambda prompt: Runner.run_sync(triage, prompt, run_config=RunConfig(group_id=prompt, tracing_disabled=True)),
    )


def create_langchain_model(clients):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        model=MODEL,
        api_key=API_KEY,
        base_url=clients.base_url,
        http_client=clients.sync_client._client,
        http_async_client=clients.async_client._client,
    )


def build_langgraph_team(clients, lookup, turns):
    from langchain.agents import create_agent
    from langchain_core.tools import StructuredTool
    from langgraph.graph import MessagesState, StateGraph

    model = create_langchain_model(clients)
    reader = create_agent(model, name="reader")

    def search(query: str) -> str:
        """Search."""
        return reader.invoke({"messages": [query]})["messages"][-1].content

    async def search_async(query: str) -> str:
        return (await reader.ainvoke({"messages": [query]}))["messages"][-1].content

    tools = [StructuredTool.from_function(search, search_async), build_lookup_tool(lookup)]
    builder = StateGraph(MessagesState)
    builder.add_node("triage", create_agent(model, tools, system_prompt=build_script(*turns), name="triage"))
    builder.add_node("writer", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph = builder.set_entry_point("triage").add_edge("triage", "writer").compile()

    def bind_arguments(method, **options):
        return lambda prompt: method({"messages": [prompt]}, {"configurable": {"thread_id": prompt}}, **options)

    stream = bind_arguments(graph.astream, stream_mode="messages", subgraphs=True)
    return Team(bind_arguments(graph.ainvoke), stream, bind_arguments(graph.invoke))


def create_pydantic_ai_model(clients):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=clients.async_client))


def build_pydantic_ai_team(clients, lookup, turns):
    from pydantic_ai import Agent

    model = create_pydantic_ai_model(clients)
    reader, writer = Agent(model, name="reader"), Agent(model, name="writer")

    async def search(query: str) -> str:
        return (await reader.run(query)).output

    async def hand_off(query: str) -> str:
        return (await writer.run(query)).output

    triage = Agent(
        model,
        name="triage",
        instructions=build_script(*turns, [call_tool("final_result", query="$prompt")]),
        tools=[search, build_lookup_tool(lookup)],
        output_type=hand_off,
    )

    async def stream(prompt):
        async with triage.iter(prompt, conversation_id=prompt) as run:
            async for node in run:
                yield node
                if Agent.is_model_request_node(node):
                    async with node.stream(run.ctx) as events:
                        async for event in events:
                            yield event

    return Team(
        lambda prompt: triage.run(prompt, conversation_id=prompt),
        stream,
        lambda prompt: triage.run_sync(prompt, conversation_id=prompt),
    )


def create_llama_index_model(clients):
    from llama_index.llms.openai import OpenAI

    return OpenAI(
        model=MODEL, api_key=API_KEY, openai_client=clients.sync_client, async_openai_client=clients.async_client
    )


def build_llama_index_team(clients, lookup, turns):
    from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
    from llama_index.core.memory import ChatMemoryBuffer

    class SessionMemory(ChatMemoryBuffer):
        """Has a `session_id` like `Memory`, without its database and tokenizer."""

        session_id: str | None = None

    def create_agent(name, **options):
        return FunctionAgent(name=name, description=name, llm=create_llama_index_model(clients), **options)

    def start_run(workflow, prompt, session_id=None):
        return workflow.run(
            prompt, memory=SessionMemory(session_id=session_id, token_limit=9999, tokenizer_fn=str.split)
        )

    reader = create_agent("reader", streaming=False)

    async def search(query: str) -> str:
        """Search."""
        return str(await start_run(reader, query))

    script = build_script(*turns, [call_tool("handoff", to_agent="writer", reason="done")])
    triage = create_agent("triage", system_prompt=script, tools=[search, build_lookup_tool(lookup)])
    workflow = AgentWorkflow([triage, create_agent("writer")], root_agent="triage")

    async def run(prompt):
        return await start_run(workflow, prompt, prompt)

    async def stream(prompt):
        handler = start_run(workflow, prompt, prompt)
        async for event in handler.stream_events():
            yield event
        await handler

    return Team(run, stream, lambda prompt: asyncio.run(run(prompt)))


TEAM_BUILDERS = {
    "openai-agents": build_openai_agents_team,
    "langgraph": build_langgraph_team,
    "pydantic-ai": build_pydantic_ai_team,
    "llama-index": build_llama_index_team,
}


class Clients:
    """OpenAI clients that all models share. Without a `base_url`, a mock transport answers as the provider does."""

    def __init__(self, base_url=None):
        import httpx2
        import openai

        def respond(request):
            response = build_scripted_response(request.content)
            headers = {"content-type": response.content_type, **response.headers}
            return httpx2.Response(200, headers=headers, content=b"".join(response.chunks))

        transport = None if base_url else httpx2.MockTransport(respond)
        self.base_url = base_url = base_url or "http://127.0.0.1/v1"
        options = {"verify": False, "trust_env": False, "transport": transport}  # loads no CA certificates
        self.sync_client = openai.OpenAI(base_url=base_url, api_key=API_KEY, http_client=httpx2.Client(**options))
        self.async_client = openai.AsyncOpenAI(
            base_url=base_url, api_key=API_KEY, http_client=httpx2.AsyncClient(**options)
        )

    def call_model(self, prompt):
        self.sync_client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": prompt}])
