"""The `close` command."""

from pathlib import Path
from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, open_upload_files, quote_path_segment
from tokenbook_console.cli.views.closing import print_statement
from tokenbook_console.terminal.output import FormatOption, OutputFormat
from tokenbook_ledger.billing.closing.results import CheckName, Statement

app = typer.Typer()

_AMOUNT_METAVAR = "[PROVIDER=]AMOUNT"


@app.command("close")
@inject_api_client
def close_month(
    api: ApiClient,
    month: Annotated[str, typer.Argument(help="Such as 2027-01.")],
    invoice: Annotated[
        list[str] | None, typer.Option(metavar=_AMOUNT_METAVAR, help="An invoice's total, after credits and with tax.")
    ] = None,
    credits: Annotated[list[str] | None, typer.Option(metavar=_AMOUNT_METAVAR, help="The invoice's credits.")] = None,
    tax: Annotated[list[str] | None, typer.Option(metavar=_AMOUNT_METAVAR, help="The invoice's tax.")] = None,
    revenue: Annotated[Path | None, typer.Option(help="A file with tenant and revenue columns, for margins.")] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Show the statement and its checklist only.")] = False,
    acknowledge: Annotated[
        list[CheckName] | None, typer.Option(metavar="NAME", help="Close despite this blocker of the checklist.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Recorded in the statement; required with --acknowledge.")] = None,
    digest: Annotated[str | None, typer.Option(help="A preview's digest. Stop if the statement has changed.")] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Store a month's immutable statement by tenant. For a closed month, show it with later adjustments."""
    path = f"/v1/statements/{quote_path_segment(month.replace('/', '-'))}"
    params: dict[str, object] = {"invoice": invoice, "credits": credits, "tax": tax, "preview": preview}
    params |= {"acknowledge": [name.value for name in acknowledge or []], "reason": reason, "digest": digest}
    with open_upload_files([revenue] if revenue else []) as parts:
        statement = api.post(Statement, path, params=params, files=parts or None)
    print_statement(statement, output_format)
