"""The results of publishing events and of dead-letter operations."""

from tokenbook_ledger.results import OMIT_IF_NONE, ResultModel, Timestamp


class LineError(ResultModel):
    line: int
    field: str
    cause: str


class IngestResult(ResultModel):
    accepted: int
    """The number of lines that Kafka acknowledged."""
    warning_count: int | None = OMIT_IF_NONE
    warnings: list[LineError] | None = OMIT_IF_NONE
    """The first 20 lines that another copy of their event keeps from taking effect. Absent if there are none."""


class DeadLetter(ResultModel):
    id: str
    received_at: Timestamp
    topic: str
    partition: int
    offset: int
    ts: Timestamp | None
    """The record's own timestamp, if it is valid."""
    tenant: str | None
    """The tenant whose totals lack the record. Null if that is unknown, so that every tenant's are partial."""
    field: str
    """The first invalid field. Empty if the error applies to the whole record."""
    reason: str
    preview: str | None
    """The first 200 bytes of the record. Null for a null record."""


class DeadLetterCause(ResultModel):
    field: str
    reason: str
    records: int


class DeadLetterList(ResultModel):
    open: int
    """The number of dead letters that are neither replayed nor discarded."""
    causes: list[DeadLetterCause]
    """The 20 most frequent causes."""
    rows: list[DeadLetter]
    """Newest first."""


class ReplayResult(ResultModel):
    replayed: int
    still_invalid: int


class DiscardResult(ResultModel):
    discarded: int
