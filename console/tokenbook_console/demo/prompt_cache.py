"""Simulates each provider's prefix cache, counting one token per four characters."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from tokenbook_console.demo.billing import TokenCounts

CHARS_PER_TOKEN = 4

_OPENAI_MIN_TOKENS, _OPENAI_STEP_TOKENS, _OPENAI_TTL_SECONDS = 1024, 128, 1800
_ANTHROPIC_MIN_TOKENS = frozendict({"claude-sonnet-5": 1024, "claude-haiku-4-5": 4096})
_ANTHROPIC_TTL_SECONDS = frozendict({"5m": 300, "1h": 3600})
_LOOKBACK_BLOCKS = 20


class Block(NamedTuple):
    text: str
    ttl: str | None = None
    """Set on a cache breakpoint."""


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)


def parse_prompt_blocks(body: Mapping[str, Any]) -> list[Block]:
    """Return the blocks of a chat, responses or messages request, in prompt order."""
    blocks = [_parse_block("tool", tool) for tool in body.get("tools") or ()]
    blocks += _parse_content_blocks("system", body.get("system") or body.get("instructions"))
    messages = body.get("messages") or body["input"]
    for message in [{"content": messages}] if isinstance(messages, str) else messages:
        blocks += _parse_content_blocks(message.get("role", "user"), message.get("content") or [message])
    if cache_control := body.get("cache_control"):
        blocks[-1] = blocks[-1]._replace(ttl=cache_control.get("ttl", "5m"))
    return blocks


def _parse_content_blocks(role: str, content: str | Sequence[Mapping[str, Any]] | None) -> list[Block]:
    return [_parse_block(role, part) for part in ([{"text": content}] if isinstance(content, str) else content or ())]


def _parse_block(role: str, part: Mapping[str, Any]) -> Block:
    fields = dict(part)
    cache_control = fields.pop("cache_control", None)
    ttl = cache_control and cache_control.get("ttl", "5m")
    return Block(f"<{role}>{fields.get('text') or json.dumps(fields)}\n", ttl)


class PromptCache:
    """Each model has its own entries, and a read renews an entry's lifetime. Not thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[bytes, tuple[float, int]] = {}

    def process_openai_prompt(self, model: str, blocks: Sequence[Block]) -> TokenCounts:
        """Read the longest cached prefix, from 1,024 tokens in steps of 128. Writes are automatic and free."""
        text = "".join(block.text for block in blocks)
        step_chars = _OPENAI_STEP_TOKENS * CHARS_PER_TOKEN
        chunks = [text[start : start + step_chars] for start in range(0, len(text) - step_chars + 1, step_chars)]
        read_tokens = 0
        for key, size in _hash_prefixes(model, chunks):
            if size >= _OPENAI_MIN_TOKENS:
                read_tokens = size if self._read_entry(key) else read_tokens
                self._write_entry(key, _OPENAI_TTL_SECONDS)
        return TokenCounts(uncached=count_tokens(text) - read_tokens, cache_read=read_tokens)

    def process_anthropic_prompt(self, model: str, blocks: Sequence[Block]) -> TokenCounts:
        """Read the longest cached prefix at or shortly before a breakpoint, and write up to each later breakpoint."""
        prefixes = list(_hash_prefixes(model, [block.text for block in blocks]))
        breakpoints = {index: block.ttl for index, block in enumerate(blocks) if block.ttl}
        candidates = [prefix for end in breakpoints for prefix in prefixes[max(0, end - _LOOKBACK_BLOCKS) : end + 1]]
        cached_tokens = read_tokens = max((size for key, size in candidates if self._read_entry(key)), default=0)
        written_by_ttl = dict.fromkeys(_ANTHROPIC_TTL_SECONDS, 0)
        for index, ttl in breakpoints.items():
            key, size = prefixes[index]
            if size > cached_tokens and size >= _ANTHROPIC_MIN_TOKENS[model]:
                self._write_entry(key, _ANTHROPIC_TTL_SECONDS[ttl])
                written_by_ttl[ttl] += size - cached_tokens
                cached_tokens = size
        return TokenCounts(prefixes[-1][1] - cached_tokens, read_tokens, written_by_ttl["5m"], written_by_ttl["1h"])

    def _read_entry(self, key: bytes) -> bool:
        expiry, lifetime_seconds = self._entries.get(key, (float("-inf"), 0))
        if is_hit := self._clock() < expiry:
            self._write_entry(key, lifetime_seconds)
        return is_hit

    def _write_entry(self, key: bytes, lifetime_seconds: int) -> None:
        self._entries[key] = (self._clock() + lifetime_seconds, lifetime_seconds)


def _hash_prefixes(model: str, chunks: Sequence[str]) -> Iterator[tuple[bytes, int]]:
    """Yield the cache key and the token count of the prefix that ends with each chunk."""
    digest, size = blake2b(model.encode(), digest_size=16), 0
    for chunk in chunks:
        digest.update(chunk.encode())
        size += count_tokens(chunk)
        yield digest.digest(), size
