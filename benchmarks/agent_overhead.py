"""The CPU that each agent framework's adapter adds to a model call.

    python -m benchmarks.agent_overhead

Each framework runs a real multi-agent program on a mock transport, in its own process. An agent calls one tool in each
of four turns and then hands off. There are two measures:

- The adapter's own code. Every call into it during one run is recorded, and replayed in a loop, with warm CPU caches.
- The whole run. The process alternates runs with the adapter attached and detached. The tap meters both, so the
  difference adds the framework's dispatch to its hooks, the serialization of the labels, and cache misses.
"""

import argparse
import asyncio
import gc
import math
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from statistics import median
from types import FrameType
from typing import Any

from tests.producers.integrations.agent_teams import TEAM_BUILDERS, Clients, Team
from tests.support.agent_programs import OFFLINE_VARIABLES, call_tool
from tokenbook import attribution, delivery, tap
from tokenbook.integrations import agent_frames, agent_hooks

TURNS = [[call_tool("lookup", query=f"query {index}")] for index in range(4)]
CALLS_PER_RUN = len(TURNS) + 2
WARM_UP_PAIRS = 10
ADAPTER_ATTRIBUTES = {
    "openai-agents": lambda modules: [
        (modules["agents.run"].AgentRunner, "run"),
        (modules["agents.tracing.scope"].Scope, "set_current_span"),
        (modules["agents.tool_context"].ToolContext, "from_agent_context"),
    ],
    "langgraph": lambda modules: [],
    "pydantic-ai": lambda modules: [
        (modules["pydantic_ai.agent"].Agent, "_prepare_run"),
        (modules["pydantic_ai.tool_manager"].ToolManager, "execute_tool_call"),
    ],
    "llama-index": lambda modules: [],
}


def list_handler_lists() -> list[list[Any]]:
    lists = []
    if module := sys.modules.get("langchain_core.tracers.context"):
        lists.append(module._configure_hooks)
    if module := sys.modules.get("llama_index_instrumentation"):
        lists.append(module.get_dispatcher().span_handlers)
    return lists


def save_hooks(framework: str) -> Callable[[], None]:
    """Return a function that restores everything that an adapter changes to its present state."""
    targets = [*ADAPTER_ATTRIBUTES[framework](sys.modules), (attribution, "run_tracker")]
    attributes = [(owner, name, vars(owner)[name]) for owner, name in targets]
    handlers = [items.copy() for items in list_handler_lists()]

    def restore_hooks() -> None:
        for owner, name, value in attributes:
            setattr(owner, name, value)
        for items, saved_items in zip(list_handler_lists(), handlers, strict=True):
            items[:] = saved_items

    return restore_hooks


def list_entry_points() -> list[Callable[..., object]]:
    """All functions through which a framework or the tap enters an adapter. Guarded hooks share one code object."""
    functions = [agent_frames.enter_frame, agent_frames.exit_frame, type(attribution.run_tracker).add_labels]
    if module := sys.modules.get("tokenbook.integrations.llama_index"):
        functions += [module.LabelHandler.span_enter, module.LabelHandler.span_exit]
    return [*functions, agent_hooks.guard_hook(print)]


async def measure_own_code(team: Team) -> float:
    calls: list[tuple[Context, Callable[[], object]]] = []
    function_by_code = {function.__code__: function for function in list_entry_points()}

    def record_call(frame: FrameType, event: str, _: object) -> None:
        if event != "call" or not (function := function_by_code.get(code := frame.f_code)):
            return
        values = dict(frame.f_locals)
        arguments = [values[name] for name in code.co_varnames[: code.co_argcount]]
        if "hook" in values:
            call = partial(agent_hooks.guard_hook(values["hook"]), *values["args"], **values["kwargs"])
        elif "fields" in values:  # `add_labels` fills the dict that it gets
            call = partial(lambda tracker, _, *rest: function(tracker, {}, *rest), *arguments)
        else:
            call = partial(function, *arguments)
        calls.append((copy_context(), call))

    sys.setprofile(record_call)
    await team.run("question")
    sys.setprofile(None)

    def replay_calls() -> None:
        for context, call in calls:
            context.copy().run(call)

    seconds = min(timeit.repeat(replay_calls, timer=time.process_time, number=200, repeat=20))
    return seconds / 200 * 1e6 / CALLS_PER_RUN


async def measure_framework(framework: str, pair_count: int) -> str:
    async def skip_lookup(query: str) -> None:
        """A tool that does nothing."""

    team = TEAM_BUILDERS[framework](Clients(), skip_lookup, TURNS)
    await team.run("warm-up")
    detach_adapter = save_hooks(framework)
    tap.install_patches()
    attach_adapter = save_hooks(framework)
    records: list[bytes] = []
    delivery.capture_callbacks.append(records.append)

    async def measure_run(is_attached: bool) -> float:
        (attach_adapter if is_attached else detach_adapter)()
        records.clear()
        gc.collect()
        started = time.process_time()
        await team.run("question")
        microseconds = (time.process_time() - started) * 1e6 / CALLS_PER_RUN
        if [b'"call_path"' in record for record in records] != [is_attached] * CALLS_PER_RUN:
            raise RuntimeError(f"{framework} did not produce the expected labels")
        return microseconds

    gc.freeze()
    gc.disable()
    pairs = []
    for index in range(WARM_UP_PAIRS + pair_count):
        order = (False, True) if index % 2 else (True, False)
        pairs.append({is_attached: await measure_run(is_attached) for is_attached in order})
    differences = sorted(pair[True] - pair[False] for pair in pairs[WARM_UP_PAIRS:])
    margin = round(0.98 * math.sqrt(pair_count))  # the ranks of the median's 95% confidence interval
    low, high = differences[pair_count // 2 - margin], differences[pair_count // 2 + margin]
    baseline = median(pair[False] for pair in pairs)
    attach_adapter()
    own_code = await measure_own_code(team)
    whole_run = f"{median(differences):.0f} µs ({low:.0f} to {high:.0f})"
    return f"| {framework} | {own_code:.1f} µs | {whole_run} | {baseline:,.0f} µs |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=300, help="pairs of runs for each framework, from 10")
    parser.add_argument("--framework", choices=TEAM_BUILDERS)
    arguments = parser.parse_args()
    os.environ.update(OFFLINE_VARIABLES, TOKENBOOK_SEGMENT_SAMPLE="0")
    if arguments.framework:
        print(asyncio.run(measure_framework(arguments.framework, max(arguments.pairs, 10))))
        return
    print(
        "| Framework | Own code | Whole run (95% interval) | CPU without the adapter |\n|---|---|---|---|", flush=True
    )
    for framework in TEAM_BUILDERS:
        command = [sys.executable, "-m", __spec__.name, "--framework", framework, "--pairs", str(arguments.pairs)]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
