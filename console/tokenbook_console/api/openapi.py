"""Completes the OpenAPI document with what FastAPI cannot derive: bodies that routes parse, and shared text."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from tokenbook_ledger.reporting.dimensions import DIMENSION_NAMES
from tokenbook_ledger.reporting.filters import COST_GAP
from tokenbook_schemas.event import UsageEvent
from tokenbook_schemas.rules import Budget

type Schema = dict[str, Any]

EXAMPLES_KEY = "x-codeSamples"
_REF_TEMPLATE = "#/components/schemas/{model}"
_EVENT_RESULT_MODELS = ("StoredEvent", "FeedEntry")
_FILTER_PARAMETER = frozendict(
    {
        "name": "filters",
        "in": "query",
        "style": "form",
        "explode": True,
        "schema": {"type": "object", "additionalProperties": {"type": "string"}},
        "description": (
            "Every other parameter is a filter, as in `tenant=acme` or `tags.plan=free`. Repeat it to accept several"
            " values. `NAME!=VALUE` excludes a value. The names are `tags.KEY`, "
            + ", ".join(f"`{name}`" for name in (*DIMENSION_NAMES, COST_GAP))
            + "."
        ),
    }
)


def describe_lines_body(media_type: str, model: type[UsageEvent | Budget], description: str) -> Schema:
    """Build the `openapi_extra` of a route whose body has one `model` on each line."""
    schema = {"$ref": _REF_TEMPLATE.format(model=_get_line_model_name(model))}
    return {"requestBody": {"required": True, "description": description, "content": {media_type: {"schema": schema}}}}


def describe_upload_body(description: str, *, is_required: bool) -> Schema:
    """Build the `openapi_extra` of a route that reads the files of a multipart form."""
    file_list = {"type": "array", "items": {"type": "string", "format": "binary"}, "description": description}
    schema = {"type": "object", "properties": {"file": file_list}, "required": ["file"] * is_required}
    return {"requestBody": {"required": is_required, "content": {"multipart/form-data": {"schema": schema}}}}


def complete_document(document: Schema) -> None:
    """Modify `document` in place. Calling this again changes nothing."""
    models = document["components"]["schemas"]
    for model in (UsageEvent, Budget):
        schema = model.model_json_schema(ref_template=_REF_TEMPLATE)
        for name, definition in (schema.pop("$defs", {}) | {_get_line_model_name(model): schema}).items():
            models.setdefault(name, definition)
    for model_name, model_schema in models.items():
        event_fields = models[UsageEvent.__name__]["properties"] if model_name in _EVENT_RESULT_MODELS else {}
        for name, field in model_schema.get("properties", {}).items():
            if description := _load_texts()["fields"].get(name) or event_fields.get(name, {}).get("description"):
                field.setdefault("description", description)
    for operations in document["paths"].values():
        for operation in operations.values():
            _complete_operation(operation)


def _complete_operation(operation: Schema) -> None:
    texts, parameters = _load_texts(), operation.get("parameters", [])
    for parameter in parameters:
        if description := texts["parameters"].get(parameter["name"]):
            parameter.setdefault("description", description)
    names = {parameter["name"] for parameter in parameters}
    if "group_by" in names and _FILTER_PARAMETER["name"] not in names:
        parameters.append(dict(_FILTER_PARAMETER))
    if example := texts["examples"].get(operation["operationId"]):
        operation[EXAMPLES_KEY] = [{"lang": "Shell", "source": example}]


def _get_line_model_name(model: type[UsageEvent | Budget]) -> str:
    """Responses contain a `Budget` too, whose schema differs from that of a request."""
    return "BudgetLine" if model is Budget else model.__name__


@cache
def _load_texts() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("openapi.toml").read_text("utf-8"))
