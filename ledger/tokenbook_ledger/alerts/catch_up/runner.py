"""Schedules the catch-up passes, and runs each in small steps that use a bounded share of a core."""

import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from math import inf

from tokenbook_ledger.alerts.catch_up import budgets, writes
from tokenbook_ledger.alerts.catch_up.progress import (
    MAX_AGE,
    Progress,
    clip_intervals,
    compute_hull,
    load_progress,
    save_progress,
)
from tokenbook_ledger.alerts.catch_up.reporter import LateAlertReporter
from tokenbook_ledger.alerts.catch_up.rules import MAX_CHUNK_STEPS, find_breaches, group_rules
from tokenbook_ledger.alerts.cells import to_epoch_ms, to_ms
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.measures.measurement import MEASUREMENT_ERRORS
from tokenbook_ledger.alerts.transitions import MAX_LAG
from tokenbook_ledger.budgets.catalog import load_revision
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import EVENT_MEASURES, Rule, RuleSet

log = logging.getLogger("tokenbook.alerts")

PASS_INTERVAL = timedelta(minutes=10)
POLL_INTERVAL = timedelta(minutes=1)
LATE_WRITE_AGE = timedelta(minutes=15)
"""A write to an older minute starts a pass. Long calls always write to the more recent minutes."""
SETTLE_TIME = timedelta(minutes=5)
"""After an interruption, journals may still hold events, so a low value is not yet evidence of anything."""
_TIME_SLICE_SECONDS = 1.0
_COOLDOWN_FACTOR = 4
_SAVE_INTERVAL_SECONDS = 30
_LEADERSHIP_TIMEOUT_SECONDS = 30  # after a longer gap between steps, another worker may have stored progress


class CatchUpRunner:
    """Runs beside `evaluator`, in another thread. It takes the rules and the pipeline's state from it."""

    def __init__(
        self, db: Database, evaluator: Evaluator, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self._db = db
        self._evaluator = evaluator
        self._clock = clock
        self._reporter = LateAlertReporter(db, evaluator, clock)
        self._rules: RuleSet | None = None
        self._pass: Iterator[None] | None = None
        self._last_run_at = self._cooldown_until = self._saved_at = -inf
        self._planned_at = self._polled_at = self._late_before = datetime.min.replace(tzinfo=UTC)
        self._late_write_count = 0
        self._needs_retry = False
        self._chunk_steps: dict[str, int] = {}

    def run_round(self) -> None:
        """Work for about `_TIME_SLICE_SECONDS` if a pass is due. May raise one of `MEASUREMENT_ERRORS`."""
        started_at = time.monotonic()
        if not self._evaluator.is_running:
            return
        if started_at >= self._cooldown_until:
            while self.run_step() and time.monotonic() - started_at < _TIME_SLICE_SECONDS:
                pass
            self._cooldown_until = time.monotonic() + (time.monotonic() - started_at) * _COOLDOWN_FACTOR
        self._last_run_at = self._clock().timestamp()

    def run_step(self) -> bool:
        """Return whether a pass is in progress."""
        try:
            self._refresh_progress()
            if not self._pass and self._is_pass_due():
                self._pass = self._run_pass()
            if self._pass and next(self._pass, "finished"):
                self._pass = None
        except BaseException:
            self._rules, self._pass, self._needs_retry = None, None, True  # the stored progress is loaded again
            self._evaluator.catch_up_problems = ["Past windows could not be evaluated. The worker's log has the cause."]
            raise
        finally:
            self._last_run_at = self._clock().timestamp()
        return self._pass is not None

    def _refresh_progress(self) -> None:
        now, rules = self._clock(), self._evaluator.rules
        if rules is not self._rules or now.timestamp() - self._last_run_at > _LEADERSHIP_TIMEOUT_SECONDS:
            self._needs_retry |= self._pass is not None
            self._progress, self._pass = load_progress(self._db, to_epoch_ms(now)), None
            self._event_rules = [rule for rule in rules.rule if rule.measure in EVENT_MEASURES]
            if self._progress.set_entries([*self._event_rules, *rules.budget], to_epoch_ms(now)):
                self._save_progress()
            self._rules = rules

    def _is_pass_due(self) -> bool:
        now, data_through = self._clock(), self._evaluator.data_through
        if not data_through:
            return False
        interrupted_at = self._evaluator.interrupted_at
        has_missed_windows = to_epoch_ms(interrupted_at) > self._progress.planned_through_ms
        has_recovered = has_missed_windows and data_through >= interrupted_at and not self._needs_retry
        if not has_recovered and now - self._polled_at < POLL_INTERVAL:
            return False
        self._polled_at = now
        if has_missed_windows or self._needs_retry or now - self._planned_at >= PASS_INTERVAL:
            return True
        return self._count_late_writes() != self._late_write_count

    def _count_late_writes(self) -> int:
        return writes.count_earlier_writes(self._db, to_epoch_ms(self._late_before))

    def _run_pass(self) -> Generator[None]:
        now, progress, problems = self._clock(), self._progress, []
        through = min(self._evaluator.data_through or now, now)
        self._planned_at, self._needs_retry = now, False
        # After an interruption, journals deliver their backlog, so a write to any minute up to it starts a pass.
        is_settled = now - self._evaluator.interrupted_at >= SETTLE_TIME
        self._late_before = now - LATE_WRITE_AGE if is_settled else self._evaluator.interrupted_at
        self._late_write_count = self._count_late_writes()
        yield from self._plan_windows(progress, to_epoch_ms(through), to_epoch_ms(now - MAX_AGE))
        ongoing_after_ms = progress.planned_through_ms if now - through <= MAX_LAG else None
        rules = [rule for rule in self._event_rules if progress.entries[rule.name].pending]
        groups = group_rules([rule for rule in rules if rule.above or is_settled])
        steps = {repr(group[0].name): self._evaluate_rules(group, progress, ongoing_after_ms) for group in groups}
        if progress.has_pending_budgets:
            steps["the budgets"] = self._evaluate_budgets(progress)
        for subject, step in steps.items():
            try:
                yield from step
            except MEASUREMENT_ERRORS as error:
                log.warning("The past windows of %s could not be evaluated: %s", subject, error)
                problems.append(
                    f"The past windows of {subject} could not be evaluated. The worker's log has the cause."
                )
                self._needs_retry = True
            if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_SECONDS:
                self._save_progress()
        self._evaluator.catch_up_problems = problems
        self._save_progress()

    def _plan_windows(self, progress: Progress, through_ms: int, oldest_ms: int) -> Generator[None]:
        changes = []
        for change in writes.iter_hour_changes(self._db, progress, oldest_ms):
            changes.append(change)
            yield
        writes.apply_hour_changes(progress, changes, oldest_ms)
        written = [interval for change in changes for interval in change.written]
        since_ms = min((entry.since_ms for entry in progress.entries.values()), default=oldest_ms)
        expired_writes = clip_intervals(written, since_ms, min(oldest_ms - 1, progress.planned_through_ms))
        recent_writes = clip_intervals(written, oldest_ms, oldest_ms + to_ms(MAX_AGE))
        gap = progress.find_expired_windows(through_ms, oldest_ms, has_stored_budgets=load_revision(self._db) > 0)
        progress.add_pending(self._event_rules, recent_writes, through_ms, oldest_ms)
        yield from self._reporter.update_open_alerts(gap, compute_hull(expired_writes) if expired_writes else None)

    def _evaluate_rules(
        self, rules: Sequence[Rule], progress: Progress, ongoing_after_ms: int | None
    ) -> Generator[None]:
        # The size is stored first, so that a query that exceeds a limit is retried with a quarter of the windows.
        chunk_steps = self._chunk_steps.get(rules[0].name, MAX_CHUNK_STEPS)
        self._chunk_steps[rules[0].name] = max(chunk_steps // 4, 1)
        breaches = yield from find_breaches(self._db, rules, progress, chunk_steps)
        del self._chunk_steps[rules[0].name]
        deferred = yield from self._reporter.report_breaches(breaches, progress, ongoing_after_ms)
        for rule in rules:
            progress.entries[rule.name].pending = deferred.get(rule.name, [])
        self._needs_retry |= any(deferred.values())

    def _evaluate_budgets(self, progress: Progress) -> Generator[None]:
        breaches = budgets.find_breaches(self._db, self._evaluator.rules, progress)
        yield from self._reporter.report_breaches(breaches, progress, None)
        progress.has_pending_budgets = False

    def _save_progress(self) -> None:
        save_progress(self._db, self._progress)
        self._saved_at = time.monotonic()
