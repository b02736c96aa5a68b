"""The output of the fake models. Its length is a deterministic function of the last message."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.prompt_cache import CHARS_PER_TOKEN

TOKENS_PER_CHUNK = 16

_CHUNK_TEXT = "This reply is synthetic: no model wrote it, and nobody was paid. "[: TOKENS_PER_CHUNK * CHARS_PER_TOKEN]
_OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Completion:
    model: str
    tokens: TokenCounts
    chunks: list[str]
    """The text, split into stream deltas."""
    include_usage: bool
    created: int
    id_suffix: str = field(default_factory=lambda: uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.chunks)


def generate_completion(body: Mapping[str, Any], last_message: str, prompt: TokenCounts, created: int) -> Completion:
    """Add reasoning tokens only if `body` sets an OpenAI reasoning effort, and apply its output token limit."""
    rng = random.Random(last_message)
    effort = body.get("reasoning_effort") or (body.get("reasoning") or {}).get("effort") or "none"
    reasoning_tokens = 0 if effort == "none" else 64 * rng.randint(1, 4)
    limits = [body[name] for name in _OUTPUT_LIMIT_FIELDS if body.get(name)]
    total_tokens = min([reasoning_tokens + rng.randint(120, 420), *limits])
    reasoning_tokens = min(reasoning_tokens, total_tokens)
    chunk_starts = range(reasoning_tokens, total_tokens, TOKENS_PER_CHUNK)
    chunks = [_CHUNK_TEXT[: (total_tokens - start) * CHARS_PER_TOKEN] for start in chunk_starts]
    tokens = prompt._replace(output=total_tokens, reasoning=reasoning_tokens)
    include_usage = bool((body.get("stream_options") or {}).get("include_usage"))
    return Completion(body["model"], tokens, chunks, include_usage, created)
