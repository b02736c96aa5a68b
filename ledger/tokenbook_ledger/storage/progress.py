"""The ledger's freshness, computed from offsets and the worker's clock, never from the producers' clocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from tokenbook_ledger.storage.database import Database

type DataThrough = dict[int, datetime | None]


class ProgressRecorder:
    """Writes `worker_progress` for one assignment of partitions.

    It records each partition's end offset with a timestamp. Once the stored offset reaches that end offset, every
    record produced before the timestamp is stored.
    """

    def __init__(self, db: Database, topic: str) -> None:
        self._db = db
        self._topic = topic
        self._targets: dict[int, tuple[datetime, int]] = {}
        self._partition_count = 0
        self._removed_partitions: set[int] = set()

    def record_offsets(self, now: datetime, stored_offsets: Mapping[int, int], end_offsets: Mapping[int, int]) -> None:
        """`stored_offsets` has this worker's partitions. `end_offsets` has all partitions, read after `now`."""
        rows = []
        if len(end_offsets) != self._partition_count:
            recorded = load_partition_freshness(self._db, self._topic)
            self._removed_partitions = recorded.keys() - end_offsets.keys()
            # An added partition did not exist at the current `data_through`, and pins it until its owner has read it.
            through = min(filter(None, recorded.values()), default=None)
            for partition in end_offsets.keys() - recorded.keys():
                lag = max(end_offsets[partition] - stored_offsets.get(partition, 0), 0)
                rows.append(self._build_row(partition, through, now, lag))
        rows += [self._build_row(partition, now, now, 0) for partition in self._removed_partitions]
        for partition, stored_offset in stored_offsets.items():
            end_offset = end_offsets[partition]
            target_time, target_offset = self._targets.setdefault(partition, (now, end_offset))
            reached_time = target_time if stored_offset >= target_offset else None
            through = now if stored_offset >= end_offset else reached_time
            if through:
                self._targets[partition] = (now, end_offset)
            rows.append(self._build_row(partition, through, now, max(end_offset - stored_offset, 0)))
        self._db.insert_rows("worker_progress", rows)
        self._partition_count = len(end_offsets)

    def _build_row(self, partition: int, through: datetime | None, now: datetime, lag: int) -> dict[str, Any]:
        return {"topic": self._topic, "partition": partition, "through": through, "latest": (now, lag)}


def load_partition_freshness(db: Database, topic: str) -> DataThrough:
    """Return `data_through` for each partition that a worker has reported."""
    sql = "SELECT partition, max(through) AS ts FROM worker_progress WHERE topic = {topic:String} GROUP BY partition"
    return {row["partition"]: row["ts"] for row in db.query_rows(sql, {"topic": topic})}


@dataclass(frozen=True)
class Freshness:
    data_through: datetime | None
    """Every record produced before this time is stored. None until a worker has caught up once."""
    lag_records: int
    worker_seen_at: datetime | None


def load_freshness(db: Database) -> Freshness:
    """A topic is ignored as retired if its last progress row is a day older than the latest one of any topic."""
    rows = db.query_rows(
        "SELECT topic, max(through) AS data_through, max(latest).2 AS lag, max(latest).1 AS seen_at"
        " FROM worker_progress GROUP BY topic, partition"
    )
    # Filtered here, because subqueries would multiply the cost of this frequent query.
    last_seen_at = max((row["seen_at"] for row in rows), default=None)
    topics = {row["topic"] for row in rows if last_seen_at - row["seen_at"] < timedelta(days=1)}
    rows = [row for row in rows if row["topic"] in topics]
    timestamps = [row["data_through"] for row in rows]
    return Freshness(
        data_through=min(timestamps) if timestamps and all(timestamps) else None,
        lag_records=sum(row["lag"] for row in rows),
        worker_seen_at=last_seen_at,
    )
