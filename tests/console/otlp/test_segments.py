"""The agent, tool and call path of a call, for each emitter's spelling."""

import pytest

from tests.console.otlp.spans import CHAT_ATTRIBUTES, build_export_request, convert_request, merge_requests
from tokenbook_ledger.ingestion.lineage.resolver import MAX_ANCESTORS

NESTED = ("reader", "search", "triage/tool:search/reader")
CALL = ("chat", CHAT_ATTRIBUTES)


def build_agent(name, **attributes):
    return "span", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name} | attributes


def build_tool(name):
    return "span", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}


def build_call(attributes):
    return "chat", CHAT_ATTRIBUTES | attributes


def build_traceloop_span(kind, name):
    return f"{name}.{kind}", {"traceloop.span.kind": kind, "traceloop.entity.name": name}


# The name and the attributes of each span from the root, and the call's agent, tool and call path.
CASES = {
    "GenAI": ([build_agent("triage"), ("GET", {}), build_tool("search"), build_agent("reader"), CALL], NESTED),
    "earlier pydantic-ai": (
        [
            ("agent run", {"agent_name": "triage"}),
            ("running tools", {"tools": "search"}),
            ("running tool", {"gen_ai.tool.name": "search"}),
            ("agent run", {"agent_name": "reader"}),
            CALL,
        ],
        NESTED,
    ),
    "OpenInference": (
        [
            ("triage", {"openinference.span.kind": "AGENT"}),
            ("RunnableSequence", {"openinference.span.kind": "CHAIN"}),
            ("Tool.call", {"openinference.span.kind": "TOOL", "tool.name": "search"}),
            ("Agent.run", {"openinference.span.kind": "AGENT", "agent.name": "reader"}),
            CALL,
        ],
        NESTED,
    ),
    "prompt in a span name": (
        [("Summarize the attached contract for Ada", {"openinference.span.kind": "AGENT"}), CALL],
        (None, None, None),
    ),
    "OpenLLMetry": (
        [
            build_traceloop_span("workflow", "main"),
            build_traceloop_span("agent", "triage"),
            build_traceloop_span("tool", "search"),
            build_traceloop_span("agent", "reader"),
            CALL,
        ],
        NESTED,
    ),
    "earlier AI SDK": (
        [("ai.toolCall", {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "search"}), CALL],
        (None, "search", "tool:search"),
    ),
    "Claude Code": (
        [
            ("claude_code.interaction", {}),
            ("claude_code.tool", {"tool_name": "Task", "subagent_type": "Explore"}),
            ("claude_code.tool.execution", {"gen_ai.tool.name": "Task"}),
            ("claude_code.llm_request", {"model": "claude-haiku-4-5", "agent.name": "Explore"}),
        ],
        ("Explore", "Task", "tool:Task/Explore"),
    ),
    "agent named by the call": ([build_call({"gen_ai.agent.name": "a/b"})], ("a/b", None, "a%2Fb")),
    "outer agent in baggage": (
        [
            build_agent("triage"),
            build_tool("search"),
            build_agent("reader"),
            build_call({"gen_ai.agent.name": "triage"}),
        ],
        NESTED,
    ),
    "two instrumentations": ([build_agent("a"), build_agent("a"), CALL], ("a", None, "a")),
    "recursion": ([build_agent("a"), build_tool("t"), build_agent("a"), CALL], ("a", "t", "a/tool:t/a")),
    "explicit agent": ([build_agent("a"), build_call({"tokenbook.agent": "b"})], ("b", None, "a/b")),
    "explicit outer agent": ([("job", {"tokenbook.agent": "b"}), build_agent("a"), CALL], ("b", None, "b/a")),
    "explicit path": ([("job", {"tokenbook.call_path": "x/a"}), build_agent("a"), CALL], ("a", None, "x/a")),
    "tag limit": (
        [build_agent("a"), build_call({f"tokenbook.tags.t{index}": "x" for index in range(99)})],
        ("a", None, "a"),
    ),
    "too many ancestors": (
        [build_agent("a"), build_agent("b"), *[("GET", {})] * (MAX_ANCESTORS - 1), CALL],
        ("b", None, ".../b"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_call_has_its_innermost_agent_and_tool_and_its_path(case):
    spans, expected = CASES[case]
    requests = [
        build_export_request(attributes, name=name, spanId=f"{index + 1:016x}", parentSpanId=f"{index:016x}")
        for index, (name, attributes) in enumerate(spans)
    ]
    [event] = convert_request(merge_requests(*requests))
    assert tuple(map(event.tags.get, ("agent", "tool", "call_path"))) == expected
