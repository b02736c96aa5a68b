"""The `reconcile` and `bills` commands."""

from pathlib import Path
from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, open_upload_files, quote_path_segment
from tokenbook_console.cli.spend import ToOption
from tokenbook_console.cli.views import bills as views
from tokenbook_console.cli.views.reconciliation import print_reconciliation
from tokenbook_console.terminal.output import FormatOption, OutputFormat, format_dollars, print_line, print_records
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.billing.bills.results import BillHistory, BillRemoval, PulledBillList, StoredBillList
from tokenbook_ledger.billing.reconciliation.results import Reconciliation
from tokenbook_ledger.errors import UserError

app = typer.Typer()
bills_app = typer.Typer(no_args_is_help=True, help="List, pull, remove and restore stored bills.")
app.add_typer(bills_app, name="bills")

FromDayOption = Annotated[str | None, typer.Option("--from", help="A month or date, in UTC.")]
AccountOption = Annotated[str | None, typer.Option(help="The account in the ledger; (none) for calls without one.")]
BillArgument = Annotated[str, typer.Argument(help="An id from `bills list` or `bills history`.")]
PreviewOption = Annotated[bool, typer.Option("--preview", help="Show what would change, and store nothing.")]
ReasonOption = Annotated[str | None, typer.Option(help="The reason to record in the history.")]
_CURRENCY_HELP = "The currency of files that name none, or only a sign such as $. The default is USD."
_EXCHANGE_RATE_HELP = "For files without dollars or a rate, such as '1 EUR = 1.08 USD'."


@app.command("reconcile")
@inject_api_client
def reconcile_bills(
    api: ApiClient,
    files: Annotated[list[Path] | None, typer.Argument(help="Provider exports; by default, the stored bills.")] = None,
    start: FromDayOption = None,
    end: ToOption = None,
    account: AccountOption = None,
    tolerance: Annotated[str | None, typer.Option(metavar="PERCENT", help="Of the bill; 2 by default.")] = None,
    currency: Annotated[str | None, typer.Option(metavar="CODE", help=_CURRENCY_HELP)] = None,
    exchange_rate: Annotated[str | None, typer.Option(metavar="EQUATION", help=_EXCHANGE_RATE_HELP)] = None,
    sheet: Annotated[str | None, typer.Option(help="The worksheet to read, if a workbook has several bills.")] = None,
    preview: PreviewOption = False,
    reason: ReasonOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Compare bills with the ledger, and explain the gap. Exits with 1 if it exceeds the tolerance."""
    params = {"from": start, "to": end, "account": account, "tolerance": tolerance and tolerance.rstrip("% ")}
    import_params = {"currency": currency, "exchange_rate": exchange_rate, "sheet": sheet, "reason": reason}
    if not files and (names := [name for name, value in import_params.items() if value]):
        raise UserError(f"--{names[0].replace('_', '-')} applies to an import. Pass the bill's file.")
    with open_upload_files(files or []) as parts, show_progress("Reading and comparing"):
        if parts:
            report = api.post(
                Reconciliation, "/v1/reconciliation", params=params | import_params | {"preview": preview}, files=parts
            )
        else:
            report = api.get(Reconciliation, "/v1/reconciliation", params)
    print_reconciliation(report, output_format)
    if report.bill_import and output_format == OutputFormat.table:
        views.print_import(report.bill_import, is_preview=preview)
    raise typer.Exit(0 if report.within_tolerance else 1)


@bills_app.command("list")
@inject_api_client
def list_bills(api: ApiClient, output_format: FormatOption = OutputFormat.table) -> None:
    """Show the stored bills, and the days that each covers."""
    result = api.get(StoredBillList, "/v1/bills")
    columns = "bill provider account feed first_day last_day provisional_days invoiced_usd tokens file"
    print_records(result, result.bills, columns.split(), output_format)


@bills_app.command("history")
@inject_api_client
def list_bill_history(
    api: ApiClient,
    provider: Annotated[str | None, typer.Option(help="Only the imports with bills of this provider.")] = None,
    limit: Annotated[int, typer.Option(help="The number of operations to show, at most 1,000.")] = 100,
    offset: Annotated[int, typer.Option(help="The number of later operations to skip.")] = 0,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show who imported, removed and restored bills, latest first."""
    history = api.get(BillHistory, "/v1/bills/history", {"provider": provider, "limit": limit, "offset": offset})
    views.print_history(history, output_format)


@bills_app.command("pull")
@inject_api_client
def pull_bills(
    api: ApiClient,
    provider: Annotated[str | None, typer.Argument(help="openai or anthropic; by default, each with a key.")] = None,
    start: FromDayOption = None,
    end: ToOption = None,
    account: AccountOption = None,
) -> None:
    """Fetch bills with the console's OPENAI_ADMIN_KEY and ANTHROPIC_ADMIN_KEY; by default, the last 40 days."""
    params = {"provider": provider, "from": start, "to": end, "account": account}
    with show_progress("Pulling"):
        result = api.post(PulledBillList, "/v1/bills/pull", params=params)
    for bill in result.pulled:
        amount = format_dollars(bill.invoiced_usd, 2)
        print_line(f"Stored {amount} from {bill.provider}, for {bill.start} up to {bill.end}.")
        for note in bill.notes:
            print_line(note)


@bills_app.command("remove")
@inject_api_client
def remove_bill(
    api: ApiClient,
    bill: BillArgument,
    preview: PreviewOption = False,
    reason: ReasonOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Undo an import, so that the bills it replaced count again. Closed months keep their statements."""
    path, params = f"/v1/bills/{quote_path_segment(bill)}", {"preview": preview, "reason": reason}
    removal = api.request(BillRemoval, "DELETE", path, params=params)
    outcome = f"Removed. Days affected: {removal.days}. To undo: tokenbook bills restore {removal.bill}"
    views.print_removal(removal, views.PREVIEW_MESSAGE if preview else outcome, output_format)


@bills_app.command("restore")
@inject_api_client
def restore_bill(
    api: ApiClient,
    bill: BillArgument,
    preview: PreviewOption = False,
    reason: ReasonOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Undo the removal of an import. Later imports still replace it."""
    path, params = f"/v1/bills/{quote_path_segment(bill)}/restore", {"preview": preview, "reason": reason}
    restoration = api.post(BillRemoval, path, params=params)
    outcome = f"Restored. Days affected: {restoration.days}."
    views.print_removal(restoration, views.PREVIEW_MESSAGE if preview else outcome, output_format)
