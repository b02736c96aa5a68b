"""A looping agent of each framework is stopped by its first refusal, whatever error handling is configured."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tokenbook
from tests.producers.tap.conftest import events, get_log_messages  # noqa: F401
from tests.support.agent_programs import OFFLINE_VARIABLES, ScriptedProvider, build_script, call_tool
from tokenbook.tap import refusals

MODEL = "gpt-4o"
LOOP = build_script([call_tool("search")], loop=True)
DELEGATE = build_script([call_tool("research", input="topic")], loop=True)

for_each_mode = pytest.mark.parametrize("is_streamed", [False, True], ids=["plain", "streamed"])
for_each_depth = pytest.mark.parametrize("script", [LOOP, DELEGATE], ids=["agent", "sub_agent"])


def search() -> str:
    """Search."""
    return "nothing"


@pytest.fixture(scope="module")
def provider():
    with pytest.MonkeyPatch.context() as monkeypatch, ScriptedProvider() as scripted_provider:
        for name, value in OFFLINE_VARIABLES.items():
            monkeypatch.setenv(name, value)
        yield scripted_provider


@pytest.fixture
def assert_stopped(provider, events, get_log_messages, monkeypatch):  # noqa: F811
    """A retry, a fallback or a further turn would cause a second refusal."""
    raised, wrap_refusal = [], refusals.wrap_refusal
    monkeypatch.setattr(refusals, "wrap_refusal", lambda refusal: raised.append(refusal) or wrap_refusal(refusal))

    def assert_program_is_stopped(run_program, block=None):
        provider.requests.clear()
        raised.clear()
        error = None
        with suppress(tokenbook.RunLimitExceeded), block or tokenbook.limit_run(max_calls=3):
            try:  # leaving the block would replace any other exception with the refusal
                asyncio.run(run_program()) if inspect.iscoroutinefunction(run_program) else run_program()
            except Exception as caught:
                error = caught
        assert raised == [error]
        assert (len(provider.requests), get_log_messages()) == (0 if block else 3, [])

    return assert_program_is_stopped


@for_each_mode
@for_each_depth
def test_openai_agents(script, is_streamed, provider, assert_stopped):
    import agents
    import openai

    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(base_url=provider.base_url))
    settings = agents.ModelSettings(retry=agents.ModelRetrySettings(max_retries=2, policy=lambda context: True))
    options, tool = {"model": model, "model_settings": settings}, agents.function_tool(search)
    researcher = agents.Agent("researcher", instructions=LOOP, tools=[tool], **options)
    research = researcher.as_tool("research", "Research.", on_stream=(lambda event: None) if is_streamed else None)
    agent = agents.Agent("lead", instructions=script, tools=[tool, research], **options)
    run_config = agents.RunConfig(tracing_disabled=True)

    async def run_agent():
        if is_streamed:
            return [
                event async for event in agents.Runner.run_streamed(agent, "go", run_config=run_config).stream_events()
            ]
        return await agents.Runner.run(agent, "go", run_config=run_config)

    assert_stopped(run_agent)


def create_chat_model(provider):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, base_url=provider.base_url)


def build_graph_program(graph, is_streamed):
    async def stream_graph():
        return [item async for item in graph.astream({"messages": ["go"]}, stream_mode="messages")]

    return stream_graph if is_streamed else lambda: graph.invoke({"messages": ["go"]})


def create_research_tool(model):
    from langchain.agents import create_agent

    def research(input: str) -> str:
        """Research."""
        return str(create_agent(model, [search], system_prompt=LOOP).invoke({"messages": [input]}))

    return research


@for_each_mode
@for_each_depth
def test_langchain_middleware(script, is_streamed, provider, assert_stopped):
    from langchain.agents import create_agent, middleware

    model = create_chat_model(provider)
    handlers = [
        middleware.ModelRetryMiddleware(retry_on=(Exception,)),
        middleware.ModelFallbackMiddleware(model),
        middleware.ToolErrorMiddleware(on_error=lambda error, request: "failed"),
        middleware.ToolRetryMiddleware(retry_on=(Exception,)),
    ]
    agent = create_agent(model, [search, create_research_tool(model)], system_prompt=script, middleware=handlers)
    assert_stopped(build_graph_program(agent, is_streamed))


@for_each_mode
@for_each_depth
def test_langgraph(script, is_streamed, provider, assert_stopped):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import RetryPolicy

    model = create_chat_model(provider)
    runnable = model.with_retry().with_fallbacks([model])
    builder = StateGraph(MessagesState)
    options = {"retry_policy": RetryPolicy()}
    builder.add_node(
        "agent", lambda state: {"messages": runnable.invoke([("system", script), *state["messages"]])}, **options
    )
    builder.add_node("tools", ToolNode([search, create_research_tool(model)], handle_tool_errors=True), **options)
    builder.add_edge(START, "agent").add_edge("agent", "tools").add_edge("tools", "agent")
    assert_stopped(build_graph_program(builder.compile(), is_streamed))


@pytest.mark.usefixtures("budget")
def test_budget_and_request_refusals_bypass_retries_and_fallbacks_but_other_errors_do_not(provider, assert_stopped):
    from langchain_core.runnables import RunnableLambda

    fallback = RunnableLambda(lambda _: "fallback")
    runnable = create_chat_model(provider).with_retry().with_fallbacks([fallback])
    assert_stopped(lambda: runnable.invoke("go"), tokenbook.tags(tenant="acme"))
    assert_stopped(lambda: list(runnable.stream("go")), tokenbook.limit(input_tokens=1))
    failing = RunnableLambda(lambda _: 1 / 0).with_retry(wait_exponential_jitter=False).with_fallbacks([fallback])
    try:
        raise tokenbook.Refused
    except tokenbook.Refused:
        assert [failing.invoke(""), *failing.batch([""])] == ["fallback"] * 2


@for_each_mode
@for_each_depth
def test_pydantic_ai(script, is_streamed, provider, assert_stopped):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    chat_model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=provider.base_url))
    model = FallbackModel(chat_model, chat_model, fallback_on=(Exception,))

    async def research(input: str) -> str:
        return (await Agent(model, instructions=LOOP, tools=[search]).run(input)).output

    agent = Agent(model, instructions=script, tools=[search, research])

    async def stream_agent():
        async with agent.run_stream("go") as result:
            await result.get_output()

    async def run_agent():
        await agent.run("go")

    assert_stopped(stream_agent if is_streamed else run_agent)


def create_llama_index_model(provider):
    from llama_index.llms.openai import OpenAI

    return OpenAI(model=MODEL, api_base=provider.base_url)


@for_each_mode
@for_each_depth
def test_llama_index(script, is_streamed, provider, assert_stopped):
    from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent

    options = {"llm": create_llama_index_model(provider), "streaming": is_streamed}

    async def research(input: str) -> str:
        return str(await FunctionAgent(system_prompt=LOOP, tools=[search], **options).run(input))

    async def run_agent():
        agent = FunctionAgent(system_prompt=script, tools=[search, research], **options)
        handler = (AgentWorkflow([agent]) if is_streamed else agent).run("go")
        async for _ in handler.stream_events():
            pass
        await handler

    assert_stopped(run_agent)


def test_llama_index_step_retries_and_direct_tool_calls(provider, assert_stopped):
    from llama_index.core.tools import FunctionTool
    from workflows import Workflow, step
    from workflows.events import StartEvent, StopEvent
    from workflows.retry_policy import retry_policy

    model = create_llama_index_model(provider)

    def research(input: str) -> str:
        with ThreadPoolExecutor() as pool:  # it does not copy the context
            for _ in range(10):
                pool.submit(model.complete, input).result()

    class RetryingWorkflow(Workflow):
        @step(retry_policy=retry_policy())
        def call_tools(self, event: StartEvent) -> StopEvent:
            return StopEvent(model.predict_and_call([FunctionTool.from_defaults(research)], DELEGATE))

    async def run_workflow():
        await RetryingWorkflow().run()

    assert_stopped(run_workflow)


def test_a_refusal_in_a_task_group_of_a_tool_is_unwrapped(provider, assert_stopped):
    import agents
    import openai

    client = openai.AsyncOpenAI(base_url=provider.base_url)

    async def call_in_loop():
        for _ in range(10):
            await client.responses.create(model=MODEL, input="go")

    async def research(input: str) -> str:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(call_in_loop())

    async def run_agent():
        model, tools = agents.OpenAIResponsesModel(MODEL, client), [agents.function_tool(research)]
        agent = agents.Agent("lead", instructions=DELEGATE, model=model, tools=tools)
        await agents.Runner.run(agent, "go", run_config=agents.RunConfig(tracing_disabled=True))

    assert_stopped(run_agent)
