"""Finds the avoidable cost of runs: loops, uncached history and fan-outs."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.timeline import load_timeline
from tokenbook_ledger.rag.reports import find_default_start
from tokenbook_ledger.rag.settings import load_settings, resolve_cache_policy
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.runs import findings_baseline
from tokenbook_ledger.runs.findings_calls import MAX_CALLS_PER_RUN, LoadedRuns, RunCall, load_runs
from tokenbook_ledger.runs.findings_detection import Baselines, Detection, exclude_detected_calls
from tokenbook_ledger.runs.findings_fan_out import detect_fan_outs, list_large_scopes
from tokenbook_ledger.runs.findings_history import PolicyResolver, detect_uncached_history
from tokenbook_ledger.runs.findings_loops import MIN_EQUAL_REQUESTS, MIN_RUN_CALLS, detect_loops
from tokenbook_ledger.runs.findings_results import RunFinding, RunFindings
from tokenbook_ledger.runs.findings_savings import build_findings, estimate_cache_savings
from tokenbook_ledger.runs.findings_selection import select_runs
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase

MAX_FINDINGS = 100
_BASELINE_MARGIN = timedelta(hours=1)


class Examination(NamedTuple):
    findings: list[RunFinding]
    notes: list[str]
    is_truncated: bool


def query_findings(db: Database, query: UsageQuery) -> RunFindings:
    """Examine the costliest of the runs that `query_runs` selects. `limit` caps the findings."""
    if query.group_by:
        raise UserError("Findings cannot be grouped. Remove `group_by`.")
    db = MemoizedDatabase(db)
    if default_start := find_default_start(db, query):
        query = replace(query, period=Period(default_start, query.period.end))
    gaps = query_ingestion_gaps(db, query.period, tenant=query.tenant, filters=query.filters)
    periods, eligible_count = select_runs(db, query)
    examination = Examination([], [], is_truncated=False)
    if periods:
        runs = load_runs(db, list(periods), list(periods.values()), query.tenant)
        examination = analyze_runs(db, runs, query.tenant, query.limit or MAX_FINDINGS)
    notes = []
    if len(periods) < eligible_count:
        notes.append(
            f"only the {len(periods):,} costliest of {eligible_count:,} runs were examined;"
            " narrow the period or the filters to examine others"
        )
    cutoff = retention.load_retention_cutoff(db)
    if cutoff > max(query.period.start, retention.NO_RETENTION_CUTOFF):
        notes.append(f"runs before {cutoff:%Y-%m-%d} were not examined: their events were not retained")
    return RunFindings(
        findings=examination.findings,
        eligible_runs=eligible_count,
        examined_runs=len(periods),
        truncated=examination.is_truncated or len(periods) < eligible_count,
        notes=[*notes, *examination.notes, *gaps.reasons],
        default_from=default_start,
    )


def analyze_runs(db: Database, runs: LoadedRuns, tenant: str | None, limit: int = MAX_FINDINGS) -> Examination:
    calls_by_run = {trace_id: calls for trace_id, calls in runs.calls_by_run.items() if len(calls) >= MIN_RUN_CALLS}
    if not calls_by_run:
        return Examination([], [], is_truncated=False)
    baselines = _query_baselines(db, calls_by_run, tenant)
    resolve_policy = cache(partial(resolve_cache_policy, load_settings(db)))
    detections = {run: _detect_patterns(calls, baselines[run], resolve_policy) for run, calls in calls_by_run.items()}
    simulated = [detection for group in detections.values() for detection in group if detection.simulated]
    cache_savings = estimate_cache_savings(simulated, runs.frame, load_timeline(db)) if simulated else {}
    findings = [
        finding
        for trace_id, group in detections.items()
        for finding in build_findings(trace_id, group, cache_savings, is_truncated=trace_id in runs.truncated_runs)
    ]
    findings.sort(key=lambda finding: (finding.estimated_saving_usd is not None, -(finding.estimated_saving_usd or 0)))

    notes = []
    if runs.truncated_runs:
        run_count = format_count(len(runs.truncated_runs), "run")
        notes.append(f"only the first {MAX_CALLS_PER_RUN:,} calls of {run_count} were examined")
    uncompared_count = sum(
        any(baselines[trace_id][key] is None for key in list_large_scopes(calls))
        for trace_id, calls in calls_by_run.items()
    )
    if uncompared_count:
        notes.append(
            f"{format_count(uncompared_count, 'run')} could not be fully checked for a fan-out: an agent or a tool has"
            f" fewer than {findings_baseline.MIN_COMPARED_RUNS} other recent runs to compare with"
        )
    unsized_count = sum(
        sum(call.is_generation and not call.input for call in calls) >= MIN_EQUAL_REQUESTS
        for calls in calls_by_run.values()
    )
    if unsized_count:
        notes.append(
            f"{format_count(unsized_count, 'run')} could not be fully checked for a loop or uncached history:"
            f" {MIN_EQUAL_REQUESTS} or more calls have no reported input tokens"
        )
    if len(findings) > limit:
        notes.append(f"only the first {limit:,} of {len(findings):,} findings are listed")
    return Examination(findings[:limit], notes, bool(runs.truncated_runs) or len(findings) > limit)


def _query_baselines(db: Database, calls_by_run: dict[str, list[RunCall]], tenant: str | None) -> dict[str, Baselines]:
    """Return, for each run, the baselines of the scopes that have enough calls for a finding."""
    counts_by_run = {
        trace_id: {
            key: count
            for key, count in findings_baseline.count_scope_calls(calls).items()
            if count >= MIN_EQUAL_REQUESTS
        }
        for trace_id, calls in calls_by_run.items()
    }
    runs = calls_by_run.values()
    period = Period(min(calls[0].ts for calls in runs), max(calls[-1].ts for calls in runs) + _BASELINE_MARGIN)
    keys = list({key for counts in counts_by_run.values() for key in counts})
    histories = findings_baseline.query_scope_histories(db, keys, period, tenant)
    return {
        trace_id: {key: findings_baseline.compute_baseline(histories.get(key), count) for key, count in counts.items()}
        for trace_id, counts in counts_by_run.items()
    }


def _detect_patterns(calls: Sequence[RunCall], baselines: Baselines, resolve_policy: PolicyResolver) -> list[Detection]:
    loops = detect_loops(calls, baselines)
    remaining = exclude_detected_calls(calls, loops)
    return [*loops, *detect_uncached_history(remaining, resolve_policy), *detect_fan_outs(remaining, baselines)]
