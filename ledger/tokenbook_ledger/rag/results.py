"""The results of RAG reports. The CLI writes CSV columns in field order."""

from typing import Literal

from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, GroupedRow, ResultModel, Timestamp


class SegmentRow(GroupedRow):
    """Each segment's share of the input, and its mean tokens per call, weighted by sampling probability."""

    sampled_calls: int
    estimated_calls: int
    estimated_input_tokens_per_call: int
    estimated_system_share: float
    estimated_tools_share: float
    estimated_history_share: float
    estimated_chunk_share: float
    estimated_question_share: float
    estimated_framing_share: float
    estimated_system_tokens_per_call: int
    estimated_tools_tokens_per_call: int
    estimated_history_tokens_per_call: int
    estimated_chunk_tokens_per_call: int
    estimated_question_tokens_per_call: int
    estimated_framing_tokens_per_call: int

    def get_share(self, segment: str) -> float:
        share: float = getattr(self, f"estimated_{segment}_share")
        return share


class SegmentShares(ResultModel):
    rows: list[SegmentRow]
    total: SegmentRow | None
    """Null if no call was sampled."""
    truncated: bool


class RagSpend(ResultModel):
    calls: int
    billed_input_tokens: int
    unpriced_calls: int
    missing_usage_calls: int
    partial_usage_calls: int
    approximate_calls: int
    first_ts: Timestamp
    last_ts: Timestamp
    billed_cost_usd: ExactDecimal
    covers: list[str]
    cost_is_partial: bool
    cost_is_approximate: bool
    partial_reasons: list[str]


class IndexingSpend(RagSpend):
    index_version: str


class AnswerLineItem(ResultModel):
    line: str
    """`embedding`, `rerank`, `generation`, a recorded category, or `other`."""
    cost_per_answer_usd: ExactDecimal
    cost_is_partial: bool


class _PerAnswerFields(GroupedRow):
    """A separate base class, so that these fields precede those of `RagSpend`."""

    workflow: str
    answers: int
    cost_per_answer_usd: ExactDecimal
    judged_answers: int
    correct_answers: int
    correct_share: float | None
    cost_per_correct_answer_usd: ExactDecimal | None
    """The cost of the judged answers, divided by `correct_answers`. Unjudged answers are excluded."""
    lines: list[AnswerLineItem]


class AnswerCostRow(RagSpend, _PerAnswerFields, extra="allow"):
    """The answers of one workflow, or of one group within it."""

    model_calls_only: bool
    incomplete_answers: int
    """Answers that lack an expected step."""
    missing_steps: list[str]

    def __getitem__(self, dimension: str) -> str:
        return self.workflow if dimension == "workflow" else super().__getitem__(dimension)


class AnswerCosts(ResultModel):
    workflows: list[AnswerCostRow]
    by: dict[str, list[AnswerCostRow]]
    """The rows of each breakdown. A key is the breakdown's dimensions, separated by commas."""
    indexing: list[IndexingSpend]
    """Excluded from every answer."""
    untraced: RagSpend | None
    """Calls without a `trace_id`. Excluded from every answer."""
    truncated: bool
    data_through: Timestamp | None
    events_kept_from: Timestamp | None
    """The retention cutoff of raw events, if there is one."""


class ReorderEvidence(ResultModel):
    changing: str
    """`chunks`, `question`, `system` or `tools`."""
    stable_prefix_tokens: int
    cacheable_tokens_per_call: int


class MissingBreakpointEvidence(ResultModel):
    cacheable_tokens_per_call: int
    share_with_breakpoint: float


class ShortPrefixEvidence(ResultModel):
    stable_prefix_tokens: int
    minimum_tokens: int
    calls_under_minimum: int


class ExpiredCacheEvidence(ResultModel):
    late_calls: int
    median_gap_minutes: float
    lifetime_minutes: float
    cacheable_tokens_per_call: int


class UnreadWritesEvidence(ResultModel):
    written_tokens_per_call: int
    unread_share: float


class UnboundedHistoryEvidence(ResultModel):
    longest_messages: int
    longest_tokens: int
    older_tokens_per_call: int


class UnusedToolsEvidence(ResultModel):
    unused_tools: int
    positions: list[int]
    """One-based positions in the request's tool list."""
    times_offered: int
    tokens_per_call: int


class NoOutputCapEvidence(ResultModel):
    uncapped_share: float
    suggested_cap: int
    longest_output_tokens: int


class LargerKEvidence(ResultModel):
    larger_k: str
    larger_judged_answers: int
    larger_correct_share: float
    larger_cost_per_answer_usd: ExactDecimal
    smaller_k: str
    smaller_judged_answers: int
    smaller_correct_share: float
    smaller_cost_per_answer_usd: ExactDecimal
    largest_likely_gain_points: float
    """The upper end of the 95% confidence interval of the accuracy gain, in percentage points."""


type AdviceKind = Literal[
    "reorder",
    "missing_breakpoint",
    "short_prefix",
    "expired_cache",
    "unread_cache_writes",
    "unbounded_history",
    "unused_tools",
    "no_output_cap",
    "larger_k",
]
type AdviceEvidence = (
    ReorderEvidence
    | MissingBreakpointEvidence
    | ShortPrefixEvidence
    | ExpiredCacheEvidence
    | UnreadWritesEvidence
    | UnboundedHistoryEvidence
    | UnusedToolsEvidence
    | NoOutputCapEvidence
    | LargerKEvidence
)


class AdviceEntry(ResultModel):
    """One recommended change. Its saving assumes no other change, and is null if the model has no price."""

    kind: AdviceKind
    where: dict[str, str]
    """The labels of the call site or workflow."""
    advice: str
    because: str
    evidence: AdviceEvidence
    """`kind` determines the type."""
    estimated_saving_per_month_usd: ExactDecimal | None
    """At the current traffic, whatever the report's period."""
    estimated_saving_usd: ExactDecimal | None
    """For the traffic from `first_ts` to `last_ts`."""
    first_ts: Timestamp
    last_ts: Timestamp
    sample_size: int
    estimated_saving_share: float | None


class CalibrationRow(ResultModel):
    provider: str
    model: str
    counter: Literal["own", "default"]
    sampled_calls: int
    counted_tokens: int
    billed_input_tokens: int
    error: float
    """The median ratio of counted to reported tokens, minus 1."""
    spread: float
    """Half the range from that ratio's 5th to its 95th percentile, relative to the median."""
    verdict: Literal["steady", "unsteady", "too_few_calls"]


class RagReport(ResultModel):
    default_from: Timestamp | None
    """The default start of the period, if the request had no start and the default excludes events."""
    retained_from: Timestamp | None = OMIT_IF_NONE
    """Present if the period has calls before this time, whose events have expired and may be omitted."""


class SegmentReport(RagReport, SegmentShares):
    pass


class AnswerCostReport(RagReport, AnswerCosts):
    pass


class AdviceReport(RagReport):
    advice: list[AdviceEntry]


class CalibrationReport(RagReport):
    rows: list[CalibrationRow]


class RagOverview(RagReport):
    segments: SegmentShares
    answers: AnswerCosts
    advice: list[AdviceEntry]


class RagSettingsFiles(ResultModel):
    text: str
    """The stored TOML file, or an empty string."""
    built_in: str
    """The built-in cache rules, as TOML."""
