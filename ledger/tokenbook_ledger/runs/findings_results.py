"""The results of the search for loops, uncached history and fan-outs in runs."""

from typing import Literal

from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp

type FindingKind = Literal["loop", "uncached_history", "fan_out"]
type LoopSignal = Literal["tool_arguments", "prompt_hash", "request_size", "tool_label"]
_TITLES = frozendict(loop="Loop", uncached_history="Uncached history", fan_out="Fan-out")


class LoopEvidence(ResultModel):
    signal: LoopSignal
    """`tool_arguments` and `prompt_hash` prove the repetition. `request_size` and `tool_label` only suggest it."""
    repeats: int


class UncachedHistoryEvidence(ResultModel):
    turns: int
    first_input_tokens: int
    last_input_tokens: int
    resent_tokens: int
    """Input that the previous turn had already sent, and that was not read from the cache."""


class FanOutEvidence(ResultModel):
    calls: int
    usual_calls: int
    """The 90th percentile of the calls in `compared_runs`."""
    compared_runs: int


type FindingEvidence = LoopEvidence | UncachedHistoryEvidence | FanOutEvidence


class RunFinding(ResultModel):
    """One avoidable cost in one run. No dollar is in two findings, so savings can be summed."""

    kind: FindingKind
    trace_id: str
    agent: str
    tool: str
    advice: str
    because: str
    """`advice` and `because` contain no label."""
    evidence: FindingEvidence
    """`kind` determines the type."""
    affected_calls: int
    """The calls that the fix would avoid or make cheaper."""
    estimated_saving_usd: ExactDecimal | None
    """At most the billed cost of the affected calls. Null if their price or the model's cache rules are unknown."""
    saving_is_partial: bool
    """The saving omits calls whose cost is unknown, or that were not examined."""
    saving_is_approximate: bool
    """Some affected calls have a fallback price."""
    first_ts: Timestamp
    """The start of the first affected call."""

    @property
    def title(self) -> str:
        return _TITLES[self.kind]


class RunFindings(ResultModel):
    findings: list[RunFinding]
    """Those with an unknown saving first, then by descending saving."""
    eligible_runs: int
    """The selected runs that have enough calls for a finding."""
    examined_runs: int
    truncated: bool
    """Some eligible runs, some of their calls or some findings were omitted."""
    notes: list[str]
    """What the search did not cover."""
    default_from: Timestamp | None
    """The default start of the period, if the request had no start and the default excludes events."""
