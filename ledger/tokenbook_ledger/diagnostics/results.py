"""The results of status queries and of aggregate verification."""

from typing import Literal

from tokenbook_ledger.health.results import PipelineHealth, RefusalCount
from tokenbook_ledger.results import ExactDecimal, ResultModel, Timestamp


class DetectedGap(ResultModel):
    """Records that Kafka deleted before a worker read them. Totals from `start` to `end` are partial."""

    topic: str
    topic_id: str
    partition: int
    generation: int
    first_offset: int
    reason: Literal["expired", "topic_deleted", "log_replaced"]
    record_count: int | None
    """Null if unknown."""
    start: Timestamp
    end: Timestamp


class UnpricedModelCalls(ResultModel):
    provider: str
    model: str
    calls: int


class UntaggedSpend(ResultModel):
    service: str
    provider: str
    model: str
    attempts: int
    cost_usd: ExactDecimal
    cost_is_partial: bool


class LedgerStatus(ResultModel):
    days: int
    """The number of past days that `dropped_events`, `offset_gaps`, `unpriced`, `untagged` and `refusals` cover."""
    data_through: Timestamp | None
    lag_records: int
    worker_seen_at: Timestamp | None
    dead_letters: int
    dropped_events: int
    offset_gaps: list[DetectedGap]
    unpriced: list[UnpricedModelCalls]
    untagged: list[UntaggedSpend]
    """Spend without a tenant."""
    unfinished_corrections: list[int]
    """The revisions of the retags and erasures that are still being written."""


class PipelineStatus(LedgerStatus):
    kafka: str
    """The bootstrap servers that the console publishes to."""
    topic: str
    health: PipelineHealth
    refusals: list[RefusalCount]
    """Latest first."""


class TopicStatus(ResultModel):
    """A setting is null if Kafka does not disclose it. A retention of -1 is unlimited."""

    partition_count: int
    replica_count: int
    broker_count: int
    retention_ms: int | None
    retention_bytes: int | None
    cleanup_policy: str | None


class ProbeStatus(ResultModel):
    arrived: bool


class VerificationPlan(ResultModel):
    groups: list[list[Timestamp]]
    """The hours to verify. Post one group per request."""


class AggregateDifference(ResultModel):
    """An hour in which `view` differs from the raw rows. Equal sums mean that another column differs."""

    view: str
    hour: Timestamp
    view_calls: int
    raw_calls: int
    view_cost_usd: ExactDecimal
    raw_cost_usd: ExactDecimal


class VerificationResult(ResultModel):
    differences: list[AggregateDifference]
