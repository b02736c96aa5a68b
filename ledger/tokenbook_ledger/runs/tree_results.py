"""The result of a trace query: a run's cost by step, by agent and by tool."""

from typing import Literal

from tokenbook_ledger.rag.results import AnswerCostRow, IndexingSpend
from tokenbook_ledger.reporting.results import StoredEvent, UsageRow, UsageSummary
from tokenbook_ledger.results import ExactDecimal, ResultModel
from tokenbook_ledger.runs.findings_results import RunFinding

STEP_DIMENSIONS = ("step", "category", "operation")
"""The dimensions of `TraceReport.steps`."""

type NodeKind = Literal["run", "agent", "tool", "omitted"]


class CostNode(ResultModel):
    kind: NodeKind
    """`omitted` stands for agents and tools that are not listed. Their cost is in it."""
    name: str
    depth: int
    """0 for the run. A node's parent is the nearest earlier node with a smaller depth."""
    total: UsageRow
    """The sum of `own` and the children's totals."""
    own: UsageRow | None
    """The calls that are in none of the node's children."""


class LabelSubtotal(ResultModel):
    name: str | None
    """Empty for the calls without the label. Null for the sum of the names that are not listed."""
    total: UsageRow


class ContextTurn(ResultModel):
    turn: int
    """From 1."""
    billed_input_tokens: int | None
    """Null if the provider did not report it."""
    billed_cache_read_tokens: int
    billed_cost_usd: ExactDecimal
    cost_is_partial: bool


class ContextSeries(ResultModel):
    """The successful generation calls of one model, at one position in the tree."""

    agent: str
    tool: str
    model: str
    turn_count: int
    turns: list[ContextTurn]
    """Evenly spaced, if there are too many to list."""
    cache_hit_rate: float | None


class AttemptCost(ResultModel):
    calls: int
    billed_cost_usd: ExactDecimal
    estimated_cost_usd: ExactDecimal
    cost_is_partial: bool
    cost_is_approximate: bool


class TraceReport(UsageSummary):
    """`total`, `steps`, `tree`, `by_agent` and `by_tool` cover every event of the trace, including indexing."""

    trace_id: str
    steps: list[UsageRow]
    """Grouped by `step`, `category` and `operation`, in order of start time."""
    model_calls_only: bool
    missing_steps: list[str]
    answer: AnswerCostRow | None
    """The cost without `indexing`. Null if the trace has only indexing events."""
    indexing: list[IndexingSpend]
    events: list[StoredEvent]
    truncated: bool
    """`events` reached its limit."""
    tree: list[CostNode]
    """Depth first, and siblings by descending cost. Only the run's node if no event has an agent, a tool or a path."""
    by_agent: list[LabelSubtotal]
    """By the innermost agent."""
    by_tool: list[LabelSubtotal]
    """By the innermost tool."""
    context: list[ContextSeries]
    """The series with the most input tokens, of those that have several turns."""
    cache_hit_rate: float | None
    """The share of the generation calls' reported input that was read from a cache."""
    retries: AttemptCost
    """Each attempt after a call's first."""
    failed_attempts: AttemptCost
    """Errors and cancellations. A failed retry is also in `retries`."""
    findings: list[RunFinding]
    notes: list[str]
    """What `findings` and `context` do not cover."""

    @property
    def is_agent_run(self) -> bool:
        return len(self.tree) > 1 or bool(self.findings)
