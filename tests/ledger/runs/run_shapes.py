"""Builds the events of agent runs with a given shape."""

import random
from datetime import timedelta

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event

CLAUDE = {"provider": "anthropic", "model": "claude-sonnet-4-5"}
LATENCY_MS = 2000.0


class Run:
    """Each `add_*` method appends calls after the earlier ones, and returns the run."""

    def __init__(self, trace_id, start=DEFAULT_TIMESTAMP, **fields):
        self.events, self._clock, self._fields = [], start, {"trace_id": trace_id, "tenant": "acme"} | fields

    def add_calls(self, sizes, tags=None, *, concurrent=False, gap_seconds=0.1, **fields):
        for size in sizes:
            usage = {} if fields.get("usage_state") == "missing" else {"billed_input_tokens": size}
            defaults = {"ts": self._clock, "latency_ms": LATENCY_MS, "tags": tags or {}} | usage
            self.events.append(make_usage_event(**defaults | self._fields | fields))
            self._clock += timedelta(milliseconds=1 if concurrent else LATENCY_MS + 1000 * gap_seconds)
        self._clock += timedelta(milliseconds=LATENCY_MS * concurrent)
        return self

    def add_conversation(self, turns, tags=None, *, first=2000, growth=1000, cached=False, **fields):
        for turn in range(turns):
            size = first + turn * growth
            read = size - growth if cached and turn else 0
            self.add_calls([size], tags, billed_cache_read_tokens=read, **fields)
        return self

    def add_tool_loop(self, repeats, agent="researcher", tool="search", **fields):
        """Each repeat is a call inside the tool, and the agent's call that reads the result."""
        self.add_calls([1000], {"agent": agent}, **fields)
        for repeat in range(1, repeats + 1):
            marks = {"repeated_tool": tool, "tool_repeats": str(repeat)} if repeat > 1 else {}
            self.add_calls([200], {"agent": agent, "tool": tool}, **fields)
            self.add_calls([1000], {"agent": agent} | marks, **fields)
        return self


def generate_ordinary_runs(run_count, seed):
    rng = random.Random(seed)
    shapes = (_add_short_tool_loop, _add_map_step, _add_retries, _add_cached_conversation, _add_rag_answer)
    for index in range(run_count):
        add_shape = shapes[index % len(shapes)]
        run = Run(f"ordinary-{index}", DEFAULT_TIMESTAMP - timedelta(minutes=index), workflow=add_shape.__name__)
        add_shape(run, rng)
        yield run


def _add_short_tool_loop(run, rng):
    if rng.random() < 0.5:
        run.add_tool_loop(rng.randint(1, 4))
    else:
        run.add_conversation(rng.randint(2, 9), {"agent": "researcher"}, growth=rng.randint(200, 3000))


def _add_map_step(run, rng):
    """The items have varied, similar or equal sizes, and run concurrently or in sequence."""
    tool, spread = rng.choice([("summarize", 1500), ("classify", 5), ("translate", 0)])
    item_count = min(round(rng.lognormvariate(2.3, 0.6)) + 1, 60)
    sizes = [2000 + rng.randint(-spread, spread) for _ in range(item_count)]
    run.add_calls([900], {"agent": "planner", "call_path": "planner"})
    labels = {"agent": "worker", "tool": tool, "call_path": f"planner/tool:{tool}/worker"}
    run.add_calls(sizes, labels, concurrent=rng.random() < 0.5)
    run.add_calls([900 + 100 * item_count], {"agent": "planner", "call_path": "planner"})


def _add_retries(run, rng):
    for turn in range(rng.randint(1, 4)):
        size, failure_count = 1500 + 700 * turn, rng.choice([0, 1, 2, 5])
        for attempt in range(1, failure_count + 1):
            if rng.random() < 0.5:
                run.add_calls([size], status="error", http_status=429, usage_state="missing", attempt=attempt)
            else:
                run.add_calls([size], status="cancelled", usage_state="partial", attempt=attempt)
        run.add_calls([size], attempt=failure_count + 1)


def _add_cached_conversation(run, rng):
    turns, model = rng.randint(3, 30), rng.choice([{}, CLAUDE])
    run.add_conversation(turns, {"agent": "assistant"}, growth=rng.randint(150, 2500), cached=True, **model)


def _add_rag_answer(run, rng):
    run.add_calls([20] * rng.randint(1, 12), model="text-embedding-3-small", operation="embeddings")
    run.add_calls([rng.randint(2000, 9000)] * rng.choice([1, 1, 12]), concurrent=True)
