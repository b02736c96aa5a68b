"""Labels the calls of the OpenAI Agents SDK.

Its trace processors get no callback while tracing is disabled, and an application may replace them. But the SDK always
makes a span current for each agent and tool, so each span gets a frame. Tracing itself is left as it is.
"""

import sys
from types import ModuleType
from typing import Any

from tokenbook.integrations.agent_frames import Frame, Handoffs, get_current_frame, register_adapter, start_run
from tokenbook.integrations.agent_hooks import observe_method, run_method_in_frame

_FRAME_ATTRIBUTE = "_tokenbook_frame"
_REQUESTER_ATTRIBUTE = "_tokenbook_requester"
_GROUP_ID_ATTRIBUTE = "_tokenbook_group_id"
_LABELS_ATTRIBUTE = "_tokenbook_labels"
_scope_class: Any


def patch_module(module: ModuleType) -> None:
    global _scope_class
    if "agents.tracing" not in sys.modules:
        return  # the application's own package `agents`
    _scope_class = sys.modules["agents.tracing.scope"].Scope
    register_adapter(_get_span_frame)
    run_method_in_frame(module.AgentRunner, "run", _start_run)  # `run_sync` calls it
    run_method_in_frame(module.AgentRunner, "run_streamed", _start_run)  # its task copies the context
    observe_method(_scope_class, "set_current_span", _attach_frame)
    observe_method(sys.modules["agents.tool_context"].ToolContext, "from_agent_context", _count_tool_call)
    observe_method(sys.modules["agents.tracing.provider"].DefaultTraceProvider, "create_trace", _attach_trace_labels)


def _get_span_frame() -> Frame | None:
    return getattr(_scope_class.get_current_span(), _FRAME_ATTRIBUTE, None)


def _start_run(runner: object, starting_agent: Any, *_: object, **options: Any) -> Frame:
    config, trace = options.get("run_config"), _scope_class.get_current_trace()
    session_id = (
        options.get("conversation_id")
        or getattr(options.get("session"), "session_id", None)
        or (config.get("group_id") if isinstance(config, dict) else getattr(config, "group_id", None))
        or getattr(trace, "group_id", None)
        or getattr(trace, _GROUP_ID_ATTRIBUTE, None)
    )
    run_frame = start_run(get_current_frame(), session_id, getattr(trace, _LABELS_ATTRIBUTE, None))
    return Handoffs(run_frame).replace_agent(starting_agent.name)


def _attach_trace_labels(trace: object, /, *_: object, group_id: object = None, **__: object) -> None:
    """The runs in one `trace` block share a trace id. While tracing is disabled, the SDK discards `group_id`."""
    setattr(trace, _LABELS_ATTRIBUTE, {})
    setattr(trace, _GROUP_ID_ATTRIBUTE, group_id)


def _attach_frame(token: Any, scope_class: type, span: Any) -> None:
    outer_frame = getattr(token.old_value, _FRAME_ATTRIBUTE, None)
    if span is None or (span_type := span.span_data.type) not in ("agent", "function"):
        frame = outer_frame
    else:
        setattr(span, _FRAME_ATTRIBUTE, outer_frame)  # `span` is already current
        parent, name = get_current_frame() or start_run(None), span.span_data.name
        if span_type == "function":
            frame = parent.create_tool(name)
            setattr(span, _REQUESTER_ATTRIBUTE, parent)
        else:
            frame = _replace_agent(parent.handoffs, name) if parent.handoffs else parent.create_agent(name)
    if frame:
        setattr(span, _FRAME_ATTRIBUTE, frame)


def _replace_agent(handoffs: Handoffs, name: str) -> Frame:
    """A handoff is a tool call, for which the SDK creates no tool context."""
    source = handoffs.current
    if (target := handoffs.replace_agent(name)) is not source:
        source.count_tool_call("handoff", [source.sequence, name])
    return target


def _count_tool_call(tool_context: Any, /, *_: object, **__: object) -> None:
    span = _scope_class.get_current_span()
    if requester := getattr(span, _REQUESTER_ATTRIBUTE, None):
        delattr(span, _REQUESTER_ATTRIBUTE)  # an approval check creates a second context
        requester.count_tool_call(span.span_data.name, tool_context.tool_arguments)
