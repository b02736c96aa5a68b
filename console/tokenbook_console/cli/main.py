"""Assembles the commands, and converts `UserError` to exit status 2."""

import sys
from importlib import import_module
from typing import Annotated, Any, override
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

from tokenbook_console.terminal.output import escape_control_characters
from tokenbook_ledger.errors import UserError
lazy from tokenbook_ledger.storage.disk import is_disk_full_error

_HELP_SECTIONS = frozendict(
    {
        "Services and producers": "demo up worker serve migrate gateway run ship",
        "Reports": "report runs trace sql export",
        "Alerts, analysis and estimates": "alerts budgets rag estimate",
        "Pricing and billing": "rates reconcile bills close import-batch",
        "Corrections": "retag erase corrections",
        "Maintenance": "doctor dead-letters verify tokens",
    }
)
_COMMANDS_BY_MODULE = frozendict(
    alerts="alerts",
    billing="reconcile bills",
    budgets="budgets",
    closing="close",
    corrections="retag erase corrections",
    demo="demo",
    estimate="estimate",
    export="export",
    maintenance="doctor dead-letters verify import-batch",
    rag="rag",
    rates="rates",
    roles="up worker serve migrate",
    runs="runs",
    spend="report sql",
    tokens="tokens",
    traces="trace",
)
_GROUP_MODULES = ("alerts", "budgets", "rates", "tokens")


class _SectionedGroup(TyperGroup):
    @override
    def list_commands(self, ctx: Any) -> list[str]:
        section_by_command = {name: title for title, names in _HELP_SECTIONS.items() for name in names.split()}
        for name, command in self.commands.items():
            command.rich_help_panel = section_by_command.get(name)  # type: ignore[attr-defined]
        return list(dict.fromkeys([*section_by_command, *self.commands]))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(version("tokenbook"))
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


def handle_global_options(_: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """A ledger of LLM spend that agrees with the provider's invoice."""


def build_app(command: str = "") -> typer.Typer:
    """Import only the module that defines `command`, to shorten start-up. Import all of them if none does."""
    # Tracebacks must not show local variables: they contain tokens and passwords.
    app = typer.Typer(cls=_SectionedGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(handle_global_options)
    matches = [module for module, commands in _COMMANDS_BY_MODULE.items() if command in commands.split()]
    for module in matches or _COMMANDS_BY_MODULE:
        app.add_typer(import_module(f"{__package__}.{module}").app, name=module if module in _GROUP_MODULES else None)
    # `launch` runs these, because they also work without the server extra. They are registered for the help text.
    app.command("gateway", help="Run a reverse proxy that meters clients in any language.")(lambda: None)
    app.command("run", help="Meter a Python program without editing it: tokenbook run -- python app.py")(lambda: None)
    app.command("ship", help="Send the pending events in a journal directory, once or as a sidecar.")(lambda: None)
    return app


def main() -> None:
    try:
        build_app(*sys.argv[1:2])(prog_name="tokenbook")
    except UserError as error:
        _exit_with_error(str(error))
    except Exception as error:
        if not is_disk_full_error(error):
            raise
        _exit_with_error(f"The disk is full. Free space on it, and run the command again.\n{error}")


def _exit_with_error(message: str) -> None:
    print("Error:", "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    sys.exit(2)
