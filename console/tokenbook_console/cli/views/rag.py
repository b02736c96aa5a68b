from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from tokenbook_console.terminal import output
from tokenbook_console.terminal.output import format_dollars, print_line, print_table
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.rag import results
from tokenbook_schemas.segments import SEGMENTS

_NO_SAMPLES_MESSAGE = "No prompt was sampled. Services sample automatically after they call tokenbook.init()."
_NO_ADVICE_MESSAGE = (
    "No advice: no check found a saving on current traffic, or too few calls were sampled"
    " (see `tokenbook rag segments`)."
)
_MAX_PRINTED_ADVICE = 15


def print_segments(segments: results.SegmentShares, group_by: Sequence[str]) -> None:
    print_line("Input tokens by segment (estimated from a sample)")
    if not segments.total:
        print_line(_NO_SAMPLES_MESSAGE)
        return

    def format_cells(row: results.SegmentRow) -> list[str]:
        shares = (f"{row.get_share(name):.1%}" for name in SEGMENTS)
        return [f"{row.sampled_calls:,}", f"{row.estimated_input_tokens_per_call:,}", *shares]

    numeric_columns = ["sampled", "tokens per call", *SEGMENTS]
    rows = [[*(row[name] or "(none)" for name in group_by), *format_cells(row)] for row in segments.rows]
    footer = ["total", *[""] * (len(group_by) - 1), *format_cells(segments.total)]
    print_table([*group_by, *numeric_columns], rows, numeric_columns, footer)
    if segments.truncated:
        print_line("Some rows are not shown; the total covers them all.")


def print_answers(costs: results.AnswerCosts, *, show_all: bool) -> None:
    """Without `show_all`, omit each breakdown in which no workflow has more than one row."""
    print_line("Cost per answer")
    if costs.workflows:
        _print_cost_table(costs.workflows, [])
    else:
        print_line("No answers. Tag the calls of each answer with one trace_id.")
    for row in costs.workflows:
        line_items = ", ".join(f"{item.line} {_format_cost(item.cost_per_answer_usd, item)}" for item in row.lines)
        print_line(f"{row.workflow or '(none)'}: {line_items}")
        if row.model_calls_only:
            print_line("  Model calls only, not the pipeline's cost: add search and compute with tokenbook.record().")
        if row.cost_is_partial:
            print_line(f"  A lower bound: {'; '.join(row.partial_reasons)}.")
    for breakdown, rows in costs.by.items():
        if len(rows) > (0 if show_all else len({row.workflow for row in rows})):
            print_line()
            _print_cost_table(rows, breakdown.split(","))
    if costs.truncated:
        print_line("Some rows are not shown.")
    if costs.indexing or costs.untraced:
        print_line()
    for indexing in costs.indexing:
        cost = _format_cost(indexing.billed_cost_usd, indexing)
        print_line(f"Excluded from these costs: indexing {indexing.index_version} cost {cost}.")
    if untraced := costs.untraced:
        cost = _format_cost(untraced.billed_cost_usd, untraced)
        print_line(f"Calls without a trace_id, which are in no answer: {untraced.calls:,}, at {cost}.")
    if costs.events_kept_from:
        print_line(f"Answers before {costs.events_kept_from:%Y-%m-%d} are excluded: their events were not retained.")
    output.print_freshness(costs.data_through)


def _print_cost_table(rows: Sequence[results.AnswerCostRow], group_by: Sequence[str]) -> None:
    dimensions = list(dict.fromkeys(["workflow", *group_by]))
    numeric_columns = ["answers", "per answer", "judged", "correct", "per correct answer"]
    cells = [
        [
            *(row[name] or "(none)" for name in dimensions),
            f"{row.answers:,}",
            _format_cost(row.cost_per_answer_usd, row),
            f"{row.judged_answers:,}",
            "-" if row.correct_share is None else f"{row.correct_share:.1%}",
            _format_cost(row.cost_per_correct_answer_usd, row),
            "model calls only" if row.model_calls_only else ", ".join(row.covers),
        ]
        for row in rows
    ]
    print_table([*dimensions, *numeric_columns, "covers"], cells, numeric_columns)


def _format_cost(amount: Decimal | None, row: results.RagSpend | results.AnswerLineItem) -> str:
    if amount is None:
        return "-"
    return output.format_lower_bound(amount, row.cost_is_partial)


def print_advice(advice: Sequence[results.AdviceEntry], *, show_all: bool) -> None:
    print_line("Advice (each saving is an estimate that assumes no other change)" if advice else _NO_ADVICE_MESSAGE)
    entries = advice if show_all else advice[:_MAX_PRINTED_ADVICE]
    for rank, entry in enumerate(entries, 1):
        monthly_saving, period_saving = "Unpriced", ""
        if entry.estimated_saving_per_month_usd is not None:
            monthly_saving = f"~{format_dollars(entry.estimated_saving_per_month_usd)} per month"
            period_saving = f": it would have cost ~{format_dollars(entry.estimated_saving_usd)} less"
        share = f" ({entry.estimated_saving_share:.0%})" if entry.estimated_saving_share else ""
        period = f"from {entry.first_ts:%Y-%m-%d} to {entry.last_ts:%Y-%m-%d}"
        print_line()
        print_line(f"{rank}. {monthly_saving}{share}: {entry.advice}")
        print_line(f"   {entry.because}")
        print_line(f"   Traffic {period}, a sample of {entry.sample_size:,}{period_saving}.")
        if entry.where:
            print_line(f"   {', '.join(f'{name}={value}' for name, value in entry.where.items())}")
    if len(entries) < len(advice):
        print_line(f"{len(advice) - len(entries)} more: see `tokenbook rag advice`.")


def print_calibration(rows: Sequence[results.CalibrationRow]) -> None:
    if not rows:
        print_line(_NO_SAMPLES_MESSAGE)
        return
    numeric_columns = ["sampled", "counted", "reported", "error", "spread"]
    cells = [
        [
            *(row.provider, row.model, row.counter),
            *(f"{count:,}" for count in (row.sampled_calls, row.counted_tokens, row.billed_input_tokens)),
            f"{row.error:+.1%}",
            f"±{row.spread:.1%}",
            row.verdict.replace("_", " "),
        ]
        for row in rows
    ]
    print_table(["provider", "model", "counter", *numeric_columns, "verdict"], cells, numeric_columns)
    print_line()
    print_line("Segments are scaled to the reported total, so a steady error does not change their shares.")
    if any(row.verdict == "unsteady" for row in rows):
        print_line("If the error is unsteady, pass that model's tokenizer as tokenbook.init(tokenizer=...).")


def print_report_csv(report: results.RagReport, group_by: Sequence[str]) -> None:
    match report:
        case results.SegmentReport() | results.CalibrationReport():
            records = [dict.fromkeys(group_by, "") | row.model_dump(mode="json") for row in report.rows]
        case results.AdviceReport():
            records = [entry.model_dump(mode="json") for entry in report.advice]
        case results.AnswerCostReport():
            records = _flatten_breakdowns(report)
        case _:
            raise UserError("CSV holds only one table. Run `tokenbook rag segments`, `answers` or `advice`.")
    if records:
        header = list(records[0])
        money_columns = [name for name in header if name.endswith("_usd")]
        output.print_csv(header, ([record[name] for name in header] for record in records), money_columns)


def _flatten_breakdowns(costs: results.AnswerCosts) -> list[dict[str, Any]]:
    """Return the rows of all breakdowns as one table. The `by` column names each row's breakdown."""
    labels = dict.fromkeys(["by", "workflow", *(name for breakdown in costs.by for name in breakdown.split(","))], "")
    breakdowns = {"workflow": costs.workflows} | costs.by
    return [labels | row.model_dump(mode="json") | {"by": name} for name, rows in breakdowns.items() for row in rows]
