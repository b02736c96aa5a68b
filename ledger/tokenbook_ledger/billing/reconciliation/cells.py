"""Aligns a bill with the ledger by day, model and token class, at the finest granularity that both have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import cached_property

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import COST_FEED, FEE, TOOL_CLASSES, ZERO, BillLine, get_feeds
from tokenbook_ledger.billing.reconciliation.metered import MeteredGroup
from tokenbook_ledger.billing.reconciliation.model_names import build_display_names

_MIN_ROUNDING_USD = Decimal("1e-9")
_DISCOUNTED_TIERS = ("batch", "flex")


@dataclass
class Cell:
    """One model, day and token class. Amounts are in dollars, or in tokens on a day without a cost feed.

    The sums are cached, so append all lines before reading them.
    """

    token_class: str
    lines: list[BillLine] = field(default_factory=list)
    token_count_lines: list[BillLine] = field(default_factory=list)
    """The lines with the billed token counts. Empty if any count is unknown."""
    metered: Decimal = ZERO
    metered_tokens: int = 0
    unpriced_tokens: int = 0
    tier_fallback_usd: Decimal = ZERO
    """The part of `metered` in a discounted tier for which the card had no rate."""

    @cached_property
    def invoiced(self) -> Decimal:
        return sum((line.amount for line in self.lines), ZERO)

    @cached_property
    def invoiced_tokens(self) -> int | None:
        return sum(line.tokens or 0 for line in self.token_count_lines) if self.token_count_lines else None

    @property
    def gap(self) -> Decimal:
        return self.invoiced - self.metered

    @cached_property
    def rounding(self) -> Decimal:
        return sum((line.rounding_usd for line in self.lines), _MIN_ROUNDING_USD)


@dataclass
class ModelDay:
    """One model on one day. An empty `model` means all models that the bill does not name."""

    model: str
    day: date
    in_usd: bool
    cells: dict[str, Cell] = field(default_factory=dict)
    metered: list[MeteredGroup] = field(default_factory=list)
    requests: int | None = None

    @property
    def lines(self) -> list[BillLine]:
        return [line for cell in self.cells.values() for line in cell.lines]

    @property
    def rounding(self) -> Decimal:
        return sum((cell.rounding for cell in self.cells.values()), ZERO)

    @property
    def has_missing_usage(self) -> bool:
        return any(group.unreported_calls for group in self.metered)

    @property
    def gap(self) -> Decimal:
        return sum((cell.gap for cell in self.cells.values()), ZERO)

    def get_group_amount(self, group: MeteredGroup) -> Decimal:
        return group.cost_usd if self.in_usd else Decimal(sum(group.tokens.values()))


def align_bill(
    provider: str, lines: Sequence[BillLine], feeds: dict[date, set[str]], groups: Sequence[MeteredGroup]
) -> Iterator[ModelDay]:
    """`lines` and `groups` are of one provider and account. `feeds` has the feeds that cover each day."""
    usage_lines = [line for line in lines if line.charge == "usage"]
    groups = [group for group in groups if get_feeds(group.model) & feeds.get(group.day, set())]
    display_names = build_display_names(provider, usage_lines, {group.model for group in groups})
    lines_by_day = group_by_key(usage_lines, lambda line: line.day)
    groups_by_day = group_by_key(groups, lambda group: group.day)
    for day in sorted(feeds):
        yield from _align_day(day, COST_FEED in feeds[day], lines_by_day[day], groups_by_day[day], display_names)


def _align_day(
    day: date, in_usd: bool, lines: list[BillLine], groups: list[MeteredGroup], display_names: dict[str, str]
) -> list[ModelDay]:
    charged_lines = [line for line in lines if (line.feed == COST_FEED) == in_usd]
    non_model_classes = (*TOOL_CLASSES, FEE)
    billed_tools = {line.token_class for line in charged_lines if line.token_class in TOOL_CLASSES}
    billed_models = {display_names[line.model] for line in charged_lines if line.token_class not in non_model_classes}

    def resolve_model_name(model: str) -> str:
        return display_names[model] if display_names[model] in billed_models or "" not in billed_models else ""

    unsplit_models = {resolve_model_name(line.model) for line in charged_lines if not line.token_class}
    unsplit_models |= {resolve_model_name(group.model) for group in groups if in_usd and "" in group.costs}
    model_days: dict[str, ModelDay] = {}

    def get_or_create_cell(model: str, token_class: str) -> Cell:
        if token_class in TOOL_CLASSES:
            model = token_class
        elif token_class != FEE:
            model = resolve_model_name(model)
            token_class = "" if model in unsplit_models else token_class
        model_day = model_days.setdefault(model, ModelDay(model, day, in_usd))
        return model_day.cells.setdefault(token_class, Cell(token_class))

    for line in charged_lines:
        get_or_create_cell(line.model, line.token_class).lines.append(line)
    for group in groups:
        model = resolve_model_name(group.model)
        for token_class, count in group.tokens.items():
            if count:
                cell = get_or_create_cell(group.model, token_class)
                cell.metered_tokens += count
                cell.unpriced_tokens += count * (group.unpriced and in_usd)
                cell.metered += 0 if in_usd else count
        for token_class, cost in group.costs.items() if in_usd else ():
            # A tool that the bill does not list separately is part of the model's unsplit amount.
            is_unlisted_tool = token_class in TOOL_CLASSES and token_class not in billed_tools
            cell = get_or_create_cell(group.model, "" if is_unlisted_tool and model in unsplit_models else token_class)
            cell.metered += cost
            if group.tier in _DISCOUNTED_TIERS and "tier_fallback" in group.fallbacks:
                cell.tier_fallback_usd += cost
        for name in (model, *(group.unpriced_tools & billed_tools)):
            model_days.setdefault(name, ModelDay(name, day, in_usd)).metered.append(group)

    for line in lines:
        if line.feed != COST_FEED and (line.model or "" in billed_models):
            get_or_create_cell(line.model, line.token_class).token_count_lines.append(line)
    for model_day in model_days.values():
        for cell in model_day.cells.values():
            requests = [line.requests for line in cell.token_count_lines or cell.lines if line.requests is not None]
            model_day.requests = (model_day.requests or 0) + sum(requests) if requests else model_day.requests
            if cell.lines and all(line.tokens is not None for line in cell.lines):
                cell.token_count_lines = cell.lines
    return list(model_days.values())
