"""Describes the validation errors of a rule, budget or channel. A description never includes the value."""

from typing import Any

from pydantic import BaseModel, ValidationError

from tokenbook_schemas.hints import format_choices_hint

_KEY_SYNONYMS = frozendict({"for": "hold", "threshold": "above", "filter": "where", "by": "group_by", "type": "kind"})
_CAUSES_BY_ERROR_TYPE = frozendict(
    missing="this key is required",
    decimal_parsing="write a plain number, such as 25 or 0.05",
    decimal_type="write a plain number, such as 25 or 0.05",
    int_type="write whole numbers, such as 80 for 80%",
    dict_type='write a table, such as { tenant = "acme" }',
    string_pattern_mismatch="use up to 100 letters, digits, spaces and . : / - _",
)


def list_errors(validation_error: ValidationError) -> list[Any]:
    """Omit the `too_short` error that pydantic adds for a list whose only item is invalid."""
    return [error for error in validation_error.errors() if error["type"] != "too_short" or not error["input"]]


def describe_entry_error(error: Any, key: str | None, model: type[BaseModel]) -> str:
    """Return the `key` of an entry of `model`, and the cause. Without `key`, the cause names it."""
    if key is None:
        return describe_cause(error)
    if error["type"] == "extra_forbidden":
        synonym = _KEY_SYNONYMS.get(key)
        hint = format_choices_hint(synonym if synonym in model.model_fields else key, tuple(model.model_fields))
        return f"{key[:100]}: unknown key. {hint}"
    if (key, error["type"]) == ("billing_day", "int_type"):
        return f"{key}: write a whole number from 1 to 31."
    return f"{key}: {describe_cause(error)}"


def describe_cause(error: Any) -> str:
    message: str = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    cause = _CAUSES_BY_ERROR_TYPE.get(error["type"], message)
    return cause if cause.endswith((".", "?")) else f"{cause}."
