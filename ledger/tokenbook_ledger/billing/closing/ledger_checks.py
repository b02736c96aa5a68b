"""The checklist's items for metered spend that is incomplete or inexact. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.closing.allocation import UNTAGGED, Invoice
from tokenbook_ledger.billing.closing.inputs import LedgerState, SpendRow
from tokenbook_ledger.billing.closing.links import build_page_link, build_report_link
from tokenbook_ledger.billing.closing.results import Check, CheckName
from tokenbook_ledger.formatting import format_amount, format_count
from tokenbook_ledger.periods import DateRange

_MAX_LISTED_MODELS = 20
_MAX_LISTED_TENANTS = 5
_LOSS_STEP = "They cannot be recovered. Send the events again from another source, if there is one."
_NEXT_STEP_BY_GAP = frozendict(
    ledger_lag="Start the worker, or wait until it has read the month's records.",
    dead_letters="Correct and replay them, or discard them, with `tokenbook dead-letters`.",
    dropped_events=_LOSS_STEP,
    lost_records=_LOSS_STEP,
    unfinished_retag="Wait until it is finished, or run `tokenbook corrections resume`.",
)


def iter_state_checks(month: DateRange, state: LedgerState) -> Iterator[Check]:
    if not state.has_month_ended:
        yield Check(
            name=CheckName.MONTH_NOT_ENDED,
            severity="blocker",
            summary=f"{month.start:%Y-%m} has not ended.",
            next_step=f"Close it on or after {month.end}, UTC. A preview shows its statement so far.",
            link=build_report_link("/", month),
        )
    for kind, reason in state.gap_reasons.items():
        yield Check(
            name=CheckName(kind),
            severity="blocker",
            summary=f"The ledger is incomplete, so tenants may pay for the calls of others: {reason}.",
            next_step=_NEXT_STEP_BY_GAP[kind],
            link=build_report_link("/pipeline", month),
        )
    for revision in state.unfinished_revisions:
        yield Check(
            name=CheckName.UNFINISHED_REPRICING,
            severity="blocker",
            summary=f"Rate revision {revision} has not yet re-priced all calls of the month.",
            next_step="Wait until it is finished, or run `tokenbook rates reprice --resume`.",
            link=build_page_link(f"/rates/revisions/{revision}", month),
        )


def iter_call_checks(month: DateRange, spend: Sequence[SpendRow], invoices: Sequence[Invoice]) -> Iterator[Check]:
    yield from _iter_unpriced_checks(month, [row for row in spend if row.unpriced_count])
    billers_with_gap = {invoice.provider for invoice in invoices if invoice.gap_usd}
    missing_usage = group_by_key((row for row in spend if row.missing_usage_count), lambda row: row.biller)
    for biller, rows in sorted(missing_usage.items()):
        calls = _describe_calls((row.tenant, row.missing_usage_count) for row in rows)
        has_gap = biller in billers_with_gap
        effect = "All tenants would share" if has_gap else "The statement may lack"
        yield Check(
            name=CheckName.MISSING_USAGE,
            severity="blocker" if has_gap else "warning",
            provider=biller,
            summary=f"{biller} reported no usage, or only part of it, for {calls}. {effect} the unreported cost.",
            next_step="Compare the calls with the bill. If you have their usage, send the events again with it.",
            link=build_report_link("/explore", month, provider=rows[0].provider, group_by="usage_state,tenant"),
        )
    approximate = group_by_key((row for row in spend if row.approximate_count), lambda row: row.provider)
    for provider, rows in sorted(approximate.items()):
        calls = _describe_calls((row.tenant, row.approximate_count) for row in rows)
        yield Check(
            name=CheckName.APPROXIMATE_PRICE,
            severity="warning",
            provider=provider,
            summary=f"The {provider} price is approximate for {calls}.",
            next_step="Enter the exact rates, and re-price the month.",
            link=build_page_link("/rates", month, provider=provider),
        )
    if untagged_usd := sum((row.usd for row in spend if row.tenant == UNTAGGED), ZERO):
        yield Check(
            name=CheckName.UNTAGGED,
            severity="warning",
            summary=f"{format_amount(untagged_usd)} of metered spend has no tenant, and is allocated to (none).",
            next_step="If it belongs to a tenant, move it with `tokenbook retag`.",
            link=build_report_link("/explore", month, tenant=UNTAGGED, group_by="feature"),
        )


def _iter_unpriced_checks(month: DateRange, spend: Sequence[SpendRow]) -> Iterator[Check]:
    """Yield one check for each of the models with the most calls, and one for all other models."""
    rows_by_model = group_by_key(spend, lambda row: (row.provider, row.flagged_model))
    models = sorted(rows_by_model, key=lambda key: (-sum(row.unpriced_count for row in rows_by_model[key]), key))

    def build_check(subject: str, rows: Iterable[SpendRow], link: str, provider: str = "") -> Check:
        calls = _describe_calls((row.tenant, row.unpriced_count) for row in rows)
        return Check(
            name=CheckName.UNPRICED,
            severity="blocker",
            provider=provider,
            summary=f"There is no price for {subject}, in {calls}. That cost would go to other tenants, or be omitted.",
            next_step="Enter a rate or an alias, then re-price the unpriced calls.",
            link=link,
        )

    for provider, model in models[:_MAX_LISTED_MODELS]:
        link = build_page_link("/rates/price", month, provider=provider, model=model)
        yield build_check(f"{provider} {model}".strip(), rows_by_model[provider, model], link, provider)
    if others := models[_MAX_LISTED_MODELS:]:
        rows = (row for key in others for row in rows_by_model[key])
        yield build_check(format_count(len(others), "more model"), rows, build_page_link("/rates", month))


def _describe_calls(tenant_counts: Iterable[tuple[str, int]]) -> str:
    """Return text such as `3 calls of acme, globex`, with the tenants by descending count."""
    counts = Counter[str]()
    for tenant, count in tenant_counts:
        counts[tenant or "(none)"] += count
    tenants = sorted(counts, key=lambda tenant: (-counts[tenant], tenant))
    other_count = len(tenants[_MAX_LISTED_TENANTS:])
    suffix = f" and {format_count(other_count, 'more tenant')}" if other_count else ""
    return f"{format_count(counts.total(), 'call')} of {', '.join(tenants[:_MAX_LISTED_TENANTS])}{suffix}"
