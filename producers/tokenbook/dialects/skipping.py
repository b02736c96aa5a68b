"""A regular expression that skips a JSON array. It builds no objects, so it costs less than a parser between calls."""

from functools import reduce

MAX_SKIPPED_BYTES = 16_000
"""A parser is faster on a longer text."""
_MAX_ARRAY_DEPTH = 4
# The engine scans `[^"]` several times faster than a set of two characters.
_STRING = r'"[^"]*+(?:(?<=[^\\]\\)"[^"]*+)*+(?<!\\)"'
_OTHER = r'[^"\[\]]*+'

ARRAY_REGEX = reduce(
    lambda inner, _: rf"\[{_OTHER}(?:(?:{_STRING}|{inner}){_OTHER})*+\]", range(_MAX_ARRAY_DEPTH), "(?!)"
)
"""Ends where a valid array ends, or fails: on deep nesting, and on a quote after two backslashes."""
