"""Cost per answer and per correct answer. An answer consists of the events of one trace."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.frames import to_money
from tokenbook_ledger.periods import HOUR, Period
from tokenbook_ledger.rag import answer_sql
from tokenbook_ledger.rag.answer_plan import TRACE_TIME_MARGIN
from tokenbook_ledger.rag.answer_sources import COUNT_COLUMNS, RETRIEVAL_TAGS
from tokenbook_ledger.rag.results import AnswerCostRow, AnswerCosts, AnswerLineItem, IndexingSpend, RagSpend
from tokenbook_ledger.rag.settings import load_settings
from tokenbook_ledger.reporting import completeness
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads

DESIGN_PARAMETERS = (*RETRIEVAL_TAGS, "prompt_version")
_MAX_CATEGORIES = 20
_EXTERNAL_GROUP_BY_SETTINGS = frozendict(max_bytes_before_external_group_by=1 << 30)


@retry_stale_reads
def query_answer_costs(db: Database, query: UsageQuery) -> AnswerCosts:
    """Group by `query.group_by`, or else by each of `DESIGN_PARAMETERS`. Filters select whole answers."""
    gaps = completeness.query_ingestion_gaps(db, query.period, tenant=query.tenant, filters=query.filters)
    breakdowns = [query.get_group_names()] if query.group_by else [[name] for name in DESIGN_PARAMETERS]
    AnswerCostRow.check_dimensions(name for name in query.group_by if name != "workflow")
    settings, lines, binder = load_settings(db), _query_cost_lines(db, query), QueryBinder(db, query.tenant)
    dimensions = [[f"tags.{name}" if name in RETRIEVAL_TAGS else name for name in names] for names in breakdowns]
    sql = answer_sql.build_statement(binder, query, dimensions, lines, settings)
    groups = db.query_rows(sql, binder.params, {**QUERY_LIMITS, **_EXTERNAL_GROUP_BY_SETTINGS})
    workflows: list[AnswerCostRow] = []
    by: dict[str, list[AnswerCostRow]] = {",".join(names): [] for names in breakdowns}
    indexing, untraced = [], None
    for group in groups[: answer_sql.MAX_ROWS]:
        spend = {name: group[name] for name in (*COUNT_COLUMNS, "first_ts", "last_ts")}
        spend |= completeness.compute_cost_flags(group, gaps)
        spend["billed_cost_usd"] = sum(group["costs"], Decimal(0))
        spend["covers"] = sorted(["model"] * group["has_model"] + _decode_bit_mask(group["categories"], lines))
        spend["partial_reasons"] = completeness.list_partial_reasons(group, gaps)
        if group["kind"] == "indexing":
            indexing.append(IndexingSpend(index_version=group["owner"], **spend))
        elif group["kind"] == "untraced":
            untraced = RagSpend(**spend)
        else:
            number, values = group["breakdown"]
            names = breakdowns[number - 1] if number else []
            labels = {"workflow": group["owner"], **dict(zip(names, values, strict=True))}
            rows = by[",".join(names)] if number else workflows
            rows.append(_build_row(group, spend | labels, lines, settings.step_names, bool(gaps.reasons)))
    for names, rows in zip(breakdowns, by.values(), strict=True):
        rows.sort(key=lambda row: [_build_natural_sort_key(row[name]) for name in ("workflow", *names)])
    cutoff = retention.load_retention_cutoff(db)
    return AnswerCosts(
        workflows=workflows,
        by=by,
        indexing=indexing,
        untraced=untraced,
        truncated=len(groups) > answer_sql.MAX_ROWS,
        data_through=gaps.data_through,
        events_kept_from=cutoff if cutoff > retention.NO_RETENTION_CUTOFF else None,
    )


def _query_cost_lines(db: Database, query: UsageQuery) -> list[str]:
    """Return `MODEL_LINES`, then the other categories by descending cost, then `OTHER_LINE`."""
    binder = QueryBinder(db, query.tenant)
    margin = TRACE_TIME_MARGIN + HOUR
    hours = Period(query.period.start - margin, query.period.end + margin).align_inward(HOUR)
    condition = binder.build_filter_condition({"category!": ["model"]})
    selects = (f"SELECT category, billed_cost_usd {clause}" for clause in binder.build_from_clauses(hours, condition))
    sql = f"""SELECT category FROM ({" UNION ALL ".join(selects)})
        GROUP BY category ORDER BY sum(billed_cost_usd) DESC, category LIMIT {_MAX_CATEGORIES}"""
    rows = db.query_rows(sql, binder.params, QUERY_LIMITS)
    categories = [row["category"] for row in rows if row["category"] != answer_sql.OTHER_LINE]
    return [*dict.fromkeys([*answer_sql.MODEL_LINES, *categories]), answer_sql.OTHER_LINE]


def _build_row(
    group: dict[str, Any], fields: dict[str, Any], lines: list[str], steps: list[str], has_ingestion_gaps: bool
) -> AnswerCostRow:
    """A record that was not stored could belong to any line item."""
    answer_count, judged_count, correct_count = group["answers"], group["judged_answers"], group["correct_answers"]
    if missing_steps := _decode_bit_mask(group["missing_steps"], steps):
        incomplete = format_count(group["incomplete_answers"], "answer")
        reason = f"{incomplete} without an expected step ({', '.join(missing_steps)})"
        fields |= {"cost_is_partial": True, "partial_reasons": [*fields["partial_reasons"], reason]}
    mean_costs = {line: to_money(cost / answer_count) for line, cost in zip(lines, group["costs"], strict=True)}
    partial_lines = lines if has_ingestion_gaps else _decode_bit_mask(group["partial_lines"], lines)
    return AnswerCostRow(
        **fields,
        answers=answer_count,
        cost_per_answer_usd=to_money(fields["billed_cost_usd"] / answer_count),
        judged_answers=judged_count,
        correct_answers=correct_count,
        correct_share=round(correct_count / judged_count, 4) if judged_count else None,
        cost_per_correct_answer_usd=to_money(group["judged_cost"] / correct_count) if correct_count else None,
        lines=[
            AnswerLineItem(line=line, cost_per_answer_usd=mean_costs[line], cost_is_partial=line in partial_lines)
            for line in _decode_bit_mask(group["lines"], lines)
        ],
        model_calls_only=fields["covers"] == ["model"],
        incomplete_answers=group["incomplete_answers"],
        missing_steps=missing_steps,
    )


def _decode_bit_mask(bits: int, names: Sequence[str]) -> list[str]:
    return [name for index, name in enumerate(names) if bits >> index & 1]


def _build_natural_sort_key(label: str) -> tuple[int, str]:
    """Order numeric labels by value, so that "4" precedes "12"."""
    digits = label.removeprefix("~")
    return int(digits) if digits.isdecimal() else -1, label
