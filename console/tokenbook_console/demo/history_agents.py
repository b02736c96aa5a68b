"""The history's runs of the support workflow in `agents.py`. Three recent runs each have one kind of finding."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from random import Random
from typing import Any, NamedTuple

from tokenbook_console.demo import agents
from tokenbook_console.demo.history_app import TENANT_WEIGHTS
from tokenbook_schemas.call_paths import parse_call_path
from tokenbook_schemas.limits import REPEATED_TOOL_TAG, TOOL_REPEATS_TAG

type Call = dict[str, Any]

_AGENT_DAYS = 14
_RUNS_PER_DAY = 12
_TOOL = "search_docs"
_CACHE_STEP_TOKENS = 128


class RunShape(NamedTuple):
    search_count: int
    repeats_search: bool = False
    is_cached: bool = True
    attachment_count: int = 2


PLANTED_RUNS = frozendict(
    {
        1: RunShape(140, repeats_search=True),
        2: RunShape(14, is_cached=False),
        3: RunShape(2, attachment_count=120),
    }
)
"""By the number of days before today."""


def generate_agent_calls(midnight: datetime, days_ago: int) -> Iterator[tuple[datetime, Call]]:
    """Yield the start time and the event fields of each call of one day."""
    if days_ago >= _AGENT_DAYS:
        return
    rng = Random(days_ago)
    shapes = [RunShape(rng.randint(1, 4), attachment_count=rng.randint(0, 4)) for _ in range(_RUNS_PER_DAY)]
    if days_ago in PLANTED_RUNS:
        shapes[0] = PLANTED_RUNS[days_ago]
    for index, shape in enumerate(shapes):
        trace_id = f"ticket-{(_AGENT_DAYS - days_ago) * 100 + index + 2000}"
        tenant, timestamp = rng.choice(list(TENANT_WEIGHTS)[:4]), midnight + timedelta(hours=rng.uniform(7, 20))
        labels = {**agents.LABELS, "tenant": tenant, "workflow": agents.WORKFLOW, "trace_id": trace_id}
        for call in _generate_run(shape, rng):
            call["tags"]["session_id"] = f"{tenant}-{midnight:%m%d}"
            yield timestamp, labels | call
            timestamp += timedelta(milliseconds=call["latency_ms"] + 150)


def _generate_run(shape: RunShape, rng: Random) -> Iterator[Call]:
    def build_call(path: str, model: str, input_tokens: int, read_tokens: int = 0, **tags: str) -> Call:
        output_tokens = rng.randint(120, 420)
        labels = {segment.kind: segment.name for segment in parse_call_path(path)}
        return {
            "provider": "azure",
            "model": model,
            "operation": "chat",
            "latency_ms": 400.0 + 11 * output_tokens,
            "billed_input_tokens": input_tokens,
            "billed_output_tokens": output_tokens,
            "billed_cache_read_tokens": read_tokens - read_tokens % _CACHE_STEP_TOKENS,
            "tags": {"call_path": path} | labels | tags,
        }

    yield build_call("triage", "gpt-4.1-nano", rng.randint(300, 900))
    for _ in range(shape.attachment_count):
        yield build_call("triage/tool:read_attachment/reader", "gpt-5.2", rng.randint(2000, 12_000))
    previous_tokens, history_tokens = 0, rng.randint(3000, 4000)
    for turn in range(shape.search_count + 1):
        is_repeat = shape.repeats_search and turn > 1
        tags = {REPEATED_TOOL_TAG: _TOOL, TOOL_REPEATS_TAG: str(turn)} if is_repeat else {}
        yield build_call("triage/researcher", "gpt-5.2", history_tokens, previous_tokens * shape.is_cached, **tags)
        if turn < shape.search_count:
            page_tokens = 18_000 if shape.repeats_search else rng.randint(8000, 24_000)
            yield build_call(f"triage/researcher/tool:{_TOOL}", "gpt-5.2", page_tokens)
        previous_tokens, history_tokens = history_tokens, history_tokens + rng.randint(1200, 1900)
    yield build_call("triage/writer", "gpt-5.2", rng.randint(1500, 2500))
