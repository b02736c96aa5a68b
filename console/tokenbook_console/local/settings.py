"""The environment variables that Typer does not read. pydantic-settings would add 40 ms to every command."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.storage.query_limits import MAX_TIMEOUT_SECONDS, MIN_MEMORY_MIB
from tokenbook_schemas.limits import DEFAULT_TOPIC
lazy from tokenbook.settings import build_kafka_config
lazy from tokenbook_ledger.storage.database import Database
lazy from tokenbook_ledger.storage.limited_database import QueryCapacity, build_query_limits


class ConsoleSettings(BaseModel, hide_input_in_errors=True):
    data: Path | None = Field(default=None, validation_alias="TOKENBOOK_DATA")
    url: str | None = Field(default=None, validation_alias="TOKENBOOK_URL", repr=False)
    clickhouse: str | None = Field(default=None, validation_alias="TOKENBOOK_CLICKHOUSE", repr=False)
    token: str = Field(default="", validation_alias="TOKENBOOK_TOKEN", repr=False)
    topic: str = Field(default=DEFAULT_TOPIC, validation_alias="TOKENBOOK_TOPIC")


class _QuerySettings(BaseModel, alias_generator=lambda name: f"TOKENBOOK_QUERY_{name.upper()}"):
    memory_mib: int | None = Field(default=None, ge=MIN_MEMORY_MIB, le=2**24)
    timeout_seconds: int | None = Field(default=None, ge=1, le=MAX_TIMEOUT_SECONDS)
    result_mib: int | None = Field(default=None, ge=1, le=2**24)
    result_rows: int | None = Field(default=None, ge=1, le=2**40)
    concurrency: int | None = Field(default=None, ge=1, le=32)


def load_console_settings() -> ConsoleSettings:
    return ConsoleSettings.model_validate(_read_variables())


def load_query_capacity(db: Database) -> QueryCapacity:
    """Read the `TOKENBOOK_QUERY_*` variables. Raise `UserError` for an invalid value."""
    try:
        configured = _QuerySettings.model_validate(_read_variables()).model_dump(exclude_none=True)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(f"{detail['loc'][0]} is {detail['input']!r}. {detail['msg']}.") from None
    return QueryCapacity(build_query_limits(db, **configured))


def load_kafka_settings(servers: str | None) -> dict[str, Any]:
    """Read the `TOKENBOOK_KAFKA_*` variables. Raise `UserError` for a setting that cannot work."""
    try:
        return build_kafka_config(servers)
    except ValueError as error:
        raise UserError(f"{error}.") from None


def _read_variables() -> dict[str, str]:
    """An empty variable counts as unset."""
    return {name: value for name, value in os.environ.items() if value}
