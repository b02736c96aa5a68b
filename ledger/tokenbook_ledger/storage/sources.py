"""Chooses between raw events and rollups: each part of a period is read from the coarsest valid seal that covers it.

The public views make this choice inside each query, whose planning then takes hundreds of milliseconds. Here, small
queries list the valid seals first, and the report reads their tables directly. A merge or an erasure may remove a seal
in between. It then removes the seal's header too, so the report's query fails, and `retry_stale_reads` repeats it.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import wraps
from time import sleep
from typing import Concatenate, NamedTuple

from tokenbook_ledger.errors import Unavailable
from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.storage.database import DATABASE_ERRORS, Database
from tokenbook_ledger.storage.measures import HOURLY_FIELDS
from tokenbook_ledger.storage.retention import load_retention_cutoff
from tokenbook_ledger.storage.rollups import Rollup, get_rollup

type ValueBinder = Callable[[object, str], str]
"""Takes a value and its SQL type, and returns the placeholder of a query parameter."""

MIN_SEALED_CALLS = 200_000
"""Fewer raw rows are aggregated in less time than it takes to find and read their minute seals."""
EVENT_COUNT = "event_count"
"""A field with the number of events. Unlike `calls`, it counts refused calls and further parts, and expires."""
SPLIT_CATEGORIES_SQL = "splitByChar(char(255), category)"
"""Unless `category` is one of a plan's fields, that column may join several categories. This lists them."""
_GRAIN_SECONDS = frozendict(minute=60, hour=3600, day=86_400)
_ATTEMPT_DELAYS_SECONDS = (0, 0.1, 1)
"""The last allows a write to invalidate the seals of the events that it has inserted."""


class _Source(NamedTuple):
    rollup: Rollup
    fields: frozenset[str]
    """Besides `MEASURES`. A grain in it means that the rows can be grouped by that grain."""
    table_sql: str
    """A table expression with the columns `hour` and `category`, and with `ts` if `fields` has `minute`."""
    fallback: _Source | None
    """A finer source with the same fields, for the periods without a valid seal."""


def _define_source(name: str, fields: Set[str], fallback: _Source | None = None) -> _Source:
    rollup = get_rollup(name)
    grains = {grain for grain, seconds in _GRAIN_SECONDS.items() if seconds >= _GRAIN_SECONDS[rollup.grain]}
    aliases = {"minute": ["minute AS ts"], "hour": [], "day": ["day AS hour"]}[rollup.grain]
    aliases += [] if "category" in fields else ["categories AS category"]
    table_sql = f"(SELECT *, {', '.join(aliases)} FROM {rollup.table})" if aliases else rollup.table
    return _Source(rollup, frozenset({*fields, *grains}), table_sql, fallback)


_MINUTES = _define_source("minutes", {*HOURLY_FIELDS})
_HOURS = _define_source("hourly", {*HOURLY_FIELDS}, _MINUTES)
_USER_FIELDS = frozenset({"tenant", "feature", "user_id", EVENT_COUNT})
_SOURCES = (  # in order of preference
    _define_source("model_hours", {*HOURLY_FIELDS} - {"tenant"}, _HOURS),
    _define_source("daily", {"tenant", "feature", "category"}, _HOURS),
    _define_source("tenant_days", {*HOURLY_FIELDS}, _HOURS),
    _HOURS,
    _MINUTES,
    _define_source("user_days", _USER_FIELDS, _define_source("user_hours", _USER_FIELDS)),
)


@dataclass
class ReadPlan:
    """The seals and the raw events that together contain each event of `period` once. Times are Unix seconds."""

    period: Period
    raw_table_sql: str
    seals: dict[_Source, dict[int, int]] = field(default_factory=dict)
    """The seal to read for each start of a minute, hour or day."""
    raw_hours: set[int] | None = None
    """None stands for every hour."""
    raw_minutes: set[int] = field(default_factory=set)

    def build_from_clauses(self, bind_value: ValueBinder) -> list[str]:
        """Return at least one `FROM ... WHERE ...` clause. Each may have several rows for one key."""
        clauses = [_build_sealed_clause(source, seals, bind_value) for source, seals in self.seals.items()]
        start, end = (bind_value(bound, "DateTime64(6, 'UTC')") for bound in (self.period.start, self.period.end))
        raw_clause = f"FROM {self.raw_table_sql} WHERE ts >= {start} AND ts < {end}"
        if self.raw_hours is None:
            return [raw_clause]
        terms = [
            f"toStartOf{grain}(ts) IN {bind_value(sorted(starts), 'Array(UInt32)')}"
            for grain, starts in (("Hour", self.raw_hours), ("Minute", self.raw_minutes))
            if starts
        ]
        if terms or not clauses:
            clauses.append(f"{raw_clause} AND ({' OR '.join(terms) or 'false'})")
        return clauses


def plan_read(db: Database, period: Period, fields: Set[str]) -> ReadPlan:
    """`fields` are the query's columns other than `MEASURES`. The caller must use `retry_stale_reads`."""
    source = next((source for source in _SOURCES if fields <= source.fields), None)
    raw_table_sql = f"(SELECT *, 1 AS {EVENT_COUNT} FROM usage_measures)" if EVENT_COUNT in fields else "usage_measures"
    if not source:
        return ReadPlan(period, raw_table_sql)
    start, end = period.start.timestamp(), period.end.timestamp()
    hours = {hour for hour in load_written_hours(db) if start - _GRAIN_SECONDS["hour"] < hour < end}
    plan = ReadPlan(period, raw_table_sql, raw_hours=hours)
    if source.rollup.expires:  # its seals and the raw events do not expire at the same moment
        start = max(start, load_retention_cutoff(db).timestamp())
    end = min(end, datetime.now(UTC).timestamp())
    while source:
        length = _GRAIN_SECONDS[source.rollup.grain]
        candidates = {time - time % length for hour in hours for time in range(hour, hour + 3600, length)}
        candidates = {time for time in candidates if start <= time and time + length <= end}
        if candidates and (source is not _MINUTES or _count_calls_in_minute_seals(db, hours) >= MIN_SEALED_CALLS):
            valid_seals = load_valid_seals(db, source.rollup)
            if seals := {time: valid_seals[time] for time in sorted(candidates & valid_seals.keys())}:
                plan.seals[source] = seals
                covered = {hour for time in seals for hour in range(time - time % 3600, time + length, 3600)}
                hours -= covered
                if source is _MINUTES:
                    plan.raw_minutes = {
                        time for hour in covered for time in range(hour, hour + 3600, 60)
                    } - seals.keys()
        source = source.fallback
    return plan


def has_hourly_totals(fields: Set[str]) -> bool:
    """Return whether a rollup that outlives the raw events has `fields`."""
    return fields <= _HOURS.fields


def list_expiring_parts(period: Period, fields: Set[str]) -> list[Period]:
    """Return the parts of `period` for which a query of `fields` is complete only while raw events are retained."""
    hours = period.align_inward(HOUR) if has_hourly_totals(fields) else Period(period.end, period.end)
    parts = (Period(period.start, hours.start), Period(hours.end, period.end))
    return [part for part in parts if part.start < part.end]


def retry_stale_reads[**P, T](
    function: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Database, P], T]:
    """Repeat `function` if a `throwIf` in its queries detects a concurrent write. In the end, raise `Unavailable`."""

    @wraps(function)
    def call_with_retries(db: Database, /, *args: P.args, **kwargs: P.kwargs) -> T:
        for delay_seconds in _ATTEMPT_DELAYS_SECONDS:
            sleep(delay_seconds)
            try:
                return function(db, *args, **kwargs)
            except DATABASE_ERRORS as error:
                if getattr(error, "name", None) != "FUNCTION_THROW_IF_VALUE_IS_NON_ZERO":
                    raise
        raise Unavailable(
            "The ledger changed during the query, or a write is unfinished. Try again."
            " If this persists, run `tokenbook verify --repair`."
        )

    return call_with_retries


def load_written_hours(db: Database) -> list[int]:
    return list(db.query_value("SELECT groupUniqArray(toUInt32(hour)) FROM hour_bumps"))


def load_valid_seals(db: Database, rollup: Rollup) -> dict[int, int]:
    sql = f"SELECT groupArray(toUInt32({rollup.grain})) AS starts, groupArray(latest) AS seals FROM {rollup.name}_seals"
    (row,) = db.query_rows(sql)
    return dict(zip(row["starts"], row["seals"], strict=True))


def _count_calls_in_minute_seals(db: Database, hours: Set[int]) -> int:
    """It counts outdated seals too, which affects only the speed of a query."""
    sql = "SELECT sum(calls) FROM minutes_sealed WHERE is_row = true AND hour IN {hours:Array(UInt32)}"
    return int(db.query_value(sql, {"hours": sorted(hours)}))


def _build_sealed_clause(source: _Source, seals: dict[int, int], bind_value: ValueBinder) -> str:
    return f"FROM {source.table_sql} WHERE {build_seal_condition(source.rollup, seals, bind_value)}"


def build_seal_condition(rollup: Rollup, seals: Mapping[int, int], bind_value: ValueBinder) -> str:
    """Select the rows of `seals`, by their start in Unix seconds. The caller must use `retry_stale_reads`.

    A scalar subquery checks the headers, because it is evaluated even if no row matches the other conditions.
    """
    grain, table = rollup.grain, rollup.table
    starts, values = bind_value(list(seals), "Array(UInt32)"), bind_value(list(seals.values()), "Array(UInt64)")
    is_planned = f"indexHint({grain} IN {starts}) AND seal = transform(toUInt32({grain}), {starts}, {values}, 0)"
    is_any_removed = (
        f"(SELECT throwIf(uniqExact({grain}) != {len(seals)}, 'A seal of {table} was removed during the query')"
        f" FROM {table} WHERE is_row = false AND {is_planned})"
    )
    return f"is_row = true AND {is_planned} AND NOT {is_any_removed}"
