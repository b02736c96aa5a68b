"""`tokenbook run -- python app.py`: meters a program without editing it."""

import argparse
import os
import re
import signal
import sys

from tokenbook.commands.options import add_destination_arguments, resolve_cli_settings

STARTUP_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def main(argv: list[str]) -> int:
    """Replace this process with the program, so signals and the exit status pass through. Returns only on failure."""
    parser = argparse.ArgumentParser(
        prog="tokenbook run",
        usage="%(prog)s [options] -- COMMAND [ARG ...]",
        description="Meter a Python program, and every Python process that it starts, without editing it.",
    )
    parser.add_argument("--service", help="the service to attribute calls to (TOKENBOOK_SERVICE)")
    parser.add_argument("--environment", help="the environment label, such as production (TOKENBOOK_ENVIRONMENT)")
    add_destination_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a command, as in: tokenbook run -- python app.py")
    if flag := _find_isolation_flag(command):
        parser.error(f"python {flag} would skip the metering; drop the flag, or call tokenbook.init() in the program")
    options.journal = resolve_cli_settings(parser, options).journal  # absolute, since a child may change directory
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that
        signal.signal(signal_number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, _build_environment(options))
    except OSError as error:
        hint = f"; try: tokenbook run -- python {command[0]}" if command[0].endswith(".py") else ""
        print(f"tokenbook run: cannot run {command[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _build_environment(options: argparse.Namespace) -> dict[str, str]:
    environment = dict(os.environ)
    if options.url:
        environment.pop("TOKENBOOK_KAFKA", None)
    for name in ("service", "environment", "kafka", "url", "topic", "journal"):
        if value := getattr(options, name):
            environment[f"TOKENBOOK_{name.upper()}"] = value
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (STARTUP_DIRECTORY, environment.get("PYTHONPATH"))))
    return environment


def _find_isolation_flag(command: list[str]) -> str | None:
    if os.path.basename(command[0]).startswith("python"):
        for argument in command[1:]:
            if re.match(r"-[bBdiOPqRsuvx]*[EIS]", argument):
                return argument
            if not argument.startswith("-") or argument[1:2] in ("c", "m"):
                break
    return None
