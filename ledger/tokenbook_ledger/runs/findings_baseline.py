"""The usual number of calls of each agent and tool in a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import NamedTuple

from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS
from tokenbook_ledger.runs.findings_calls import IS_SUCCESSFUL_CALL_SQL, SCOPES_SQL, RunCall
from tokenbook_ledger.storage.database import Database

MIN_COMPARED_RUNS = 10
_LOOKBACK = timedelta(days=7)
_RECENT_EVENTS = 300_000
_SUFFICIENT_RUNS = 1000
_MAX_EVENTS = 300_000
_USUAL_QUANTILE = 0.9
_OUTLIER_FACTOR = 5

type ScopeKey = tuple[str, str]
"""A workflow and a scope."""


class ScopeHistory(NamedTuple):
    runs_by_call_count: Counter[int]
    fixed_size_runs: int
    """The runs in which at least half of the scope's requests have the size of an earlier one."""

    @property
    def run_count(self) -> int:
        return self.runs_by_call_count.total()


class Baseline(NamedTuple):
    usual_calls: int
    compared_runs: int
    has_fixed_sizes: bool
    """Most runs repeat request sizes, as a map step over chunks of equal length does."""

    def is_outlier(self, call_count: int) -> bool:
        return call_count >= _OUTLIER_FACTOR * self.usual_calls


def count_scope_calls(calls: Sequence[RunCall]) -> Counter[ScopeKey]:
    return Counter((call.workflow, scope) for call in calls for scope in call.scopes)


def compute_baseline(history: ScopeHistory | None, own_call_count: int) -> Baseline | None:
    """Exclude the examined run, which has `own_call_count` calls. Return None if too few runs remain."""
    if history is None:
        return None
    histogram = history.runs_by_call_count - Counter([own_call_count])
    if (run_count := histogram.total()) < MIN_COMPARED_RUNS:
        return None
    call_counts = sorted(histogram)
    ranks = zip(call_counts, accumulate(histogram[count] for count in call_counts), strict=True)
    usual_calls = next(count for count, rank in ranks if rank >= _USUAL_QUANTILE * run_count)
    return Baseline(usual_calls, run_count, history.fixed_size_runs * 2 > run_count)


def query_scope_histories(
    db: Database, keys: Sequence[ScopeKey], period: Period, tenant: str | None
) -> Mapping[ScopeKey, ScopeHistory]:
    """Read the latest events from `_LOOKBACK` before `period` to its end.

    The first query reads `_RECENT_EVENTS` events of any workflow. If some workflows have fewer than `_SUFFICIENT_RUNS`
    runs there, a second one reads `_MAX_EVENTS` events of those workflows, which may scan the whole period.
    """
    if not keys:
        return {}
    period = Period(period.start - _LOOKBACK, period.end)
    recent = _limit_period(QueryBinder(db), period, "true", _RECENT_EVENTS)
    binder = QueryBinder(db, tenant)
    histories = _query_histories(binder, keys, recent)
    run_counts = Counter({workflow: history.run_count for (workflow, scope), history in histories.items() if not scope})
    rare_keys = [key for key in keys if run_counts[key[0]] < _SUFFICIENT_RUNS]
    if rare_keys and recent != period:
        period = _limit_period(binder, period, _build_condition(binder, rare_keys), _MAX_EVENTS)
        if period.start < recent.start:
            histories |= _query_histories(binder, rare_keys, period)
    return histories


def _build_condition(binder: QueryBinder, keys: Sequence[ScopeKey]) -> str:
    has_workflow = binder.build_in_condition("workflow", sorted({workflow for workflow, _ in keys}))
    return f"{has_workflow} AND trace_id != '' AND status != 'refused' AND {binder.build_filter_condition({})}"


def _limit_period(binder: QueryBinder, period: Period, condition: str, event_count: int) -> Period:
    """Return the end of `period` that has its latest `event_count` rows with `condition`."""
    in_period = binder.build_period_condition("ts", period.start, period.end)
    sql = f"SELECT ts FROM usage_raw WHERE {in_period} AND {condition} ORDER BY ts DESC LIMIT 1 OFFSET {event_count}"
    rows = binder.db.query_rows(sql, binder.params, QUERY_LIMITS)
    return Period(rows[0]["ts"], period.end) if rows else period


def _query_histories(binder: QueryBinder, keys: Sequence[ScopeKey], period: Period) -> dict[ScopeKey, ScopeHistory]:
    scopes = binder.bind_value(sorted({scope for _, scope in keys}), "Array(String)")
    sql = f"""
        SELECT workflow, scope, sumMap([call_count], [toUInt64(1)]) AS histogram,
            countIf(size_count * 2 <= call_count) AS fixed_size_runs
        FROM (
            SELECT workflow, scope, count() AS call_count, uniq(billed_input_tokens) AS size_count
            FROM (SELECT workflow, cityHash64(trace_id) AS run, billed_input_tokens, arrayJoin({SCOPES_SQL}) AS scope
                FROM usage_measures
                WHERE {binder.build_period_condition("ts", period.start, period.end)}
                    AND {_build_condition(binder, keys)} AND {IS_SUCCESSFUL_CALL_SQL})
            WHERE scope IN {scopes} GROUP BY workflow, scope, run)
        GROUP BY workflow, scope"""
    return {
        (row["workflow"], row["scope"]): ScopeHistory(
            Counter(dict(zip(*row["histogram"], strict=True))), row["fixed_size_runs"]
        )
        for row in binder.db.query_rows(sql, binder.params, QUERY_LIMITS)
    }
