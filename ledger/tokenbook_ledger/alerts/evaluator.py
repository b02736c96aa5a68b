"""Runs evaluation rounds: load the active alerts, measure the rules that are due, and commit the changes."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from math import inf
from typing import NamedTuple

from tokenbook_ledger.alerts import messages, store
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.budget_evaluator import BudgetEvaluator
from tokenbook_ledger.alerts.channels import assign_channels
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.drivers import add_drivers
from tokenbook_ledger.alerts.measures.measurement import MEASUREMENT_ERRORS, EvaluationContext
from tokenbook_ledger.alerts.measures.pipeline import add_failing_hop
from tokenbook_ledger.alerts.query_groups import QueryGroup, build_query_groups
from tokenbook_ledger.alerts.rule_file import RulesFile
from tokenbook_ledger.alerts.silence_tracker import SilenceTracker
from tokenbook_ledger.alerts.slice_cache import SliceCache
from tokenbook_ledger.alerts.transitions import MAX_LAG, AlertStateMachine, RuleState, resolve_alert
from tokenbook_ledger.storage import rule_sets
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import load_ledger_id
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_ledger.storage.write_monitor import WriteMonitor
from tokenbook_schemas.rules import RuleSet

log = logging.getLogger("tokenbook.alerts")

TEST_ALERT_DURATION = timedelta(minutes=1)
REPORT_INTERVAL_SECONDS = 60
_POLL_INTERVAL_SECONDS = 1.5  # for the writes of other processes; with a round each second, every second round
_LEADERSHIP_TIMEOUT_SECONDS = 30  # a longer gap between rounds implies another leader, so the timers are invalid
_BACKGROUND_TIMEOUT_SECONDS = 60


class _RoundInputs(NamedTuple):
    rules: RuleSet
    rule_states: defaultdict[str, RuleState]
    """The evaluator replaces this dictionary if another writer has changed an alert."""
    due_groups: list[QueryGroup]
    write_count: int


class Evaluator:
    """Without `rules_file` it runs the stored rules, so any worker can be the leader.

    An urgent round and a background round may run concurrently, because they change the alerts of different rules.
    A round blocks, and may raise one of `DATABASE_ERRORS`.
    """

    def __init__(
        self, db: Database, rules_file: RulesFile | None, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self.rules = RuleSet()
        self.ledger_id = ""
        self.revision = -1
        self.data_through: datetime | None = None
        self.interrupted_at = clock()
        """The last time that rounds resumed after a pause, or that the ledger was more than `MAX_LAG` behind."""
        self.catch_up_problems: list[str] = []
        self._db = db
        self._rules_file = rules_file
        self._clock = clock
        self._lock = threading.Lock()
        """Guards `rules`, `revision`, the rule states and the status. It is not held during a measurement."""
        self._background_pending_since = inf
        """The start of the first background round after the last one that succeeded."""
        self._rules_digest = ""
        self._stored_rules = rule_sets.RuleSetCache(db)
        self._rule_states: defaultdict[str, RuleState] = defaultdict(RuleState)
        self._last_run_at = self._completed_at = self._reported_at = -inf
        self._reported_problems: list[str] = []
        self._slices = SliceCache()
        self._budgets = BudgetEvaluator(db, self._slices)
        self._silences = SilenceTracker(db)
        self._version_monitor = WriteMonitor(db, store.VERSION_TABLES, _POLL_INTERVAL_SECONDS)
        self._freshness_monitor = WriteMonitor(db, ["worker_progress"], _POLL_INTERVAL_SECONDS)
        self.reset_schedule()

    @property
    def is_running(self) -> bool:
        """Whether a round succeeded recently, so that `rules` is current."""
        return self._clock().timestamp() - self._completed_at <= _LEADERSHIP_TIMEOUT_SECONDS

    def run_round(self) -> None:
        """Run a round of each kind."""
        self.run_urgent_round()
        self.run_background_round()

    def run_urgent_round(self) -> None:
        """Load the rules and the alerts, and evaluate the urgent groups and the silences."""
        if self._clock().timestamp() - self._last_run_at > _LEADERSHIP_TIMEOUT_SECONDS:
            self.ledger_id = self.ledger_id or load_ledger_id(self._db)
            self._state_machine, self._leader_since = AlertStateMachine(self.ledger_id), self._clock()
        self._last_run_at = self._clock().timestamp()
        if not self.is_running:
            self.interrupted_at = self._clock()
        with self._lock:
            version = self._poll_version()
            self._refresh_rules(version.rules_digest)
            if version.revision != self.revision:
                self._rule_states, self.revision = store.load_rule_states(self._db, self._clock()), version.revision
            changes = [assign_channels(change, self.rules.channel) for change in self._resolve_orphaned_alerts()]
            inputs = self._get_round_inputs(is_urgent=True)
        changes += self._evaluate_groups(inputs)
        with self._lock:
            self._commit_changes(changes, inputs)
            record_count = version.silence_record_count
            if self._silences.store_due_changes(self.revision, record_count, self.rules.channel, self._clock()):
                self._rule_states, self.revision = store.load_rule_states(self._db, self._clock()), self.revision + 1
            self._report_status()
        self._last_run_at = self._completed_at = self._clock().timestamp()

    def run_background_round(self) -> None:
        """Evaluate the other groups and the budgets, with the rules and the alerts of the last urgent round."""
        if not self.is_running:
            return
        self._background_pending_since = min(self._background_pending_since, self._clock().timestamp())
        for evaluate in (self._evaluate_groups, self._evaluate_budgets):
            with self._lock:
                inputs = self._get_round_inputs(is_urgent=False)
            changes = evaluate(inputs)
            with self._lock:
                self._commit_changes(changes, inputs)
        self._background_pending_since = inf
        with self._lock:
            self._report_status()

    def reset_schedule(self) -> None:
        self._budgets.reset_schedule()
        self._groups = build_query_groups(self.rules, self._slices)
        self._rule_names = {entry.name for group in self._groups for entry in group.entries}

    def _get_round_inputs(self, is_urgent: bool) -> _RoundInputs:
        now, write_count = self._clock().timestamp(), self._version.write_count
        groups = [group for group in self._groups if group.is_urgent == is_urgent and group.is_due(now, write_count)]
        return _RoundInputs(self.rules, self._rule_states, groups, write_count)

    def _poll_version(self) -> store.StoreVersion:
        if self._version_monitor.is_due:
            with self._version_monitor.track_poll():
                self._version = store.load_version(self._db)
        return self._version

    def _poll_data_through(self) -> datetime | None:
        if self._freshness_monitor.is_due:
            with self._freshness_monitor.track_poll():
                self.data_through = load_freshness(self._db).data_through
        return self.data_through

    def _refresh_rules(self, stored_digest: str) -> None:
        if self._rules_file:
            self._rules_file.refresh_rules()
            rules = self._rules_file.rules
        else:
            rules = self.rules if stored_digest == self._rules_digest else self._stored_rules.load_rules()
        if rules is not self.rules:
            self.rules, self._rules_digest = rules, rule_sets.compute_rules_digest(rules)
            self.reset_schedule()
        if self._rules_file and stored_digest != self._rules_digest:
            rule_sets.save_rules(self._db, rules)

    def _resolve_orphaned_alerts(self) -> Iterator[Alert]:
        """Resolve the alerts that no running rule owns. `BudgetEvaluator` resolves those of budgets."""
        now = self._clock()
        for name, state in self._rule_states.items():
            for alert in () if name in self._rule_names else state.active.values():
                if alert.kind == "rule":
                    yield resolve_alert(alert, now, "the rule was removed")
                elif alert.kind == "test" and now - alert.at >= TEST_ALERT_DURATION:
                    yield resolve_alert(alert, now, "the test ended")

    def _evaluate_groups(self, inputs: _RoundInputs) -> list[Alert]:
        if not inputs.due_groups:
            return []
        data_through = self._poll_data_through()
        now = self._clock()
        context = EvaluationContext(now, pipeline_lag=max(now - (data_through or self._leader_since), timedelta()))
        if context.pipeline_lag > MAX_LAG:
            self.interrupted_at = now
        changes: list[tuple[AlertCondition, Alert]] = []
        for group in inputs.due_groups:
            started_at = time.monotonic()
            try:
                for measurement in group.measure(group.entries, self._db, context):
                    condition = measurement.condition
                    state = inputs.rule_states.get(condition.name, RuleState())
                    for change in self._state_machine.compute_changes(measurement, state, now, data_through):
                        assign_channels(change, inputs.rules.channel, condition.definition.channels)
                        changes.append((condition, change))
            except MEASUREMENT_ERRORS as error:
                first, *others = group.entries
                names = f"{first.name!r} and {len(others):,} more" if others else repr(first.name)
                group.error_message = f"{names} could not be measured. The worker's log has the cause."
                log.warning("%s could not be measured: %s", names, error)
            else:
                group.error_message = None
            group.record_measurement(now.timestamp(), time.monotonic() - started_at, inputs.write_count)
        unresolved = [(condition, change) for condition, change in changes if change.state != "resolved"]
        try:
            add_failing_hop(self._db, changes, now)
            add_drivers(self._db, unresolved, now)
        except MEASUREMENT_ERRORS as error:
            log.warning("A driver query failed, so some alerts are sent without drivers: %s", error)
        return [change for _, change in changes]

    def _evaluate_budgets(self, inputs: _RoundInputs) -> list[Alert]:
        states = inputs.rule_states.copy()  # an urgent round may add a key
        return self._budgets.compute_changes(
            inputs.rules, states, self._state_machine, self._clock(), inputs.write_count
        )

    def _commit_changes(self, changes: list[Alert], inputs: _RoundInputs) -> None:
        """Store all of `changes` or none. If `inputs` are outdated, the next rounds measure everything again."""
        if not changes:
            return
        is_committed = False
        try:
            if self._is_state_erased(changes):
                self.revision = -1  # the next round loads the states again
            elif inputs.rules is self.rules and inputs.rule_states is self._rule_states:
                is_committed = store.commit_changes(self._db, changes, self.revision)
        finally:
            if not is_committed:
                self.reset_schedule()
        if is_committed:
            self.revision += 1
            for change in changes:
                self._rule_states[change.rule].apply_change(change)
                log.info("%s", messages.format_headline(change))

    def _is_state_erased(self, changes: list[Alert]) -> bool:
        """An erasure rewrites stored alerts without a new revision. `changes` would store the user's id again."""
        cached = (self._rule_states[change.rule].active.get(change.alert_id) for change in changes)
        user_ids = {alert.alert_id: ids for alert in cached if alert and (ids := alert.list_user_ids())}
        stored = store.load_active_alerts(self._db) if user_ids else []
        return any(alert.list_user_ids() != user_ids[alert.alert_id] for alert in stored if alert.alert_id in user_ids)

    def _report_status(self) -> None:
        file_problems = self._rules_file.problems if self._rules_file else []
        problems = file_problems + [group.error_message for group in self._groups if group.error_message]
        problems += self._budgets.problems
        if self._clock().timestamp() - self._background_pending_since > _BACKGROUND_TIMEOUT_SECONDS:
            problems.append("The budgets and the slower rules are not being evaluated. The worker's log has any error.")
        problems += self.catch_up_problems
        if problems != self._reported_problems or self._last_run_at - self._reported_at >= REPORT_INTERVAL_SECONDS:
            store.save_evaluation_status(self._db, problems)
            self._reported_problems, self._reported_at = problems, self._last_run_at
