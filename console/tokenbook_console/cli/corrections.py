from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from tokenbook_console.cli import jobs
from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.jobs import ReasonOption, YesOption, print_outcome
from tokenbook_console.cli.spend import FromOption, ToOption
from tokenbook_console.cli.views import corrections as views
from tokenbook_console.terminal.output import (
    FormatOption,
    OutputFormat,
    escape_control_characters,
    print_json,
    print_line,
)
from tokenbook_ledger.corrections import results
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count

app = typer.Typer()
_group = typer.Typer(help="List past retags and erasures, or finish an interrupted one.", no_args_is_help=True)
app.add_typer(_group, name="corrections")

_WHERE_HELP = (
    "Select the calls with this value. `tenant=` selects those without a tenant. Repeat it to require several."
)
_SET_HELP = "Set tenant, feature, account, workflow, step, prompt_version, index_version or environment. Repeatable."


@app.command("retag")
@inject_api_client
def retag_events(
    api: ApiClient,
    where: Annotated[list[str], typer.Option(metavar="KEY=VALUE", help=_WHERE_HELP)],
    labels: Annotated[list[str], typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP)],
    start: FromOption = None,
    end: ToOption = None,
    reason: ReasonOption = None,
    yes: YesOption = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Preview a change of past calls' tenant, feature or account, and write it after confirmation."""
    jobs.check_reason(yes, reason)
    new_labels = _parse_pairs("--set", labels)
    body = {"where": _parse_pairs("--where", where), "set": new_labels, "from": start, "to": end}
    _finish_interrupted(api, output_format)
    preview = jobs.run_job(api, results.RetagPreview, "retag/preview", body, "Previewing", "corrections")
    if output_format != OutputFormat.json:
        views.print_retag_preview(preview, output_format)
    _print_notes(preview.notes, output_format)
    correction = None
    if preview.total.events:
        change = views.describe_retag(preview, new_labels)
        correction = _write_if_confirmed(api, "retag", body, preview, change, reason, yes, output_format)
    else:
        print_outcome("No stored call would change, so nothing was written.", output_format)
    if output_format == OutputFormat.json:
        print_json(dict(preview) | {"correction": correction})


@app.command("erase")
@inject_api_client
def erase_user(
    api: ApiClient,
    tenant: Annotated[str, typer.Option(help="The user's tenant, or '' for the calls without one.")],
    user_id: Annotated[str, typer.Option(help="The user's exact id.")],
    reason: ReasonOption = None,
    yes: YesOption = False,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Preview the erasure of one user's identifiers, and run it after confirmation. No total changes."""
    jobs.check_reason(yes, reason)
    if not user_id.strip():
        raise UserError("--user-id is empty.")
    if output_format == OutputFormat.csv:
        raise UserError("An erasure has no rows. Use --format table or json.")
    body = {"tenant": tenant, "user_id": user_id}
    _finish_interrupted(api, output_format)
    preview = api.post(results.ErasurePreview, "/v1/corrections/erase/preview", body)
    _print_notes([views.describe_erasure(preview), *preview.notes], output_format)
    question = "Erase this user's identifiers permanently"
    correction = _write_if_confirmed(api, "erase", body, preview, question, reason, yes, output_format)
    if output_format == OutputFormat.json:
        print_json(dict(preview) | {"correction": correction})


@_group.command("list")
@inject_api_client
def list_corrections(
    api: ApiClient,
    limit: Annotated[int, typer.Option(min=1, help="The maximum number of corrections.")] = 100,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the retags and erasures, newest first, with their author and reason."""
    views.print_corrections(api.get(results.CorrectionList, "/v1/corrections", {"limit": limit}), output_format)


@_group.command("resume")
@inject_api_client
def resume_corrections(api: ApiClient) -> None:
    """Finish a retag or an erasure that was interrupted. A running worker also does this."""
    if not _resume_corrections(api, OutputFormat.table):
        print_line("Nothing was unfinished.")


def _parse_pairs(option: str, terms: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for term in terms:
        name, equals, value = term.partition("=")
        if not (equals and (name := name.strip())):
            raise UserError(f"{option} takes KEY=VALUE, not {term!r}.")
        if pairs.setdefault(name, value) != value:
            raise UserError(f"{option} has two values for {name}. Run one retag for each.")
    return pairs


def _finish_interrupted(api: ApiClient, output_format: OutputFormat) -> None:
    """Only the newest correction can be unfinished. It is already confirmed, so this does not ask."""
    if not all(row.is_finished for row in api.get(results.CorrectionList, "/v1/corrections", {"limit": 1}).rows):
        _resume_corrections(api, output_format)


def _resume_corrections(api: ApiClient, output_format: OutputFormat) -> list[int]:
    revisions = jobs.run_job(api, results.CorrectionResumeResult, "resume", None, "Writing", "corrections").resumed
    for revision in revisions:
        print_outcome(f"Finished correction {revision}, which was interrupted.", output_format)
    return revisions


def _print_notes(notes: Sequence[str], output_format: OutputFormat) -> None:
    for note in notes:
        print_outcome(escape_control_characters(note), output_format)


def _write_if_confirmed(
    api: ApiClient,
    path: str,
    body: Mapping[str, object],
    preview: results.RetagPreview | results.ErasurePreview,
    question: str,
    reason: str | None,
    yes: bool,
    output_format: OutputFormat,
) -> results.CorrectionRecord | None:
    if not (yes or jobs.confirm_on_terminal(f"{question}?")):
        print_outcome(jobs.NOT_CONFIRMED_MESSAGE, output_format)
        return None
    body = {**body, **preview.confirm.model_dump(mode="json"), "reason": reason or jobs.read_reason()}
    correction = jobs.run_job(api, results.CorrectionResult, path, body, "Writing", "corrections").correction
    print_outcome(
        f"Correction {correction.revision} changed {format_count(correction.events, 'event')}.", output_format
    )
    _print_notes(views.list_warnings([correction]), output_format)
    return correction
