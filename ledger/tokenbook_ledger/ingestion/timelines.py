"""A worker's copy of the timelines of rate cards and of corrections."""

from functools import cached_property

from tokenbook_ledger.ingestion.corrections.timeline import CorrectionTimeline, load_corrections
from tokenbook_ledger.pricing.timeline import Timeline, load_timeline
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.write_monitor import WriteMonitor

_ROW_COUNT_SQL = "SELECT (SELECT count() FROM rate_timeline) + (SELECT count() FROM corrections)"


class TimelineCache:
    """Each timeline is loaded on first use. Not thread-safe."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._monitor = WriteMonitor(db, ["rate_timeline", "corrections"], poll_seconds=0)
        self._row_count = 0

    @cached_property
    def rates(self) -> Timeline:
        return load_timeline(self._db)

    @cached_property
    def corrections(self) -> CorrectionTimeline:
        return load_corrections(self._db)

    def load_new_entries(self) -> bool:
        """Return whether either timeline has grown. Most calls cost at most one small query."""
        if not self._monitor.is_due:
            return False
        previous_revisions = self.rates.revision, self.corrections.revision
        with self._monitor.track_poll():
            # Each revision has one row, or more if two writers claimed it.
            if (row_count := self._db.query_value(_ROW_COUNT_SQL)) not in (self._row_count, sum(previous_revisions)):
                self.rates = load_timeline(self._db, self.rates)
                self.corrections = load_corrections(self._db, self.corrections)
                self._row_count = row_count
        return (self.rates.revision, self.corrections.revision) != previous_revisions
