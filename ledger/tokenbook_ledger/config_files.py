"""Reads and parses the user's files: rate cards, rules, settings and prompts."""

import tomllib
from collections.abc import Callable
from os import PathLike
from typing import Any

from tokenbook_ledger.errors import UserError

type FilePath = str | PathLike[str]


class TomlError(UserError):
    """The message has the line number but not the line, which may contain a secret."""


def read_text(path: FilePath, max_chars: int) -> str:
    """Return the UTF-8 content of `path`, or raise `UserError`. `path` may be a pipe, so it is read only once."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(max_chars + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if len(text) > max_chars:
        raise UserError(f"{path} has more than {max_chars:,} characters.")
    return text


def parse_toml(
    text: str, source: str, *, max_bytes: int, parse_float: Callable[[str], object] = float
) -> dict[str, Any]:
    """Raise `TomlError`, or `UserError` if `text` is too long. `source` names the text in the message."""
    if len(text.encode(errors="replace")) > max_bytes:
        limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes // 2**10} KiB"
        raise UserError(f"{source} may be at most {limit}.")
    try:
        return tomllib.loads(text.removeprefix("\ufeff"), parse_float=parse_float)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise TomlError(f"{source}: this is not valid TOML: {error}") from None
