"""Compares estimates with their baselines, and checks them against limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

from tokenbook_console.terminal.output import format_dollars

# Not `lazy`: `dataclass` evaluates annotations, which would import polars when the CLI starts.
if TYPE_CHECKING:
    from tokenbook_console.estimate.design import Estimate


@dataclass(frozen=True)
class Comparison:
    design: Estimate
    baseline: Estimate | None = None
    change_per_1000_usd: Decimal | None = None
    """None if there is nothing to compare `design` with."""
    change_percent: Decimal | None = None
    """Also None if the reference cost is 0."""


def compare_designs(designs: list[Estimate], baselines: list[Estimate]) -> list[Comparison]:
    """Compare each design with its baseline or, if `baselines` is empty, with the first design."""
    if baselines:
        return [_compare_design(design, old, baseline=old) for design, old in zip(designs, baselines, strict=True)]
    first, *others = designs
    return [Comparison(first), *(_compare_design(design, first) for design in others)]


def _compare_design(design: Estimate, reference: Estimate, baseline: Estimate | None = None) -> Comparison:
    reference_usd = reference.estimated_cost_per_1000_usd
    change_usd = design.estimated_cost_per_1000_usd - reference_usd
    change_percent = round(change_usd * 100 / reference_usd, 2) if reference_usd else None
    return Comparison(design, baseline, change_usd, change_percent)


def check_limits(comparisons: list[Comparison], max_percent: Decimal | None, max_usd: Decimal | None) -> list[str]:
    """Return one sentence for each limit that a design exceeds."""
    return [
        f"With k = {comparison.design.k}, {text}." if len(comparisons) > 1 else f"{text[0].upper()}{text[1:]}."
        for comparison in comparisons
        for text in _check_design(comparison, max_percent, max_usd)
    ]


def _check_design(comparison: Comparison, max_percent: Decimal | None, max_usd: Decimal | None) -> Iterator[str]:
    design = comparison.design
    cost, change = design.estimated_cost_per_1000_usd, comparison.change_per_1000_usd or Decimal(0)
    if design.estimated_to_fit is False:
        token_count = design.input_tokens + design.output_tokens
        yield f"an estimated {token_count:,} tokens do not fit the context window of {design.context_window:,}"
    if max_usd is not None and cost > max_usd:
        limit = format_dollars(max_usd, 4)
        yield f"the estimate of {format_dollars(cost, 4)} for 1,000 calls is over the limit of {limit}"
    if max_percent is not None and change * 100 > (cost - change) * max_percent:
        yield f"the estimate for 1,000 calls rises by {format_dollars(change, 4)}, which is more than {max_percent:f}%"
