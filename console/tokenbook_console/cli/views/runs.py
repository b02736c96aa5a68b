"""Prints runs, sessions and their percentiles."""

import sys
from collections.abc import Iterator
from decimal import Decimal

from tokenbook_console.cli.views.csv_rows import print_csv_with_notes
from tokenbook_console.terminal import output
from tokenbook_console.terminal.output import format_lower_bound, print_line, print_table
from tokenbook_ledger.formatting import format_count, round_down_amount
from tokenbook_ledger.runs.constants import PERCENTILES, RUN_LABELS
from tokenbook_ledger.runs.listing_results import RunDistribution, RunReport, RunRow, RunSums

_MAX_TABLE_GROUPS = 5
_MAX_LABEL_CHARS = 32


def print_tables(report: RunReport, *, show_rows: bool) -> None:
    if not report.total.count:
        label = "trace_id" if report.unit == "run" else "session_id"
        print_line(f"No {report.unit} matches. A {report.unit} is the calls that share a {label}.")
    else:
        if show_rows:
            _print_rows(report)
        _print_percentiles(report, _MAX_TABLE_GROUPS if show_rows else None)
    print_line()
    for note in _iter_caveats(report):
        print_line(note)
    output.print_freshness(report.data_through)


def print_rows_csv(report: RunReport) -> None:
    numbers = [name for name in report.columns if name in RunSums.model_fields]
    labels = [name for name in report.columns if name not in numbers]
    length = [f"{report.describe_page()}."] if len(report.rows) < report.row_count else []
    print_csv_with_notes(labels, numbers, report.rows, [*length, *_iter_caveats(report)])


def print_percentiles_csv(report: RunReport) -> None:
    """The first row is the total, whose `label` is empty."""
    numbers = list(RunDistribution.model_fields)
    groups = [("", "", report.total)]
    groups += [(breakdown.label, group.value, group) for breakdown in report.breakdowns for group in breakdown.groups]
    rows = ([label, value, *map(group.model_dump(mode="json").get, numbers)] for label, value, group in groups)
    output.print_csv(["label", "value", *numbers], rows, numbers)
    for note in [*_iter_omitted_groups(report, None), *_iter_caveats(report)]:
        print(output.escape_control_characters(note), file=sys.stderr)


def _print_rows(report: RunReport) -> None:
    """The id is last, because it is not truncated."""
    is_run = report.unit == "run"
    labels = [name for name in ("tenant", *RUN_LABELS) if any(getattr(row, name) for row in report.rows)]

    def format_row(row: RunRow) -> list[object]:
        return [
            _format_cost(row.billed_cost_usd, row),
            f"{row.calls:,}",
            *([] if is_run else [f"{row.run_count:,}"]),
            f"{row.started_at:%F %H:%M}{' *' * row.crosses_period}",
            *(_format_label(getattr(row, name)) + row.tenant_suffix * (name == "tenant") for name in labels),
            row.trace_id if is_run else row.session_id,
        ]

    numbers = ["billed", "calls", *([] if is_run else ["runs"])]
    if report.rows:
        header = [*numbers, "started", *labels, "trace_id" if is_run else "session_id"]
        print_table(header, map(format_row, report.rows), numbers)
    next_page = f" Next page: --offset {report.next_offset}." if report.next_offset else ""
    inspect = (
        "`tokenbook trace ID` shows a run" if is_run else "`--where session_id=ID` without --sessions lists its runs"
    )
    print_line(f"{report.describe_page()}.{next_page}" + f" {inspect}." * bool(report.rows))
    print_line()


def _print_percentiles(report: RunReport, max_groups: int | None) -> None:
    def format_cells(group: RunDistribution) -> list[str]:
        costs = (group.billed_cost_usd, *map(round_down_amount, group.cost_percentiles.values()))
        calls = (f"{count:,}" for count in group.call_percentiles.values())
        return [f"{group.count:,}", *(_format_cost(cost, group) for cost in costs), *calls]

    percentiles = (f"{name} p{percent}" for name in ("cost", "calls") for percent in PERCENTILES)
    numbers = [f"{report.unit}s", "billed", *percentiles]
    rows = [["all", *format_cells(report.total)]]
    rows += [
        [f"run_{breakdown.label}={group.value and _format_label(group.value)}", *format_cells(group)]
        for breakdown in report.breakdowns
        if breakdown.has_values
        for group in breakdown.groups[:max_groups]
    ]
    print_table(["group", *numbers], rows, numbers)
    for note in _iter_omitted_groups(report, max_groups):
        print_line(note)
    print_line("To list a group's outliers, add `--where GROUP` and `--min-cost USD` or `--min-calls N`.")


def _iter_omitted_groups(report: RunReport, max_groups: int | None) -> Iterator[str]:
    for breakdown in report.breakdowns:
        if (shown_count := len(breakdown.groups[:max_groups])) < breakdown.group_count:
            note = f"Only the {shown_count} costliest of {breakdown.group_count:,} {breakdown.label} groups are shown."
            yield f"{note} --percentiles shows more." if max_groups else note


def _iter_caveats(report: RunReport) -> Iterator[str]:
    total = report.total
    if total.crossing_count:
        yield f"* Counted whole, with calls outside the period: {format_count(total.crossing_count, report.unit)}."
    if report.cost_percentiles_are_rounded:
        yield "Percentiles of cost are rounded down to two significant digits."
    if report.partial_reasons:
        yield f"Partial, so costs are lower bounds where marked: {'; '.join(report.partial_reasons)}."
    if total.cost_is_approximate:
        yield f"Approximate: {format_count(total.approximate_calls, 'call')} with a fallback price."


def _format_cost(amount: Decimal, sums: RunSums) -> str:
    return format_lower_bound(amount, sums.cost_is_partial) + " approx." * sums.cost_is_approximate


def _format_label(value: str) -> str:
    return f"{value[: _MAX_LABEL_CHARS - 1]}…" if len(value) > _MAX_LABEL_CHARS else value or "(none)"
