"""Confirms an audited change, and follows the job that writes it."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tokenbook_console.cli.client import ApiClient, parse_result
from tokenbook_console.terminal.output import OutputFormat
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.rates import results
from tokenbook_ledger.results import ResultModel

REASON_HELP = "The reason to record in the audit trail."
NOT_CONFIRMED_MESSAGE = "Nothing was written. To write, run this again with --yes and --reason."
ReasonOption = Annotated[str | None, typer.Option(help=REASON_HELP)]
YesOption = Annotated[bool, typer.Option("--yes", help="Write without confirmation. Requires --reason.")]


def check_reason(yes: bool, reason: str | None) -> None:
    if yes and not reason:
        raise UserError("--yes needs --reason, for the audit trail.")


def confirm_on_terminal(question: str) -> bool:
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def read_reason() -> str:
    return str(typer.prompt("Reason, for the audit trail", err=True))


def print_outcome(text: str, output_format: OutputFormat) -> None:
    """Only a table shares standard output with prose."""
    print(text, file=sys.stdout if output_format == OutputFormat.table else sys.stderr, flush=True)


def run_job[T: ResultModel](
    api: ApiClient, result_type: type[T], path: str, body: object, label: str, group: str = "rates"
) -> T:
    """Post to `/v1/GROUP/PATH`. Show a progress bar on a terminal, and otherwise one line per 10% of progress."""
    console = Console(stderr=True)
    columns = label, BarColumn(), MofNCompleteColumn(), "events", TimeRemainingColumn()
    line_type = results.RateJobLine[result_type]  # type: ignore[valid-type]
    decile = 0
    with (
        api.stream("POST", f"/v1/{group}/{path}", json=body, headers={"Accept": "application/x-ndjson"}) as response,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        task = progress.add_task(label, total=None)
        for raw_line in _split_lines(response.iter_bytes()):
            line: results.RateJobLine[T] = parse_result(line_type, raw_line)
            if line.answer is not None:
                return line.answer
            if line.done is None or line.total is None:
                raise UserError(line.detail)
            progress.update(task, completed=line.done, total=line.total)
            if not console.is_terminal and decile < (decile := 10 * line.done // line.total) < 10:
                print(f"{label}: {line.done:,} of {line.total:,} events", file=sys.stderr, flush=True)
    raise UserError(f"The console stopped before it finished. `tokenbook {group} list` shows what was recorded.")


def _split_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The HTTP client's line reader has a 1 MiB limit, and also splits at Unicode separators that a label may hold."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        if b"\n" in chunk:
            *lines, buffer = buffer.split(b"\n")
            yield from map(bytes, lines)
