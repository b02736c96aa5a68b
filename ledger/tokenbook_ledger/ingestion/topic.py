"""The Kafka topic as ingestion sees it, without a Kafka client. The stream package implements the protocols."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol


@dataclass(eq=False)
class Fetch:
    """Consecutive records of one partition."""

    topic: str
    partition: int
    offsets: list[int]
    values: list[bytes | None]
    end: int
    """The offset to resume from once these records are stored. It can be past transaction markers."""
    replay_end: int = 0
    """The ledger has already stored the records before this offset, for another consumer group."""


@dataclass(frozen=True)
class TopicDescription:
    topic_id: str
    partition_count: int


class TopicRecord(Protocol):
    def offset(self) -> int | None: ...

    def value(self) -> bytes | None: ...

    def timestamp(self) -> tuple[int, int]: ...


class TopicInspector(Protocol):
    """Every method blocks. Results and arguments are keyed by partition."""

    topic: str

    def get_start_offsets(self, partitions: Iterable[int]) -> dict[int, int]: ...

    def get_end_offsets(self, partitions: Iterable[int]) -> dict[int, int]: ...

    def get_offsets_at(self, timestamps: Mapping[int, datetime]) -> dict[int, int]: ...

    def get_committed_offsets(self, group: str) -> dict[int, int]: ...

    def read_first_records(self, group: str, offsets: Mapping[int, int]) -> Mapping[int, TopicRecord]: ...
