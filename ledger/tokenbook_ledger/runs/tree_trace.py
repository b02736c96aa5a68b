"""The cost of one trace: by step, by agent, by tool and by attempt."""

from dataclasses import replace
from datetime import timedelta
from operator import attrgetter

from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.periods import MAX_TIMESTAMP, Period
from tokenbook_ledger.rag.answers import query_answer_costs
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.events import MAX_EVENTS, query_events
from tokenbook_ledger.reporting.expiry import build_missing_event_error
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery, query_usage
from tokenbook_ledger.runs.constants import GAP_MARGIN
from tokenbook_ledger.runs.findings import analyze_runs
from tokenbook_ledger.runs.findings_calls import load_runs
from tokenbook_ledger.runs.findings_loops import MIN_EQUAL_REQUESTS
from tokenbook_ledger.runs.tree import TREE_DIMENSIONS, build_tree, list_subtotals, sum_by_dimensions
from tokenbook_ledger.runs.tree_results import STEP_DIMENSIONS, TraceReport
from tokenbook_ledger.runs.tree_turns import build_context_series, query_attempt_summary
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.memoized_database import MemoizedDatabase
from tokenbook_ledger.storage.progress import load_freshness

MAX_GROUPS = 10_000
_get_step_key = attrgetter(*STEP_DIMENSIONS)


def query_trace(db: Database, trace_id: str, tenant: str | None = None) -> TraceReport:
    """List at most `MAX_EVENTS` events. Raise `NotFound` if there are none."""
    query = UsageQuery(filters={"trace_id": [trace_id]}, tenant=tenant)
    db = MemoizedDatabase(db)
    load_freshness(db)  # the gaps reuse it, so the period includes every record before `data_through`
    period = _find_period(db, query) if trace_id else None
    events = query_events(db, replace(query, period=period), newest_first=False) if period else []
    if not events:
        raise build_missing_event_error(db, f"No event has the trace id {trace_id!r}.", tenant)
    is_truncated = len(events) == MAX_EVENTS
    end = MAX_TIMESTAMP if is_truncated else events[-1].ts + GAP_MARGIN
    query = replace(query, period=Period(events[0].ts - GAP_MARGIN, end))
    # All subtotals come from one statement, so that they agree while the run is in progress.
    usage = query_usage(db, replace(query, group_by=(*STEP_DIMENSIONS, *TREE_DIMENSIONS, "tenant"), limit=MAX_GROUPS))
    step_rows = query_usage(db, replace(query, group_by=STEP_DIMENSIONS)).rows if usage.truncated else usage.rows
    steps = sum_by_dimensions(step_rows, STEP_DIMENSIONS)
    step_order = {key: index for index, key in enumerate(dict.fromkeys(map(_get_step_key, events)))}

    costs = query_answer_costs(db, query)
    total, answer = usage.total, costs.workflows[0] if costs.workflows else None
    tree = build_tree(usage)
    if missing_steps := answer.missing_steps if answer else []:
        reason = f"the workflow expects steps that have no event ({', '.join(missing_steps)})"
        total = total.model_copy(update={"cost_is_partial": True, "partial_reasons": [*total.partial_reasons, reason]})
        tree[0] = tree[0].model_copy(update={"total": tree[0].total.model_copy(update={"cost_is_partial": True})})

    runs = load_runs(db, [trace_id], [query.period], tenant)
    examination = analyze_runs(db, runs, tenant)
    context, notes = build_context_series(runs.calls_by_run.get(trace_id, []))
    if usage.truncated:
        notes.append(f"the run has over {MAX_GROUPS:,} combinations of labels; the cheapest are summed as omitted")
    if (tenant_count := len({row["tenant"] for row in usage.rows} - {""})) > 1:
        notes.append(f"{tenant_count:,} tenants share this trace id, and each figure covers all of them")
    attempts = query_attempt_summary(db, query)
    if (failed_count := attempts.failed_attempts.calls) >= MIN_EQUAL_REQUESTS:
        notes.append(f"{format_count(failed_count, 'failed or cancelled attempt')} were not examined for findings")
    return TraceReport(
        trace_id=trace_id,
        steps=sorted(steps, key=lambda row: step_order.get(_get_step_key(row), len(step_order))),
        total=total,
        covers=usage.covers,
        data_through=usage.data_through,
        model_calls_only=usage.covers == ["model"],
        missing_steps=missing_steps,
        answer=answer,
        indexing=costs.indexing,
        events=events,
        truncated=is_truncated,
        tree=tree,
        by_agent=list_subtotals(usage, "agent"),
        by_tool=list_subtotals(usage, "tool"),
        context=context,
        **attempts._asdict(),
        findings=examination.findings,
        notes=examination.notes + notes,
    )


def _find_period(db: Database, query: UsageQuery) -> Period | None:
    """Return a period with every copy of the events. The index has false positives, so this reads few columns."""
    binder = QueryBinder(db, query.tenant)
    condition = binder.build_filter_condition(query.filters)
    sql = f"SELECT min(ts) AS first, max(ts) AS last FROM usage_raw WHERE {condition} HAVING count() > 0"
    rows = db.query_rows(sql, binder.params, QUERY_LIMITS)
    return Period(rows[0]["first"], rows[0]["last"] + timedelta.resolution) if rows else None
