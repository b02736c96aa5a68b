"""Base types of the ledger's results. The API declares the same models as its responses, and the CLI parses them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema

from tokenbook_ledger.errors import UserError
from tokenbook_schemas.decimals import format_plain_decimal

type ExactDecimal = Annotated[
    Decimal,
    PlainSerializer(format_plain_decimal, when_used="json"),
    WithJsonSchema({"type": "string", "format": "decimal", "examples": ["0.0035"]}),
]
"""An amount or a rate. In JSON it is a string with every digit and no exponent."""

type Timestamp = Annotated[datetime, AfterValidator(lambda value: value.astimezone(UTC))]
"""In JSON it ends in `Z`."""

OMIT_IF_NONE: Any = Field(default=None, exclude_if=lambda value: value is None)
"""The default of a field whose key is absent from the JSON, and not null, when it has no value."""


class ResultModel(BaseModel):
    # `defer_build` keeps the schemas of unused models out of each command's start-up time.
    model_config = ConfigDict(
        defer_build=True,
        extra="forbid",
        frozen=True,
        json_schema_serialization_defaults_required=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )


class GroupedRow(ResultModel, extra="allow"):
    """A row that also has one string for each `group_by` dimension, beside its own fields."""

    __pydantic_extra__: dict[str, str] = Field(init=False)

    def __getitem__(self, dimension: str) -> str:
        """Return the row's value of a `group_by` dimension."""
        return self.__pydantic_extra__[dimension]

    @classmethod
    def check_dimensions(cls, dimensions: Iterable[str]) -> None:
        """Raise `UserError` for a tag whose bare name is also the name of a field."""
        for name in dimensions:
            if name in cls.model_fields:
                raise UserError(f"{name!r} is a result field. To group by a tag of that name, use tags.{name}.")
