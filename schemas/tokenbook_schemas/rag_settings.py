"""The schema of the RAG settings file: expected steps and cache rules."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenbook_schemas.event import Flag, Key, Name

MAX_SETTINGS_BYTES = 256 * 1024
MAX_STEP_NAMES = 64

Tokens = Annotated[int, Field(strict=True, ge=1, le=10**7)]
Minutes = Annotated[float, Field(strict=True, gt=0, le=10**6)]


class _TomlTable(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Workflow(_TomlTable):
    steps: list[Key]
    """For each name, every answer should have an event with that `step`, `category` or line item."""


class CacheRule(_TomlTable):
    """Each value comes from the first matching rule that sets it. The user's rules precede the built-in ones."""

    provider: Name = "*"
    model: Name = "*"
    """A case-insensitive glob pattern, as is `provider`."""
    minimum_tokens: Tokens | None = None
    """The shortest prefix that is cached."""
    step_tokens: Tokens | None = None
    """A cache read is a multiple of this size."""
    lifetime_minutes: Minutes | None = None
    """Measured from the last read or write."""
    long_lifetime_minutes: Minutes | None = None
    """The optional longer lifetime. Its writes are billed as `cache_write_1h_tokens`."""
    needs_breakpoint: Flag | None = None
    """A prefix is cached only if the request has a cache breakpoint after it."""


class RagSettings(_TomlTable):
    workflows: dict[Name, Workflow] = {}
    cache: Annotated[list[CacheRule], Field(max_length=1000)] = []

    @property
    def step_names(self) -> list[str]:
        return list(dict.fromkeys(step for workflow in self.workflows.values() for step in workflow.steps))

    @model_validator(mode="after")
    def _check_step_name_count(self) -> Self:
        if len(self.step_names) > MAX_STEP_NAMES:
            raise ValueError(f"the workflows together may name at most {MAX_STEP_NAMES} different steps")
        return self
