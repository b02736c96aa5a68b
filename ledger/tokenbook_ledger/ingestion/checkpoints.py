"""Decides where each partition resumes, from the ledger's offsets, and records what Kafka no longer holds."""

import logging
import zlib
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from tokenbook_ledger.ingestion.topic import Fetch, TopicDescription, TopicInspector, TopicRecord
from tokenbook_ledger.storage import offsets
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.offsets import Checkpoint, GapReason, OffsetGap
from tokenbook_ledger.storage.progress import DataThrough, load_partition_freshness
from tokenbook_schemas.event import EARLIEST_TS
from tokenbook_schemas.records import extract_record_timestamp

log = logging.getLogger("tokenbook.worker")

# An event has the start time of its call, and reaches Kafka after the call ends.
_MAX_EVENT_DELAY = timedelta(hours=1)
# Kafka's record timestamps come from the producers' clocks.
_MAX_CLOCK_SKEW = timedelta(minutes=5)


def compute_checksum(value: bytes | None) -> int:
    return zlib.crc32(value or b"")


def advance_checkpoint(checkpoint: Checkpoint, fetch: Fetch) -> Checkpoint:
    ends_with_record = fetch.offsets[-1:] == [fetch.end - 1]
    checksum = compute_checksum(fetch.values[-1]) if ends_with_record else 0
    return replace(checkpoint, next_offset=fetch.end, checksum=checksum)


class CheckpointResolver:
    """`group` is the Kafka group. `checkpoint_group` selects the checkpoints: a new one reads the whole topic."""

    def __init__(self, db: Database, admin: TopicInspector, group: str, checkpoint_group: str) -> None:
        self._db = db
        self._admin = admin
        self._group = group
        self._checkpoint_group = checkpoint_group

    def resolve_checkpoints(self, description: TopicDescription, partitions: Collection[int]) -> dict[int, Checkpoint]:
        """Return a saved checkpoint within each partition's log. Blocks, and is safe to repeat after any error.

        Read `description` first: if the topic is replaced meanwhile, its old offsets are not saved under the new id.
        """
        topic = self._admin.topic
        data_through = load_partition_freshness(self._db, topic)
        deletions = offsets.load_topic_deletions(self._db, topic)
        # A deleted topic id returns after a start on the wrong cluster. `data_through` advanced on the other topic
        # meanwhile, so it is taken from the time of the switch.
        false_deletions = [gap for gap in deletions if gap.topic_id == description.topic_id]
        data_through |= {gap.partition: gap.start + _MAX_EVENT_DELAY for gap in false_deletions}
        stored = self._load_checkpoints(description, deletions, data_through)
        furthest = {partition: self._create_checkpoint(description, partition) for partition in partitions}
        furthest |= {checkpoint.partition: checkpoint for checkpoint in stored if checkpoint.partition in partitions}
        start_offsets = self._admin.get_start_offsets(partitions)
        replaced = self._find_replaced_logs(furthest, start_offsets)
        expired = {index: start for index, start in start_offsets.items() if furthest[index].next_offset < start}
        next_records = self._admin.read_first_records(self._group, expired)
        stored_by_key = {checkpoint.key: checkpoint for checkpoint in stored}

        gaps, checkpoints = [], {}
        for partition, checkpoint in furthest.items():
            through, generation = data_through.get(partition), checkpoint.generation
            if partition in replaced:
                gaps.append(_build_gap(checkpoint, "log_replaced", None, through))
                generation += 1
            elif partition in expired:
                record_count = expired[partition] - checkpoint.next_offset
                gaps.append(_build_gap(checkpoint, "expired", record_count, through, next_records.get(partition)))
            earliest = self._create_checkpoint(description, partition, generation, start_offsets[partition])
            resumed = stored_by_key.get(earliest.key, earliest)
            checkpoints[partition] = resumed if resumed.next_offset >= earliest.next_offset else earliest
        self._save_gaps(gaps)
        offsets.save_checkpoints(self._db, checkpoints.values())
        if false_deletions:
            offsets.undo_topic_deletion(self._db, topic, description.topic_id, partitions)
        return checkpoints

    def load_replay_ends(self, checkpoints: Collection[Checkpoint]) -> dict[int, int]:
        """Return, by partition, the furthest offset that any group has reached in the log of each checkpoint."""
        logs = {(row.topic_id, row.partition, row.generation) for row in checkpoints}
        stored = offsets.load_checkpoints(self._db, self._admin.topic)
        return {
            row.partition: row.next_offset for row in stored if (row.topic_id, row.partition, row.generation) in logs
        }

    def are_stored(self, checkpoints: Collection[Checkpoint]) -> bool:
        """Return whether the ledger has each of these checkpoints, or a later one."""
        stored = {row.key: row.next_offset for row in offsets.load_checkpoints(self._db, self._admin.topic)}
        return all(stored.get(checkpoint.key, -1) >= checkpoint.next_offset for checkpoint in checkpoints)

    def _load_checkpoints(
        self, description: TopicDescription, deletions: list[OffsetGap], data_through: DataThrough
    ) -> list[Checkpoint]:
        """Return the checkpoints of this topic id. The first worker to see the id creates them."""
        stored = offsets.load_checkpoints(self._db, self._admin.topic)
        # A partition of any other topic id may have received records after the last fetch, so it gets a gap.
        recorded = {(gap.topic_id, gap.partition) for gap in deletions}
        furthest = {(row.topic_id, row.partition): row for row in stored if row.topic_id != description.topic_id}
        deleted = [row for key, row in furthest.items() if key not in recorded]
        self._save_gaps([_build_gap(row, "topic_deleted", None, data_through.get(row.partition)) for row in deleted])
        if current := [checkpoint for checkpoint in stored if checkpoint.topic_id == description.topic_id]:
            return current
        initial = {index: self._create_checkpoint(description, index) for index in range(description.partition_count)}
        if not stored:
            self._adopt_group_offsets(initial, data_through)
        offsets.save_checkpoints(self._db, initial.values())
        return list(initial.values())

    def _adopt_group_offsets(self, checkpoints: dict[int, Checkpoint], data_through: DataThrough) -> None:
        """Advance `checkpoints` to the group's offsets, for a ledger that read the topic before it stored offsets.

        The group is ahead of a restored backup, so an offset is adopted only as far as the ledger's `data_through`.
        """
        times = {index: time for index, time in data_through.items() if time and index in checkpoints}
        if not times:
            return
        committed = self._admin.get_committed_offsets(self._group)
        start_offsets, first_unread = self._admin.get_start_offsets(times), self._admin.get_offsets_at(times)
        safe_offsets = self._admin.get_offsets_at({index: time - _MAX_CLOCK_SKEW for index, time in times.items()})
        gaps = []
        for partition, start in start_offsets.items():
            commit = committed.get(partition)
            if commit is not None and commit <= first_unread[partition]:
                checkpoints[partition] = replace(checkpoints[partition], next_offset=commit)
                continue
            next_offset = start if commit is None else safe_offsets[partition]
            checkpoints[partition] = replace(checkpoints[partition], next_offset=next_offset)
            if 0 < start == first_unread[partition]:
                # No record from before `data_through` remains, so later ones may have expired too.
                gaps.append(_build_gap(checkpoints[partition], "expired", None, times[partition]))
        self._save_gaps(gaps)

    def _find_replaced_logs(self, checkpoints: dict[int, Checkpoint], start_offsets: dict[int, int]) -> set[int]:
        """Return the partitions that no longer hold the last stored record at its offset, although it has not expired.

        This detects a broker restored from a backup, an unclean leader election, and a new topic without a topic id.
        """
        end_offsets = self._admin.get_end_offsets(checkpoints)
        truncated = {index for index, checkpoint in checkpoints.items() if checkpoint.next_offset > end_offsets[index]}
        last_offsets = {
            partition: checkpoint.next_offset - 1
            for partition, checkpoint in checkpoints.items()
            if checkpoint.checksum and start_offsets[partition] < checkpoint.next_offset <= end_offsets[partition]
        }
        return truncated | {
            partition
            for partition, record in self._admin.read_first_records(self._group, last_offsets).items()
            if record.offset() == last_offsets[partition]
            and compute_checksum(record.value()) != checkpoints[partition].checksum
        }

    def _create_checkpoint(
        self, description: TopicDescription, partition: int, generation: int = 0, next_offset: int = 0
    ) -> Checkpoint:
        topic, group = self._admin.topic, self._checkpoint_group
        return Checkpoint(topic, description.topic_id, partition, group, generation, next_offset)

    def _save_gaps(self, gaps: list[OffsetGap]) -> None:
        offsets.save_gaps(self._db, gaps)
        for gap in gaps:
            count = "an unknown number of" if gap.record_count is None else f"{gap.record_count:,}"
            log.error(
                "Kafka deleted %s unread records of %s partition %d from offset %d (%s). See `tokenbook doctor`.",
                *(count, gap.topic, gap.partition, gap.first_offset, gap.reason),
            )


def _build_gap(
    checkpoint: Checkpoint,
    reason: GapReason,
    record_count: int | None,
    data_through: datetime | None,
    next_record: TopicRecord | None = None,
) -> OffsetGap:
    """The lost records reached Kafka after `data_through`, and before `next_record`, the first one that remains."""
    start, end = data_through or EARLIEST_TS, datetime.now(UTC)
    if next_record is not None:
        sent_at = datetime.fromtimestamp(min(next_record.timestamp()[1] / 1000, end.timestamp()), UTC)
        if sent_at + _MAX_CLOCK_SKEW >= start:  # otherwise the producer's clock is wrong
            end = min(end, sent_at + _MAX_CLOCK_SKEW)
        # An old event after the gap means that a journal's backlog was being shipped.
        start = min(start, extract_record_timestamp(next_record.value()) or start)
    position = checkpoint.topic, checkpoint.topic_id, checkpoint.partition, checkpoint.generation
    start = max(start - _MAX_EVENT_DELAY, EARLIEST_TS)
    return OffsetGap(*position, checkpoint.next_offset, reason, record_count, start, end)
