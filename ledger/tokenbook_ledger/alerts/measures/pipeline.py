"""Measures of the pipeline: lag and lost records."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext, Measurement
from tokenbook_ledger.health.assessment import find_root_cause
from tokenbook_ledger.health.evidence import load_ingestion_evidence
from tokenbook_ledger.health.ingestion_hops import check_ingestion_hops
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.offsets import load_detected_gaps
from tokenbook_ledger.storage.write_monitor import WriteMonitor
from tokenbook_schemas.rules import Rule

_DROPPED_EVENTS_SQL = "SELECT sum(count) FROM drop_notices FINAL WHERE until >= {since:DateTime64(6)}"
_LOSS_TABLES = ("dead_letter_records", "dead_letter_resolutions", "drop_notices", "offset_gap_records")


class PipelineMeasurer:
    """A count of losses that is zero stays zero until a table is written, so it is not queried again until then."""

    def __init__(self) -> None:
        self._monitor: WriteMonitor | None = None
        self._counts: dict[str, int] = {}

    def measure_rules(self, rules: Sequence[Rule], db: Database, context: EvaluationContext) -> Iterator[Measurement]:
        self._monitor = self._monitor or WriteMonitor(db, _LOSS_TABLES, poll_seconds=0)
        if self._monitor.is_due:
            with self._monitor.track_poll():
                self._counts.clear()
        for rule in rules:
            if rule.measure == "pipeline_lag_seconds" or self._counts.get(rule.name) != 0:
                self._counts[rule.name] = _query_value(rule, db, context)
            values = pl.DataFrame({"value": [self._counts[rule.name]], "has_min_volume": [True]})
            yield Measurement(AlertCondition.from_rule(rule), values)


def add_failing_hop(db: Database, changes: Sequence[tuple[AlertCondition, Alert]], now: datetime) -> None:
    """Put the hop and the next step in the description of a lag alert that fires or escalates. Only that queries."""
    for condition, alert in changes:
        if alert.measure == "pipeline_lag_seconds":
            hops = [] if alert.state == "resolved" else check_ingestion_hops(load_ingestion_evidence(db, now))
            diagnosis = cause.describe_state() if (cause := find_root_cause(hops)) else ""
            alert.description = f"{diagnosis}\n{condition.definition.description}".strip()


def _query_value(rule: Rule, db: Database, context: EvaluationContext) -> int:
    since = context.now - rule.lookback
    match rule.measure:
        case "pipeline_lag_seconds":
            return int(context.pipeline_lag.total_seconds())
        case "dead_letters":
            return int(db.query_value("SELECT count() FROM dead_letters"))
        case "dropped_events":
            return int(db.query_value(_DROPPED_EVENTS_SQL, {"since": since}))
        case "offset_gaps":
            return len(load_detected_gaps(db, since))
    raise NotImplementedError(f"The pipeline measure {rule.measure!r} has no query.")
