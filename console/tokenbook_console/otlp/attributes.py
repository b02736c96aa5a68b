"""Reads a span attribute that has several aliases. The first valid alias is used; values are never summed."""

import math
from contextlib import suppress
from typing import Any

from tokenbook.dialects.values import parse_json, to_label
from tokenbook_console.otlp.wire import Attributes


def get_string(attributes: Attributes, *names: str) -> str | None:
    for name in names:
        if name in attributes and (label := to_label(attributes[name])):
            return label
    return None


def get_int(attributes: Attributes, *names: str) -> int | None:
    """Also accept floats and strings. Skip NaN, which JavaScript emitters send for an unknown count."""
    for name in names:
        if name in attributes and not isinstance(attributes[name], bool):
            with suppress(ValueError, TypeError, OverflowError):
                return math.floor(float(attributes[name]))
    return None


def is_true(attributes: Attributes, *names: str) -> bool:
    """Whether any of `names` is true. Some emitters send a boolean as text."""
    return any(attributes.get(name) in (True, "true", "True") for name in names)


def parse_json_attribute(attributes: Attributes, name: str) -> Any:
    """Return None if the attribute is absent or is not JSON, as after its truncation to `MAX_VALUE_CHARS`."""
    text = attributes.get(name)
    return parse_json(text.encode()) if isinstance(text, str) else None
