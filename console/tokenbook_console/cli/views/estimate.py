from collections.abc import Iterator
from dataclasses import asdict

from tokenbook_console.cli.estimate_review import Comparison
from tokenbook_console.terminal.output import format_dollars, print_csv, print_json, print_line, print_table
from tokenbook_schemas.decimals import format_plain_decimal
lazy from tokenbook_console.estimate.design import Estimate

_COUNT_COLUMNS = ("k", "input_tokens", "cached_tokens", "output_tokens")
_PLAIN_COLUMNS = (*_COUNT_COLUMNS, "estimated_to_fit", "provider", "model", "price_basis")
_COST_COLUMNS = ("estimated_cost_usd", "estimated_cost_per_1000_usd")
_DECIMAL_COLUMNS = (*_COST_COLUMNS, "estimated_change_per_1000_usd", "estimated_change_percent")


def print_estimates_json(comparisons: list[Comparison], failures: list[str]) -> None:
    """The fields of a single design are at the top level. Several designs are listed under `designs`."""
    records = []
    for comparison in comparisons:
        records.append(record := asdict(comparison.design))
        if comparison.baseline:
            record["baseline"] = comparison.baseline
        if comparison.change_per_1000_usd is not None:
            record["estimated_change_per_1000_usd"] = comparison.change_per_1000_usd
            record["estimated_change_percent"] = comparison.change_percent
    document = records[0] if len(records) == 1 else {"designs": records}
    print_json(document | {"passed": not failures, "failures": failures})


def print_estimates_csv(comparisons: list[Comparison]) -> None:
    rows = []
    for label, comparison in _iter_labeled_designs(comparisons):
        design = comparison.design
        costs = design.estimated_cost_usd, design.estimated_cost_per_1000_usd
        decimals = *costs, comparison.change_per_1000_usd, comparison.change_percent
        decimal_cells = ("" if value is None else format_plain_decimal(value) for value in decimals)
        rows.append([label, *(getattr(design, name) for name in _PLAIN_COLUMNS), *decimal_cells])
    print_csv(("design", *_PLAIN_COLUMNS, *_DECIMAL_COLUMNS), rows, _DECIMAL_COLUMNS)


def print_estimates_table(comparisons: list[Comparison]) -> None:
    columns = dict(_iter_labeled_designs(comparisons))
    designs = [column.design for column in columns.values()]
    token_counts = {f"  {name}": [design.segments[name] for design in designs] for name in designs[0].segments} | {
        "Input tokens": [design.input_tokens for design in designs],
        "  of which cached": [design.cached_tokens for design in designs],
        "Output tokens": [design.output_tokens for design in designs],
    }
    rows = [[label, *(f"{count:,}" for count in counts)] for label, counts in token_counts.items() if any(counts)]
    if any(design.context_window for design in designs):
        rows.append(["Context window used", *map(_format_window_usage, designs)])
    rows.append(["One call", *(format_dollars(design.estimated_cost_usd, 6) for design in designs)])
    costs_per_1000 = [design.estimated_cost_per_1000_usd for design in designs]
    rows.append(["1,000 calls", *(format_dollars(usd, 2 if min(costs_per_1000) >= 1 else 4) for usd in costs_per_1000)])
    if len(columns) > 1:
        percents = (column.change_percent for column in columns.values())
        rows.append(["Change", *("" if percent is None else f"{percent:+,.2f}%" for percent in percents)])
    print_table(("Estimated", *columns), rows, right_aligned=columns)
    print_line()
    for note in dict.fromkeys(note for design in designs for note in (_describe_price_source(design), *design.notes)):
        print_line(note)


def _iter_labeled_designs(comparisons: list[Comparison]) -> Iterator[tuple[str, Comparison]]:
    """Yield each baseline as a separate item before its design."""
    for comparison in comparisons:
        suffix = f" k={comparison.design.k}" if len(comparisons) > 1 else ""
        if comparison.baseline:
            yield f"baseline{suffix}", Comparison(comparison.baseline)
            yield f"proposed{suffix}", comparison
        else:
            yield suffix.strip() or "design", comparison


def _format_window_usage(design: Estimate) -> str:
    token_count = design.input_tokens + design.output_tokens
    return f"{token_count / design.context_window:.1%}" if design.context_window else "-"


def _describe_price_source(design: Estimate) -> str:
    if design.rate_card is None:
        return "Model calls only, at the rates given."
    source = "your own rates" if design.price_basis.startswith("own") else "list prices"
    return f"Model calls only, at {source} for {design.provider}/{design.model} on card {design.rate_card}."
