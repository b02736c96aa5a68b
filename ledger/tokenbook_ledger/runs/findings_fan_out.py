"""Detects an agent or a tool that made far more calls than it does in other runs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tokenbook_ledger.runs.findings_baseline import ScopeKey, count_scope_calls
from tokenbook_ledger.runs.findings_calls import RunCall
from tokenbook_ledger.runs.findings_detection import Baselines, Detection, exclude_detected_calls
from tokenbook_ledger.runs.findings_results import FanOutEvidence
from tokenbook_schemas.call_paths import TOOL_PREFIX, parse_call_path

MIN_FAN_OUT_CALLS = 20


def list_large_scopes(calls: Sequence[RunCall]) -> list[ScopeKey]:
    """Return the agents and tools that have enough calls for a fan-out, innermost first."""
    counts = count_scope_calls(calls)
    depths = {(call.workflow, scope): depth for call in calls for depth, scope in enumerate(call.scopes)}
    keys = [key for key, count in counts.items() if key[1] and count >= MIN_FAN_OUT_CALLS]
    return sorted(keys, key=lambda key: (counts[key], -depths[key]))


def detect_fan_outs(calls: Sequence[RunCall], baselines: Baselines) -> Iterator[Detection]:
    """An agent's calls include those of its tools and sub-agents, except for the excess of an inner fan-out."""
    for workflow, scope in list_large_scopes(calls):
        if not (baseline := baselines.get((workflow, scope))):
            continue
        enclosed = [call for call in calls if call.workflow == workflow and scope in call.scopes]
        if len(enclosed) < MIN_FAN_OUT_CALLS or not baseline.is_outlier(len(enclosed)):
            continue
        usual_calls, compared_runs = baseline.usual_calls, baseline.compared_runs
        evidence = FanOutEvidence(calls=len(enclosed), usual_calls=usual_calls, compared_runs=compared_runs)
        advice = "Limit the subtasks or turns that one run may start, and cap it with `tokenbook.limit_run`."
        reason = f"{len(enclosed):,} calls, where 90% of {compared_runs:,} other runs make at most {usual_calls:,}."
        detection = Detection(
            "fan_out", *_get_labels(scope, enclosed), advice, reason, evidence, enclosed[usual_calls:]
        )
        yield detection
        calls = exclude_detected_calls(calls, [detection])


def _get_labels(scope: str, calls: Sequence[RunCall]) -> tuple[str, str]:
    """Return an agent and a tool. One is `scope`, and the other is the most frequent label of `calls`."""
    [(agent, _)], [(tool, _)] = (
        Counter(getattr(call, name) for call in calls).most_common(1) for name in ("agent", "tool")
    )
    if scope in (agent, TOOL_PREFIX + tool) or not (segments := parse_call_path(scope)):
        return agent, tool
    return (agent, segments[0].name) if segments[0].kind == "tool" else (segments[0].name, tool)
