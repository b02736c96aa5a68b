"""The JSON in an event's `prompt_profile`."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenbook_schemas.event import Count
from tokenbook_schemas.segments import HASH_CHARS, MAX_PROFILE_BLOCKS


class PromptProfile(BaseModel):
    """A prompt's blocks, in the order in which the model reads them. It contains no prompt text."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    weight: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1
    """The number of calls that this call represents: the inverse of its sampling probability."""
    counted: Count | None = None
    """The token counter's total, before scaling. Null if the prompt has content that cannot be counted."""
    own_tokenizer: bool = False
    history_messages: Count = 0
    output_cap: Count | None = None
    has_breakpoint: bool = False
    """The request has a cache breakpoint."""
    called: list[Count] | None = None
    """The zero-based indexes, among the `f` blocks, of the tools that the response called. Null if unknown."""
    kinds: Annotated[str, Field(pattern="^[sfthcq]+$", max_length=MAX_PROFILE_BLOCKS)]
    """A letter for each block: system, function (one tool), other tools or schemas, history, chunk or question."""
    sizes: list[Count]
    """The tokens of each block. They sum to the input total, so each includes a share of the framing."""
    hashes: str
    """Ten hex digits for each block: a keyed hash of its text."""

    @model_validator(mode="after")
    def _check_equal_lengths(self) -> Self:
        if not len(self.kinds) == len(self.sizes) == len(self.hashes) / HASH_CHARS:
            raise ValueError("kinds, sizes and hashes must describe the same number of blocks")
        return self
