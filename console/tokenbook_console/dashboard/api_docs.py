"""Converts the OpenAPI document to the context of the API reference page."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenbook_console.api.openapi import EXAMPLES_KEY, Schema

_LIMIT_TEMPLATES = frozendict(
    minimum="at least {}",
    exclusiveMinimum="more than {}",
    maximum="at most {}",
    exclusiveMaximum="less than {}",
    minLength="length at least {}",
    maxLength="length at most {}",
    minItems="at least {} items",
    maxItems="at most {} items",
    maxProperties="at most {} entries",
    pattern="matches `{}`",
)
_NESTED_SCHEMA_KEYS = frozendict(propertyNames="key", additionalProperties="value", items="item")


class TypePart(NamedTuple):
    text: str
    is_model: bool = False


class Field(NamedTuple):
    name: str
    type_parts: list[TypePart]
    is_required: bool
    limits: list[str]
    default: str | None
    description: str


class Content(NamedTuple):
    """The body of a request or a response, in one media type."""

    media_type: str
    type_parts: list[TypePart]
    fields: list[Field]


def build_reference(document: Schema) -> dict[str, Any]:
    reader = _SchemaReader(document["components"]["schemas"])
    groups = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            tag = operation.get("tags", ["other"])[0]
            groups[tag].append({"method": method.upper(), "path": path} | _describe_operation(operation, reader))
    models = {
        name: {"description": model.get("description", ""), "fields": reader.list_fields(model)}
        for name, model in sorted(reader.components.items())
        if "properties" in model
    }
    return {"info": document["info"], "groups": groups, "models": models}


def _describe_operation(operation: Schema, reader: _SchemaReader) -> dict[str, Any]:
    description, schemes = operation.get("description", ""), operation.get("security", [])
    parameters, body = defaultdict(list), operation.get("requestBody", {})
    for parameter in operation.get("parameters", []):
        # An optional parameter is omitted, never null.
        variants = [variant for variant in parameter["schema"].get("anyOf", []) if variant.get("type") != "null"]
        schema = parameter["schema"] | {"anyOf": variants, "description": parameter.get("description", "")}
        parameters[parameter["in"]].append(
            reader.build_field(parameter["name"], schema, parameter.get("required", False))
        )
    return {
        "id": operation["operationId"],
        "summary": re.split(r"\.(?:\s|$)", description)[0] or operation.get("summary", "").capitalize(),
        "description": description,
        "scopes": sorted({scope for scheme in schemes for scopes in scheme.values() for scope in scopes}),
        "examples": [example["source"] for example in operation.get(EXAMPLES_KEY, [])],
        "parameters": parameters,
        "body": {"description": body.get("description", ""), "contents": reader.list_contents(body)},
        "responses": {
            status: {"description": response["description"], "contents": reader.list_contents(response)}
            for status, response in sorted(operation["responses"].items())
        },
    }


@dataclass(frozen=True)
class _SchemaReader:
    components: dict[str, Schema]

    def list_contents(self, body: Schema) -> list[Content]:
        schemas = {media_type: content.get("schema", {}) for media_type, content in body.get("content", {}).items()}
        return [
            Content(media_type, list(self._iter_type_parts(schema)) if schema else [], self.list_fields(schema))
            for media_type, schema in schemas.items()
        ]

    def list_fields(self, schema: Schema) -> list[Field]:
        model = self._resolve_reference(schema)
        required_names = model.get("required", [])
        return [
            self.build_field(name, field, name in required_names) for name, field in model.get("properties", {}).items()
        ]

    def build_field(self, name: str, schema: Schema, is_required: bool) -> Field:
        default = None if schema.get("default") in (None, "", [], {}) else json.dumps(schema["default"])
        type_parts, limits = list(self._iter_type_parts(schema)), list(self._iter_limits(schema))
        return Field(name, type_parts, is_required, limits, default, schema.get("description", ""))

    def _resolve_reference(self, schema: Schema) -> Schema:
        return self.components[_get_component_name(schema)] if "$ref" in schema else schema

    def _iter_type_parts(self, schema: Schema) -> Iterator[TypePart]:
        target = self._resolve_reference(schema)
        if "$ref" in schema and "properties" in target:
            yield TypePart(_get_component_name(schema), is_model=True)
        elif variants := target.get("anyOf") or target.get("oneOf"):
            yield from self._join_types(variants, " or ")
        elif "enum" in target or "const" in target:
            yield TypePart(" or ".join(map(json.dumps, target.get("enum") or [target["const"]])))
        elif "prefixItems" in target:
            yield from (TypePart("["), *self._join_types(target["prefixItems"], ", "), TypePart("]"))
        elif target.get("type") == "array":
            yield from (TypePart("array of "), *self._iter_type_parts(target.get("items", {})))
        elif isinstance(values := target.get("additionalProperties"), dict):
            yield from (TypePart("map of "), *self._iter_type_parts(values))
        else:
            yield TypePart(target.get("type", "any") + (f" ({target['format']})" if "format" in target else ""))

    def _join_types(self, schemas: list[Schema], separator: str) -> Iterator[TypePart]:
        for index, schema in enumerate(schemas):
            yield from [TypePart(separator)] * (index > 0)
            yield from self._iter_type_parts(schema)

    def _iter_limits(self, schema: Schema) -> Iterator[str]:
        target = self._resolve_reference(schema)
        for keyword, template in _LIMIT_TEMPLATES.items():
            if (value := target.get(keyword)) is not None:
                yield template.format(value if isinstance(value, str) else f"{value:,}".removesuffix(".0"))
        for variant in target.get("anyOf", []):
            yield from self._iter_limits(variant)
        for keyword, subject in _NESTED_SCHEMA_KEYS.items():
            if isinstance(nested := target.get(keyword), dict) and (limits := list(self._iter_limits(nested))):
                yield f"each {subject}: {' and '.join(limits)}"


def _get_component_name(schema: Schema) -> str:
    return str(schema["$ref"]).rpartition("/")[2]
