import sys
from codecs import BOM_UTF8
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import BaseModel

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.cli.spend import FromOption, ToOption
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_line, print_records
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.diagnostics.results import AggregateDifference, VerificationPlan, VerificationResult
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.ingestion.results import DeadLetterList, DiscardResult, ReplayResult
lazy from tokenbook.commands.checks import Finding
lazy from tokenbook_console.cli.batch_import import import_results
lazy from tokenbook_console.cli.doctor import run_diagnostics

app = typer.Typer()

_DEAD_LETTER_FIELDS = ("id", "received_at", "partition", "offset", "field", "reason", "preview")


@app.command("dead-letters")
@inject_api_client
def handle_dead_letters(
    api: ApiClient,
    action: Annotated[Literal["list", "show", "replay", "discard"], typer.Argument()] = "list",
    ids: Annotated[list[str] | None, typer.Argument()] = None,
    select_all: Annotated[bool, typer.Option("--all", help="Replay or discard all open dead letters.")] = False,
    corrected_file: Annotated[
        Path | None, typer.Option("--with", exists=True, dir_okay=False, help="Replay this corrected record instead.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Recorded in the audit log.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 100,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """List, show, replay or discard the records that the worker rejected."""
    if corrected_file and action != "replay":
        raise UserError("--with requires `replay ID`.")
    if action == "list":
        letters = api.get(DeadLetterList, "/v1/dead-letters", {"limit": limit})
        print_records(letters, letters.rows, _DEAD_LETTER_FIELDS, output_format)
        if output_format == OutputFormat.table:
            print_line(f"{letters.open:,} open. Each makes totals partial until it is replayed or discarded.")
    elif action == "show":
        with api.stream("GET", _build_dead_letter_path(ids)) as response:
            record = response.read()
        print_line(record.decode(errors="replace")) if sys.stdout.isatty() else sys.stdout.buffer.write(record)
    elif corrected_file:
        record = corrected_file.read_bytes().removeprefix(BOM_UTF8)
        path, params = _build_dead_letter_path(ids), {"reason": reason}
        _print_counts(api.request(ReplayResult, "PUT", path, params=params, content=record), output_format)
    elif bool(ids) == select_all:
        raise UserError(f"Pass either the ids to {action} or --all.")
    else:
        result_type = ReplayResult if action == "replay" else DiscardResult
        body = {"ids": ids or [], "all": select_all} | ({"reason": reason} if reason else {})
        _print_counts(api.post(result_type, f"/v1/dead-letters/{action}", body), output_format)


def _build_dead_letter_path(ids: list[str] | None) -> str:
    if not ids or len(ids) > 1:
        raise UserError("Pass the id of exactly one dead letter.")
    return f"/v1/dead-letters/{quote_path_segment(ids[0])}"


def _print_counts(result: BaseModel, output_format: OutputFormat) -> None:
    print_records(result, [result], list(type(result).model_fields), output_format)
    if isinstance(result, ReplayResult) and result.still_invalid:
        print("Correct each invalid record with `replay ID --with FILE`, or discard it.", file=sys.stderr)
        raise typer.Exit(1)


@app.command("verify")
@inject_api_client
def verify_aggregates(
    api: ApiClient,
    start: FromOption = None,
    end: ToOption = None,
    repair: Annotated[bool, typer.Option("--repair", help="Rebuild the hours that differ.")] = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Check the aggregates against the raw rows. Exits 1 if a difference remains."""
    groups = api.get(VerificationPlan, "/v1/verify", {"from": start, "to": end}).groups
    differences: list[AggregateDifference] = []
    checked_hours, total_hours = 0, sum(map(len, groups))
    with show_progress(lambda: f"Checked {checked_hours:,} of {total_hours:,} hours"):
        for hours in groups:
            body = {"hours": [hour.isoformat() for hour in hours], "repair": repair}
            differences += api.post(VerificationResult, "/v1/verify", body).differences
            checked_hours += len(hours)
    result = {"hours": checked_hours, "differences": differences, "repaired": repair and bool(differences)}
    if differences or output_format != OutputFormat.table:
        print_records(result, differences, list(AggregateDifference.model_fields), output_format)
    if output_format == OutputFormat.table:
        next_step = "Repaired." if repair else "Run again with --repair."
        outcome = f"{len({row.hour for row in differences}):,} differed. {next_step}" if differences else "all agree."
        print_line(f"Checked {format_count(checked_hours, 'hour')}: {outcome}")
    raise typer.Exit(1 if differences and not repair else 0)


@app.command("doctor")
@inject_api_client
def check_pipeline(
    api: ApiClient,
    timeout_s: Annotated[float, typer.Option("--wait", min=0, help="The timeout of each stage, in seconds.")] = 15,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Check each pipeline stage with a probe, and list unpriced, untagged and unmetered spend. Exits 1 on failure."""
    with show_progress("Checking the pipeline"):
        findings = [finding._asdict() for finding in run_diagnostics(api, timeout_s)]
    print_records({"findings": findings}, findings, Finding._fields, output_format)
    raise typer.Exit(1 if any(finding["result"] == "failed" for finding in findings) else 0)


@app.command("import-batch")
@inject_api_client
def import_batch(
    api: ApiClient,
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="OpenAI, Anthropic or Gemini results.")],
    batch_id: Annotated[str | None, typer.Option(help="Use the tags of this batch's submission.")] = None,
    provider: Annotated[str | None, typer.Option(help="The provider, if not the format's: azure, groq...")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="KEY=VALUE, for a submission that was not metered.")] = None,
    timestamp: Annotated[str | None, typer.Option("--at", help="When the batch ran, if it was not metered.")] = None,
) -> None:
    """Record batch results that the tap did not meter. Importing or fetching them again has no effect."""
    with show_progress("Importing"):
        count = import_results(api, file, batch_id, provider, tag or [], timestamp)
    print_line(f"Kafka acknowledged {format_count(count, 'event')} from {file.name}.")
