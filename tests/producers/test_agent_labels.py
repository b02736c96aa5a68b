"""`agent`, `tool`, `session_id` and `call_path`, set without a framework."""

from contextlib import ExitStack
from contextvars import Context
from enum import Enum
from types import SimpleNamespace

import pytest

import tokenbook
from tokenbook import tags
from tokenbook.attribution import get_current_labels
from tokenbook.integrations import agent_frames
from tokenbook_schemas.limits import MAX_LABEL_CHARS, MAX_TAGS


def get_nested_tags(*blocks):
    with ExitStack() as stack:
        for labels in blocks:
            stack.enter_context(tags(**labels))
        return get_current_labels()["tags"]


@pytest.mark.parametrize(
    ("blocks", "call_path"),
    [
        ([{"agent": "a"}], None),
        ([{"agent": "a", "tool": "t"}, {"session_id": "s"}], None),
        ([{"agent": "a"}, {"team": "x"}, {"tool": "t"}, {"agent": "b"}], "a/tool:t/b"),
        ([{"agent": "a", "tool": "t"}, {"agent": "b/c"}], "a/tool:t/b%2Fc"),
        ([{"agent": "a"}, {"agent": "a", "tool": "t"}], "a/tool:t"),
        ([{"agent": "a"}, {"agent": "b", "call_path": "x/b"}], "x/b"),
        ([{"call_path": "x/y"}, {"tool": "t"}], "x/y/tool:t"),
    ],
)
def test_nested_blocks_build_the_call_path(blocks, call_path):
    assert get_nested_tags(*blocks).get("call_path") == call_path


def test_a_deep_call_path_keeps_its_ends():
    call_path = get_nested_tags(*({"agent": f"agent-{index}"} for index in range(200)))["call_path"]
    assert call_path.startswith("agent-0/agent-1/")
    assert call_path.endswith("/.../agent-199")
    assert len(call_path) <= MAX_LABEL_CHARS


def test_a_block_that_closes_out_of_order_leaves_the_path():
    first, second = tags(agent="a"), tags(agent="b")
    first.__enter__()
    with second, tags(tool="t"):
        first.__exit__()
        assert get_current_labels()["tags"]["call_path"] == "b/tool:t"


def test_an_agent_or_tool_object_is_labeled_by_its_name():
    agent, role = SimpleNamespace(name="triage", instructions="secret"), Enum("Role", {"READER": "reader"}).READER
    blocks = {"agent": agent, "tool": get_nested_tags}, {"agent": role}, {"agent": SimpleNamespace(name=None)}
    assert get_nested_tags(*blocks)["call_path"] == "triage/tool:get_nested_tags/reader/SimpleNamespace"


def test_agent_labels_are_kept_beyond_max_tags():
    def get_run_tags():
        agent_frames.register_adapter()
        frame = agent_frames.start_run(None, "s1").create_agent("a")
        for _ in range(2):
            frame.count_tool_call("t", {})
        agent_frames.enter_frame(frame)
        return get_nested_tags(custom_tags)

    custom_tags = {f"k{index}": "v" for index in range(MAX_TAGS)}
    own_tags = get_nested_tags(custom_tags | {"agent": "a"}, {"tool": "t", "session_id": "s"})
    assert list(own_tags) == [*list(custom_tags)[:-4], "agent", "tool", "session_id", "call_path"]
    run_tags = Context().run(get_run_tags)
    assert run_tags.keys() - custom_tags == {"agent", "session_id", "call_path", "repeated_tool", "tool_repeats"}
    assert len(run_tags) == MAX_TAGS


def test_record_takes_agent_labels_as_an_inner_block():
    with tokenbook.testing.capture() as events, tags(agent="a"):
        tokenbook.record("search", tool="t", session_id=7)
        with pytest.raises(TypeError, match="did you mean 'session_id'"):
            tokenbook.record("search", session="s")
    assert events[0].tags == {"agent": "a", "tool": "t", "session_id": "7", "call_path": "a/tool:t"}


def test_middleware_sets_agent_labels():
    def app(environ, start_response):
        return [get_nested_tags({"tool": "t"})]

    middleware = tokenbook.WSGIMiddleware(app, headers={"session_id": "X-Chat"}, tags=lambda _: {"agent": "a"})
    assert list(middleware({"HTTP_X_CHAT": "s"}, None)) == [
        {"agent": "a", "tool": "t", "session_id": "s", "call_path": "a/tool:t"}
    ]


def test_a_process_without_frameworks_loads_no_adapter(processes, events_api):
    code = """
        tokenbook.init()
        with tokenbook.tags(agent="a"):
            emit_calls()
        print(attribution.run_tracker, [name for name in sys.modules if name.endswith("agent_frames")])
    """
    assert processes.run_script(code).stdout == "None []\n"
