"""The history's prompts, as named segments without text, and a simulated provider cache for them."""

from datetime import datetime, timedelta
from hashlib import blake2b
from random import Random
from typing import Any, NamedTuple

from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.history_app import Feature
from tokenbook_schemas.prompt_profile import PromptProfile
from tokenbook_schemas.segments import HASH_CHARS

_SEGMENT_KINDS = frozendict(system="s", tools="f", history="h", chunk="c", question="q")
_TOOL_TOKENS = 640
_CALLED_TOOL_COUNT = 5
_MIN_CACHEABLE_TOKENS = 1024


class Segment(NamedTuple):
    kind: str
    """As in `PromptProfile.kinds`."""
    name: str
    tokens: int


def build_prompt(feature: Feature, version: str, history: list[Segment], top_k: int, rng: Random) -> list[Segment]:
    tools = [Segment("f", f"tool {index}", _TOOL_TOKENS) for index in range(feature.tool_count)]
    stable_segments = [Segment("s", f"{feature.name} {version}", feature.system_tokens), *history]
    pages = rng.sample(range(50_000), top_k)
    chunks = [Segment("c", f"page {page}", feature.chunk_tokens * (80 + page % 41) // 100) for page in pages]
    question = Segment("q", f"question {rng.random()}", rng.randint(15, 120))
    return [*tools, *(chunks + stable_segments if feature.chunks_first else stable_segments + chunks), question]


class SegmentCache:
    """Caches the prefix of each prompt up to its first chunk."""

    def __init__(self) -> None:
        self._last_used_at: dict[tuple[str, ...], datetime] = {}

    def process_prompt(self, feature: Feature, segments: list[Segment], timestamp: datetime) -> TokenCounts:
        charges_writes = feature.provider == "anthropic"
        lifetime = timedelta(minutes=5 if charges_writes else 30)
        prefix: tuple[str, ...] = ()
        prefix_tokens = read_tokens = 0
        for segment in segments:
            if segment.kind == "c" or not feature.cached:
                break
            prefix, prefix_tokens = (*prefix, segment.name), prefix_tokens + segment.tokens
            if prefix_tokens >= _MIN_CACHEABLE_TOKENS and segment.kind != "f":
                if prefix in self._last_used_at and timestamp - self._last_used_at[prefix] < lifetime:
                    read_tokens = prefix_tokens
                self._last_used_at[prefix] = timestamp
        written_tokens = (prefix_tokens - read_tokens) * charges_writes
        uncached_tokens = sum(segment.tokens for segment in segments) - read_tokens - written_tokens
        return TokenCounts(uncached_tokens, read_tokens, written_tokens)


def build_segment_fields(feature: Feature, segments: list[Segment], weight: int, rng: Random) -> dict[str, Any]:
    """Return the fields that the producer adds to a sampled call."""
    sizes = [segment.tokens for segment in segments]
    profile = PromptProfile(
        weight=weight,
        counted=round(sum(sizes) * rng.gauss(0.98, 0.02)),
        history_messages=sum(segment.kind == "h" for segment in segments),
        output_cap=feature.output_tokens * 4,
        has_breakpoint=feature.cached and feature.provider == "anthropic",
        called=[rng.randrange(_CALLED_TOOL_COUNT)] if feature.tool_count else [],
        kinds="".join(segment.kind for segment in segments),
        sizes=sizes,
        hashes="".join(blake2b(segment.name.encode(), digest_size=HASH_CHARS // 2).hexdigest() for segment in segments),
    )
    return {"prompt_profile": profile.model_dump_json(), "estimated_framing_tokens": 0} | {
        f"estimated_{name}_tokens": sum(segment.tokens for segment in segments if segment.kind == kind)
        for name, kind in _SEGMENT_KINDS.items()
    }
