"""Lists runs or sessions by cost, with the percentiles of their cost and calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import polars as pl

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting import completeness
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.runs.constants import GAP_MARGIN, MAX_ROWS, PERCENTILES, RUN_LABELS
from tokenbook_ledger.runs.listing_results import RunBreakdown, RunDistribution, RunGroup, RunReport, RunRow
from tokenbook_ledger.runs.listing_scope import RunScope
from tokenbook_ledger.runs.listing_seals import DAY_SECONDS, RunSeals, load_run_seals
from tokenbook_ledger.runs.listing_sources import SUM_COLUMNS
from tokenbook_ledger.runs.listing_sql import MAX_INT64_COST, build_rows_sql, build_statistics_sql
from tokenbook_ledger.runs.query import RunQuery
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_ledger.storage.parameters import pack_integers
from tokenbook_ledger.storage.sources import retry_stale_reads

MAX_GROUPS = 100
MIN_SUMMARIZED_ROWS = 1_000_000
"""Fewer hourly rows are read one by one, which gives unrounded percentiles."""
# A larger set of keys matches nearly every granule, so the index would only add time.
_SETTINGS = frozendict(QUERY_LIMITS, use_index_for_in_with_subqueries_max_values=2000)
_NO_PERCENTILES = (None,) * len(PERCENTILES)
_EMPTY_TOTAL = frozendict(
    dict.fromkeys((*SUM_COLUMNS, "count", "crossing_count", "row_count"), 0),
    billed_cost_usd=Decimal(0),
    cost_percentiles=_NO_PERCENTILES,
    call_percentiles=_NO_PERCENTILES,
    sort_keys=(),
)


@retry_stale_reads
def query_runs(db: Database, query: RunQuery, max_groups: int | None = None) -> RunReport:
    """Select the runs that have a call in the period. Each is counted whole, so a period does not shorten a run."""
    if query.usage.group_by:
        raise UserError(f"Runs take no `group_by`. Their percentiles are always by {', '.join(RUN_LABELS)}.")
    if query.offset + query.limit > MAX_ROWS:
        raise UserError(f"`offset` plus `limit` may be at most {MAX_ROWS:,}. Narrow the period or the filters.")
    db = MemoizedDatabase(db)
    earlier_gaps = _query_gaps(db, query.usage, _EMPTY_TOTAL)
    seals = load_run_seals(db)
    summarized_days = _select_summarized_days(db, query, seals)
    statistics = _query_statistics(db, query, seals, summarized_days, max_groups or MAX_GROUPS)
    total: Mapping[str, Any] = statistics[0] if statistics else _EMPTY_TOTAL
    gaps = _query_gaps(db, query.usage, total)  # it reuses the freshness from before the sums
    gaps = gaps if gaps.reasons else earlier_gaps
    rows = _query_rows(db, query, seals, [sort_key % 2**64 for sort_key in total["sort_keys"][query.offset :]])
    return RunReport(
        unit=query.unit,
        rows=[RunRow.model_validate(row | completeness.compute_cost_flags(row, gaps)) for row in rows],
        offset=query.offset,
        row_count=total["row_count"],
        total=RunDistribution(**_compute_distribution(total, gaps)),
        breakdowns=[_build_breakdown(label, statistics, gaps) for label in RUN_LABELS],
        cost_percentiles_are_rounded=bool(summarized_days),
        partial_reasons=completeness.list_partial_reasons(total, gaps),
        data_through=gaps.data_through,
    )


def _select_summarized_days(db: Database, query: RunQuery, seals: RunSeals) -> list[int]:
    """The summaries have no tenant and no call. Outdated seals are counted too, which changes only the rounding."""
    start, last_start = query.usage.period.start.timestamp(), query.usage.period.end.timestamp() - DAY_SECONDS
    days = [day for day in seals.days if start <= day <= last_start]
    if not days or query.call_filters or query.usage.tenant is not None:
        return []
    sql = "SELECT count() FROM run_hours_sealed WHERE is_row = true AND hour >= {start:UInt32} AND hour < {end:UInt32}"
    return days if db.query_value(sql, {"start": days[0], "end": days[-1] + DAY_SECONDS}) >= MIN_SUMMARIZED_ROWS else []


def _query_statistics(
    db: Database, query: RunQuery, seals: RunSeals, summarized_days: Sequence[int], max_groups: int
) -> list[dict[str, Any]]:
    for int64_costs in (True, False):
        binder = QueryBinder(db, query.usage.tenant)
        sql = build_statistics_sql(RunScope(binder, query, seals, summarized_days), max_groups, int64_costs=int64_costs)
        statistics = db.query_rows(sql, binder.params, _SETTINGS)
        if not statistics or statistics[0]["max_cost_usd"] <= MAX_INT64_COST:
            break
    return statistics


def _query_gaps(db: Database, query: UsageQuery, total: Mapping[str, Any]) -> completeness.IngestionGaps:
    """Extend the period to `GAP_MARGIN` beyond the first and the last call of the selected runs."""
    period = query.period
    if total["count"]:
        start, end = total["started_at"] - GAP_MARGIN, total["ended_at"] + GAP_MARGIN
        period = replace(period, start=min(period.start, start), end=max(period.end, end))
    gaps = completeness.query_ingestion_gaps(db, period, tenant=query.tenant, filters=query.filters)
    if (cutoff := retention.load_retention_cutoff(db)) > max(period.start, retention.NO_RETENTION_CUTOFF):
        gaps.reasons.append(f"runs are retained only from {cutoff:%Y-%m-%d}")
    return gaps


def _query_rows(db: Database, query: RunQuery, seals: RunSeals, keys: Sequence[int]) -> list[dict[str, Any]]:
    """Return the rows in the order of `keys`. A run that was erased or expired since it was ranked is omitted."""
    if not keys:
        return []
    binder = QueryBinder(db, query.usage.tenant, {"keys": pack_integers(pl.Series(keys, dtype=pl.UInt64))})
    sql = build_rows_sql(RunScope(binder, query, seals))
    rows = {row.pop("key"): row for row in db.query_rows(sql, binder.params, QUERY_LIMITS)}
    return [rows[key] for key in keys if key in rows]


def _build_breakdown(
    label: str, statistics: Sequence[Mapping[str, Any]], gaps: completeness.IngestionGaps
) -> RunBreakdown:
    rows = [row for row in statistics if row["label"] == label]
    groups = [RunGroup(value=row["value"], **_compute_distribution(row, gaps)) for row in rows]
    return RunBreakdown(label=label, groups=groups, group_count=rows[0]["group_count"] if rows else 0)


def _compute_distribution(row: Mapping[str, Any], gaps: completeness.IngestionGaps) -> dict[str, Any]:
    """Return the values of `RunDistribution`'s fields."""
    fields = {name: row[name] for name in (*SUM_COLUMNS, "count", "crossing_count")}
    for percent, cost, calls in zip(PERCENTILES, row["cost_percentiles"], row["call_percentiles"], strict=True):
        fields |= {f"cost_p{percent}_usd": cost, f"calls_p{percent}": calls}
    return fields | completeness.compute_cost_flags(row, gaps)
