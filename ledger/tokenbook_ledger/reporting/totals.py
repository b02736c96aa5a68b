"""All-time totals for `/metrics`, with capped label cardinality. This module only reads."""

import threading
from bisect import bisect_right
from datetime import date, datetime
from itertools import batched
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.reporting.metric_series import SET_START_COLUMN, rename_evicted_values, rename_pairs
from tokenbook_ledger.reporting.usage import QUERY_LIMITS
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import MEASURES, get_sum_dtype
from tokenbook_ledger.storage.metric_labels import PAIR_DIMENSION, load_label_sets
from tokenbook_ledger.storage.metric_pairs import PAIR_COLUMNS, load_registered_pairs

BREAKDOWNS = frozendict[str, tuple[str, ...]](model=PAIR_COLUMNS, feature=("feature",), service=("service",))
_SUMS = (*MEASURES, "timed_calls", "latency_ms_sum")
_LABEL_COLUMNS = (*PAIR_COLUMNS, "feature", "service")
_DAYS_PER_QUERY = 31
_SCHEMA = pl.Schema(
    {"day": pl.Date(), SET_START_COLUMN: pl.Int64(), "breakdown": pl.String()}
    | dict.fromkeys(_LABEL_COLUMNS, pl.String())
    | {name: get_sum_dtype(name) for name in _SUMS}
)
_WRITE_COUNTS_SQL = "SELECT toDate(hour) AS day, sum(bumps) AS write_count FROM hour_bumps GROUP BY day"
_DAILY_TOTALS_SQL = f"""
SELECT toDate(hour) AS day, roundDown(toUInt32(hour), {{set_starts:Array(UInt32)}}) AS {SET_START_COLUMN},
    multiIf(grouping(feature) = 0, 'feature', grouping(service) = 0, 'service', 'model') AS breakdown,
    {", ".join(_LABEL_COLUMNS)}, {", ".join(f"sum(m.{name}) AS {name}" for name in _SUMS)}
FROM usage_metrics AS m
WHERE hour >= {{first:Date}} AND hour < {{last:Date}} + 1 AND toDate(hour) IN {{days:Array(Date)}}
GROUP BY GROUPING SETS ((day, {SET_START_COLUMN}, provider, model), (day, feature), (day, service))
"""
_LOSS_TOTALS_SQL = """
SELECT (SELECT count() FROM dead_letters) AS dead_letter_count,
    (SELECT sum(count) FROM drop_notices FINAL) AS dropped_event_count,
    (SELECT count() FROM offset_gaps) AS offset_gap_count,
    (SELECT sum(ifNull(record_count, 0)) FROM offset_gaps) AS lost_record_count
"""


class LossTotals(NamedTuple):
    dead_letter_count: int
    dropped_event_count: int
    offset_gap_count: int
    lost_record_count: int


def query_loss_totals(db: Database) -> LossTotals:
    return LossTotals(**db.query_rows(_LOSS_TOTALS_SQL)[0])


class TotalsCache:
    """Caches daily totals, and queries a day again only after it was written to."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._day_versions: dict[date, tuple[int, int]] = {}
        self._daily_totals = pl.DataFrame(schema=_SCHEMA)

    def read_totals(self) -> dict[str, pl.DataFrame]:
        """Return a frame for each of `BREAKDOWNS`, with one row for each label set. Each sums to the ledger's total."""
        with self._lock:
            label_sets = load_label_sets(self._db)
            pair_sets = label_sets.get(PAIR_DIMENSION, [])
            self._refresh_stale_days([pair_set.since for pair_set in pair_sets])
            totals = {name: self._daily_totals.filter(breakdown=name) for name in BREAKDOWNS}
        totals["model"] = rename_pairs(totals["model"], load_registered_pairs(self._db), pair_sets)
        for name in ("feature", "service"):
            totals[name] = rename_evicted_values(totals[name], name, label_sets.get(name, []))
        return {name: totals[name].group_by(keys).agg(pl.sum(*_SUMS)).sort(keys) for name, keys in BREAKDOWNS.items()}

    def _refresh_stale_days(self, set_starts: list[datetime]) -> None:
        """A day's rows depend on its write count, and on the sets of pairs that start in it or before it.

        The write counts are read before the totals, so a concurrent write leaves its day stale for the next call.
        """
        start_days = [start.date() for start in set_starts]
        versions = {
            row["day"]: (row["write_count"], bisect_right(start_days, row["day"]))
            for row in self._db.query_rows(_WRITE_COUNTS_SQL)
        }
        stale_days = sorted(day for day, version in versions.items() if version != self._day_versions.get(day))
        start_seconds = [0, *(int(start.timestamp()) for start in set_starts)]
        for days in map(list, batched(stale_days, _DAYS_PER_QUERY, strict=False)):
            params = {"days": days, "first": days[0], "last": days[-1], "set_starts": start_seconds}
            refreshed = self._db.query_frame(_DAILY_TOTALS_SQL, params, QUERY_LIMITS).cast(_SCHEMA)
            unchanged = self._daily_totals.filter(~pl.col("day").is_in(days))
            self._daily_totals = pl.concat([unchanged, refreshed], rechunk=True)
            self._day_versions |= {day: versions[day] for day in days}
