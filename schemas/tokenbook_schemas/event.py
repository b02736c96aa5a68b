"""The usage event: one attempt at one call, or one separately billed part of it."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from tokenbook_schemas import limits

EARLIEST_TS = datetime(2020, 1, 1, tzinfo=UTC)
LATEST_TS = datetime(2100, 1, 1, tzinfo=UTC)

Timestamp = Annotated[AwareDatetime, Field(ge=EARLIEST_TS, lt=LATEST_TS)]
Label = Annotated[str, Field(strict=True, max_length=limits.MAX_LABEL_CHARS)]
Name = Annotated[str, Field(strict=True, min_length=1, max_length=limits.MAX_LABEL_CHARS)]
Key = Annotated[str, Field(strict=True, min_length=1, max_length=limits.MAX_KEY_CHARS)]
Detail = Annotated[str, Field(strict=True, max_length=limits.MAX_DETAIL_CHARS)]
Count = Annotated[int, Field(strict=True, ge=0, le=limits.MAX_COUNT)]
Ordinal = Annotated[int, Field(strict=True, ge=0, le=65535)]
Quantity = Annotated[float, Field(strict=True, ge=0, le=limits.MAX_COUNT)]
Milliseconds = Annotated[float, Field(strict=True, ge=0, le=limits.MAX_DURATION_MS)]
Dollars = Annotated[Decimal, Field(ge=0, le=limits.MAX_COST_USD)]
Flag = Annotated[bool, Field(strict=True)]

REPORTED_FIELDS = (*limits.TOKEN_COUNTERS, "billed_units", "reported_cost_usd")


class UsageEvent(BaseModel):
    """A Kafka record's value is one of these, and its key is the `event_id`.

    Copies with the same `event_id` and `ts` count once. Unknown fields are ignored.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)

    event_id: UUID
    """Chosen by the sender: provider ids repeat or are null."""
    ts: Timestamp
    """When the call started, with a UTC offset. The same on every copy of the event."""
    provider: Name
    """Who bills, as genai-prices names them, or else the host that was called."""
    model: Label
    """The model that served the call, else the one requested. Empty for spend without a model."""
    status: Literal["ok", "error", "cancelled"]

    schema_version: Annotated[int, Field(strict=True, ge=1, le=limits.SCHEMA_VERSION)] = limits.SCHEMA_VERSION
    call_id: Label | None = None
    """Shared by the retries of one call."""
    attempt: Ordinal = 1
    """1 for the first try."""
    part: Ordinal = 0
    """Above 0 for tokens that one reply bills separately: such an event adds cost, not a call."""
    request_id: Label | None = None
    response_id: Label | None = None
    job_id: Label | None = None
    """The provider's id of the batch or background response that this event submits or is a result of."""
    job_role: Literal["submission", "result"] | None = None
    from_span: Label | None = None
    """Set by the OTLP receiver to the span's id. Such an event gives way to any other record of the same call."""

    operation: Label | None = None
    category: Name = "model"
    requested_model: Label | None = None
    service_tier: Label | None = None
    """The tier that served the call, as the provider names it; `batch` for batch results."""
    speed: Label | None = None
    region: Label | None = None
    effort: Label | None = None
    """Reasoning effort or thinking budget."""
    streamed: Flag = False
    account: Label | None = None
    """A label for the provider account that pays, never a key."""

    usage_state: Literal["complete", "partial", "missing"] | None = None
    """When absent: `complete` if any usage or cost is reported, else `missing`."""
    http_status: Ordinal | None = None
    error_type: Label | None = None
    """An exception class or provider error code, never a message."""
    latency_ms: Milliseconds | None = None
    ttft_ms: Milliseconds | None = None

    tenant: Label | None = None
    feature: Label | None = None
    workflow: Label | None = None
    step: Label | None = None
    trace_id: Label | None = None
    user_id: Label | None = None
    prompt_version: Label | None = None
    index_version: Label | None = None
    service: Label | None = None
    environment: Label | None = None
    tags: Annotated[dict[Key, Label], Field(max_length=limits.MAX_TAGS)] = {}

    billed_input_tokens: Count | None = None
    """Includes cache reads and writes."""
    billed_cache_read_tokens: Count | None = None
    billed_cache_write_tokens: Count | None = None
    billed_output_tokens: Count | None = None
    """Includes reasoning."""
    billed_reasoning_tokens: Count | None = None
    billed_units: Annotated[dict[Key, Quantity], Field(max_length=limits.MAX_UNITS)] = {}
    """Other billed quantities, in genai-prices' unit names. Priced to six decimal places."""
    reported_cost_usd: Dollars | None = None
    """The cost that the biller itself reported."""
    usage_flag: Label | None = None
    """Why the reply's counters are in doubt, such as `cache_exceeds_input`."""
    raw_usage: Detail | None = None
    """The provider's own usage object as JSON, kept when `usage_flag` is set."""

    estimated_input_tokens: Count | None = None
    """A guess at input that the provider did not report."""
    estimated_output_tokens: Count | None = None
    """A guess at output beyond what the provider reported."""
    estimated_system_tokens: Count | None = None
    estimated_tools_tokens: Count | None = None
    estimated_history_tokens: Count | None = None
    estimated_chunk_tokens: Count | None = None
    estimated_question_tokens: Count | None = None
    estimated_framing_tokens: Count | None = None
    prompt_profile: Detail | None = None
    """The shape of a sampled prompt as JSON: sizes and keyed hashes, never text."""

    @model_validator(mode="after")
    def _set_default_usage_state(self) -> Self:
        if self.usage_state is None:
            reported = any(getattr(self, name) not in (None, {}) for name in REPORTED_FIELDS)
            self.usage_state = "complete" if reported else "missing"
        return self
