"""Finds a limit that a statement's own SETTINGS clause would raise. The clause overrides the client's settings.

This guards against a mistake, such as a clause copied from an example. It is not access control.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenbook_ledger.errors import UserError

_HINTS = frozendict(
    max_memory_usage="start the console with a higher TOKENBOOK_QUERY_MEMORY_MIB",
    max_temporary_data_on_disk_size_for_query="start the console with a higher TOKENBOOK_QUERY_MEMORY_MIB",
    max_execution_time="pass --timeout",
    max_result_bytes="start the console with a higher TOKENBOOK_QUERY_RESULT_MIB",
    max_result_rows="start the console with a higher TOKENBOOK_QUERY_RESULT_ROWS",
)
_STRING = r"'(?:[^'\\]|\\.)*+'"
# The first three alternatives consume the strings and comments, in which an assignment is only text.
_TOKEN = re.compile(
    rf"{_STRING}|--[^\n]*|/\*.*?\*/"
    rf"|\b(?P<name>{'|'.join(_HINTS)}|log_comment)[`\"]?\s*=\s*(?P<value>{_STRING}|[\w.+-]*)",
    re.DOTALL,
)
_PROFILE_STATEMENT = re.compile(r"(CREATE|ALTER)\s+(USER|ROLE|(SETTINGS\s+)?PROFILE)\b", re.IGNORECASE)


def reject_raised_limits(sql: str, settings: Mapping[str, Any]) -> None:
    """Raise `UserError` unless each limit of `settings` that `sql` assigns gets a positive number that is no higher."""
    if _PROFILE_STATEMENT.match(sql):
        return
    for name, value in (match.group("name", "value") for match in _TOKEN.finditer(sql) if match["name"] in settings):
        if name == "log_comment":
            raise UserError("The query sets log_comment, by which the embedded engine cancels it. Remove the setting.")
        if not 0 < _parse_number(value) <= settings[name]:
            raise UserError(
                f"The query sets {name} = {value}, but may only lower it to a number from 1 to {settings[name]}."
                f" To raise the limit, remove the setting and {_HINTS[name]}."
            )


def _parse_number(literal: str) -> float:
    """Return 0, which means no limit, for a value such as `DEFAULT` or `'10G'`."""
    try:
        return float(literal.strip("'"))
    except ValueError:
        return 0
