from tokenbook_console.terminal import output
from tokenbook_console.terminal.output import OutputFormat, format_dollars, print_line, print_records, print_table
lazy from tokenbook_ledger.budgets.descriptions import (
    describe_change,
    describe_period,
    describe_scope,
    format_text_fields,
)
lazy from tokenbook_ledger.budgets.results import BudgetDefinitions, BudgetHistory, BudgetReport
lazy from tokenbook_schemas.rules import Budget

_STATE_FIELDS = (
    *("name", "tenant", "feature", "period", "spent_usd", "limit_usd", "spent_is_partial", "resets_at"),
    *("user_id", "billed_cost_usd", "estimated_cost_usd", "assumed_cost_usd"),
)
_AMOUNT_HEADERS = ("billed", "estimated", "limit", "used")


def print_report(report: BudgetReport, output_format: OutputFormat) -> None:
    if output_format != OutputFormat.table:
        print_records(report, report.rows, _STATE_FIELDS, output_format)
        return
    rows = (
        [
            *(row.name, describe_scope(row), describe_period(row)),
            output.format_lower_bound(row.billed_cost_usd, row.spent_is_partial),
            format_dollars(row.spent_usd - row.billed_cost_usd or None),
            format_dollars(row.limit_usd),
            f"{int(round(row.used * 100, 6))}%",
        ]
        for row in report.rows
    )
    print_table(["budget", "for", "period", *_AMOUNT_HEADERS], rows, _AMOUNT_HEADERS)
    _print_footer(report.truncated, report.problems)
    if any(row.spent_is_partial for row in report.rows):
        reasons = report.partial_reasons or ["some calls have no price, or no reported usage"]
        print_line(f"≥ marks a lower bound: {'; '.join(reasons)}.")
    output.print_freshness(report.data_through)


def print_definitions(definitions: BudgetDefinitions, output_format: OutputFormat) -> None:
    if output_format != OutputFormat.table:
        records = (format_text_fields(row.budget) | {"source": row.source} for row in definitions.rows)
        print_records(definitions, records, [*Budget.model_fields, "source"], output_format)
        return
    rows = [
        [
            *(row.budget.name, describe_scope(row.budget), describe_period(row.budget)),
            format_dollars(row.budget.limit_usd),
            f"{row.source}, not applied" if row.problem else row.source,
        ]
        for row in definitions.rows
    ]
    if rows:
        print_table(["budget", "for", "period", "limit", "source"], rows, ["limit"])
    else:
        print_line("No budget matches. `tokenbook budgets set` creates one.")
    _print_footer(definitions.truncated, definitions.problems)


def print_history(history: BudgetHistory, output_format: OutputFormat) -> None:
    records = (dict(row) | {"at": f"{row.at:%FT%T}Z", "change": describe_change(row)} for row in history.rows)
    print_records(history, records, ["at", "actor", "name", "change"], output_format)
    if output_format == OutputFormat.table:
        _print_footer(history.truncated, [])


def _print_footer(is_truncated: bool, problems: list[str]) -> None:
    if is_truncated:
        print_line("The list is truncated. Raise --limit, or pass --offset.")
    for problem in problems:
        print_line(f"Problem: {problem}")
