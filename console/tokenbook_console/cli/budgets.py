from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel

from tokenbook_console.cli.client import ApiClient, inject_api_client, quote_path_segment
from tokenbook_console.cli.views import budgets as views
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_line
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.config_files import read_text
from tokenbook_ledger.errors import UserError
lazy from tokenbook_ledger.budgets.descriptions import describe_budget
lazy from tokenbook_ledger.budgets.input_formats import (
    MAX_BUDGETS_PER_REQUEST,
    MAX_REQUEST_BYTES,
    iter_budgets,
    iter_records,
    parse_text_fields,
    validate_budget,
)
lazy from tokenbook_ledger.budgets.results import (
    BudgetChange,
    BudgetDefinitions,
    BudgetHistory,
    BudgetReport,
    BudgetUpdate,
)

app = typer.Typer(no_args_is_help=True, help="Set, list and remove budgets, and show their spend.")

STATUS_HELP = "Show the spend against each budget, highest utilization first."
_MAX_FILE_CHARS = 2**29
ScopeOption = Annotated[str | None, typer.Option(help="A value, or '*' for a separate limit on each value.")]
OffsetOption = Annotated[int, typer.Option(min=0, help="The number of rows to skip.")]


@app.command("set")
@inject_api_client
def set_budgets(
    api: ApiClient,
    name: Annotated[str | None, typer.Argument(help="The budget to create or change.")] = None,
    limit_usd: Annotated[str | None, typer.Option(help="The limit for one period.")] = None,
    period: Annotated[str | None, typer.Option(help="day, week or month.")] = None,
    tenant: ScopeOption = None,
    feature: ScopeOption = None,
    user_id: ScopeOption = None,
    billing_day: Annotated[str | None, typer.Option(help="The day on which a month starts. Default: 1.")] = None,
    thresholds: Annotated[str | None, typer.Option(help="Percentages, or none. Default: 50,80,100.")] = None,
    count_estimates: Annotated[bool | None, typer.Option(help="Default: estimates count.")] = None,
    unpriced_call_usd: Annotated[str | None, typer.Option(help="What an unpriced call counts. Default: 0.01.")] = None,
    channels: Annotated[str | None, typer.Option(help="Channel names, or none. Default: all.")] = None,
    description: str | None = None,
    file: Annotated[Path | None, typer.Option(help="Many budgets, as JSON Lines or CSV. - is standard input.")] = None,
) -> None:
    """Create or change a budget. An omitted option keeps its value, and an empty one restores its default."""
    options = {
        "limit_usd": limit_usd,
        "period": period,
        "tenant": tenant,
        "feature": feature,
        "user_id": user_id,
        "billing_day": billing_day,
        "thresholds": thresholds,
        "count_estimates": count_estimates,
        "unpriced_call_usd": unpriced_call_usd,
        "channels": channels,
        "description": description,
    }
    fields = {key: str(value) for key, value in options.items() if value is not None}
    if name and not file:
        _set_budget(api, name, fields)
    elif file and not (name or fields):
        _set_budgets_from_file(api, file)
    else:
        raise UserError("Pass either a budget's name with its options, or --file.")


def _create_list_command[T: BaseModel](
    get_result_type: Callable[[], type[T]], path: str, print_result: Callable[[T, OutputFormat], None]
) -> Callable[..., None]:
    """`get_result_type` delays the import of the model until the command runs."""

    def list_rows(
        api: ApiClient,
        tenant: str | None = None,
        feature: str | None = None,
        user_id: str | None = None,
        search: Annotated[str | None, typer.Option(help="A part of the name or of a scope value.")] = None,
        limit: Annotated[int, typer.Option(min=1, max=250_000, help="The number of rows.")] = 100,
        offset: OffsetOption = 0,
        output_format: FormatOption = OutputFormat.table,
    ) -> None:
        filters = {"tenant": tenant, "feature": feature, "user_id": user_id, "search": search}
        print_result(api.get(get_result_type(), path, {**filters, "limit": limit, "offset": offset}), output_format)

    return inject_api_client(list_rows)


list_budgets = _create_list_command(lambda: BudgetDefinitions, "/v1/budgets/definitions", views.print_definitions)
show_budget_status = _create_list_command(lambda: BudgetReport, "/v1/budgets", views.print_report)
app.command("list", help="List the stored budgets and those of the rules file, by name.")(list_budgets)
app.command("status", help=STATUS_HELP)(show_budget_status)


@app.command("remove")
@inject_api_client
def remove_budget(api: ApiClient, name: str) -> None:
    """Remove a stored budget. Its values remain in the history."""
    api.request(BudgetChange, "DELETE", f"/v1/budgets/{quote_path_segment(name)}")
    print_line(f"Removed {name}.")


@app.command("history")
@inject_api_client
def show_budget_history(
    api: ApiClient,
    name: Annotated[str | None, typer.Argument(help="The name of one budget.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 100,
    offset: OffsetOption = 0,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show who changed the stored budgets, newest first, with the old and new values."""
    params = {"name": name, "limit": limit, "offset": offset}
    views.print_history(api.get(BudgetHistory, "/v1/budgets/history", params), output_format)


def _set_budget(api: ApiClient, name: str, fields: dict[str, str]) -> None:
    for key in ("tenant", "feature", "user_id"):
        if not fields.get(key, "*").strip():
            raise UserError(f"{key}: the value is empty. To drop this key from a budget, remove the budget first.")
    rows = api.get(BudgetDefinitions, "/v1/budgets/definitions", {"name": name}).rows
    if any(row.source == "file" for row in rows):
        raise UserError(f"Budget {name!r} is defined in the rules file. Change it there, or remove it there first.")
    current = rows[0].budget.model_dump(exclude=set(fields)) if rows else {"name": name}
    budget = validate_budget(current | parse_text_fields(fields))
    try:
        update = api.request(BudgetUpdate, "PUT", "/v1/budgets", content=budget.model_dump_json())
    except UserError as error:
        raise UserError(str(error).replace("Line 1, ", "")) from None
    outcome = "Created" if update.created else "Changed" if update.changed else "No change to"
    print_line(f"{outcome} {name}: {describe_budget(budget)}.")


def _set_budgets_from_file(api: ApiClient, file: Path) -> None:
    text = read_text("/dev/stdin" if str(file) == "-" else file, _MAX_FILE_CHARS)
    with show_progress("Validating"):
        bodies = list(_iter_request_bodies(text))
    updates: list[BudgetUpdate] = []
    try:
        with show_progress("Storing"):
            for body in bodies:
                updates.append(api.request(BudgetUpdate, "PUT", "/v1/budgets", content=body))
    except UserError as error:
        stored_count = sum(update.created + update.changed + update.unchanged for update in updates)
        note = f"\nThe first {stored_count:,} budgets are stored. It is safe to repeat the command." if updates else ""
        raise UserError(f"{error}{note}") from None
    counts = (f"{sum(getattr(update, name) for update in updates):,} {name}" for name in BudgetUpdate.model_fields)
    print_line(f"Budgets: {', '.join(counts)}.")


def _iter_request_bodies(text: str) -> Iterator[bytes]:
    """Empty lines keep each budget on its line of `text`, so that the console's errors name that line."""
    body, budget_count, last_line = bytearray(), 0, 1
    for line, budget in iter_budgets(iter_records(text)):
        encoded = budget.model_dump_json(exclude_unset=True).encode()
        is_full = len(body) + line - last_line + len(encoded) > MAX_REQUEST_BYTES
        if is_full or budget_count == MAX_BUDGETS_PER_REQUEST:
            yield bytes(body)
            body, budget_count, last_line = bytearray(), 0, 1
        body += b"\n" * (line - last_line) + encoded
        budget_count, last_line = budget_count + 1, line
    yield bytes(body)
