import os
import time
from pathlib import Path
from typing import Annotated

import typer

from tokenbook_console.cli import silences
from tokenbook_console.cli.budgets import STATUS_HELP, show_budget_status
from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.spend import FromOption, SinceOption, ToOption
from tokenbook_console.cli.views import alerts as views
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_line
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.config_files import read_text
from tokenbook_ledger.errors import UserError
lazy from tokenbook_ledger.alerts.channels import resolve_target
lazy from tokenbook_ledger.alerts.results import AlertBacktest, AlertChange, AlertDelivery, AlertHistory, AlertOverview
lazy from tokenbook_ledger.alerts.rule_file import read_rules
lazy from tokenbook_schemas.rules import MAX_FILE_BYTES

app = typer.Typer(no_args_is_help=True, help="Monitor spend with alert rules and budgets.")

_TEST_TIMEOUT_SECONDS = 40
_TEST_POLL_INTERVAL_SECONDS = 0.3


@app.command("list")
@inject_api_client
def list_alerts(api: ApiClient, output_format: FormatOption = OutputFormat.table) -> None:
    """Show the active alerts with their current values, the running rules, and why an alert might not be delivered."""
    views.print_overview(api.get(AlertOverview, "/v1/alerts"), output_format)


@app.command("history")
@inject_api_client
def show_history(
    api: ApiClient,
    rule: Annotated[str | None, typer.Argument(help="The name of one rule or budget.")] = None,
    start: FromOption = None,
    end: ToOption = None,
    since: SinceOption = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 100,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show state changes, newest first, with their delivery status for each channel."""
    params = {"rule": rule, "from": start, "to": end, "since": since, "limit": limit}
    history = api.get(AlertHistory, "/v1/alerts/history", params)
    views.print_history(history, output_format)
    if output_format == OutputFormat.table and len(history.rows) == limit:
        print_line(f"These are the newest {limit:,}. For more, raise --limit.")


app.command("budgets", help=STATUS_HELP)(show_budget_status)
app.command("silence")(silences.create_silence)
app.command("acknowledge")(silences.acknowledge_alert)
app.command("unsilence")(silences.end_silence)
app.command("silences")(silences.list_silences)


@app.command("check")
def check_rule_file(file: Annotated[Path, typer.Argument(envvar="TOKENBOOK_RULES")]) -> None:
    """Validate a rules file. This needs no ledger and no secrets."""
    rules = read_rules(file)
    counts = f"Rules: {len(rules.rule)}, budgets: {len(rules.budget)}, channels: {len(rules.channel)}."
    print_line(f"{file} is valid. {counts}")
    if not rules.channel:
        print_line("It defines no [[channel]], so no alert would be delivered.")
    for channel in rules.channel:
        try:
            resolve_target(channel, os.environ)
        except UserError as error:
            print_line(f"With this environment, a worker would reject it: {error}")


@app.command("test")
@inject_api_client
def send_test_alert(
    api: ApiClient, channel: Annotated[str | None, typer.Argument(help="One channel. Default: all.")] = None
) -> None:
    """Have the worker send a test alert, which resolves after a minute. Exits 1 unless every delivery succeeds."""
    alert = api.post(AlertChange, "/v1/alerts/test", params={"channel": channel})
    with show_progress("Waiting for the worker"):
        deliveries = _wait_for_delivery_attempts(api, alert)
    for delivery in deliveries:
        hint = "" if delivery.attempts else ", not attempted yet. Is a worker running?"
        print_line(views.format_delivery(delivery) + hint)
    if not deliveries or any(delivery.status != "sent" for delivery in deliveries):
        raise typer.Exit(1)


def _wait_for_delivery_attempts(api: ApiClient, alert: AlertChange) -> list[AlertDelivery]:
    """Return the deliveries of `alert` once each has been attempted, or after the timeout."""
    deadline = time.monotonic() + _TEST_TIMEOUT_SECONDS
    while True:
        history = api.get(AlertHistory, "/v1/alerts/history", {"rule": alert.rule})
        deliveries = [delivery for row in history.rows if row.id == alert.id for delivery in row.deliveries]
        if (deliveries and all(delivery.attempts for delivery in deliveries)) or time.monotonic() > deadline:
            return deliveries
        time.sleep(_TEST_POLL_INTERVAL_SECONDS)


@app.command("backtest")
@inject_api_client
def backtest_rules(
    api: ApiClient,
    name: Annotated[str | None, typer.Argument(help="The name of one rule or budget. Default: all.")] = None,
    rules: Annotated[Path | None, typer.Option(help="A rules file. Default: the running rules.")] = None,
    start: FromOption = None,
    end: ToOption = None,
    since: SinceOption = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show when rules would have fired on the stored events, by default in the last 7 days. Sends nothing."""
    body = {"name": name, "from": start, "to": end, "since": since}
    if rules:
        body |= {"rules": read_text(rules, MAX_FILE_BYTES), "file": str(rules)}
    with show_progress("Replaying"):
        backtest = api.post(AlertBacktest, "/v1/alerts/backtest", body)
    views.print_backtest(backtest, output_format)
