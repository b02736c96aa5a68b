"""Reads `usage_run_hours` from seals that were listed beforehand, which saves planning time as in `storage.sources`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenbook_ledger.periods import DAY
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rollups import get_rollup
from tokenbook_ledger.storage.sources import build_seal_condition

RUN_HOURS, RUN_DAYS = get_rollup("run_hours"), get_rollup("run_days")
DAY_SECONDS = int(DAY.total_seconds())
_SEALS_SQL = """
SELECT (SELECT groupUniqArray(toUInt32(hour)) FROM hour_bumps) AS written_hours,
    (SELECT groupArray((toUInt32(hour), latest)) FROM run_hours_seals) AS hour_seals,
    (SELECT groupArray((toUInt32(day), latest)) FROM run_days_seals) AS day_seals
"""


@dataclass(frozen=True)
class RunSeals:
    """Times are Unix seconds. A query that uses them needs `retry_stale_reads`."""

    hours: dict[int, int]
    live_hours: Sequence[int]
    """The written hours without a valid seal."""
    days: dict[int, int]

    @property
    def written_days(self) -> set[int]:
        return {_get_day(hour) for hour in (*self.hours, *self.live_hours)}

    @property
    def open_days(self) -> set[int]:
        return self.written_days - self.days.keys()

    def build_hours_sql(self, binder: QueryBinder, columns: Sequence[str], days: Collection[int]) -> str:
        """Select `columns` of the rows in `days` that the tenant of `binder` may read."""
        conditions = {}
        if seals := {hour: seal for hour, seal in self.hours.items() if _get_day(hour) in days}:
            conditions[RUN_HOURS.table] = build_seal_condition(RUN_HOURS, seals, binder.bind_value)
        if live_hours := [hour for hour in self.live_hours if _get_day(hour) in days]:
            conditions[RUN_HOURS.live_view] = f"hour IN {binder.bind_value(live_hours, 'Array(UInt32)')}"
        return " UNION ALL ".join(
            f"SELECT {', '.join(columns)} FROM {table} WHERE {condition} AND {binder.build_filter_condition({})}"
            for table, condition in (conditions or {RUN_HOURS.table: "false"}).items()
        )


def load_run_seals(db: Database) -> RunSeals:
    """A day counts as sealed only if its hours are, because `run_hours_sealed` must have all of its keys."""
    (row,) = db.query_rows(_SEALS_SQL)
    hours = dict(sorted(row["hour_seals"]))
    live_hours = sorted(set(row["written_hours"]) - hours.keys())
    live_days = set(map(_get_day, live_hours))
    return RunSeals(hours, live_hours, {day: seal for day, seal in sorted(row["day_seals"]) if day not in live_days})


def _get_day(hour: int) -> int:
    return hour - hour % DAY_SECONDS
