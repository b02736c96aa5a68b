"""Prints a month's statement and its checklist."""

import sys
from collections.abc import Iterator, Sequence

from tokenbook_console.terminal.output import (
    OutputFormat,
    escape_control_characters,
    format_dollars,
    format_lower_bound,
    print_csv,
    print_json,
    print_line,
    print_table,
)
from tokenbook_ledger.billing.closing.results import AdjustmentTable, Statement, StatementAmounts
from tokenbook_ledger.billing.closing.statement_csv import build_statement_table


def print_statement(statement: Statement, output_format: OutputFormat) -> None:
    """With CSV, the checklist and the notes go to standard error."""
    if output_format == OutputFormat.json:
        print_json(statement)
    elif output_format == OutputFormat.csv:
        table = build_statement_table(statement)
        print_csv(table.columns, (list(row.values()) for row in table.rows))
        for line in _iter_checklist_lines(statement):
            print(escape_control_characters(line), file=sys.stderr)
    else:
        _print_amounts(statement)
        for adjustments in statement.adjustment_tables:
            _print_adjustments(adjustments)
        print_line()
        for line in _iter_checklist_lines(statement):
            print_line(line)


def _print_amounts(statement: Statement) -> None:
    if statement.closed_at:
        print_line(f"{statement.month}: closed at {statement.closed_at:%Y-%m-%dT%H:%M:%SZ} by {statement.closed_by}")
    else:
        print_line(f"{statement.month}: preview, not closed. Digest: {statement.digest}")
    print_line()
    columns = statement.amount_columns
    titles = [name.removesuffix("_usd").replace("_percent", " %") for name in columns]
    rows = [
        [row.tenant or "(none)", *_format_amounts(row, columns, row.metered_is_partial)] for row in statement.tenants
    ]
    if cost_usd := statement.cost_without_revenue_usd:
        cells = [format_dollars(-cost_usd, 2) if name == "margin_usd" else "" for name in columns]
        rows.append(["(cost without revenue)", *cells])
    print_table(
        ["tenant", *titles],
        rows,
        titles,
        ["total", *_format_amounts(statement.total, columns, statement.is_metered_partial)],
    )
    columns = list(StatementAmounts.model_fields)
    invoices = statement.invoices
    rows = [
        [
            row.provider,
            statement.describe_account(row),
            row.basis,
            *_format_amounts(row, columns, row.metered_is_partial),
        ]
        for row in invoices
    ]
    footer = ["total", "", "", *_format_amounts(statement.total, columns, statement.is_metered_partial)]
    print_line()
    print_table(["provider", "account", "from", *titles[: len(columns)]], rows, titles, footer)


def _print_adjustments(table: AdjustmentTable) -> None:
    header = ["tenant", "provider", "account", "cause", "change"]
    rows = [
        [row.tenant or "(none)", row.provider, row.account or "(all)", row.reason, table.format_change(row.usd)]
        for row in table.rows
    ]
    if table.side == "bill":
        header, *rows = ([row[1], *row[3:]] for row in [header, *rows])
    footer = ["total", *[""] * (len(header) - 2), table.format_change(table.total_usd)]
    print_line()
    print_line(f"{table.side.capitalize()} adjustments since the close, which the statement excludes:")
    print_table(header, rows, ["change"], footer)


def _iter_checklist_lines(statement: Statement) -> Iterator[str]:
    is_closed = statement.closed_at is not None
    for check in statement.checklist:
        label = "Acknowledged" if is_closed and check.severity == "blocker" else check.severity.capitalize()
        yield f"{label} ({check.name}): {check.summary}"
        if not is_closed:
            yield f"  Next: {check.next_step}"
            yield f"  Dashboard: {check.link}"
    if statement.reason:
        yield f"Reason: {statement.reason}"
    if not is_closed and not statement.blockers:
        yield "Nothing blocks the close."
    yield from statement.notes


def _format_amounts(amounts: StatementAmounts, columns: Sequence[str], is_metered_partial: bool) -> list[str]:
    values = {name: getattr(amounts, name) for name in columns}
    cells = {
        name: f"{value}%" if name.endswith("_percent") and value is not None else format_dollars(value, 2)
        for name, value in values.items()
    }
    if is_metered_partial:
        cells["metered_usd"] = format_lower_bound(amounts.metered_usd, is_partial=True)
    return list(cells.values())
