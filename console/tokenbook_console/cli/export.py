import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Annotated

import typer

from tokenbook_console.cli.client import ApiClient, inject_api_client
from tokenbook_console.cli.spend import FromOption, SinceOption, ToOption, WhereOption, parse_filters
from tokenbook_console.terminal.progress import show_progress
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting.export_format import ExportFormat

app = typer.Typer()


@app.command("export")
@inject_api_client
def export_ledger(
    api: ApiClient,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option("--format", case_sensitive=False, help="CSV, unless the file ends in .parquet."),
    ] = None,
    start: FromOption = None,
    end: ToOption = None,
    since: SinceOption = None,
    where: WhereOption = None,
) -> None:
    """Write events as CSV or Parquet, or daily totals with FOCUS columns."""
    has_parquet_suffix = output and output.suffix.lower() == ".parquet"
    export_format = export_format or (ExportFormat.parquet if has_parquet_suffix else ExportFormat.csv)
    if export_format == ExportFormat.parquet and not output and sys.stdout.isatty():
        raise UserError("Parquet is a binary format. Name a file with --output.")
    params = parse_filters(where) | {"format": export_format.value, "from": start, "to": end, "since": since}
    with api.stream("GET", "/v1/export", params) as response, _open_output_file(output) as file:
        progress = show_progress(lambda: f"Exported {response.num_bytes_downloaded / 1e6:,.0f} MB")
        with nullcontext() if file.isatty() else progress:
            file.writelines(response.iter_bytes())


@contextmanager
def _open_output_file(path: Path | None) -> Iterator[IO[bytes]]:
    """A regular file is written as `<path>.partial`, and renamed only when it is complete."""
    if path is None:
        yield sys.stdout.buffer
        return
    is_stream = path.exists() and not path.is_file()
    partial_path = path if is_stream else path.with_name(f"{path.name}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
        if not is_stream:
            partial_path.replace(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        if not is_stream:
            partial_path.unlink(missing_ok=True)
