"""Stores fetched records as rows. It does not depend on a Kafka client, and every step is idempotent."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import polars as pl

from tokenbook_ledger.frames import has_text
from tokenbook_ledger.ingestion import conflicts, jobs, resends, snapshots
from tokenbook_ledger.ingestion.corrections.progress import request_rechecks
from tokenbook_ledger.ingestion.corrections.records import find_span_erasures, is_payload_erased
from tokenbook_ledger.ingestion.corrections.rows import apply_corrections, find_row_erasures
from tokenbook_ledger.ingestion.dead_letter_rows import build_dead_letter_rows
from tokenbook_ledger.ingestion.decode import MAX_CLOCK_SKEW, decode_records
from tokenbook_ledger.ingestion.duplicates import span_search
from tokenbook_ledger.ingestion.duplicates.deduplicator import MAX_WRITE_COUNT, Deduplicator
from tokenbook_ledger.ingestion.event_times import EventTimeIndex
from tokenbook_ledger.ingestion.labels import MetricLabels
from tokenbook_ledger.ingestion.lineage.labeler import SpanLabeler
from tokenbook_ledger.ingestion.timelines import TimelineCache
from tokenbook_ledger.ingestion.topic import Fetch
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import write_events
from tokenbook_schemas.event import EARLIEST_TS
from tokenbook_schemas.notices import NOTICE_KEY, JobOutput, Notice, Spans
from tokenbook_schemas.records import InvalidRecord, parse_record

_RETENTION_CUTOFF_TTL_SECONDS = 60


class Pipeline:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._labels = MetricLabels(db)
        self._event_times = EventTimeIndex(db)
        self._deduplicator = Deduplicator(db, self._price_and_write)
        self._timelines = TimelineCache(db)
        self._erasures_to_recheck: set[int] = set()
        self._retention_cutoff = EARLIEST_TS
        self._retention_cutoff_expires_at = 0.0

    def store_fetches(self, fetches: Sequence[Fetch]) -> None:
        """When this returns, every record is durable as an event, a notice or a dead letter, and may be committed.

        When it raises, any part may have been written: call it again with the same records.
        """
        if time.monotonic() >= self._retention_cutoff_expires_at:
            self._retention_cutoff = retention.load_retention_cutoff(self._db)
            self._retention_cutoff_expires_at = time.monotonic() + _RETENTION_CUTOFF_TTL_SECONDS
        latest = datetime.now(UTC) + MAX_CLOCK_SKEW
        values = list(chain.from_iterable(fetch.values for fetch in fetches))
        decoded = decode_records(values, self._retention_cutoff, latest)
        if conflict_errors := conflicts.remove_conflicting_copies(self._db, decoded):
            # A replayed copy already has its dead letter, unless the stored row has changed since the first delivery.
            is_new = [offset >= fetch.replay_end for fetch in fetches for offset in fetch.offsets]
            decoded.rejected |= {index: error for index, error in conflict_errors.items() if is_new[index]}
        self._store_notices([notice for notice in decoded.notices if not isinstance(notice, Spans)])
        events = jobs.pin_result_timestamps(self._db, decoded.events)
        if (is_expired := events["ts"] < self._retention_cutoff).any():
            decoded.rejected |= _reject_expired_results(values, set(events["event_id"].filter(is_expired)))
            events = events.filter(~is_expired)
        self._store_dead_letters(build_dead_letter_rows(fetches, decoded.rejected, latest))
        events = snapshots.supersede_snapshots(self._db, events)
        if events.height:
            span_search.record_span_minutes(self._db, events)
            self._price_and_write(events)
            resends.supersede_resent_events(self._db, self._event_times, events, self._retention_cutoff)
        span_notices = [notice for notice in decoded.notices if isinstance(notice, Spans)]
        self._assign_labels_and_merge(events, span_notices)
        snapshots.supersede_snapshots(self._db, events)
        job_ids = events["job_id"].unique().to_list() if has_text(events["job_id"]) else []
        job_ids += [notice.job_id for notice in decoded.notices if isinstance(notice, JobOutput)]
        for results in jobs.iter_linked_results(self._db, job_ids):
            self._price_and_write(results)
        self._request_erasure_rechecks(span_notices)

    def _assign_labels_and_merge(self, events: pl.DataFrame, notices: list[Spans]) -> None:
        """A merge copies the labels of spans, so repeat it for those that another worker has relabelled meanwhile."""
        cutoff = self._retention_cutoff
        labeler = SpanLabeler(self._db, self._price_and_write, cutoff)
        timestamps = pl.concat([events["ts"], labeler.assign_labels(events, notices)])
        span_rows = self._deduplicator.merge_events(events, cutoff)
        for _ in range(MAX_WRITE_COUNT):
            if timestamps.is_empty():
                return
            span_rows += self._deduplicator.merge_spans(events, timestamps, cutoff)
            timestamps = pl.concat([timestamps.clear(), *map(labeler.repair_stale_rows, span_rows)])
            span_rows = []

    def _price_and_write(self, events: pl.DataFrame) -> None:
        """A rate card or a correction that is appended during the write may miss these rows, so write them again."""
        while True:
            corrected = apply_corrections(events, self._timelines.corrections)
            self._labels.register_values(corrected)
            write_events(self._db, price_events(corrected, self._timelines.rates))
            if not self._timelines.load_new_entries():
                break
        erasures = find_row_erasures(events, self._timelines.corrections)
        self._erasures_to_recheck.update(erasure.revision for erasure, _ in erasures)

    def _store_dead_letters(self, rows: list[dict[str, Any]]) -> None:
        """As in `_price_and_write`, a second insert replaces the rows that a new erasure may have missed."""
        if rows:
            self._timelines.load_new_entries()
        while rows:
            for row in rows:
                if is_payload_erased(row["payload"], self._timelines.corrections):
                    row["payload"] = None
            self._db.insert_rows("dead_letter_records", rows)
            if not self._timelines.load_new_entries():
                return

    def _request_erasure_rechecks(self, span_notices: list[Spans]) -> None:
        """A replayed or late record can leave an erased id in a span node, or in a row that another one outranks."""
        if span_notices:
            self._timelines.load_new_entries()
            erasures = find_span_erasures(span_notices, self._timelines.corrections)
            self._erasures_to_recheck.update(erasure.revision for erasure, _ in erasures)
        request_rechecks(self._db, self._erasures_to_recheck)
        self._erasures_to_recheck.clear()

    def _store_notices(self, notices: Sequence[Notice]) -> None:
        rows_by_kind = defaultdict(list)
        for notice in notices:
            fields = {name: "" if value is None else value for name, value in notice}
            rows_by_kind[fields.pop(NOTICE_KEY)].append(fields)
        for kind, rows in rows_by_kind.items():
            self._db.insert_rows(f"{kind}_notices", rows)


def _reject_expired_results(values: Sequence[bytes | None], event_ids: set[str]) -> dict[int, InvalidRecord]:
    """A result has its job's `ts`. Writing it before the retention cutoff would reseal that hour from expired rows."""
    rejected = {}
    for index, value in enumerate(values):
        with suppress(InvalidRecord):
            if str(parse_record(value).event_id) in event_ids:
                rejected[index] = InvalidRecord("job_id", "the job is older than the ledger keeps raw events")
    return rejected
