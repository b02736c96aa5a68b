"""Prints what an operation on stored bills changes, and their history."""

from tokenbook_console.terminal.output import OutputFormat, format_dollars, print_line, print_records, print_table
from tokenbook_ledger.billing.bills.results import BillChange, BillEffect, BillHistory, BillImport, BillRemoval
from tokenbook_ledger.formatting import format_amount, format_count

PREVIEW_MESSAGE = "This is a preview, so nothing was changed. To apply it, run the command without --preview."
_HISTORY_COLUMNS = ("at", "actor", "action", "bill", "state", "first_day", "last_day", "change_usd", "file", "reason")


def print_import(bill_import: BillImport, *, is_preview: bool) -> None:
    """The notes of `bill_import` are printed with its reconciliation."""
    print_line()
    _print_effect(bill_import)
    if bill_import.bill:
        print_line(f"Stored as {bill_import.bill}. To undo: tokenbook bills remove {bill_import.bill}")
    else:
        print_line(PREVIEW_MESSAGE if is_preview else "Nothing was stored.")


def print_removal(removal: BillRemoval, outcome: str, output_format: OutputFormat) -> None:
    if output_format != OutputFormat.table:
        print_records(removal, map(dict, removal.changes), list(BillChange.model_fields), output_format)
        return
    _print_effect(removal)
    for line in (*removal.notes, outcome):
        print_line(line)


def print_history(history: BillHistory, output_format: OutputFormat) -> None:
    records = [
        operation.model_dump(mode="json")
        | {
            "change_usd": format_dollars(operation.change_usd)
            if output_format == OutputFormat.table
            else operation.change_usd
        }
        for operation in history.operations
    ]
    print_records(history, records, _HISTORY_COLUMNS, output_format)


def _print_effect(effect: BillEffect) -> None:
    if effect.changes:
        header = ["provider", "account", "days", "kind", "before", "after", "change"]
        print_table(header, map(_format_change, effect.changes), header[4:])
    for bill in effect.other_bills:
        amount = f"{format_amount(bill.usd)} on {format_count(bill.days, 'day')}"
        print_line(f"{bill.outcome.capitalize()}: {amount} of {bill.bill} ({bill.file}).")


def _format_change(change: BillChange) -> list[str]:
    if change.change_usd is None:
        before, after = change.before_tokens or 0, change.after_tokens or 0
        amounts = [f"{before:,}", f"{after:,}", f"{after - before:+,}"]
    else:
        amounts = [
            *map(format_dollars, (change.before_usd, change.after_usd)),
            format_amount(change.change_usd, signed=True),
        ]
    return [
        change.provider,
        change.account or "(all)",
        f"{change.first_day} to {change.last_day}",
        change.kind,
        *amounts,
    ]
