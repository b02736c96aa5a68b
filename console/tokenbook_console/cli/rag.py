import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tokenbook_console.cli import spend
from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.views import rag as rag_views
from tokenbook_console.terminal.output import FormatOption, OutputFormat, print_json, print_line
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.config_files import read_text
from tokenbook_ledger.rag import results
lazy from tokenbook_schemas.rag_settings import MAX_SETTINGS_BYTES, RagSettings

type _ReportPrinter[T] = Callable[[T, Sequence[str]], None]


class _DefaultCommandGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_subcommand = args and (args[0] == "--help" or not args[0].startswith("-"))
        return super().parse_args(ctx, args if has_subcommand else ["overview", *args])


rag_app = typer.Typer(cls=_DefaultCommandGroup, help="Show prompt segments, cost per answer and advice.")
app = typer.Typer()
app.add_typer(rag_app, name="rag")


def _register_report_command[T: results.RagReport](
    name: str, path: str, report_type: type[T], default_by: Sequence[str] | None = None
) -> Callable[[_ReportPrinter[T]], None]:
    """The decorated function prints the table format. There is no `--by` option if `default_by` is None."""

    def register_printer(print_report: _ReportPrinter[T]) -> None:
        def run_report(
            api: ApiClient,
            by: spend.GroupByOption = None,
            start: spend.FromOption = None,
            end: spend.ToOption = None,
            since: spend.SinceOption = None,
            where: spend.WhereOption = None,
            output_format: FormatOption = OutputFormat.table,
        ) -> None:
            group_by = spend.parse_group_by(by or ()) or spend.parse_group_by(default_by or ())
            params = {"group_by": group_by, "from": start, "to": end, "since": since}
            with show_progress("Querying the ledger"):
                report = api.get(report_type, f"/v1/rag{path}", spend.parse_filters(where) | params)
            if output_format == OutputFormat.json:
                print_json(report)
                return
            printer = print_report if output_format == OutputFormat.table else rag_views.print_report_csv
            printer(report, group_by)
            file = sys.stdout if output_format == OutputFormat.table else sys.stderr
            if report.retained_from:
                print(f"Raw events before {report.retained_from:%Y-%m-%d} have expired, and are omitted.", file=file)
            if report.default_from:
                note = f"The period defaults to the ledger's last 30 days, from {report.default_from:%Y-%m-%d}."
                print(note, "For a longer period, pass --from.", file=file)

        if default_by is None:
            signature = inspect.signature(run_report)
            parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "by"]
            run_report.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        rag_app.command(name, help=print_report.__doc__)(inject_api_client(run_report))

    return register_printer


@_register_report_command("overview", "", results.RagOverview, default_by=["day"])
def show_overview(report: results.RagOverview, group_by: Sequence[str]) -> None:
    """Show segments, answers and advice together. This is the default command. --by groups the segments."""
    rag_views.print_segments(report.segments, group_by)
    print_line()
    rag_views.print_answers(report.answers, show_all=False)
    print_line()
    rag_views.print_advice(report.advice, show_all=False)


@_register_report_command("segments", "/segments", results.SegmentReport, default_by=["day"])
def show_segments(report: results.SegmentReport, group_by: Sequence[str]) -> None:
    """Show the input shares of system, tools, history, chunks, question and framing. --by defaults to day."""
    rag_views.print_segments(report, group_by)


@_register_report_command("answers", "/answers", results.AnswerCostReport, default_by=[])
def show_answers(report: results.AnswerCostReport, _: Sequence[str]) -> None:
    """Show cost per answer and per correct answer, by k, chunk_size, rerank_depth and prompt_version, or by --by."""
    rag_views.print_answers(report, show_all=True)


@_register_report_command("advice", "/advice", results.AdviceReport)
def show_advice(report: results.AdviceReport, _: Sequence[str]) -> None:
    """Show recommended changes and their evidence, ranked by estimated saving per month."""
    rag_views.print_advice(report.advice, show_all=True)


@_register_report_command("calibrate", "/calibration", results.CalibrationReport)
def show_calibration(report: results.CalibrationReport, _: Sequence[str]) -> None:
    """Check the token counter against the totals that providers reported."""
    rag_views.print_calibration(report.rows)


@rag_app.command("settings")
@inject_api_client
def show_or_set_settings(
    api: ApiClient,
    file: Annotated[Path | None, typer.Argument(help="A TOML file that replaces the stored one.")] = None,
) -> None:
    """Show or set the steps that each workflow expects, and cache minimums and lifetimes."""
    if file is None:
        files = api.get(results.RagSettingsFiles, "/v1/rag/settings")
        built_in_comments = [f"# {line.removeprefix('# ')}".rstrip() for line in files.built_in.splitlines()]
        for line in [*files.text.expandtabs().splitlines(), "", "# Built in:", *built_in_comments]:
            print_line(line)
        return
    settings = api.request(RagSettings, "PUT", "/v1/rag/settings", json={"text": read_text(file, MAX_SETTINGS_BYTES)})
    print_line(f"Applied. Workflows: {', '.join(settings.workflows) or 'none'}. Cache rules: {len(settings.cache)}.")
