"""Separates the cost of calls without reported usage from unmetered usage. `gaps` are differences in volume."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal

from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.reconciliation.cells import ModelDay
from tokenbook_ledger.frames import to_money

_MAX_MEAN_COST_MULTIPLE = 3  # the maximum cost of a call without usage, as a multiple of the mean
_MAX_ESTIMATE_MULTIPLE = 2  # as a multiple of the estimate, which counts only the text that was received


def compute_mean_call_amount(days: Sequence[ModelDay]) -> Decimal | None:
    priced = [(model_day, group) for model_day in days for group in model_day.metered if not group.unpriced]
    call_count = sum(group.calls - group.unreported_calls for _, group in priced)
    total = sum((model_day.get_group_amount(group) for model_day, group in priced), ZERO)
    return total / call_count if call_count > 0 else None


def find_unmetered_owner_spend(
    days: Sequence[ModelDay], gaps: Mapping[date, Decimal], mean_amount: Decimal | None
) -> Mapping[date, Decimal]:
    """Return the daily spend of a key or project that, with the missing usage, explains every day's gap."""
    spend: dict[tuple[str, str], dict[date, Decimal]] = defaultdict(lambda: defaultdict(Decimal))
    for model_day in days:
        for line in model_day.lines:
            for label in ("key", "project"):
                spend[label, getattr(line, label)][model_day.day] += line.amount

    def matches_day_gap(model_day: ModelDay, owner_spend: Mapping[date, Decimal]) -> bool:
        remainder = gaps[model_day.day] - owner_spend.get(model_day.day, ZERO)
        if remainder > 0:
            remainder -= estimate_amount(model_day, remainder, mean_amount, has_unmetered=False, is_owner_excluded=True)
        return abs(remainder) <= model_day.rounding

    # A metered key with little traffic could match a day with missing usage, so it must also match a day without any.
    complete_days = {model_day.day for model_day in days if not model_day.has_missing_usage}
    if len(complete_days) < len(days):
        for (_, name), by_day in spend.items():
            if name and complete_days & by_day.keys() and all(matches_day_gap(model_day, by_day) for model_day in days):
                return by_day
    return {}


def has_gap_on_complete_days(days: Sequence[ModelDay], gaps: Mapping[date, Decimal]) -> bool:
    has_gap = [gaps[model_day.day] > 0 for model_day in days if not model_day.has_missing_usage]
    return sum(has_gap) > len(has_gap) / 2


def estimate_amount(
    model_day: ModelDay, gap: Decimal, mean_amount: Decimal | None, has_unmetered: bool, is_owner_excluded: bool
) -> Decimal:
    """Return all of `gap` if the calls without usage can explain it and no usage is unmetered, or else their estimate.

    `is_owner_excluded` means that an unmetered key's spend was subtracted from `gap`, but not from the request count.
    """
    groups, requests = model_day.metered, model_day.requests
    unreported_count = sum(group.unreported_calls for group in groups)
    if not unreported_count:
        return ZERO
    estimate = Decimal(sum(group.estimated_usd if model_day.in_usd else group.estimated_tokens for group in groups))
    if requests is not None and not is_owner_excluded:
        has_unmetered = requests > sum(group.calls for group in groups)
        if not has_unmetered:
            return gap
    if mean_amount is None and not estimate:
        return _round_amount(model_day, gap * unreported_count / requests) if has_unmetered and requests else gap
    amount_at_mean = unreported_count * (mean_amount or ZERO)
    max_amount = max(estimate * _MAX_ESTIMATE_MULTIPLE, amount_at_mean * _MAX_MEAN_COST_MULTIPLE)
    if not has_unmetered and gap <= max_amount:
        return gap
    return min(gap, estimate or _round_amount(model_day, amount_at_mean))


def _round_amount(model_day: ModelDay, amount: Decimal) -> Decimal:
    """Round to whole tokens on a day without a cost feed, so that the causes' token counts sum to the gap."""
    return to_money(amount) if model_day.in_usd else Decimal(round(amount))
