"""Every command's parameters, read from the parsers that the entry point builds. Help text is not pinned."""

import argparse
import runpy
import sys
import typing
from enum import Enum

import pytest
from typer.core import TyperGroup

from tests.contract.snapshot import assert_snapshot


class ParserCaptured(BaseException):
    """Stops the entry point before it parses arguments. `args[0]` is the parser."""


def capture_parser(monkeypatch, parser_class, method_name, *arguments):
    def raise_parser(parser, *_, **__):
        raise ParserCaptured(parser)

    monkeypatch.setattr(parser_class, method_name, raise_parser)
    # The entry point calls `find_spec("faust")`, which raises ValueError once another test has imported Faust.
    monkeypatch.delitem(sys.modules, "faust", raising=False)
    monkeypatch.setattr(sys, "argv", ["tokenbook", *arguments])
    with pytest.raises(ParserCaptured) as captured:
        runpy.run_module("tokenbook_console", run_name="__main__")
    return captured.value.args[0]


def format_type(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return "|".join(map(str, typing.get_args(annotation)))
    if typing.get_origin(annotation) is list:
        return format_type(typing.get_args(annotation)[0])
    return "|".join(member.value for member in annotation) if issubclass(annotation, Enum) else annotation.__name__


def format_attributes(**attributes):
    """Omits attributes that are None or False."""
    values = {name: value.value if isinstance(value, Enum) else value for name, value in attributes.items()}
    return " ".join(f"{name}={value}" for name, value in values.items() if value is not None and value is not False)


def describe_commands(command, path):
    """Yields each command's path and parameters. An argument is keyed by position, since users never type its name."""
    parameters = {}
    for kind in ("argument", "option"):
        for index, parameter in enumerate(param for param in command.params if param.param_type_name == kind):
            name = " ".join([*parameter.opts, *parameter.secondary_opts]) if kind == "option" else f"argument {index}"
            parameters[name] = format_attributes(
                type=format_type(parameter.type_descriptor.annotation),
                default=parameter.default,
                required=parameter.required,
                repeatable=parameter.multiple or parameter.nargs == -1,
                min=parameter.min,
                max=parameter.max,
                envvar=parameter.envvar,
            )
    if getattr(command, "invoke_without_command", False):
        parameters["subcommand"] = "optional"
    yield path, parameters
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_commands(subcommand, f"{path} {name}")


def test_cli_console_commands(monkeypatch):
    root = capture_parser(monkeypatch, TyperGroup, "main")
    assert_snapshot("cli.console", dict(describe_commands(root, "tokenbook")))


@pytest.mark.parametrize("command", ["run", "ship"])
def test_cli_producer_commands(monkeypatch, command):
    parser = capture_parser(monkeypatch, argparse.ArgumentParser, "parse_args", command)
    arguments = [action for action in parser._actions if not action.option_strings]
    parameters = {
        " ".join(action.option_strings) or f"argument {arguments.index(action)}": format_attributes(
            type=getattr(action.type, "__name__", "bool" if action.nargs == 0 else "str"),
            default=action.default,
            nargs=action.nargs or None,
        )
        for action in parser._actions
        if action.dest != "help"
    }
    assert_snapshot(f"cli.{command}", parameters)
