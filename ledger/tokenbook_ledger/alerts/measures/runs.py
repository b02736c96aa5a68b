"""Measures of single runs. They are measures of events, with a shortcut for a ledger that receives none."""

from collections.abc import Iterator, Sequence

import polars as pl

from tokenbook_ledger.alerts.cells import to_epoch_ms
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.events import measure_event_rules
from tokenbook_ledger.alerts.measures.measurement import EvaluationContext, Measurement
from tokenbook_ledger.alerts.run_candidates import RunCandidateCache
from tokenbook_ledger.alerts.windows import HOUR_MS
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import SINGLE_THREAD
from tokenbook_schemas.rules import Rule

_WRITES_SQL = """
WITH toStartOfMinute({now:DateTime64(6, 'UTC')}) AS current_minute
SELECT sum(counter) AS write_count, countIf(minute = current_minute) AS is_current_minute_written
FROM minute_counters WHERE hour >= toStartOfHour({start:DateTime64(6, 'UTC')}) AND minute <= current_minute
"""


class RunMeasurer:
    """If no run is above a threshold, none can be until an event enters a window, so no run is queried until then."""

    def __init__(self) -> None:
        self._empty_version: tuple[int, int] | None = None
        self._candidates = RunCandidateCache()

    def measure_rules(self, rules: Sequence[Rule], db: Database, context: EvaluationContext) -> Iterator[Measurement]:
        """`context.now` must not decrease between calls."""
        start = context.now - max(rule.lookback for rule in rules)
        (writes,) = db.query_rows(_WRITES_SQL, {"start": start, "now": context.now}, SINGLE_THREAD)
        version = (to_epoch_ms(start) // HOUR_MS, writes["write_count"])
        if version == self._empty_version:
            return (Measurement(AlertCondition.from_rule(rule), pl.DataFrame()) for rule in rules)
        measurements = list(measure_event_rules(rules, db, context, self._candidates))
        # An event of the current minute may be dated after `now`, and enter the window without a write.
        is_settled = not writes["is_current_minute_written"] and all(item.values.is_empty() for item in measurements)
        self._empty_version = version if is_settled else None
        return iter(measurements)
