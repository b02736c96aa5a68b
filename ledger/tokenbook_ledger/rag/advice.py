"""Recommended changes, ranked by estimated saving per month."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Context, Decimal
from functools import partial
from typing import NamedTuple

from tokenbook_ledger.frames import to_money
from tokenbook_ledger.pricing import timeline
from tokenbook_ledger.rag import answers, cache_advice, k_advice, size_advice
from tokenbook_ledger.rag.activity import Activity
from tokenbook_ledger.rag.call_site_analysis import CallSiteAnalysis, Finding
from tokenbook_ledger.rag.results import AdviceEntry, AnswerCostRow
from tokenbook_ledger.rag.samples import CallSite, load_call_sites
from tokenbook_ledger.rag.settings import load_settings, resolve_cache_policy
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads

MIN_CALLS = 5
_FOUR_SIGNIFICANT_DIGITS = Context(prec=4)


class _SavingBasis(NamedTuple):
    """The counts are of calls, or of answers in advice about k."""

    period_count: float
    monthly_count: float
    sample_size: int
    cost_per_call: Decimal | None


def generate_advice(
    db: Database, query: UsageQuery, load_by_k: Callable[[], Sequence[AnswerCostRow]] | None = None
) -> list[AdviceEntry]:
    """Traffic that has stopped gets no advice. `load_by_k` returns the answer costs by k, if the caller has them."""
    # The queries of answers run while this thread replays calls.
    with ThreadPoolExecutor(1) as pool:
        k_entries = pool.submit(_generate_k_advice, db, query, load_by_k or partial(_query_costs_by_k, db, query))
        site_entries = _generate_site_advice(db, query)
    return sorted(k_entries.result() + site_entries, key=lambda entry: -(entry.estimated_saving_per_month_usd or 0))


def _query_costs_by_k(db: Database, query: UsageQuery) -> list[AnswerCostRow]:
    has_outcomes = db.query_value("SELECT count() FROM outcome_notices")
    return answers.query_answer_costs(db, replace(query, group_by=["k"])).by["k"] if has_outcomes else []


@retry_stale_reads
def _generate_k_advice(
    db: Database, query: UsageQuery, load_by_k: Callable[[], Sequence[AnswerCostRow]]
) -> list[AdviceEntry]:
    entries = []
    if k_findings := list(k_advice.check_k(load_by_k())):
        monthly_answers = Activity(db, query).query_monthly_answers()
        for row, finding in k_findings:
            if monthly_count := monthly_answers.get((row.workflow, row["k"])):
                basis = _SavingBasis(row.answers, monthly_count, row.judged_answers, row.cost_per_answer_usd)
                entries.append(_build_entry(finding, row, {"workflow": row.workflow}, basis))
    return entries


def _generate_site_advice(db: Database, query: UsageQuery) -> list[AdviceEntry]:
    entries = []
    if sites := [site for site in load_call_sites(db, query) if len(site.calls) >= MIN_CALLS]:
        settings, card = load_settings(db), timeline.load_timeline(db).current
        for site in sites:
            policy = resolve_cache_policy(settings, site.labels["provider"], site.labels["model"])
            analysis = CallSiteAnalysis(site, policy, card)
            findings = cache_advice.check_cache(analysis, policy) if policy else []
            basis = _SavingBasis(site.estimated_calls, site.monthly_calls, len(analysis.calls), analysis.cost_per_call)
            for finding in filter(None, findings + size_advice.check_sizes(analysis)):
                entries.append(_build_entry(finding, site, site.labels, basis))
    return entries


def _build_entry(
    finding: Finding, traffic: CallSite | AnswerCostRow, labels: dict[str, str], basis: _SavingBasis
) -> AdviceEntry:
    saving, cost_per_call = finding.saving_per_call, basis.cost_per_call
    share = round(float(saving / cost_per_call), 4) if cost_per_call and saving is not None else None

    def scale_saving(factor: float) -> Decimal | None:
        return None if saving is None else to_money(_FOUR_SIGNIFICANT_DIGITS.multiply(saving, Decimal(factor)))

    return AdviceEntry(
        kind=finding.kind,
        where={name: value for name, value in labels.items() if value},
        advice=finding.advice,
        because=finding.reason,
        evidence=finding.evidence,
        estimated_saving_per_month_usd=scale_saving(basis.monthly_count),
        estimated_saving_usd=scale_saving(basis.period_count),
        first_ts=traffic.first_ts,
        last_ts=traffic.last_ts,
        sample_size=basis.sample_size,
        estimated_saving_share=share,
    )
