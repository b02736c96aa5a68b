"""Labels the calls of LangChain and LangGraph, with a callback handler that every callback manager gets.

The handler sets no context variable, since a stream's callbacks run in its consumer's context. It keeps a frame for
each LangChain run, and a call finds its frame through the config of the runnable that is executing.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any
from uuid import UUID

from tokenbook.integrations.agent_frames import Frame, get_current_frame, register_adapter, start_run
from tokenbook.integrations.agent_hooks import guard_hook

# Imported by name, so that mypy does not analyze LangChain.
_callbacks = import_module("langchain_core.callbacks.base")
_config = import_module("langchain_core.runnables.config")

MAX_OPEN_RUNS = 100_000
MAX_ENDED_RUNS = 4096
"""An ended run is kept for the background tasks that it started."""
_DEFAULT_GRAPH_NAME = "LangGraph"
_MODEL_NODES = ("model", "agent")
_TOOL_NODE = "tools"


class _Chain:
    """One LangChain run. `graph` is the nearest enclosing graph, and `own_graph` is set once the run starts a node."""

    __slots__ = ("frame", "graph", "has_ended", "is_in_node", "name", "namespace", "own_graph")

    def __init__(self, frame: Frame, name: str | None, graph: _Graph | None = None, is_in_node: bool = False) -> None:
        self.frame, self.name, self.graph, self.is_in_node = frame, name, graph, is_in_node
        self.own_graph: _Graph | None = None
        self.has_ended = False
        self.namespace: object = None
        """Identifies the LangGraph node or `@task` that the run belongs to."""


class _Graph:
    __slots__ = ("_frame", "_is_agent", "_latest_nodes")

    def __init__(self, chain: _Chain) -> None:
        is_named = chain.name not in (None, _DEFAULT_GRAPH_NAME)
        self._frame = chain.frame.create_agent(chain.name) if is_named else chain.frame
        self._is_agent = is_named or chain.is_in_node
        self._latest_nodes: dict[str, _Chain] = {}

    def start_node(self, name: str) -> _Chain:
        """The standard nodes of a prebuilt agent belong to that agent, and add no segment."""
        if name == _TOOL_NODE or name == "__start__":
            return _Chain((self.find_requester() or self._frame).copy(), name, self)
        frame = start_run(self._frame) if self._is_agent and name in _MODEL_NODES else self._frame.create_agent(name)
        previous = self._latest_nodes.get(name)
        if previous and previous.has_ended and (turn := previous.frame.turn) and turn.is_after_tools:
            frame.turn = turn
        self._latest_nodes[name] = node = _Chain(frame, name, self, is_in_node=True)
        return node

    def find_requester(self) -> Frame | None:
        """Return the node that made the latest model call, which has requested any tools that run now."""
        requester, latest_sequence = None, 0
        for node in tuple(self._latest_nodes.values()):
            if (turn := node.frame.turn) and turn.call_sequence > latest_sequence:
                requester, latest_sequence = node.frame, turn.call_sequence
        return requester


_chains: dict[int, _Chain] = {}
"""By the integer of the run's UUID, which is faster to hash."""
_ended_ids: deque[int] = deque()


class LabelHandler(_callbacks.BaseCallbackHandler):  # type: ignore[misc, name-defined]
    run_inline = True
    ignore_llm = ignore_chat_model = ignore_retriever = ignore_retry = ignore_custom_event = True
    ignore_chain = ignore_agent = False

    @guard_hook
    def on_chain_start(
        self,
        serialized: object,
        inputs: object,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
        name: str | None = None,
        **_: object,
    ) -> None:
        parent, metadata = _chains.get(parent_run_id.int) if parent_run_id else None, metadata or {}
        namespace = metadata.get("langgraph_checkpoint_ns")
        if parent and name and namespace != parent.namespace and name == metadata.get("langgraph_node"):
            if "graph:step:" in "".join(tags or ()):
                graph = parent.own_graph = parent.own_graph or _Graph(parent)
                chain = graph.start_node(name)
            else:  # a `@task`
                chain = _Chain(parent.frame.create_agent(name), name, is_in_node=True)
        elif (frame := _find_innermost_frame(parent)) and parent and frame is parent.frame:
            chain = _Chain(frame, name, parent.graph, parent.is_in_node)
            if "session_id" not in frame.tags and (session_id := _get_session_id(metadata)) is not None:
                chain.frame = start_run(frame, session_id)
        else:
            chain = _Chain(start_run(frame, _get_session_id(metadata)), name)
        chain.namespace = namespace
        _add_chain(run_id, chain)

    @guard_hook
    def on_tool_start(
        self,
        serialized: Mapping[str, Any],
        input_str: str,
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        inputs: object = None,
        **_: object,
    ) -> None:
        parent = _chains.get(parent_run_id.int) if parent_run_id else None
        frame = requester = _find_innermost_frame(parent) or start_run(None)
        if parent and parent.graph and frame.turn and not frame.turn.call_sequence:
            requester = parent.graph.find_requester() or frame
        requester.count_tool_call(serialized["name"], input_str if inputs is None else inputs)
        _add_chain(run_id, _Chain(frame.create_tool(serialized["name"]), None))

    @guard_hook
    def on_chain_end(self, *_: object, run_id: UUID, **__: object) -> None:
        if chain := _chains.get(run_id.int):
            chain.has_ended = True
            _ended_ids.append(run_id.int)
        if len(_ended_ids) > MAX_ENDED_RUNS:
            _chains.pop(_ended_ids.popleft(), None)

    on_chain_error = on_tool_end = on_tool_error = on_chain_end


def patch_module(module: ModuleType) -> None:
    register_adapter(_get_config_frame)
    module.register_configure_hook(ContextVar("tokenbook_handler", default=_HANDLER), inheritable=True)


def _get_config_frame() -> Frame | None:
    config = _config.var_child_runnable_config.get()
    run_id = config and getattr(config.get("callbacks"), "parent_run_id", None)
    return chain.frame if run_id and (chain := _chains.get(run_id.int)) else None


def _find_innermost_frame(parent: _Chain | None) -> Frame | None:
    """Another framework's run may lie between a LangChain run and its `parent`."""
    frame = get_current_frame()
    return parent.frame if parent and (frame is None or parent.frame.sequence > frame.sequence) else frame


def _get_session_id(metadata: Mapping[str, Any]) -> object:
    return metadata.get("thread_id", metadata.get("session_id", metadata.get("conversation_id")))


def _add_chain(run_id: UUID, chain: _Chain) -> None:
    _chains[run_id.int] = chain
    if len(_chains) > MAX_OPEN_RUNS + MAX_ENDED_RUNS:  # runs whose end was never reported
        _chains.pop(next(iter(_chains)), None)


_HANDLER = LabelHandler()
