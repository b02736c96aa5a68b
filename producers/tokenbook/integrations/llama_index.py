"""Labels the calls of LlamaIndex's agents and workflows, with a span handler on its root dispatcher."""

from contextvars import ContextVar
from importlib import import_module
from inspect import BoundArguments
from types import ModuleType
from typing import Any

from tokenbook import faults
from tokenbook.integrations.agent_frames import (
    FAULT_SUBJECT,
    Frame,
    Handoffs,
    get_current_frame,
    register_adapter,
    start_run,
)

# Imported by name, so that mypy does not analyze LlamaIndex.
_span_handlers = import_module("llama_index_instrumentation.span_handlers.null")

_task_frame: ContextVar[Frame | None] = ContextVar("tokenbook_workflow_frame", default=None)
"""Never reset: each workflow run and each step has its own task, which ends with it."""
_open_runs: dict[str | None, Handoffs | Frame] = {}
"""The agents of an agent workflow, or the frame of any other workflow, by span id."""


class LabelHandler(_span_handlers.NullSpanHandler):  # type: ignore[misc, name-defined]
    """A model call has about eight spans, so these methods omit the indirection of `guard_hook`."""

    def span_enter(
        self,
        id_: str,
        bound_args: BoundArguments,
        instance: Any = None,
        parent_id: str | None = None,
        tags: object = None,
        **_: object,
    ) -> None:
        try:
            arguments = bound_args.arguments
            if run := _open_runs.get(parent_id):
                _task_frame.set(_start_step(run, id_, arguments.get("ev")))
            elif "init_state" in arguments and "start_event" in arguments:
                _open_runs[id_] = _start_workflow(instance, arguments["start_event"])
        except Exception:
            faults.report_exception(FAULT_SUBJECT)

    def span_exit(
        self, id_: str, bound_args: object = None, instance: object = None, result: object = None, **_: object
    ) -> None:
        _open_runs.pop(id_, None)

    span_drop = span_exit


def patch_module(module: ModuleType) -> None:
    register_adapter(_task_frame.get)
    module.get_dispatcher().add_span_handler(LabelHandler())


def _start_workflow(workflow: Any, start_event: Any) -> Handoffs | Frame:
    if not hasattr(workflow, "run_agent_step"):
        return start_run(get_current_frame()).create_agent(type(workflow).__name__)
    memory = start_event.get("memory") if start_event is not None else None
    return Handoffs(start_run(get_current_frame(), getattr(memory, "session_id", None)))


def _start_step(run: Handoffs | Frame, span_id: str, event: Any) -> Frame:
    """`span_id` is the step's qualified name, `-` and a UUID."""
    if isinstance(run, Frame):
        return run.create_agent(span_id.partition("-")[0].rpartition(".")[2])
    match type(event).__name__:
        case "AgentSetup":
            return run.replace_agent(event.current_agent_name)
        case "ToolCall":
            run.current.count_tool_call(event.tool_name, event.tool_kwargs)
            return run.current.create_tool(event.tool_name)
        case _:
            return run.current
