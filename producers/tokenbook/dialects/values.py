"""Coerces response values, which may be absent, null or of the wrong type, to values that an event accepts."""

import json
import re
from decimal import Context, Decimal
from functools import reduce
from typing import Any

from pydantic_core import from_json

from tokenbook_schemas.limits import MAX_COST_USD, MAX_COUNT, MAX_LABEL_CHARS

type Json = dict[str, Any]
type EventFields = dict[str, Any]
"""A subset of an event's fields."""

_EMPTY_DICT: Json = {}
_DECIMAL_CONTEXT = Context(prec=60)  # the host program may have lowered the precision of the default context
_ERROR_CODE = re.compile(r"[A-Za-z][A-Za-z_.]{0,63}")


def parse_json(raw: bytes) -> Any:
    """Return None if `raw` is not valid JSON."""
    try:
        return from_json(raw)
    except ValueError:
        pass
    try:  # models can emit a lone surrogate, which only the standard library's parser accepts
        return json.loads(raw.decode(errors="replace"))
    except ValueError, RecursionError:
        return None


def as_dict(value: object) -> Json:
    """Do not modify the result: the empty dict is shared."""
    return value if type(value) is dict else _EMPTY_DICT


def as_dict_list(value: object) -> list[Json]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def to_quantity(value: Any) -> float:
    return value if type(value) in (int, float) and 0 <= value <= MAX_COUNT else 0


def to_optional_count(value: Any) -> int | None:
    """Some providers send counts as floats, and protobuf serializes 64-bit integers as strings."""
    if type(value) is int:
        return value if 0 <= value <= MAX_COUNT else None
    if type(value) is str:
        return int(value) if value.isdecimal() and len(value) <= 12 else None
    return int(value) if type(value) is float and 0 <= value <= MAX_COUNT else None


def to_count(value: Any) -> int:
    return (to_optional_count(value) or 0) if value else 0


def to_label(value: object) -> str | None:
    if type(value) is not str or not value:
        return None
    text = value[:MAX_LABEL_CHARS]
    return text if text.isascii() else text.encode(errors="replace").decode()


def sum_usd(*amounts: Any, scale: int = 0) -> str | None:
    """Return the sum of the numeric `amounts`, times `10 ** scale`, without rounding the provider's digits."""
    valid = [Decimal(repr(amount)) for amount in amounts if type(amount) in (int, float) and 0 <= amount < 1e30]
    if not valid:
        return None
    total = _DECIMAL_CONTEXT.scaleb(reduce(_DECIMAL_CONTEXT.add, valid), scale)
    return f"{total:f}" if total <= MAX_COST_USD else None


def extract_error_code(error: object) -> str | None:
    """Accept only a single identifier, since free text can quote the prompt or the API key."""
    for key in ("code", "status", "type"):
        code = as_dict(error).get(key)
        if type(code) is str and code != "error" and _ERROR_CODE.fullmatch(code):
            return code
    return None
