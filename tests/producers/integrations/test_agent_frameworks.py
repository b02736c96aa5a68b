"""Runs the real frameworks. Each test imports what it needs, so that collection stays fast."""

import asyncio
import gc
import sys
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import tokenbook
from tests.producers.commands.test_run import RUN_COMMAND
from tests.producers.integrations import agent_teams
from tests.producers.integrations.agent_teams import LOOKUP, MODEL, SEARCH, TEAM_BUILDERS, Clients
from tests.producers.tap.mock_responses import build_error_response
from tests.support.agent_programs import (
    OFFLINE_VARIABLES,
    ScriptedProvider,
    build_script,
    build_scripted_response,
    call_tool,
)
from tokenbook.attribution import get_current_labels
from tokenbook.integrations import agent_frames, tool_repeats

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
for_each_framework = pytest.mark.parametrize("framework", TEAM_BUILDERS)

TRIAGE = ("triage", "triage", None, None)
READER = ("triage/tool:search/reader", "reader", "search", None)
IN_LOOKUP = ("triage/tool:lookup", "triage", "lookup", None)


@pytest.fixture(scope="module")
def provider():
    with pytest.MonkeyPatch.context() as monkeypatch, ScriptedProvider() as scripted_provider:
        for name, value in OFFLINE_VARIABLES.items():
            monkeypatch.setenv(name, value)
        import agents

        agents.set_trace_processors([])  # the default one uploads traces
        yield scripted_provider


@pytest.fixture
def clients(provider):
    provider.set_responses(build_scripted_response)
    return Clients(provider.base_url)


@pytest.fixture
def build_team(framework, clients):
    return lambda *turns, lookup=clients.call_model: TEAM_BUILDERS[framework](clients, lookup, turns)


def get_writer_labels(framework):
    """A graph's nodes are siblings. The other frameworks hand off."""
    return ("writer" if framework == "langgraph" else "triage/writer", "writer", None, None)


def extract_labels(event):
    tags = event.tags
    repeat = f"{tags['repeated_tool']} x{tags['tool_repeats']}" if "tool_repeats" in tags else None
    return tags.get("call_path"), tags.get("agent"), tags.get("tool"), repeat


def list_paths(events):
    return [" ".join(filter(None, extract_labels(event)[::3])) for event in events]


async def consume_stream(team, prompt):
    async for _ in team.stream(prompt):
        assert get_current_labels() == {}


@for_each_framework
@pytest.mark.parametrize("mode", ["sync", "async", "streamed"])
def test_a_multi_agent_run_has_the_expected_labels(framework, mode, build_team, events, get_log_messages):
    team = build_team([SEARCH, LOOKUP], [LOOKUP], [call_tool("lookup", query="other")])
    if mode == "sync":
        team.run_sync("s1")
    else:
        asyncio.run(team.run("s1") if mode == "async" else consume_stream(team, "s1"))
    labels = list(map(extract_labels, events))
    assert set(labels[1:3]) == {READER, IN_LOOKUP}
    after_repeat = ("triage", "triage", None, "lookup x2")
    expected_rest = [TRIAGE, IN_LOOKUP, after_repeat, IN_LOOKUP, TRIAGE, get_writer_labels(framework)]
    assert [labels[0], *labels[3:]] == [TRIAGE, *expected_rest]
    assert {(event.trace_id, event.tags["session_id"]) for event in events} == {(events[0].trace_id, "s1")}
    assert len(events[0].trace_id) == 32
    assert (get_current_labels(), get_log_messages()) == ({}, [])


@pytest.mark.slow
def test_200_concurrent_runs_do_not_mix(provider, events):
    """Every run waits in a tool until all have started, so all four frameworks are active in one event loop."""
    barrier, clients = asyncio.Barrier(200), Clients()

    async def lookup(prompt):
        await barrier.wait()
        tokenbook.record("search", request_id=prompt)

    teams = {name: build(clients, lookup, [[SEARCH, LOOKUP]]) for name, build in TEAM_BUILDERS.items()}
    gc.freeze()  # each full collection would traverse the frameworks' objects
    frameworks = {f"{name}-{index}": name for index in range(50) for name in teams}

    async def run_all():
        await asyncio.gather(*(teams[name].run(prompt) for prompt, name in frameworks.items()))

    asyncio.run(run_all())
    runs = defaultdict(list)
    for event in events:
        runs[event.trace_id].append(event)
    assert len(runs) == 200
    for run in runs.values():
        prompt = run[0].request_id.partition("#")[0]
        assert {(event.request_id.partition("#")[0], event.tags["session_id"]) for event in run} == {(prompt, prompt)}
        expected = [TRIAGE, READER, IN_LOOKUP, TRIAGE, get_writer_labels(frameworks[prompt])]
        assert Counter(map(extract_labels, run)) == Counter(expected)


@for_each_framework
def test_own_tags_win_outside_and_inside_a_run(build_team, clients, events):
    def lookup(prompt):
        with tokenbook.tags(agent="grader", session_id="inner"):
            clients.call_model(prompt)

    team = build_team([LOOKUP], lookup=lookup)
    with tokenbook.tags(trace_id="own", session_id="outer", tool="api"):
        team.run_sync("s1")
    assert [(*extract_labels(event)[:3], event.tags["session_id"], event.trace_id) for event in events[:2]] == [
        ("tool:api/triage", "triage", "api", "outer", "own"),
        ("tool:api/triage/tool:lookup/grader", "grader", "api", "inner", "own"),
    ]


def test_nested_runs_of_all_frameworks_share_a_trace_and_a_path(clients, events):
    async def run_innermost(prompt):
        clients.call_model(prompt)

    async def run_team(team, prompt):
        await team.run(prompt + "-nested")

    lookup = run_innermost
    for name in ("langgraph", *TEAM_BUILDERS):
        lookup = partial(run_team, TEAM_BUILDERS[name](clients, lookup, [[LOOKUP]]))
    asyncio.run(lookup("s1"))
    assert list_paths(events)[:6] == [
        *("triage/tool:lookup/" * depth + "triage" for depth in range(5)),
        "/".join(["triage/tool:lookup"] * 5),
    ]
    assert {(event.trace_id, event.tags["session_id"]) for event in events} == {(events[0].trace_id, "s1-nested")}


@for_each_framework
def test_no_label_outlasts_a_failed_or_cancelled_run(build_team, provider, events):
    async def run_and_abort():
        async def expire_timeout(prompt):
            timeout.reschedule(0)
            await asyncio.Event().wait()

        team = build_team([LOOKUP], lookup=expire_timeout)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                await team.run("cancelled")
        assert get_current_labels() == {}
        provider.set_responses(build_error_response(400))
        with pytest.raises(Exception, match="400"):
            await team.run("failed")
        assert get_current_labels() == {}

    asyncio.run(run_and_abort())
    assert [(event.status, event.tags["session_id"]) for event in events] == [("ok", "cancelled"), ("error", "failed")]
    assert events[0].trace_id != events[1].trace_id


@for_each_framework
def test_carry_takes_a_runs_labels_to_a_thread(build_team, clients, events):
    def lookup(prompt):
        with ThreadPoolExecutor() as pool:
            pool.submit(tokenbook.carry(clients.call_model), prompt).result()

    build_team([LOOKUP], lookup=lookup).run_sync("s1")
    assert (extract_labels(events[1]), events[1].trace_id) == (IN_LOOKUP, events[0].trace_id)


@for_each_framework
@pytest.mark.parametrize(
    ("owner", "name"),
    [(agent_frames.Frame, "__init__"), (agent_frames.Frame, "create_tool"), (tool_repeats, "_hash_call")],
)
def test_a_fault_in_an_adapter_costs_only_labels(owner, name, build_team, events, monkeypatch, get_log_messages):
    monkeypatch.setattr(owner, name, None)
    build_team([LOOKUP]).run_sync("s1")
    assert [event.status for event in events] == ["ok"] * 4
    assert "metering failed in an agent framework's labels: TypeError" in get_log_messages()[0]


def test_a_changed_framework_attribute_costs_only_labels(clients, events, monkeypatch, get_log_messages):
    team = agent_teams.build_pydantic_ai_team(clients, clients.call_model, [[LOOKUP]])
    monkeypatch.delattr("pydantic_ai._run_context.get_current_run_context")
    team.run_sync("s1")
    assert [(event.status, event.tags) for event in events] == [("ok", {})] * 4
    assert "AttributeError" in get_log_messages()[0]


def test_a_run_uses_the_current_opentelemetry_trace(clients, events):
    from opentelemetry.sdk.trace import TracerProvider

    team = agent_teams.build_langgraph_team(clients, clients.call_model, [[LOOKUP]])
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        team.run_sync("s1")
    assert {event.trace_id for event in events} == {f"{span.get_span_context().trace_id:032x}"}


def test_a_retried_call_keeps_the_repeat_tags(clients, provider, events):
    provider.set_responses(*[build_scripted_response] * 2, build_error_response(500), build_scripted_response)
    agent_teams.build_openai_agents_team(clients, len, [[LOOKUP], [LOOKUP]]).run_sync("s1")
    assert list_paths(events) == ["triage", "triage", "triage lookup x2", "triage lookup x2", "triage/writer"]


@pytest.mark.parametrize("is_tracing", [False, True])
def test_an_openai_agents_handoff_loop_has_a_bounded_path(is_tracing, clients, events):
    import agents

    model = agents.OpenAIResponsesModel(MODEL, clients.async_client)
    first, second = (
        agents.Agent(name, model=model, instructions=build_script([call_tool(f"transfer_to_{other}")], loop=True))
        for name, other in ("ab", "ba")
    )
    first.handoffs, second.handoffs = [second], [first]
    agents.set_tracing_disabled(not is_tracing)
    try:
        with pytest.raises(agents.MaxTurnsExceeded):
            agents.Runner.run_sync(first, "go", max_turns=6, session=agents.SQLiteSession("s1"))
    finally:
        agents.set_tracing_disabled(True)
    assert list_paths(events) == ["a", "a/b", "a", "a/b", "a handoff x2", "a/b"]
    assert {event.tags["session_id"] for event in events} == {"s1"}
    assert agents.tracing.get_trace_provider().get_processors() == ()


@pytest.mark.parametrize("is_tracing", [False, True])
def test_the_runs_of_an_openai_agents_trace_share_a_trace_id_and_a_session(is_tracing, clients, events):
    import agents

    agent = agents.Agent("a", model=agents.OpenAIResponsesModel(MODEL, clients.async_client))

    async def run_workflow():
        with agents.trace("workflow", group_id="s1"):
            await asyncio.gather(agents.Runner.run(agent, "go"), agents.Runner.run(agent, "go"))
        for _ in range(2):
            async for _ in agents.Runner.run_streamed(agent, "go").stream_events():
                pass

    agents.set_tracing_disabled(not is_tracing)
    try:
        asyncio.run(run_workflow())
    finally:
        agents.set_tracing_disabled(True)
    assert [event.tags.get("session_id") for event in events] == ["s1", "s1", None, None]
    assert list(Counter(event.trace_id for event in events).values()) == [2, 1, 1]


@for_each_framework
def test_a_run_in_a_pool_has_the_trace_id_of_the_enclosing_limit(build_team, events):
    with tokenbook.limit_run(max_calls=9) as run, ThreadPoolExecutor(1) as pool:
        pool.submit(build_team().run_sync, "s1").result()
    assert {event.trace_id for event in events} == {run.trace_id}


@pytest.mark.parametrize(("tool_node", "tool_path"), [("tools", "chat/tool:lookup"), ("act", "act/tool:lookup")])
def test_a_graphs_tool_node_reports_repeats_to_the_requesting_node(tool_node, tool_path, clients, events):
    from langgraph.graph import END, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    model = agent_teams.create_langchain_model(clients)
    builder = StateGraph(MessagesState).set_entry_point("chat")
    builder.add_node("chat", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node(tool_node, ToolNode([agent_teams.build_lookup_tool(clients.call_model)]))
    builder.add_node("grade", lambda state: clients.call_model("grade"))
    builder.add_conditional_edges("chat", lambda state: tool_node if state["messages"][-1].tool_calls else END)
    graph = builder.add_edge(tool_node, "grade").add_edge("grade", "chat").compile(name="app")
    for _ in graph.stream({"messages": [("system", build_script([LOOKUP], [LOOKUP])), "go"]}):
        assert get_current_labels() == {}
    expected = [*("chat", tool_path, "grade") * 2, "chat lookup x2"]
    assert list_paths(events) == [f"app/{path}" for path in expected]


def test_a_langgraph_task_is_an_agent_inside_its_entrypoint(clients, events):
    from langgraph.func import entrypoint, task

    @entrypoint()
    def plan(prompt):
        return task(lambda: clients.call_model(prompt), name="draft")().result()

    plan.invoke("go")
    assert list_paths(events) == ["plan/draft"]


def test_a_langchain_chain_is_a_run_without_an_agent(clients, events):
    from langchain_core.prompts import ChatPromptTemplate

    model = agent_teams.create_langchain_model(clients)
    chain = ChatPromptTemplate(["{text}"]) | model | (lambda message: message.content) | model
    for _ in chain.stream({"text": "go"}, {"metadata": {"session_id": "s1"}}):
        assert get_current_labels() == {}
    model.invoke("go")
    assert [event.tags for event in events] == [{"session_id": "s1"}, {"session_id": "s1"}, {}]
    assert (events[1].trace_id, events[2].trace_id) == (events[0].trace_id or "missing", None)


def test_one_task_can_advance_two_pydantic_ai_runs(clients, events):
    from pydantic_ai import Agent

    model = agent_teams.create_pydantic_ai_model(clients)
    first, second = Agent(model), Agent(model)  # each infers its name from its variable

    async def advance_both():
        async with first.iter("a") as first_run, second.iter("b") as second_run:
            for run in (first_run, second_run) * 2:
                await run.next(run.next_node)
                assert get_current_labels() == {}
        async with first.run_stream("c") as result:
            assert get_current_labels() == {}
            await result.get_output()

    asyncio.run(advance_both())
    assert list_paths(events) == ["first", "second", "first"]
    assert len({event.trace_id for event in events}) == len({event.tags["session_id"] for event in events}) == 3


def test_a_llama_index_workflows_steps_are_agents(clients, events):
    from workflows import Workflow, step
    from workflows.events import StartEvent, StopEvent

    class Report(Workflow):
        @step
        def draft(self, event: StartEvent) -> StopEvent:
            clients.call_model("go")
            return StopEvent()

    async def run_workflow():
        await Report().run()

    asyncio.run(run_workflow())
    assert list(map(extract_labels, events)) == [("Report/draft", "draft", None, None)]


def test_ended_runs_leave_bounded_state(clients, events, monkeypatch):
    from tokenbook.integrations import langchain, llama_index

    for name, value in (("MAX_ENDED_RUNS", 2), ("_chains", {}), ("_ended_ids", deque())):
        monkeypatch.setattr(langchain, name, value)
    for framework in ("langgraph", "llama-index"):
        TEAM_BUILDERS[framework](clients, len, [[LOOKUP]]).run_sync("s1")
    assert (len(langchain._chains), llama_index._open_runs) == (2, {})


@pytest.mark.slow
def test_frameworks_that_are_imported_before_init_are_labeled(processes, events_api):
    code = """
        import gc
        gc.disable()
        from tests.producers.integrations.agent_teams import LOOKUP, TEAM_BUILDERS, Clients

        clients = Clients()
        teams = [build(clients, clients.call_model, [[LOOKUP]]) for build in TEAM_BUILDERS.values()]
        tokenbook.init()
        for team in teams:
            team.run_sync("s1")
        os._exit(not tokenbook.flush(60))
    """
    processes.run_script(code, PYTHONPATH=str(Path(__file__).parents[3]), **OFFLINE_VARIABLES)
    paths = Counter(event.tags["call_path"] for event in events_api.get_records())
    assert paths == {"triage": 8, "triage/tool:lookup": 4, "triage/writer": 3, "writer": 1}


def test_tokenbook_run_labels_a_framework_and_imports_no_other(processes, events_api):
    script = processes.write_script("""
        from langchain_core.tools import Tool

        Tool("lookup", lambda query: tokenbook.record("search"), "Look up.").invoke("go")
        print({"agents", "langgraph", "llama_index_instrumentation", "pydantic_ai"} & set(sys.modules))
    """)
    assert processes.wait_for_exit(processes.spawn(*RUN_COMMAND, sys.executable, script)).stdout == "set()\n"
    assert [event.tags for event in events_api.get_records()] == [{"tool": "lookup", "call_path": "tool:lookup"}]


@pytest.mark.parametrize("is_sdk", [False, True])
def test_an_unknown_agents_package_is_unchanged_and_reported_only_if_it_is_the_sdk(is_sdk, processes, events_api):
    (processes.directory / "agents").mkdir()
    (processes.directory / "agents/tracing.py").touch()
    (processes.directory / "agents/__init__.py").touch()
    (processes.directory / "agents/run.py").write_text("import agents.tracing\n" * is_sdk + "value = 7")
    result = processes.run_script("tokenbook.init()\nimport agents.run\nprint(agents.run.value)")
    assert (result.stdout, "metering failed" in result.stderr) == ("7\n", is_sdk)
