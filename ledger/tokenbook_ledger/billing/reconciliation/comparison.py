"""Compares one provider account's bill with its metered usage. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import COST_FEED, OWN_KEY_MODEL, ZERO
from tokenbook_ledger.billing.bills.store import BillData
from tokenbook_ledger.billing.reconciliation.causes import explain_gap
from tokenbook_ledger.billing.reconciliation.cells import ModelDay, align_bill
from tokenbook_ledger.billing.reconciliation.findings import build_finding
from tokenbook_ledger.billing.reconciliation.metered import MeteredGroup
from tokenbook_ledger.billing.reconciliation.model_names import build_model_key
from tokenbook_ledger.billing.reconciliation.results import Cause, GapFinding, ReconciliationRow
from tokenbook_ledger.periods import DAY

# Google's billing days are in Pacific time, and OpenRouter exports a trailing number of days.
_PARTIAL_DAY_PROVIDERS = ("google", "openrouter")
# In a shorter bill, the first and last day would exempt too large a share from the tolerance check.
_MIN_DAYS_FOR_PARTIAL_COVERAGE = 7


@dataclass
class Comparison:
    provider: str
    account: str
    metered_usd: Decimal
    """On the covered days, including those for which the bill has only token counts."""
    in_usd: bool = False
    """Whether any day was compared in dollars."""
    is_partial: bool = False
    """Whether a covered day has calls without a price or without complete usage."""
    warnings: list[str] = field(default_factory=list)
    rows: list[ReconciliationRow] = field(default_factory=list)
    findings: list[GapFinding] = field(default_factory=list)
    disputed_usd: Decimal = ZERO
    disputed_tokens: Decimal = ZERO
    """On the days without a cost feed."""

    def is_within_tolerance(self, tolerance_percent: Decimal) -> bool:
        invoiced_usd = sum((row.invoiced_usd or ZERO for row in self.rows if row.model != OWN_KEY_MODEL), ZERO)
        invoiced_tokens = sum(row.invoiced_tokens or 0 for row in self.rows if row.invoiced_usd is None)
        amounts = (self.disputed_usd, invoiced_usd), (self.disputed_tokens, Decimal(invoiced_tokens))
        return all(disputed * 100 <= abs(invoiced) * tolerance_percent for disputed, invoiced in amounts)


def compare_bill(provider: str, account: str, bill_data: BillData, groups: Sequence[MeteredGroup]) -> Comparison:
    """`bill_data` and `groups` must have only this provider and account. `groups` starts one day before the bill."""
    feeds: dict[date, set[str]] = defaultdict(set)
    for key in bill_data.provisional_by_key:
        feeds[key.day].add(key.feed)
    provisional_keys = [key for key, provisional in bill_data.provisional_by_key.items() if provisional]
    provisional_days = {key.day for key in provisional_keys if key.feed == COST_FEED or COST_FEED not in feeds[key.day]}
    model_days = align_bill(provider, bill_data.lines, feeds, groups)
    days_by_model = group_by_key(model_days, lambda model_day: (model_day.model, model_day.in_usd))
    unbilled_boundary_groups = [group for group in groups if group.at_day_boundary and group.day not in feeds]
    covered_hours = _find_boundary_day_hours(provider, bill_data, feeds)

    comparison = Comparison(provider, account, sum((group.cost_usd for group in groups if group.day in feeds), ZERO))
    for (model, in_usd), days in sorted(days_by_model.items()):
        carried_in: dict[date, Decimal] = defaultdict(Decimal)
        for group in unbilled_boundary_groups:
            if not model or build_model_key(group.model) == build_model_key(model):
                carried_in[group.day + DAY] += days[0].get_group_amount(group)
        breakdown = explain_gap(days, provisional_days, carried_in, covered_hours)
        comparison.in_usd |= in_usd
        comparison.disputed_usd += breakdown.disputed if in_usd and model != OWN_KEY_MODEL else ZERO
        comparison.disputed_tokens += ZERO if in_usd else breakdown.disputed
        for model_day in days:
            comparison.rows += _build_rows(provider, account, model_day, model_day.day in provisional_days)
        causes = [cause for cause in Cause if sum(breakdown.by_day[cause].values())]
        comparison.findings += [build_finding(provider, account, cause, days, breakdown) for cause in causes]
    return comparison


def _find_boundary_day_hours(provider: str, bill_data: BillData, days: Collection[date]) -> dict[date, range]:
    """Return the covered hours of the bill's first and last day, if the export can start and end within a day."""
    if provider not in _PARTIAL_DAY_PROVIDERS or len(days) < _MIN_DAYS_FOR_PARTIAL_COVERAGE:
        return {}
    usage_hours = [(line.day, line.hour) for line in bill_data.lines if line.charge == "usage"]
    if not any(hour for _, hour in usage_hours):
        return {}
    (first_day, first_hour), (last_day, last_hour) = min(usage_hours), max(usage_hours)
    covered_hours = {first_day: range(first_hour, 24), last_day: range(last_hour + 1)}
    return {day: hours for day, hours in covered_hours.items() if day in (min(days), max(days))}


def _build_rows(provider: str, account: str, model_day: ModelDay, provisional: bool) -> Iterator[ReconciliationRow]:
    in_usd = model_day.in_usd
    for token_class, cell in sorted(model_day.cells.items()):
        invoiced_tokens = cell.invoiced_tokens if in_usd else int(cell.invoiced)
        yield ReconciliationRow(
            provider=provider,
            account=account,
            model=model_day.model,
            day=model_day.day,
            token_class=token_class,
            invoiced_usd=cell.invoiced if in_usd else None,
            metered_usd=cell.metered if in_usd else None,
            gap_usd=cell.gap if in_usd else None,
            invoiced_tokens=invoiced_tokens,
            metered_tokens=cell.metered_tokens,
            gap_tokens=None if invoiced_tokens is None else invoiced_tokens - cell.metered_tokens,
            provisional=provisional,
        )
