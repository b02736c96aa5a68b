"""The commands of `tokenbook alerts` that silence and acknowledge alerts."""

from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.cli.views import alerts as views
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_line
lazy from tokenbook_ledger.alerts.results import Silence, SilenceHistory, SilenceList
lazy from tokenbook_ledger.alerts.silence_requests import parse_labels

DurationOption = Annotated[str, typer.Option("--for", help="The time until it expires, such as 4h. At most 31d.")]
ReasonOption = Annotated[str, typer.Option(help="Recorded in the audit log.")]


@inject_api_client
def create_silence(
    api: ApiClient,
    duration: DurationOption,
    reason: ReasonOption,
    rule: Annotated[str | None, typer.Argument(help="The name of a rule or budget. Default: all.")] = None,
    label: Annotated[list[str] | None, typer.Option(help="NAME=VALUE that an alert must have. Repeatable.")] = None,
) -> None:
    """Suppress matching alerts from the channels. Those that still fire are sent when the silence ends."""
    body = {"rule": rule or "", "labels": parse_labels(label or ()), "duration": duration, "reason": reason}
    views.print_new_silence(api.post(Silence, "/v1/alerts/silences", body))


@inject_api_client
def acknowledge_alert(
    api: ApiClient,
    alert_id: Annotated[str, typer.Argument(help="The id in `tokenbook alerts list`.")],
    duration: DurationOption,
    reason: ReasonOption,
) -> None:
    """Tell the channels that you are handling an alert. It is sent again if it escalates, or still fires at expiry."""
    body = {"alert_id": alert_id, "duration": duration, "reason": reason}
    views.print_new_silence(api.post(Silence, "/v1/alerts/acknowledgements", body))


@inject_api_client
def end_silence(
    api: ApiClient,
    silence_id: Annotated[str, typer.Argument(help="The id in `tokenbook alerts silences`.")],
    reason: ReasonOption,
) -> None:
    """End a silence or an acknowledgement now."""
    ended = api.post(Silence, f"/v1/alerts/silences/{quote_path_segment(silence_id)}/end", {"reason": reason})
    print_line(f"The {ended.kind} of {views.format_silence_subject(ended)} has ended.")


@inject_api_client
def list_silences(
    api: ApiClient,
    history: Annotated[bool, typer.Option("--history", help="Show the audit log instead, newest first.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The number of rows of --history.")] = 100,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show the silences and acknowledgements that are in effect."""
    if not history:
        views.print_silences(api.get(SilenceList, "/v1/alerts/silences"), output_format)
        return
    records = api.get(SilenceHistory, "/v1/alerts/silences/history", {"limit": limit})
    views.print_silences(records, output_format)
    if output_format == OutputFormat.table and len(records.rows) == limit:
        print_line(f"These are the newest {limit:,}. For more, raise --limit.")
