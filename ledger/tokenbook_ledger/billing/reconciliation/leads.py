"""Finds the likely sources of unmetered usage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from statistics import StatisticsError, correlation

from tokenbook_ledger.billing.bills.grouping import sum_by_key
from tokenbook_ledger.billing.bills.lines import ZERO, BillLine, is_embedding
from tokenbook_ledger.billing.reconciliation.cells import ModelDay
from tokenbook_ledger.billing.reconciliation.results import Lead

_MIN_MATCH_RATIO = Decimal("0.9")
_MAX_PEAK_HOURS = 8
_MIN_CORRELATION = 0.9
_OWNER_TITLES = frozendict[Lead, str]({"key": "API key", "project": "project", "tier": "tier"})


def find_unmetered_sources(days: Sequence[ModelDay], unmetered: Mapping[date, Decimal]) -> dict[Lead, str]:
    """Return a description of each lead that matches."""
    leads: dict[Lead, str] = {}
    total = sum(unmetered.values(), ZERO)
    lines = [line for model_day in days for line in model_day.lines]
    is_metered = any(model_day.metered or any(cell.metered for cell in model_day.cells.values()) for model_day in days)
    if not is_metered:
        leads["never_seen"] = "The ledger has no such call in this period."
    if is_embedding(days[0].model):
        leads["embeddings"] = "These are embeddings, which often come from an indexing job outside the service."
    for label, title in _OWNER_TITLES.items():
        if (owner := _find_matching_owner(lines, label, total)) is not None:
            leads[label] = f"It matches what the bill shows for the {title} {owner!r}."
    if hours := _find_peak_excess_hours(days):
        leads["hours"] = f"It is concentrated in the hours from {', '.join(f'{hour:02}:00' for hour in hours)} UTC."
    if len(unmetered) <= min(3, len(days) // 3):
        leads["days"] = f"It occurs only on {', '.join(map(str, sorted(unmetered)))}."
    if is_metered and _is_correlated_with_retries(days, unmetered):
        leads["retries"] = "It correlates with the retry count, so failed attempts are billed, or a proxy retries them."
    return leads


def _find_matching_owner(lines: Sequence[BillLine], label: str, total: Decimal) -> str | None:
    """Return the value of `label` whose spend on this model is approximately `total`."""
    spend = sum_by_key((getattr(line, label), line.amount) for line in lines)
    min_amount, max_amount = total * _MIN_MATCH_RATIO, total / _MIN_MATCH_RATIO
    return next((name for name, amount in spend.items() if name and min_amount <= amount <= max_amount), None)


def _find_peak_excess_hours(days: Sequence[ModelDay]) -> list[int]:
    """Return up to `_MAX_PEAK_HOURS` hours of the day that have nearly all of the excess, if the bill is hourly."""
    excess, is_hourly = defaultdict[int, Decimal](Decimal), False
    for model_day in days:
        count_lines = [line for cell in model_day.cells.values() for line in cell.token_count_lines]
        in_tokens = any(line.hour for line in count_lines)
        for line in count_lines if in_tokens else model_day.lines:
            excess[line.hour] += (line.tokens or 0) if in_tokens else line.amount
            is_hourly |= line.hour > 0
        for group in model_day.metered:
            excess[group.hour] -= sum(group.tokens.values()) if in_tokens else model_day.get_group_amount(group)
    if not is_hourly:
        return []
    ranked = sorted((hour for hour in excess if excess[hour] > 0), key=excess.__getitem__, reverse=True)
    threshold = sum(excess[hour] for hour in ranked) * _MIN_MATCH_RATIO
    for hour_count in range(1, min(len(ranked), _MAX_PEAK_HOURS) + 1):
        if sum(excess[hour] for hour in ranked[:hour_count]) >= threshold:
            return sorted(ranked[:hour_count])
    return []


def _is_correlated_with_retries(days: Sequence[ModelDay], unmetered: Mapping[date, Decimal]) -> bool:
    """Require a higher correlation with retries than with calls, because both normally grow with traffic."""
    gaps = [float(unmetered.get(model_day.day, 0)) for model_day in days]

    def compute_correlation(field: str) -> float:
        counts = [sum(getattr(group, field) for group in model_day.metered) for model_day in days]
        try:
            return correlation(gaps, counts)
        except StatisticsError:
            return 0

    return len(days) > 3 and compute_correlation("retries") > max(_MIN_CORRELATION, compute_correlation("calls"))
