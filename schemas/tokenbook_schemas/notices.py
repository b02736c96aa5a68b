"""Records on the usage topic that are not spend. Each names its kind in `tokenbook_notice`."""

from typing import Annotated, Literal, NamedTuple
from uuid import UUID

from pydantic import BaseModel, Field

from tokenbook_schemas.call_paths import SegmentKind
from tokenbook_schemas.event import Count, Flag, Key, Label, Name, Ordinal, Timestamp
from tokenbook_schemas.limits import MAX_TAGS

NOTICE_KEY = "tokenbook_notice"


class _Notice(BaseModel):
    event_id: UUID
    ts: Timestamp


class Drop(_Notice):
    """Events that a producer dropped between `ts` and `until`. Totals for that time range are partial."""

    tokenbook_notice: Literal["drop"] = "drop"
    until: Timestamp
    count: Count
    reason: Label
    service: Label | None = None


class Probe(_Notice):
    """A record that tests the pipeline. It adds no call and no spend."""

    tokenbook_notice: Literal["probe"] = "probe"


class JobOutput(_Notice):
    """Links results that name only their output file, `output_id`, to the submitted job."""

    tokenbook_notice: Literal["job_output"] = "job_output"
    provider: Name
    job_id: Name
    output_id: Name


class Outcome(_Notice):
    """Whether the answer of a trace was correct. The latest outcome of a trace applies."""

    tokenbook_notice: Literal["outcome"] = "outcome"
    trace_id: Name
    correct: Flag


type RankedLabels = Annotated[dict[Key, tuple[Ordinal, Name]], Field(max_length=2 * MAX_TAGS)]
"""The rank and the value of each label or tag. Among the spans of one lineage, the lowest rank has precedence."""

type SpanSegment = tuple[SegmentKind, Name, Flag]
"""An agent or tool, and whether the span starts it. Otherwise the span only states that it runs inside it."""


class SpanNode(NamedTuple):
    """The position of a span in its trace, and the labels that it passes to its descendants."""

    trace_id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    span_id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    parent_id: Annotated[str, Field(pattern="^([0-9a-f]{16})?$")]
    start_us: Annotated[int, Field(ge=0, lt=2**63)]
    """The `ts` of the span's events, in microseconds. 0 if the span is not a model call."""
    segments: Annotated[tuple[SpanSegment, ...], Field(max_length=8)]
    labels: RankedLabels
    resource_labels: RankedLabels
    """They apply only to the span's own call."""


class Spans(_Notice):
    """The spans of an OTLP request that was received at `ts`."""

    tokenbook_notice: Literal["spans"] = "spans"
    nodes: list[SpanNode]


Notice = Annotated[Drop | Probe | JobOutput | Outcome | Spans, Field(discriminator=NOTICE_KEY)]
