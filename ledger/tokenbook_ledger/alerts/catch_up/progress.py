"""The stored progress of the catch-up. Times are in milliseconds since the epoch."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from pydantic import BaseModel

from tokenbook_ledger.alerts.cell_sources import merge_spans
from tokenbook_ledger.alerts.cells import to_ms
from tokenbook_ledger.alerts.windows import HOUR_MS, round_down
from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import Budget, Rule

MAX_AGE = timedelta(hours=24)
"""An older window is not evaluated."""
DAY_MS = 24 * HOUR_MS

type Interval = tuple[int, int]
"""Both bounds are inclusive."""


class EntryProgress(BaseModel):
    digest: str
    since_ms: int
    """When the rule or budget first ran with this definition. No earlier window is evaluated."""
    pending: list[Interval] = []
    """The end times of the windows to evaluate. Always empty for a budget."""


class HourVolume(BaseModel):
    """A volume is calls plus billed tokens. New usage changes it; a replay, a re-pricing or a retag does not."""

    counter: int = 0
    total: int = 0
    minutes: list[int] = [0] * 60
    """Empty once the hour is older than `MAX_AGE`."""


class Progress(BaseModel):
    """Its JSON is the stored format of `alert_catch_up.body`."""

    started_ms: int
    planned_through_ms: int
    """Each window that ended by this time is evaluated or pending."""
    entries: dict[str, EntryProgress] = {}
    hours: dict[int, HourVolume] = {}
    has_pending_budgets: bool = False
    """The budget periods that ended at the last midnight have to be evaluated."""
    late_intervals: dict[str, Interval] = {}
    """By `alert_id`, the time that a late alert reports, if its breach turned out to be longer than it states."""

    def set_entries(self, entries: Sequence[Rule | Budget], now_ms: int) -> bool:
        """Return whether an entry was added, removed or redefined."""
        previous, self.entries = self.entries, {}
        for entry in entries:
            definition = entry.model_dump_json(exclude={"description", "channels"}, exclude_defaults=True)
            added = EntryProgress(digest=compute_digest(definition), since_ms=now_ms)
            stored = previous.get(entry.name)
            self.entries[entry.name] = stored if stored and stored.digest == added.digest else added
        return self.entries != previous

    def find_expired_windows(self, through_ms: int, oldest_ms: int, *, has_stored_budgets: bool) -> Interval | None:
        """Return the interval of the windows that `add_pending` would drop, because they ended before `oldest_ms`."""
        elapsed = (self.planned_through_ms + 1, through_ms)
        expired = clip_intervals([elapsed], 0, oldest_ms - 1) if has_stored_budgets else []
        for entry in self.entries.values():
            expired += clip_intervals([*entry.pending, elapsed], entry.since_ms, oldest_ms - 1)
        return compute_hull(expired) if expired else None

    def add_pending(self, rules: Sequence[Rule], written: Sequence[Interval], through_ms: int, oldest_ms: int) -> None:
        """Add the windows that ended up to `through_ms`, and those that contain a part of `written`."""
        elapsed = (self.planned_through_ms + 1, through_ms)
        self.planned_through_ms = through_ms = max(through_ms, self.planned_through_ms)
        for rule in rules:
            entry = self.entries[rule.name]
            intervals = [*entry.pending, elapsed, *((start + 1, end + to_ms(rule.window)) for start, end in written)]
            entry.pending = clip_intervals(intervals, max(entry.since_ms, oldest_ms), through_ms)
        midnight_ms = round_down(through_ms, DAY_MS)
        self.has_pending_budgets |= elapsed[0] <= midnight_ms or any(start < midnight_ms for start, _ in written)
        self.late_intervals = {key: bounds for key, bounds in self.late_intervals.items() if bounds[1] >= oldest_ms}

    def has_usage(self, start_ms: int, end_ms: int) -> bool:
        """Return False only if the hours from `start_ms` to `end_ms` are known to have no usage."""
        volumes = (hour.total for hour_ms, hour in self.hours.items() if start_ms - HOUR_MS < hour_ms <= end_ms)
        return start_ms < max(self.started_ms, end_ms - to_ms(MAX_AGE)) or any(volumes)


def clip_intervals(intervals: Iterable[Interval], first_ms: int, last_ms: int) -> list[Interval]:
    """Return the parts of `intervals` from `first_ms` to `last_ms`, sorted, and merged where they touch."""
    spans = merge_spans((max(start, first_ms), min(end, last_ms) + 1) for start, end in intervals)
    return [(start, end - 1) for start, end in spans]


def compute_hull(intervals: Sequence[Interval]) -> Interval:
    return min(start for start, _ in intervals), max(end for _, end in intervals)


def load_progress(db: Database, now_ms: int) -> Progress:
    """A ledger without stored progress starts at `now_ms`."""
    if rows := db.query_rows("SELECT body FROM alert_catch_up ORDER BY at DESC LIMIT 1"):
        return Progress.model_validate_json(rows[0]["body"])
    return Progress(started_ms=now_ms, planned_through_ms=now_ms)


def save_progress(db: Database, progress: Progress) -> None:
    db.insert_rows("alert_catch_up", [{"body": progress.model_dump_json()}])
