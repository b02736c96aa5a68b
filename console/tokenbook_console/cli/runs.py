from enum import StrEnum
from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.spend import FromOption, SinceOption, ToOption, WhereOption, parse_filters
from tokenbook_console.cli.views import runs as views
from tokenbook_console.cli.views.findings import print_findings
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_json, print_line
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.runs.constants import MAX_ROWS, OPTION_NAMES
from tokenbook_ledger.runs.findings_results import RunFindings
from tokenbook_ledger.runs.listing_results import RunReport

app = typer.Typer()

_DEFAULT_TABLE_ROWS = 20
_TABLE_FINDINGS = 5


class SortKey(StrEnum):
    cost = "cost"
    calls = "calls"


@app.command("runs")
@inject_api_client
def list_runs(
    api: ApiClient,
    start: FromOption = None,
    end: ToOption = None,
    since: SinceOption = None,
    where: WhereOption = None,
    sessions: Annotated[bool, typer.Option("--sessions", help="List sessions instead of runs.")] = False,
    sort: Annotated[SortKey, typer.Option(case_sensitive=False)] = SortKey.cost,
    min_cost: Annotated[str | None, typer.Option(metavar="USD", help="List only runs that cost at least this.")] = None,
    min_calls: Annotated[int | None, typer.Option(min=0, help="List only runs with at least this many calls.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Rows to show; 20 in a table. Totals cover all.")] = None,
    offset: Annotated[int, typer.Option(min=0, max=MAX_ROWS - 1, help="Rows to skip.")] = 0,
    percentiles: Annotated[bool, typer.Option("--percentiles", help="Show only the percentiles.")] = False,
    findings: Annotated[bool, typer.Option(help="Search for loops and other waste, in a table.")] = True,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show agent runs by cost, with percentiles and findings."""
    filters, period = parse_filters(where), {"from": start, "to": end, "since": since}
    if options := filters.keys() & OPTION_NAMES:
        raise UserError(f"{min(options)} is not a field. Use its option, or tags.NAME for a tag of that name.")
    limit = limit or (_DEFAULT_TABLE_ROWS if output_format == OutputFormat.table else MAX_ROWS - offset)
    params = {
        "unit": "session" if sessions else "run",
        "sort": sort.value,
        "min_cost_usd": min_cost and min_cost.removeprefix("$"),
        "min_calls": min_calls,
        "limit": 1 if percentiles else limit,
        "offset": offset,
    }
    with show_progress("Querying runs"):
        report = api.get(RunReport, "/v1/runs", filters | period | params)
    if output_format == OutputFormat.json:
        print_json(report.model_dump(mode="json", exclude={"rows", "offset", "row_count"}) if percentiles else report)
    elif output_format == OutputFormat.csv:
        (views.print_percentiles_csv if percentiles else views.print_rows_csv)(report)
    else:
        views.print_tables(report, show_rows=not percentiles)
        if findings and report.total.count and not (sessions or percentiles or offset):
            with show_progress("Searching for findings"):
                run_findings = api.get(RunFindings, "/v1/runs/findings", filters | period | {"limit": _TABLE_FINDINGS})
            print_line()
            print_findings(run_findings)
