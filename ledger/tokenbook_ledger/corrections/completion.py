"""Applies recorded corrections to stored rows, whether a command or a worker asks for it."""

import logging
import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from tokenbook_ledger.corrections.erasure.sweep import apply_erasures
from tokenbook_ledger.corrections.history import query_correction
from tokenbook_ledger.corrections.results import CorrectionResult, CorrectionResumeResult
from tokenbook_ledger.corrections.retag_scan import rewrite_events
from tokenbook_ledger.ingestion.corrections import progress
from tokenbook_ledger.ingestion.corrections.timeline import load_corrections
from tokenbook_ledger.rates.repricing import Job
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.scan import ScanProgress

log = logging.getLogger("tokenbook.corrections")

RECHECK_DELAY = timedelta(minutes=1)
"""A seal or an alert that was being computed during an erasure can store the user's id just after it."""
_CALL_TIME_LIMIT_SECONDS = 10.0


def finish_correction(db: Database, revision: int) -> Job[CorrectionResult]:
    yield from _finish_revisions(db, progress.load_unfinished(db))
    return CorrectionResult(correction=query_correction(db, revision))


def resume_corrections(db: Database) -> Job[CorrectionResumeResult]:
    unfinished = progress.load_unfinished(db)
    yield from _finish_revisions(db, unfinished)
    yield from _run_rechecks(db, progress.load_due_rechecks(db))
    return CorrectionResumeResult(resumed=list(unfinished))


class CorrectionResumer:
    """Finishes a correction that has made no progress between two calls, and runs the due rechecks of erasures."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._previous_unfinished: dict[int, datetime] = {}
        self._steps: Iterator[ScanProgress] | None = None

    def run_round(self) -> None:
        """Block until the first step that ends after `_CALL_TIME_LIMIT_SECONDS`. The next call continues."""
        deadline = time.monotonic() + _CALL_TIME_LIMIT_SECONDS
        steps, self._steps = self._steps or self._iter_due_steps(), None
        if any(time.monotonic() > deadline for _ in steps):
            self._steps = steps

    def _iter_due_steps(self) -> Iterator[ScanProgress]:
        unfinished = progress.load_unfinished(self._db)
        is_stalled, self._previous_unfinished = unfinished == self._previous_unfinished, unfinished
        if unfinished and is_stalled:
            log.info("Resuming correction %s", ", ".join(map(str, unfinished)))
            yield from _finish_revisions(self._db, unfinished)
        yield from _run_rechecks(self._db, progress.load_due_rechecks(self._db))


def _finish_revisions(db: Database, unfinished: dict[int, datetime]) -> Iterator[ScanProgress]:
    for revision, reached in unfinished.items():
        timeline = load_corrections(db)
        entry = timeline.entries[revision - 1]
        if entry.kind == "retag":
            yield from rewrite_events(db, timeline, entry, reached)
        else:
            yield from apply_erasures(db, timeline, [entry])
            progress.request_rechecks(db, [revision], RECHECK_DELAY)
            progress.save_progress(db, [revision], through=entry.end)


def _run_rechecks(db: Database, revisions: list[int]) -> Iterator[ScanProgress]:
    if revisions:
        timeline = load_corrections(db)
        yield from apply_erasures(db, timeline, [timeline.entries[revision - 1] for revision in revisions])
