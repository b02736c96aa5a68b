"""Splits one model's gap into causes that sum to it exactly.

Rounding, fees, unpriced tokens and wrong rates are determined from each cell alone. The remainder is a difference in
volume. It is attributed, in this order, to calls that crossed midnight, calls without reported usage, and unmetered
calls. An amount without evidence for any cause is unexplained.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from itertools import pairwise
from statistics import median

from tokenbook_ledger.billing.bills.lines import FEE, OWN_KEY_MODEL, TOKEN_CLASSES, ZERO
from tokenbook_ledger.billing.reconciliation import missing_usage
from tokenbook_ledger.billing.reconciliation.cells import Cell, ModelDay
from tokenbook_ledger.billing.reconciliation.results import Cause
from tokenbook_ledger.frames import to_money
from tokenbook_ledger.periods import DAY

_COUNT_TOLERANCE = Decimal("0.0005")
_RATIO_TOLERANCE = Decimal("0.002")
_MIN_PATTERN_DAYS = 3
_MAX_TIER_DISCOUNT = Decimal("0.6")  # batch and flex cost about half


@dataclass
class GapBreakdown:
    remainders: dict[date, Decimal]
    """The part of each day's gap that has no cause yet."""
    by_day: dict[Cause, dict[date, Decimal]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(Decimal)))
    mispriced_cells: list[tuple[Cell, Decimal]] = field(default_factory=list)
    """Each cell with a wrong rate, with the ratio of the bill's rate to the ledger's."""
    canceled_amounts: dict[date, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    """The amounts that cancel within a cell, when its rate and volume differences have opposite signs."""
    disputed: Decimal = ZERO
    """The absolute gaps, minus rounding, amounts moved between days, and shortfalls on provisional days."""

    def add_cause(self, cause: Cause, day: date, amount: Decimal) -> None:
        if amount:
            self.by_day[cause][day] += amount
            self.remainders[day] -= amount


def explain_gap(
    days: Sequence[ModelDay], provisional: set[date], carried_in: Mapping[date, Decimal], hours: Mapping[date, range]
) -> GapBreakdown:
    """Explain the gap of `days`, which are of one model and in date order.

    For a day after one without a bill, `carried_in` has the amount metered at the end of that previous day.
    `hours` has the bill's hours on each day that it covers only in part.
    """
    breakdown = GapBreakdown({model_day.day: model_day.gap for model_day in days})
    gaps, ratios = breakdown.remainders, _find_constant_ratios(days)
    uncovered: dict[date, Decimal] = defaultdict(Decimal)
    for model_day in days:
        for cell in model_day.cells.values():
            _record_cell_causes(model_day, cell, ratios, breakdown)
        if (day := model_day.day) in hours:
            # A shortfall is timing, up to the amount metered in the hours that the bill omits.
            groups = [group for group in model_day.metered if group.hour not in hours[day]]
            uncovered[day] = min(max(-gaps[day], ZERO), sum(map(model_day.get_group_amount, groups), ZERO))
            breakdown.add_cause(Cause.TIMING, day, -uncovered[day])
    moved = _record_exact_day_shift(days, carried_in, breakdown) or _record_midnight_crossings(days, breakdown)
    mean_amount = missing_usage.compute_mean_call_amount(days)
    owner_spend = missing_usage.find_unmetered_owner_spend(days, gaps, mean_amount)
    for day, amount in owner_spend.items():
        breakdown.add_cause(Cause.UNMETERED, day, amount)
    has_unmetered = missing_usage.has_gap_on_complete_days(days, gaps)
    has_daily_variation = len(days) >= _MIN_PATTERN_DAYS and not _has_constant_daily_amounts(days)
    has_matching_day = any(model_day.metered and not _has_gap_beyond_rounding(model_day) for model_day in days)

    for model_day in days:
        if gaps[day := model_day.day] > 0:
            amount = missing_usage.estimate_amount(model_day, gaps[day], mean_amount, has_unmetered, bool(owner_spend))
            breakdown.add_cause(Cause.MISSING_USAGE, day, amount)
            breakdown.add_cause(Cause.TIMING, day, min(gaps[day], carried_in.get(day, ZERO)))
            is_volume = has_daily_variation or has_matching_day or _has_volume_evidence(model_day)
            breakdown.add_cause(Cause.UNMETERED if is_volume else Cause.UNEXPLAINED, day, gaps[day])
        elif day in provisional:
            breakdown.add_cause(Cause.PROVISIONAL, day, gaps[day])
        else:
            movable = max(_sum_day_boundary_amount(model_day) - moved[day], ZERO)
            breakdown.add_cause(Cause.TIMING, day, max(gaps[day], -movable))
            breakdown.add_cause(Cause.UNEXPLAINED, day, gaps[day])
        cells = [cell for cell in model_day.cells.values() if day not in provisional or cell.gap > 0]
        disputed = sum((max(cell.gap.copy_abs() - cell.rounding, ZERO) for cell in cells), ZERO)
        disputed += ZERO if day in provisional else breakdown.canceled_amounts[day]
        breakdown.disputed += max(disputed - (moved[day] + uncovered[day]), ZERO)
    return breakdown


def _record_cell_causes(model_day: ModelDay, cell: Cell, ratios: dict[str, Decimal], breakdown: GapBreakdown) -> None:
    day, gap, billed_tokens, metered_tokens = model_day.day, cell.gap, cell.invoiced_tokens, cell.metered_tokens
    if cell.token_class == FEE:
        return breakdown.add_cause(Cause.OWN_KEY if model_day.model == OWN_KEY_MODEL else Cause.FEES, day, gap)
    has_same_tokens = billed_tokens is None or abs(billed_tokens - metered_tokens) <= metered_tokens * _COUNT_TOLERANCE
    if abs(gap) <= cell.rounding and (has_same_tokens or not cell.metered):
        return breakdown.add_cause(Cause.ROUNDING, day, gap)
    if not model_day.in_usd:
        return None

    rate = _compute_billed_rate(model_day, cell)
    if cell.unpriced_tokens and rate is not None:
        is_all_unpriced = cell.unpriced_tokens >= (billed_tokens or 0)
        unpriced_usd = cell.invoiced if is_all_unpriced else to_money(rate * cell.unpriced_tokens)
        breakdown.add_cause(Cause.UNPRICED, day, unpriced_usd)
        gap -= unpriced_usd
    elif gap > 0 and _has_unpriced_calls(model_day, cell):
        return breakdown.add_cause(Cause.UNPRICED, day, gap)
    if not cell.metered or not cell.lines:
        return None

    if rate is not None and metered_tokens > cell.unpriced_tokens:
        priced_tokens = metered_tokens - cell.unpriced_tokens
        rate_gap = gap if billed_tokens == metered_tokens else to_money(rate * priced_tokens) - cell.metered
    else:
        rate_gap = to_money(cell.metered * (ratios.get(cell.token_class, Decimal(1)) - 1))
        matches_ratio = abs(gap - rate_gap) <= cell.rounding + cell.metered * _COUNT_TOLERANCE
        matches_tier_discount = 0 < -gap <= cell.tier_fallback_usd * _MAX_TIER_DISCOUNT + cell.rounding
        if matches_ratio if rate_gap else matches_tier_discount:
            rate_gap = gap
    if abs(rate_gap) > cell.rounding or (rate_gap and cell.token_class in ratios):
        breakdown.mispriced_cells.append((cell, 1 + rate_gap / cell.metered))
        breakdown.canceled_amounts[day] += max(abs(rate_gap) + abs(gap - rate_gap) - abs(gap) - 2 * cell.rounding, ZERO)
        return breakdown.add_cause(Cause.WRONG_RATE, day, rate_gap)
    return breakdown.add_cause(Cause.ROUNDING, day, gap if abs(gap) <= cell.rounding else ZERO)


def _has_unpriced_calls(model_day: ModelDay, cell: Cell) -> bool:
    """A call that is unpriced without tokens, or for only one unit, counts only in a cell without a token class."""
    has_unpriced_call = any(group.unpriced or group.partly_unpriced for group in model_day.metered)
    return cell.unpriced_tokens > 0 or (cell.token_class not in TOKEN_CLASSES and has_unpriced_call)


def _compute_billed_rate(model_day: ModelDay, cell: Cell) -> Decimal | None:
    """Return the bill's dollars per token in the metered tiers. Without a class, the token counts must be equal."""
    billed_tokens = cell.invoiced_tokens
    if not billed_tokens:
        return None
    if not cell.token_class and abs(billed_tokens - cell.metered_tokens) > billed_tokens * _COUNT_TOLERANCE:
        return None
    tiers = {group.tier for group in model_day.metered}
    tokens = sum(line.tokens or 0 for line in cell.token_count_lines if line.tier in tiers)
    cost = sum((line.cost_usd for line in cell.lines if line.tier in tiers), ZERO)
    has_same_tiers = {line.tier for line in cell.lines} == {line.tier for line in cell.token_count_lines}
    if has_same_tiers and cost and tokens >= cell.metered_tokens * (1 - _COUNT_TOLERANCE) > 0:
        return cost / tokens
    return cell.invoiced / billed_tokens


def _find_constant_ratios(days: Sequence[ModelDay]) -> dict[str, Decimal]:
    """Without token counts, detect a wrong rate as a constant ratio of invoiced to metered cost at varying volume."""
    cells: dict[str, list[Cell]] = defaultdict(list)
    priced_days = [model_day for model_day in days if not any(group.unpriced for group in model_day.metered)]
    complete_days = [model_day for model_day in priced_days if not model_day.has_missing_usage]
    for model_day in complete_days if len(complete_days) >= _MIN_PATTERN_DAYS else days:
        for cell in model_day.cells.values():
            if cell.metered and cell.lines and model_day.in_usd and _compute_billed_rate(model_day, cell) is None:
                cells[cell.token_class].append(cell)
    ratios = {}
    for token_class, class_cells in cells.items():
        ratio = median(cell.invoiced / cell.metered for cell in class_cells)
        matching = [cell for cell in class_cells if _matches_ratio(cell, ratio)]
        has_excess_tokens = any((cell.invoiced_tokens or 0) > cell.metered_tokens for cell in matching)
        if len(matching) >= max(_MIN_PATTERN_DAYS, len(class_cells) * 0.6) and not has_excess_tokens:
            metered, gap = sum(cell.metered for cell in matching), sum((cell.gap for cell in matching), ZERO)
            rounding = sum(cell.rounding for cell in matching)
            if _has_variation([cell.metered for cell in matching]) and abs(gap) > rounding:
                ratios[token_class] = 1 + gap / metered
    return ratios


def _matches_ratio(cell: Cell, ratio: Decimal) -> bool:
    return abs(cell.invoiced - cell.metered * ratio) <= 2 * cell.rounding + cell.metered * _RATIO_TOLERANCE


def _has_variation(amounts: Sequence[Decimal]) -> bool:
    return max(amounts) > min(amounts) * Decimal("1.05")


def _has_constant_daily_amounts(days: Sequence[ModelDay]) -> bool:
    """With constant daily amounts, a wrong rate and constant unmetered usage are indistinguishable."""
    metered = [sum((cell.metered for cell in model_day.cells.values()), ZERO) for model_day in days]
    invoiced = [amount + model_day.gap for amount, model_day in zip(metered, days, strict=True)]
    return not _has_variation(metered) and not _has_variation(invoiced)


def _has_gap_beyond_rounding(model_day: ModelDay) -> bool:
    return any(abs(cell.gap) > cell.rounding for cell in model_day.cells.values())


def _has_volume_evidence(model_day: ModelDay) -> bool:
    return any(cell.gap > 0 and (cell.token_count_lines or not cell.metered) for cell in model_day.cells.values())


def _sum_day_boundary_amount(model_day: ModelDay) -> Decimal:
    return sum((model_day.get_group_amount(group) for group in model_day.metered if group.at_day_boundary), ZERO)


def _record_exact_day_shift(
    days: Sequence[ModelDay], carried_in: Mapping[date, Decimal], breakdown: GapBreakdown
) -> dict[date, Decimal] | None:
    """Record every gap as timing, if billing all day-boundary calls one day later reproduces the gaps exactly.

    Return the amount that each day exchanged with other `days`, or None if the gaps do not match.
    """
    outgoing = {model_day.day: _sum_day_boundary_amount(model_day) for model_day in days}
    incoming = {**carried_in, **{day + DAY: amount for day, amount in outgoing.items()}}
    errors = {day: gap - incoming.get(day, ZERO) + outgoing[day] for day, gap in breakdown.remainders.items()}
    if any(abs(errors[model_day.day]) > model_day.rounding for model_day in days):
        return None
    moved = {}
    for day, gap in breakdown.remainders.items():
        moved[day] = min(abs(gap), outgoing.get(day - DAY, ZERO) + (outgoing[day] if day + DAY in outgoing else ZERO))
        breakdown.add_cause(Cause.TIMING, day, gap)
    return moved


def _record_midnight_crossings(days: Sequence[ModelDay], breakdown: GapBreakdown) -> dict[date, Decimal]:
    """Match each day's shortfall with the next day's excess. Return the amount that each day exchanged."""
    gaps, moved = breakdown.remainders, defaultdict[date, Decimal](Decimal)
    for current, following in pairwise(days):
        amount = min(-gaps[current.day], gaps[following.day], _sum_day_boundary_amount(current))
        if amount > 0 and following.day == current.day + DAY:
            for day, signed_amount in ((current.day, -amount), (following.day, amount)):
                breakdown.add_cause(Cause.TIMING, day, signed_amount)
                moved[day] += amount
    return moved
