"""An evaluator with a manual clock, and builders of rules and events."""

from datetime import timedelta
from math import inf
from unittest.mock import patch

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event, store_usage_events
from tokenbook_ledger.alerts import evaluator
from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.catch_up.runner import CatchUpRunner
from tokenbook_ledger.alerts.evaluator import Evaluator
from tokenbook_ledger.alerts.rule_file import RulesFile


def build_rule_toml(name="spend", measure="billed_cost_usd", window="5m", extra_toml="above = 10"):
    window_toml = f'window = "{window}"\n' if window else ""
    return f'[[rule]]\nname = "{name}"\nmeasure = "{measure}"\n{window_toml}{extra_toml}\n'


def build_budget_toml(name, limit, period="day", extra_toml="", **scope):
    keys = "".join(f'{field} = "{value}"\n' for field, value in scope.items())
    return f'[[budget]]\nname = "{name}"\nlimit_usd = {limit}\nperiod = "{period}"\n{keys}{extra_toml}\n'


def make_cost_event(dollars, ts, **fields):
    return make_usage_event(provider="acme-ai", reported_cost_usd=str(dollars), ts=ts, **fields)


def insert_bulk_events(db, count, ts, **columns):
    """Insert `count` rows without the ingestion pipeline. Each of `columns` is a SQL expression over `number`."""
    columns = {"status": "'ok'", "usage_state": "'complete'", "billed_cost_usd": "1"} | columns
    db.execute(
        f"INSERT INTO usage_raw (event_id, ts, {', '.join(columns)}) SELECT generateUUIDv4(), {{ts:DateTime64(6)}},"
        f" {', '.join(columns.values())} FROM numbers({count})",
        {"ts": ts},
    )
    db.insert_rows("hour_bumps", [{"hour": ts.replace(minute=0, second=0, microsecond=0), "bumps": 1}])


def load_alert_changes(db, after_revision=0):
    rows = db.query_rows(f"SELECT body FROM alert_history WHERE revision > {after_revision} ORDER BY revision, summary")
    return [Alert.model_validate_json(row["body"]) for row in rows]


class EvaluatorHarness:
    def __init__(self, db, directory, rules, now=DEFAULT_TIMESTAMP):
        self.db, self.now, self.path = db, now, directory / "rules.toml"
        self.path.write_text(rules)
        self.evaluator = self.create_evaluator()
        self._last_revision = 0

    def create_evaluator(self):
        return Evaluator(self.db, RulesFile(self.path), lambda: self.now)

    def store_cost_event(self, dollars, **fields):
        store_usage_events(self.db, [make_cost_event(dollars, self.now - timedelta(seconds=1), **fields)])

    def advance_clock(self, seconds, stalled=False):
        self.now += timedelta(seconds=seconds)
        if not stalled:
            progress = {"topic": "usage", "partition": 0, "through": self.now, "latest": (self.now, 0)}
            self.db.insert_rows("worker_progress", [progress])

    def run_step(self, seconds=1, stalled=False):
        """Advance the clock, measure every rule regardless of its cooldown, and return the new changes."""
        self.advance_clock(seconds, stalled)
        self.evaluator.reset_schedule()
        self.evaluator.run_round()
        return self.load_new_changes()

    def load_new_changes(self):
        changes = load_alert_changes(self.db, self._last_revision)
        self._last_revision = changes[-1].revision if changes else self._last_revision
        return changes


class CatchUpHarness(EvaluatorHarness):
    """A step of more than 30 seconds is an interruption for the evaluator."""

    def __init__(self, db, directory, rules, now=DEFAULT_TIMESTAMP, is_started=True):
        super().__init__(db, directory, rules, now)
        self.runner = self.create_runner()
        if is_started:
            self.run_pass(0)

    def create_runner(self):
        return CatchUpRunner(self.db, self.evaluator, lambda: self.now)

    def restart(self):
        self.evaluator = self.create_evaluator()
        self.runner = self.create_runner()

    def run_pass(self, seconds, stalled=False):
        """Run a round after `seconds`, and then a catch-up pass if one is due. Return the changes of both."""
        changes = self.run_step(seconds, stalled)
        while self.runner.run_step():
            pass
        return changes + self.load_new_changes()

    def run_uninterrupted(self, seconds):
        """Like `run_pass`, but as if the rounds in between had run."""
        with patch.object(evaluator, "_LEADERSHIP_TIMEOUT_SECONDS", inf):
            return self.run_pass(seconds)


def summarize_changes(changes):
    return [(change.rule, change.state, *change.labels.values()) for change in changes]
