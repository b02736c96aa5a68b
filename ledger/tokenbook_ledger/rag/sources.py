"""Finds the seals that a RAG report can read, and selects sampled calls from them and from raw events."""

from collections.abc import Iterable

from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.reporting.dimensions import TIME_DIMENSIONS, QueryBinder
from tokenbook_ledger.reporting.filters import parse_filter_key
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.rollups import Rollup, get_rollup
from tokenbook_ledger.storage.sources import build_seal_condition, load_valid_seals, load_written_hours

_SAMPLES = get_rollup("samples")
_SAMPLE_FIELDS = frozenset(
    {*TIME_DIMENSIONS, "tenant", "service", "environment", "feature", "workflow", "step", "prompt_version"}
    | {"provider", "model", "account"}
)


def build_samples_sql(binder: QueryBinder, query: UsageQuery, columns: str, group_by: Iterable[str] = ()) -> str:
    """Select `columns` of the sampled calls of `query`. The caller must use `retry_stale_reads`.

    `columns` may read those of `samples_sealed`, and the dimensions `group_by`.
    """
    period, filter_condition = query.period, binder.build_filter_condition(query.filters)
    condition = f"{binder.build_period_condition('ts', period.start, period.end)} AND {filter_condition}"
    raw_sql = f"SELECT {columns} FROM sampled_calls WHERE {condition}"
    if not list_filter_fields(query) | {*group_by} <= _SAMPLE_FIELDS:
        return raw_sql
    hours, valid_seals = list_written_hours(binder.db, period), load_valid_seals(binder.db, _SAMPLES)
    if not (seals := {hour: valid_seals[hour] for hour in hours if hour in valid_seals}):
        return raw_sql
    is_sealed = build_seal_condition(_SAMPLES, seals, binder.bind_value)
    selects = [f"SELECT {columns} FROM {_SAMPLES.table} WHERE {is_sealed} AND {condition}"]
    if raw_hours := [hour for hour in hours if hour not in seals]:
        selects.append(f"{raw_sql} AND toStartOfHour(ts) IN {binder.bind_value(raw_hours, 'Array(UInt32)')}")
    return " UNION ALL ".join(selects)


def list_filter_fields(query: UsageQuery) -> set[str]:
    return {parse_filter_key(key).name for key in query.filters}


def list_written_hours(db: Database, period: Period) -> list[int]:
    """Return the hours with events that overlap `period`, in Unix seconds."""
    start, end = (period.start - HOUR).timestamp(), period.end.timestamp()
    return sorted(hour for hour in load_written_hours(db) if start < hour < end)


def load_seals_within(db: Database, rollup: Rollup, *periods: Period) -> dict[int, int]:
    """Return the valid seals of the hours that lie wholly within one of `periods`."""
    bounds = [(period.start.timestamp(), (period.end - HOUR).timestamp()) for period in periods]
    seals = sorted(load_valid_seals(db, rollup).items())
    return {hour: seal for hour, seal in seals if any(first <= hour <= last for first, last in bounds)}
