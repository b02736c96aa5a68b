"""Labels the calls of Pydantic AI.

Its hooks belong to one agent or run, and adding one would change what its durable engines accept. So a run's frame is
found through the current `RunContext`, which stays right when one task advances several runs.
"""

import sys
from types import ModuleType
from typing import Any

from tokenbook.integrations.agent_frames import Frame, get_current_frame, register_adapter, start_run
from tokenbook.integrations.agent_hooks import observe_method, run_method_in_frame

_FRAMES_ATTRIBUTE = "_tokenbook_frames"
"""Holds a run's frame and its caller's, on the one object that all copies of the run's context share."""
_run_context_module: Any


def patch_module(module: ModuleType) -> None:
    global _run_context_module
    _run_context_module = sys.modules["pydantic_ai._run_context"]
    register_adapter(_get_run_frame)
    observe_method(module.Agent, "_prepare_run", _attach_frames)
    run_method_in_frame(sys.modules["pydantic_ai.tool_manager"].ToolManager, "execute_tool_call", _start_tool)


def _get_run_frame() -> Frame | None:
    if (context := _run_context_module.get_current_run_context()) is None:
        return None
    frames: tuple[Frame | None, Frame | None] = getattr(vars(context)["_cancellation"], _FRAMES_ATTRIBUTE, (None, None))
    run_frame, caller_frame = frames
    # The context is also current in the caller's `async with` block, between the steps of the run.
    return caller_frame if context is _run_context_module.CALLER_BLOCK_RUN_VAR.get() else run_frame


def _attach_frames(prepared_run: Any, /, *_: object, **options: object) -> None:
    """Each run without a `conversation_id` generates one. A nested run's would split the outer run."""
    caller_frame = get_current_frame()
    is_session = caller_frame is None or options.get("conversation_id")
    run_frame = start_run(caller_frame, prepared_run.state.conversation_id if is_session else None)
    frames = (run_frame.create_agent(prepared_run.agent_name), caller_frame)
    setattr(prepared_run.graph_deps.cancellation, _FRAMES_ATTRIBUTE, frames)


def _start_tool(manager: object, validated: Any, **_: object) -> Frame | None:
    if not (parent := get_current_frame()):
        return None
    parent.count_tool_call(validated.call.tool_name, validated.call.args)
    return parent.create_tool(validated.call.tool_name)
