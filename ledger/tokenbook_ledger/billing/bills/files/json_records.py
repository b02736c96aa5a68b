"""Flattens JSON into records. Accepts plain rows, and the pages of time buckets that admin APIs and OpenAI export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenbook_ledger.errors import UserError

# Numbers stay strings, so that money never passes through a float.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)
_NON_WHITESPACE_PATTERN = re.compile(r"\S")


def parse_json_records(text: str) -> list[dict[str, Any]]:
    """Parse one JSON document, or several consecutive ones as in JSON Lines."""
    records, offset = [], 0
    try:
        while start := _NON_WHITESPACE_PATTERN.search(text, offset):
            document, offset = _DECODER.raw_decode(text, start.start())
            records += [dict(_flatten_record(row)) for row in _iter_rows(document)]
    except (ValueError, RecursionError) as error:
        raise UserError(f"The JSON is invalid or truncated: {error}") from None
    if isinstance(document, dict) and document.get("has_more") is True:
        raise UserError("The last page has `has_more` set, so the bill is incomplete. Add the pages that follow it.")
    return records


def _iter_rows(document: Any) -> Iterator[dict[str, Any]]:
    match document:
        case [*items] | {"data": [*items]}:
            for item in items:
                yield from _iter_rows(item)
        case {"results": [*results]}:
            bucket = {name: value for name, value in document.items() if name != "results"}
            yield from (bucket | result for result in results or [{}] if isinstance(result, dict))
        case dict():
            yield document


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value) if isinstance(value, list) else value
