"""`report` and `sql`, and the options and output that other spend commands share."""

import re
import sys
from base64 import b64decode
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.views.csv_rows import print_csv_with_notes
from tokenbook_console.terminal import output
from tokenbook_console.terminal.output import FormatOption, OutputFormat, format_dollars, format_lower_bound, print_line
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting.filters import build_filter_key, parse_filter_key
from tokenbook_ledger.reporting.results import SqlResult, UsageReport, UsageRow, UsageSummary

app = typer.Typer()

FromOption = Annotated[str | None, typer.Option("--from", help="A month, date or time; UTC unless stated.")]
ToOption = Annotated[str | None, typer.Option("--to", help="Exclusive.")]
SinceOption = Annotated[str | None, typer.Option(help="A duration such as 15m or 7d; replaces --from.")]
GroupByOption = Annotated[list[str] | None, typer.Option(help="Comma-separated: fields, tags.NAME, hour, day, month.")]
WhereOption = Annotated[
    list[str] | None, typer.Option("--where", "--filter", help="FIELD=VALUE or FIELD!=VALUE; may be repeated.")
]

_DEFAULT_TABLE_ROWS = 100
# Filters are sent in the same query string as these parameters.
_RESERVED_PARAMETERS = ("group_by", "from", "to", "since", "compare", "limit", "format")
_NUMERIC_TYPE_PATTERN = re.compile(r"(Nullable\()?(U?Int|Float|Decimal)")
_TOKEN_COLUMNS = frozendict(
    input="billed_input_tokens", cached="billed_cache_read_tokens", output="billed_output_tokens"
)
_GAP_LABELS = frozendict(
    unpriced_calls="unpriced",
    missing_usage_calls="missing",
    partial_usage_calls="partial",
    approximate_calls="approximate",
)


def parse_group_by(arguments: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.strip() for names in arguments for name in names.split(",") if name.strip()))


def parse_filters(where: Sequence[str] | None) -> dict[str, list[str]]:
    filters = defaultdict(list)
    for term in where or ():
        name, equals, value = term.partition("=")
        if not equals:
            raise UserError(f"--where takes FIELD=VALUE or FIELD!=VALUE, not {term!r}.")
        name, is_negated = parse_filter_key(name.strip())
        if (name := name.strip()) in _RESERVED_PARAMETERS:
            raise UserError(f"{name} is not a field. Use its option, or tags.{name} for a tag of that name.")
        filters[build_filter_key(name, is_negated=is_negated)].append(value)
    return filters


@app.command("report")
@inject_api_client
def report_spend(
    api: ApiClient,
    by: GroupByOption = None,
    start: FromOption = None,
    end: ToOption = None,
    since: SinceOption = None,
    where: WhereOption = None,
    compare: Annotated[str | None, typer.Option(help="Compare with the period this much earlier, such as 1d.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Rows to show; 100 in a table. Totals cover all.")] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Show spend, grouped by tenant by default."""
    names = parse_group_by(by or ["tenant"])
    limit = limit or (_DEFAULT_TABLE_ROWS if output_format == OutputFormat.table else None)
    params = {"group_by": names, "from": start, "to": end, "since": since, "compare": compare, "limit": limit}
    with show_progress("Querying usage"):
        report = api.get(UsageReport, "/v1/usage", parse_filters(where) | params)
    print_spend(report, report.rows, names, output_format)


@app.command("sql")
@partial(inject_api_client, owner_only=True)  # /v1/sql is not served over TCP
def execute_sql(
    api: ApiClient,
    query: Annotated[str, typer.Argument(help="ClickHouse SQL, or - to read it from standard input.")],
    write: Annotated[bool, typer.Option("--write", help="Allow a statement that changes the ledger.")] = False,
    timeout: Annotated[
        int | None, typer.Option(min=1, metavar="SECONDS", help="The time limit. Default: 60, or a day with --write.")
    ] = None,
    output_format: FormatOption = OutputFormat.table,
) -> None:
    """Run SQL on usage_events, usage_hourly, usage_daily and usage_metrics."""
    statement = {"sql": sys.stdin.read() if query == "-" else query, "write": write, "timeout_seconds": timeout}
    with show_progress("Running"):
        result = api.post(SqlResult, "/v1/sql", statement)
    if result.columns is None or result.data is None:
        sys.stdout.buffer.write(b64decode(result.base64 or ""))
        return
    header = [column.name for column in result.columns]
    numeric_columns = [column.name for column in result.columns if _NUMERIC_TYPE_PATTERN.match(column.type)]
    if output_format == OutputFormat.json:
        output.print_json({"rows": [dict(zip(header, row, strict=True)) for row in result.data]})
    elif output_format == OutputFormat.csv:
        output.print_csv(header, result.data, numeric_columns)
    else:
        rows = [["NULL" if cell is None else cell for cell in row] for row in result.data]
        output.print_table(header, rows, numeric_columns)


def print_spend(
    summary: UsageSummary, rows: Sequence[UsageRow], group_by: Sequence[str], output_format: OutputFormat
) -> None:
    if output_format == OutputFormat.json:
        output.print_json(summary)
    elif output_format == OutputFormat.csv:
        measures = list(summary.total.model_dump(include=set(UsageRow.model_fields)))
        print_csv_with_notes(
            group_by, measures, rows, (f"Partial: {reason}." for reason in summary.total.partial_reasons)
        )
    else:
        format_measures = partial(_format_measures, shows_refusals=summary.total.refused_calls > 0)
        totals = format_measures(summary.total)
        labels = list(group_by) or [""]
        keys = ([row[name] or "(none)" for name in group_by] or ["(none)"] for row in rows)
        lines = [[*key, *format_measures(row).values()] for key, row in zip(keys, rows, strict=True)]
        footer = ["total", *[""] * (len(labels) - 1), *totals.values()]
        output.print_table([*labels, *totals], lines, set(totals) - {"gaps"}, footer)
        print_caveats(summary)


def print_caveats(summary: UsageSummary) -> None:
    total = summary.total
    print_line()
    if summary.truncated:
        print_line("Some rows are not shown; the total covers them all.")
    print_line(f"Covers: {', '.join(summary.covers) or 'no events'}. Estimates are never added to billed.")
    output.print_freshness(summary.data_through)
    if total.cost_is_partial:
        print_line(f"Partial, so billed is a lower bound: {'; '.join(total.partial_reasons)}.")
    if total.previous_partial_reasons:
        print_line(f"The earlier period is partial: {'; '.join(total.previous_partial_reasons)}.")
    if total.refused_calls:
        print_line("Refused calls were never sent; rapid retries are sampled. See `--by error_type,tags.refused_by`.")
    if total.cost_is_approximate:
        print_line("Approximate: some calls have a fallback price. See `tokenbook report --by model,price_basis`.")


def _format_measures(row: UsageRow, *, shows_refusals: bool) -> dict[str, str]:
    cells = {"calls": f"{row.calls:,}"} | ({"refused": f"{row.refused_calls:,}"} if shows_refusals else {})
    cells |= {title: f"{getattr(row, name):,}" for title, name in _TOKEN_COLUMNS.items()}
    is_unpriced = row.unpriced_calls and not row.billed_cost_usd
    cells["billed"] = "unpriced" if is_unpriced else format_lower_bound(row.billed_cost_usd, row.cost_is_partial)
    cells["estimated"] = f"~{format_dollars(row.estimated_cost_usd)}" if row.estimated_cost_usd else ""
    if row.previous_billed_cost_usd is not None:
        cells["before"] = format_lower_bound(row.previous_billed_cost_usd, bool(row.previous_cost_is_partial))
        cells["change"] = str(row.get_change())
    gaps = [f"{count:,} {label}" for name, label in _GAP_LABELS.items() if (count := getattr(row, name))]
    return cells | {"gaps": ", ".join(gaps)}
