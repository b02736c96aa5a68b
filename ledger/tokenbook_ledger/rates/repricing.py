"""Rewrites stored events to match the timeline. Idempotent, and safe to interrupt or to run concurrently.

Workers price the events that arrive after an entry is appended, and rewrite a batch that overlapped the append. This
module handles rows stored earlier: a re-pricing's period and, after an `apply`, events with a future timestamp.
"""

import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import partial
from itertools import batched

import polars as pl

from tokenbook_ledger.ingestion.corrections.progress import load_unfinished
from tokenbook_ledger.ingestion.corrections.rewrites import repair_overwritten_corrections
from tokenbook_ledger.ingestion.corrections.timeline import load_corrections
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.basis import UNPRICED
from tokenbook_ledger.pricing.pricer import price_events
from tokenbook_ledger.pricing.timeline import Timeline, TimelineEntry, load_timeline
from tokenbook_ledger.rates.comparison import query_stored_prices
from tokenbook_ledger.rates.preview_cache import pop_previewed_updates
from tokenbook_ledger.rates.price_updates import UPDATE_COLUMNS, encode_price_updates, write_price_updates
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import invalidate_minutes, read_events, write_events
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_ledger.storage.scan import (
    NARROW_ROW_FACTOR,
    ScanProgress,
    ScanWindow,
    iter_progress,
    merge_windows,
    plan_scan_windows,
)
from tokenbook_ledger.storage.scan_pages import map_in_threads
from tokenbook_ledger.threads import run_in_background

log = logging.getLogger("tokenbook.rates")

IS_UNPRICED = f"position(price_basis, '{UNPRICED}') > 0"
_STALL_CHECK_INTERVAL_S = 30.0
_WINDOWS_PER_BATCH = 6

type Job[T] = Generator[ScanProgress, None, T]
"""A generator that yields its progress and returns its result."""


def load_pending_revisions(db: Database, timeline: Timeline) -> dict[int, datetime]:
    """Map each unfinished revision to the timestamp it has reached. No event is stored before revision 1."""
    rows = db.query_rows("SELECT revision, max(through) AS reached FROM rate_timeline_progress GROUP BY revision")
    progress = {row["revision"]: row["reached"] for row in rows}
    return {
        entry.revision: reached
        for entry in timeline.entries[1:]
        if (reached := progress.get(entry.revision, entry.start)) < entry.end
    }


def build_entry_condition(entry: TimelineEntry) -> str:
    """Return the SQL condition for the rows of its period that `entry` may still change."""
    is_older = f"pricing_revision < {entry.revision}"
    return f"{is_older} AND {IS_UNPRICED}" if entry.kind == "fill" else is_older


def apply_pending_revisions(db: Database) -> Iterator[ScanProgress]:
    """Finish every unfinished revision. Each iteration completes one batch of scan windows."""
    timeline, cutoff = load_timeline(db), retention.load_retention_cutoff(db)
    writers = [
        _RevisionWriter(db, timeline, timeline.get_entry(revision), max(reached, cutoff))
        for revision, reached in load_pending_revisions(db, timeline).items()
    ]
    progress = iter_progress([merge_windows(batch) for writer in writers for batch in writer.batches])
    for writer in writers:
        revision = writer.entry.revision
        for through in map_in_threads(writer.rewrite_batch, writer.batches):
            db.insert_rows("rate_timeline_progress", [{"revision": revision, "through": through}])
            yield next(progress)
        db.insert_rows("rate_timeline_progress", [{"revision": revision, "through": writer.entry.end}])


class _RevisionWriter:
    """Applies `entry` to the events from `start` on."""

    def __init__(self, db: Database, timeline: Timeline, entry: TimelineEntry, start: datetime) -> None:
        self._db, self._timeline, self.entry = db, timeline, entry
        # In this order, a correction that starts between the two queries is detected by either.
        self._corrections = load_corrections(db)
        self._has_unfinished_correction = bool(load_unfinished(db))
        self._previewed = pop_previewed_updates() if entry.revision == timeline.revision else None
        previewed_windows = self._previewed.list_valid_windows(db, timeline, start) if self._previewed else []
        self._previewed_windows = set(previewed_windows)
        remainder = Period(previewed_windows[-1].completed_through if previewed_windows else start, entry.end)
        # The rows that already have the revision count too: a crash may have preceded their invalidation.
        self._where = f"({build_entry_condition(entry)} OR pricing_revision = {entry.revision})"
        windows = previewed_windows + plan_scan_windows(db, remainder, self._where, None, NARROW_ROW_FACTOR)
        self.batches = list(batched(windows, _WINDOWS_PER_BATCH, strict=False))

    def rewrite_batch(self, windows: Sequence[ScanWindow]) -> datetime:
        """Return the time through which `windows` complete the period. Thread-safe."""
        window = merge_windows(windows)
        # An interrupted run may have overwritten a correction that has finished since.
        may_be_resumed = bool(self._corrections.entries and self._query_rewritten_minutes(window))
        updates = ((item, self._load_updates(item)) for item in windows)
        write_price_updates(self._db, build_entry_condition(self.entry), updates)
        invalidate_minutes(self._db, self._query_rewritten_minutes(window))
        has_new_correction = load_corrections(self._db, self._corrections).revision > self._corrections.revision
        if may_be_resumed or has_new_correction or self._has_unfinished_correction:
            self._repair_window(window)
        return windows[-1].completed_through

    def _load_updates(self, window: ScanWindow) -> bytes:
        if self._previewed and window in self._previewed_windows:
            return self._previewed.read_updates(window)
        events = query_stored_prices(QueryBinder(self._db), window, build_entry_condition(self.entry), UPDATE_COLUMNS)
        return encode_price_updates(price_events(events, self._timeline), self.entry)

    def _query_rewritten_minutes(self, window: ScanWindow) -> list[datetime]:
        sql = (
            "SELECT DISTINCT toStartOfMinute(ts) AS minute FROM usage_raw"
            f" WHERE {window.where} AND pricing_revision >= {self.entry.revision}"
        )
        return [row["minute"] for row in self._db.query_rows(sql, window.params, SINGLE_THREAD)]

    def _repair_window(self, window: ScanWindow) -> None:
        """Rewrite whole rows, also those with an unchanged price: a concurrent retag may change their account."""
        for part in plan_scan_windows(self._db, window.period, self._where):
            rows = read_events(self._db, f"{part.where} AND {self._where}", part.params)
            # A fill may have priced a row by its previous account. A lower revision would not outrank that row.
            revisions = pl.max_horizontal("pricing_revision", rows["pricing_revision"])
            priced = price_events(rows, self._timeline).with_columns(pricing_revision=revisions)
            write_events(self._db, priced := priced.filter(pl.col("pricing_revision") >= self.entry.revision))
            repair_overwritten_corrections(self._db, priced)


def run_job[T](job: Job[T]) -> T:
    """Run `job` to its end, and return its result."""
    try:
        while True:
            next(job)
    except StopIteration as stop:
        result: T = stop.value
        return result


def resume_revisions_in_background(db: Database) -> AbstractContextManager[None]:
    """Run a thread that finishes each revision that is unfinished at the start, or that stalls later."""
    return run_in_background(partial(_run_resume_loop, db), "tokenbook-repricing")


def _run_resume_loop(db: Database, stop: threading.Event) -> None:
    timeline, previous_pending = None, None
    while not stop.is_set():
        try:
            timeline = load_timeline(db, timeline)
            pending = load_pending_revisions(db, timeline)
            if pending and previous_pending in (None, pending):
                log.info("Resuming pricing revision %s", ", ".join(map(str, pending)))
                for _ in apply_pending_revisions(db):
                    if stop.is_set():
                        return
            previous_pending = pending
        except Exception as error:
            log.warning("Could not check for an unfinished re-pricing, and will retry: %s", error)
        stop.wait(_STALL_CHECK_INTERVAL_S)
