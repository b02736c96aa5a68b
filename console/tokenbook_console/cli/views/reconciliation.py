from collections.abc import Iterator, Sequence
from decimal import Decimal

from tokenbook_console.cli.views.csv_rows import print_csv_with_notes
from tokenbook_console.terminal.output import OutputFormat, print_json, print_line, print_table
from tokenbook_ledger.billing.reconciliation import results
from tokenbook_ledger.billing.reconciliation.display import choose_unit, round_for_display, round_to_total
from tokenbook_ledger.formatting import format_amount, format_cost, format_count
from tokenbook_schemas.decimals import format_plain_decimal

_CSV_KEY_COLUMNS = ("provider", "account", "day", "model", "token_class")
_CSV_AMOUNT_COLUMNS = ("invoiced_usd", "metered_usd", "gap_usd", "invoiced_tokens", "metered_tokens", "gap_tokens")


def print_reconciliation(report: results.Reconciliation, output_format: OutputFormat) -> None:
    if output_format == OutputFormat.json:
        print_json(report)
    elif output_format == OutputFormat.csv:
        notes = [line for file in report.files if file.omitted_usd_by_service for line in _describe_file(file)]
        print_csv_with_notes(_CSV_KEY_COLUMNS, [*_CSV_AMOUNT_COLUMNS, "provisional"], report.rows, notes + report.notes)
    else:
        for file in report.files:
            for line in _describe_file(file):
                print_line(line)
        if report.accounts:
            _print_comparison(round_for_display(report))
        for note in report.notes:
            print_line(note)


def _describe_file(file: results.BillFileSummary) -> Iterator[str]:
    """Yield the file's total. If it has more than usage, yield its parts too, rounded to sum to it."""
    title = f"{file.name}: {file.format}, {format_count(file.row_count, 'row')}"
    amounts = {"usage and fees": file.invoiced_usd, "credits": file.credits_usd, "tax": file.tax_usd}
    amounts |= {f"not imported: {service}": usd for service, usd in file.omitted_usd_by_service.items()}
    parts = {name: usd for name, usd in amounts.items() if usd}
    if file.file_total_usd is None:
        yield f"{title}, {file.tokens or 0:,} tokens"
    elif not (file.credits_usd or file.tax_usd or file.omitted_usd_by_service):
        decimal_places = len(format_plain_decimal(file.file_total_usd).partition(".")[2])
        yield f"{title}, {format_amount(file.file_total_usd, max(decimal_places, 2))}"
    else:
        rounded = round_to_total(list(parts.values()), choose_unit([file.file_total_usd, *parts.values()]))
        yield f"{title}, {format_amount(sum(rounded, Decimal(0)))}"
        texts = list(map(format_amount, rounded))
        width = max(map(len, texts))
        yield from (f"    {text:>{width}}  {name}" for text, name in zip(texts, parts, strict=True))


def _print_comparison(report: results.Reconciliation) -> None:
    print_line(f"From {report.start} up to {report.end}, in UTC days.")
    print_line()
    header = ["provider", "account", "invoiced", "metered", "gap", "coverage"]
    rows = [[row.provider, row.account or "(all)", *_format_totals(row)] for row in report.accounts]
    footer = ["total", "", *_format_totals(report)] if len(rows) > 1 else []
    print_table(header, rows, header[2:], footer)
    print_line()
    _print_findings(report.causes)
    summary = f"{'Within' if report.within_tolerance else 'NOT within'} the tolerance of {report.tolerance_percent:f}%."
    if report.disputed_usd is not None:
        summary += f" The absolute gaps, minus rounding, sum to {format_amount(report.disputed_usd)}."
    print_line(summary)
    if report.credits_usd or report.tax_usd:
        credits, tax = format_amount(report.credits_usd), format_amount(report.tax_usd)
        print_line(f"Not compared: credits of {credits} and tax of {tax}.")


def _print_findings(findings: Sequence[results.GapFinding]) -> None:
    for finding in findings:
        amount = f"{finding.tokens:,} tokens" if finding.usd is None else format_amount(finding.usd)
        labels = " ".join(filter(None, (finding.provider, finding.account, finding.model)))
        print_line(f"{amount}  {finding.cause.replace('_', ' ')}{': ' if labels else ''}{labels}")
        print_line(f"    {finding.detail}")
        print_line(f"    Next: {finding.next_step}")
    if findings:
        print_line()


def _format_totals(totals: results.ReconciliationTotals) -> list[str]:
    if totals.invoiced_usd is None:
        cells = [f"{count:,} tokens" for count in (totals.invoiced_tokens, totals.metered_tokens, totals.gap_tokens)]
    else:
        amounts = totals.invoiced_usd, totals.metered_usd, totals.gap_usd
        partial_flags = False, totals.metered_is_partial, False
        cells = [format_cost(usd, flag) for usd, flag in zip(amounts, partial_flags, strict=True) if usd is not None]
    return [*cells, "-" if totals.coverage is None else f"{totals.coverage:.1%}"]
