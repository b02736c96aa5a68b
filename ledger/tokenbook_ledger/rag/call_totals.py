"""Compares answers with the calls that a filter selects, so that a figure links only to calls that add up to it."""

from typing import NamedTuple

from tokenbook_ledger.rag.answer_sources import COUNT_COLUMNS, build_source
from tokenbook_ledger.rag.results import AnswerCosts
from tokenbook_ledger.reporting.completeness import list_call_gaps
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads


class SelectableCalls(NamedTuple):
    workflows: frozenset[str] = frozenset()
    """Those whose calls with a `trace_id` have the same cost gaps as their answers, and at least one."""
    has_untraced: bool = False
    """Whether the calls without a `trace_id` or an `index_version` add up to `AnswerCosts.untraced`."""


@retry_stale_reads
def find_selectable_calls(db: Database, query: UsageQuery, costs: AnswerCosts) -> SelectableCalls:
    """A filter selects events, but an answer is a whole trace, which can cross the period's end or mix workflows."""
    gaps = {row.workflow: found for row in costs.workflows if (found := list_call_gaps(vars(row)))}
    if not gaps and not costs.untraced:
        return SelectableCalls()
    binder = QueryBinder(db, query.tenant)
    source = build_source(binder, query, ["workflow", "index_version"], is_exact=False)
    sql = f"""{source.with_clause}
        SELECT unit_kind, label_0 AS workflow, max(label_1 != '') AS has_index_version,
            max(has_foreign_gap) AS is_ambiguous, {", ".join(f"sum(row_{name}) AS {name}" for name in COUNT_COLUMNS)}
        FROM ({source.rows_sql})
        WHERE matches_filters AND {binder.build_period_condition("row_start", query.period.start, query.period.end)}
        GROUP BY ALL"""
    rows = db.query_rows(sql, binder.params, QUERY_LIMITS)
    call_gaps = {row["workflow"]: list_call_gaps(row) for row in rows if row["unit_kind"] == "trace"}
    is_ambiguous = any(row["is_ambiguous"] for row in rows)
    workflows = (name for name in gaps if call_gaps.get(name) == gaps[name] and not is_ambiguous)
    has_index_version = any(row["has_index_version"] for row in rows if row["unit_kind"] == "untraced")
    return SelectableCalls(frozenset(workflows), costs.untraced is not None and not has_index_version)
