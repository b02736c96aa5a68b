"""The results of usage queries, of forecasts and of free-form SQL."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.certainty import Certainty, Change, compute_change
from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, GroupedRow, ResultModel, Timestamp


class UsageRow(GroupedRow):
    """The sums of one group. The `previous_*` and `change_*` fields are present only in a comparison."""

    calls: int
    error_calls: int
    cancelled_calls: int
    untagged_calls: int
    unpriced_calls: int
    approximate_calls: int
    missing_usage_calls: int
    partial_usage_calls: int
    billed_input_tokens: int
    billed_cache_read_tokens: int
    billed_cache_write_tokens: int
    billed_output_tokens: int
    billed_reasoning_tokens: int
    billed_cost_usd: ExactDecimal
    estimated_input_tokens: int
    estimated_output_tokens: int
    estimated_cost_usd: ExactDecimal
    refused_calls: int
    cost_is_partial: bool
    """The billed cost is a lower bound."""
    cost_is_approximate: bool
    """Some calls have a fallback price."""
    previous_calls: int | None = OMIT_IF_NONE
    previous_billed_cost_usd: ExactDecimal | None = OMIT_IF_NONE
    previous_cost_is_partial: bool | None = OMIT_IF_NONE
    change_usd: ExactDecimal | None = OMIT_IF_NONE
    """The difference of the two billed costs. It is the change in spend only if `change_certainty` is `exact`."""
    change_certainty: Certainty | None = OMIT_IF_NONE
    """The true change is `exact`, `at_least` or `at_most` `change_usd`. If `unknown`, even its sign is unknown."""

    def get_change(self) -> Change | None:
        """Return None outside a comparison."""
        if self.previous_billed_cost_usd is None:
            return None
        return compute_change(
            self.billed_cost_usd,
            self.previous_billed_cost_usd,
            is_current_partial=self.cost_is_partial,
            is_previous_partial=bool(self.previous_cost_is_partial),
        )


class UsageTotal(UsageRow):
    partial_reasons: list[str]
    previous_partial_reasons: list[str] | None = OMIT_IF_NONE
    dead_letters: int
    dropped_events: int
    lost_records: int
    """Records that expired in Kafka unread. `partial_reasons` also names losses that cannot be counted."""


class UsageSummary(ResultModel):
    total: UsageTotal
    covers: list[str]
    """The categories of spend in the total, such as `model`."""
    data_through: Timestamp | None
    """Every record that Kafka had received by this time is counted."""
    truncated: bool
    """The limit excluded some rows. The total still includes them."""


class UsageReport(UsageSummary):
    rows: list[UsageRow]
    """In time order if grouped by time, then by descending cost."""


@dataclass(frozen=True)
class PeriodComparison:
    group_by: Sequence[str]
    rows: list[UsageRow]
    """The groups with the largest changes in cost."""
    total: UsageTotal
    current_label: str
    previous_label: str
    is_whole_period: bool
    """False if only the period's last week or day is compared."""
    period: Period
    previous_period: Period


@dataclass(frozen=True)
class MonthForecast:
    month_name: str
    month_to_date: UsageTotal
    lookback: timedelta
    """The length of the recent period whose spend rate is extrapolated."""
    expected_usd: Decimal | None
    """None if the ledger has less than a day of history."""
    is_partial: bool
    """`expected_usd` is extrapolated from a lower bound, or includes one."""
    period: Period
    """The period of `month_to_date`."""


class EventFields(ResultModel):
    """An event's labels, usage and cost. A label that the event did not have is an empty string."""

    event_id: UUID
    ts: Timestamp
    event_revision: int
    provider: str
    model: str
    status: str
    call_id: str
    attempt: int
    part: int
    request_id: str
    response_id: str
    job_id: str
    job_role: str
    from_span: str
    operation: str
    category: str
    requested_model: str
    service_tier: str
    speed: str
    region: str
    price_context: str
    effort: str
    streamed: bool
    account: str | None
    """Null for a token that is restricted to a tenant."""
    usage_state: str
    http_status: int | None
    error_type: str
    latency_ms: float | None
    ttft_ms: float | None
    tenant: str
    feature: str
    workflow: str
    step: str
    trace_id: str
    user_id: str
    prompt_version: str
    index_version: str
    service: str
    environment: str
    tags: dict[str, str]
    billed_input_tokens: int | None
    billed_cache_read_tokens: int | None
    billed_cache_write_tokens: int | None
    billed_output_tokens: int | None
    billed_reasoning_tokens: int | None
    billed_units: dict[str, float]
    reported_cost_usd: ExactDecimal | None
    """The cost that the provider reported. Always null for a token that is restricted to a tenant."""
    usage_flag: str
    estimated_input_tokens: int | None
    estimated_output_tokens: int | None
    billed_cost_usd: ExactDecimal | None
    estimated_cost_usd: ExactDecimal | None
    price_basis: str
    agent: str
    tool: str
    session_id: str
    call_path: str


class StoredEvent(EventFields):
    """A row of the `usage_events` view."""

    schema_version: int
    raw_usage: str | None
    """Null for a token that is restricted to a tenant."""
    estimated_system_tokens: int | None
    estimated_tools_tokens: int | None
    estimated_history_tokens: int | None
    estimated_chunk_tokens: int | None
    estimated_question_tokens: int | None
    estimated_framing_tokens: int | None
    prompt_profile: str
    rate_card: str | None
    """The id of the card that priced the call. Null for a token that is restricted to a tenant."""
    pricing_revision: int | None
    """Null for a token that is restricted to a tenant."""


class EventList(ResultModel):
    events: list[StoredEvent]
    truncated: bool
    """Older events match too. To read every event, send `cursor=start`."""
    retained_from: Timestamp | None = OMIT_IF_NONE
    """Present if matching events before this time have expired under the retention limit. Totals still count them."""


class SqlColumn(ResultModel):
    name: str
    type: str
    """The ClickHouse type."""


class SqlResult(ResultModel):
    """Has either `columns` and `data`, or `base64`."""

    columns: list[SqlColumn] | None = OMIT_IF_NONE
    data: list[list[Any]] | None = OMIT_IF_NONE
    base64: str | None = OMIT_IF_NONE
    """The unparsed output of a write, or of a query that has its own FORMAT clause."""
