"""How a run's context grew, what it read from a cache, and what its retries and failures cost."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenbook_ledger.reporting import completeness
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import QUERY_LIMITS, UsageQuery
from tokenbook_ledger.runs.findings_calls import IS_GENERATION_SQL, RunCall
from tokenbook_ledger.runs.findings_detection import group_calls
from tokenbook_ledger.runs.findings_history import get_conversation_key
from tokenbook_ledger.runs.tree_results import AttemptCost, ContextSeries, ContextTurn
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import MEASURES

MAX_SERIES = 8
MAX_TURNS = 60
_SUBSET_CONDITIONS = ("attempt > 1", "status IN ('error', 'cancelled')", IS_GENERATION_SQL)


class AttemptSummary(NamedTuple):
    retries: AttemptCost
    failed_attempts: AttemptCost
    cache_hit_rate: float | None


def query_attempt_summary(db: Database, query: UsageQuery) -> AttemptSummary:
    gaps = completeness.query_ingestion_gaps(db, query.period, tenant=query.tenant, filters=query.filters)
    binder = QueryBinder(db, query.tenant)
    sums = (
        f"sumIf({name}, {condition}) AS {name}_{index}"
        for index, condition in enumerate(_SUBSET_CONDITIONS)
        for name in MEASURES
    )
    in_period = binder.build_period_condition("ts", query.period.start, query.period.end)
    condition = f"{in_period} AND {binder.build_filter_condition(query.filters)}"
    [row] = db.query_rows(
        f"SELECT {', '.join(sums)} FROM usage_measures WHERE {condition}", binder.params, QUERY_LIMITS
    )
    retries, failed, generation = (
        {name: row[f"{name}_{index}"] for name in MEASURES} for index in range(len(_SUBSET_CONDITIONS))
    )
    hit_rate = _compute_hit_rate(generation["billed_cache_read_tokens"], generation["billed_input_tokens"])
    return AttemptSummary(_build_attempt_cost(retries, gaps), _build_attempt_cost(failed, gaps), hit_rate)


def _build_attempt_cost(sums: dict[str, Any], gaps: completeness.IngestionGaps) -> AttemptCost:
    amounts = {name: sums[name] for name in ("calls", "billed_cost_usd", "estimated_cost_usd")}
    return AttemptCost.model_validate(amounts | completeness.compute_cost_flags(sums, gaps))


def build_context_series(calls: Sequence[RunCall]) -> tuple[list[ContextSeries], list[str]]:
    """Return the `MAX_SERIES` series with the most input, and a note if there are more."""
    groups = group_calls((call for call in calls if call.is_generation), get_conversation_key).values()
    ranked = sorted((group for group in groups if len(group) > 1), key=lambda group: -sum(call.input for call in group))
    note = f"the context is shown for the {MAX_SERIES} largest of {len(ranked):,} conversations"
    return list(map(_build_series, ranked[:MAX_SERIES])), [note] * (len(ranked) > MAX_SERIES)


def _build_series(calls: Sequence[RunCall]) -> ContextSeries:
    indexes = sorted({round(step * (len(calls) - 1) / (MAX_TURNS - 1)) for step in range(MAX_TURNS)})
    turns = [
        ContextTurn(
            turn=index + 1,
            billed_input_tokens=calls[index].input or None,
            billed_cache_read_tokens=calls[index].read,
            billed_cost_usd=calls[index].billed_cost_usd,
            cost_is_partial=calls[index].is_partial,
        )
        for index in indexes
    ]
    hit_rate = _compute_hit_rate(sum(call.read for call in calls), sum(call.input for call in calls))
    agent, tool, model = calls[0].agent, calls[0].tool, calls[0].model
    return ContextSeries(
        agent=agent, tool=tool, model=model, turn_count=len(calls), turns=turns, cache_hit_rate=hit_rate
    )


def _compute_hit_rate(read_tokens: int, input_tokens: int) -> float | None:
    return min(read_tokens / input_tokens, 1) if input_tokens else None
