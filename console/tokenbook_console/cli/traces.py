from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.cli.spend import print_spend
from tokenbook_console.cli.views.findings import print_finding_list
from tokenbook_console.cli.views.run_tree import print_run
from tokenbook_console.terminal.output import FormatOption, OutputFormat, format_dollars, print_line, print_table
from tokenbook_ledger.runs.tree_results import STEP_DIMENSIONS, TraceReport

app = typer.Typer()

_COLUMNS = ("ts", "step", "provider", "model", "attempt", "status", "usage_state", "price_basis", "billed", "event_id")


@app.command("trace")
@inject_api_client
def show_trace(
    api: ApiClient,
    trace_id: str,
    events: Annotated[bool, typer.Option("--events", help="Also list the attempts of an agent run.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the cost of one answer or agent run, by step, agent, tool and attempt."""
    trace = api.get(TraceReport, f"/v1/traces/{quote_path_segment(trace_id)}")
    if output_format != OutputFormat.table:
        print_spend(trace, trace.steps, STEP_DIMENSIONS, output_format)
        return
    if events or not trace.is_agent_run:
        _print_events(trace)
        print_line()
    if trace.is_agent_run:
        print_run(trace)
        print_line()
    print_spend(trace, trace.steps, STEP_DIMENSIONS, output_format)
    if trace.model_calls_only:
        print_line("This is the cost of model calls only. Add search, reranking and compute with tokenbook.record().")
    if trace.is_agent_run:
        print_line()
        print_line("Findings" if trace.findings else "No loop, uncached history or fan-out was found.")
    print_finding_list(trace.findings, trace.notes, show_run=False)


def _print_events(trace: TraceReport) -> None:
    columns = (*_COLUMNS, "agent", "tool") if len(trace.tree) > 1 else _COLUMNS
    records = [event.model_dump(mode="json") for event in trace.events]
    records = [record | {"billed": format_dollars(record["billed_cost_usd"])} for record in records]
    print_table(columns, ([record[name] for name in columns] for record in records), ["attempt", "billed"])
