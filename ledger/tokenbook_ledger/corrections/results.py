"""Corrections and their previews, as the API returns them."""

from datetime import date
from typing import Literal

from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp


class CorrectionRecord(ResultModel):
    revision: int
    kind: Literal["retag", "erase"]
    recorded_at: Timestamp
    actor: str
    reason: str
    start: Timestamp
    end: Timestamp
    """The correction covers the calls from `start` until before `end`."""
    where: dict[str, str]
    """An erased id is shown as `erased`."""
    set: dict[str, str]
    """Empty for an erasure."""
    events: int
    """The stored events that it changed, as counted when it was recorded."""
    cost_usd: ExactDecimal
    """The billed cost of those events before the correction."""
    change_usd: ExactDecimal
    """Not zero only if a new account has other rates."""
    is_finished: bool
    expired_before: Timestamp | None
    """Set if the calls before this time expired while the retag was unfinished, and so kept their labels."""


class CorrectionList(ResultModel):
    rows: list[CorrectionRecord]
    """Newest first."""
    truncated: bool


class CorrectionResult(ResultModel):
    correction: CorrectionRecord


class CorrectionResumeResult(ResultModel):
    resumed: list[int]
    """The revisions that were unfinished."""


class RetagTotals(ResultModel):
    events: int
    old_cost_usd: ExactDecimal
    new_cost_usd: ExactDecimal
    old_partial_events: int
    new_partial_events: int
    """Events without a full price or without complete usage. They make the cost a lower bound."""


class RetagGroup(RetagTotals):
    labels: dict[str, str]
    """The tenant and the labels to set, with their current values."""


class RetagConfirmation(ResultModel):
    revision: int
    rate_revision: int
    previewed_at: Timestamp
    """The retag covers no call from this time on."""


class RetagPreview(ResultModel):
    start: Timestamp
    end: Timestamp
    rows: list[RetagGroup]
    """The groups with the highest cost."""
    other: RetagTotals | None
    """The sum of the groups that `rows` omits."""
    total: RetagTotals
    notes: list[str]
    confirm: RetagConfirmation
    """Add these fields and a `reason` to the request, to confirm it."""


class ErasureConfirmation(ResultModel):
    revision: int


class ErasurePreview(ResultModel):
    events: int
    cost_usd: ExactDecimal
    """The billed cost of those events. It stays in every total."""
    notes: list[str]
    confirm: ErasureConfirmation
    """Add these fields and a `reason` to the request, to confirm it."""


class RetagMovement(ResultModel):
    """The spend of one day and provider that a retag moved, as counted when the retag was recorded."""

    revision: int
    recorded_at: Timestamp
    actor: str
    reason: str
    day: date
    provider: str
    old_tenant: str
    new_tenant: str
    old_account: str
    new_account: str
    volume: int
    """Calls, plus input and output tokens."""
    old_cost_usd: ExactDecimal
    new_cost_usd: ExactDecimal
