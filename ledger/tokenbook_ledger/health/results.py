"""The pipeline's health and the ingest API's refusals, as the API returns them."""

from typing import Literal

from tokenbook_ledger.results import ResultModel, Timestamp

type Hop = Literal[
    "producers", "ingest_api", "kafka", "worker", "clickhouse", "disk", "alert_evaluation", "alert_delivery"
]
type HealthState = Literal["healthy", "degraded", "unknown", "failing"]
type RefusalCause = Literal[
    "missing_token",
    "invalid_token",
    "revoked_token",
    "insufficient_scope",
    "invalid_event",
    "invalid_request",
    "too_large",
    "unsupported_encoding",
    "kafka_unavailable",
    "clickhouse_unavailable",
    "disk_full",
    "internal_error",
]

HOP_LABELS: frozendict[Hop, str] = frozendict(
    {
        "producers": "Producers",
        "ingest_api": "Ingest API",
        "kafka": "Kafka",
        "worker": "Worker",
        "clickhouse": "ClickHouse",
        "disk": "Disk",
        "alert_evaluation": "Alert evaluation",
        "alert_delivery": "Alert delivery",
    }
)
"""In the order in which an event passes the hops."""


def _format_title(state: HealthState, hop: Hop | None) -> str:
    return state.capitalize() + (f": {HOP_LABELS[hop]}" if hop else "")


class HopHealth(ResultModel):
    hop: Hop
    state: HealthState
    """`failing`: it does not work. `unknown`: the evidence is missing or stale. `degraded`: it needs attention."""
    summary: str
    next_step: str = ""
    """Empty if the hop needs no action of its own."""

    @property
    def label(self) -> str:
        return HOP_LABELS[self.hop]

    def describe_state(self) -> str:
        return f"{_format_title(self.state, self.hop)}. {self.summary} {self.next_step}".rstrip()


class PipelineHealth(ResultModel):
    state: HealthState
    """The worst state of any hop."""
    hop: Hop | None
    """The hop to examine first. Null if `state` is `healthy`."""
    summary: str
    next_step: str
    checked_at: Timestamp
    firing_alerts: list[str]
    """The names of the pipeline's rules that have an unresolved alert."""
    hops: list[HopHealth]

    def describe_state(self) -> str:
        return f"{self.format_title()}. {self.summary} {self.next_step}".rstrip()

    def format_title(self) -> str:
        return _format_title(self.state, self.hop)


class RefusalCount(ResultModel):
    """Requests to the ingest API or the OTLP receiver that got status 400 or above."""

    route: str
    status: int
    cause: RefusalCause
    field: str
    """For `invalid_event`, the first invalid field, if the event schema has it. Otherwise empty."""
    token: str
    """The token's name. Empty if the request had no known token."""
    requests: int
    last_at: Timestamp
