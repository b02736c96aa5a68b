"""Builds the event fields for a split prompt: six estimates that sum to the provider's total, and a profile."""

import json
from collections.abc import Callable, Collection, Sequence
from hashlib import blake2b
from itertools import batched
from math import ceil
from typing import NamedTuple

from tokenbook.dialects.values import EventFields
from tokenbook.prompts.counter import TokenCount, count_tokens_by_charset
from tokenbook.prompts.splitter import Block, Prompt
from tokenbook_schemas.segments import HASH_CHARS, MAX_PROFILE_BLOCKS, SEGMENTS, allocate_total

type Tokenizer = Callable[[str], int]

_FRAMING_PER_REQUEST, _FRAMING_PER_MESSAGE = 3, 4
_CLAUDE_TOOL_PREAMBLE = 346
_LONG_TEXT_CHARS = 2000
_UNGROUPED_LINE_COUNT, _MAX_LINE_GROUPS = 6, 12
# The expected relative error of the counter against a real tokenizer.
_ASCII_RELATIVE_ERROR, _NON_ASCII_RELATIVE_ERROR = 0.07, 0.4
_MAX_ASCII_SCALE = 3


class _ProfileEntry(NamedTuple):
    kind: str
    size: float
    hash: str


def count_framing_tokens(prompt: Prompt, model: str) -> int:
    """Estimate the tokens that the provider adds: role markers and, for Claude, its tool-use instructions."""
    has_preamble = "claude" in model and any(block.tool for block in prompt.blocks)
    return _FRAMING_PER_REQUEST + _FRAMING_PER_MESSAGE * prompt.message_count + _CLAUDE_TOOL_PREAMBLE * has_preamble


def build_profile_fields(
    prompt: Prompt,
    model: str,
    total_tokens: int,
    *,
    key: bytes,
    weight: float = 1.0,
    tokenizer: Tokenizer | None = None,
    called: Collection[str] | None = None,
) -> EventFields:
    """The profile's fields are those of `tokenbook_schemas.prompt_profile.PromptProfile`."""
    counts = [_measure_block(block, tokenizer) for block in prompt.blocks]
    counts.append(TokenCount(count_framing_tokens(prompt, model)))
    *sizes, framing = _fit_counts_to_total(counts, total_tokens)
    segment_sizes = dict.fromkeys(SEGMENTS, 0.0) | {"framing": framing}
    for block, size in zip(prompt.blocks, sizes, strict=True):
        segment_sizes[block.segment] += size
    entries = _build_profile_entries(prompt.blocks, sizes, key)
    tools = [block.tool for block in prompt.blocks if block.tool][: MAX_PROFILE_BLOCKS // 2]
    profile = {
        "weight": round(weight, 3),
        "counted": None if None in counts else round(sum(sum(count) for count in counts if count)),
        "own_tokenizer": tokenizer is not None,
        "history_messages": prompt.history_messages,
        "output_cap": prompt.output_cap,
        "has_breakpoint": prompt.has_breakpoint,
        "called": None if called is None else [index for index, name in enumerate(tools) if name in called],
        "kinds": "".join(entry.kind for entry in entries),
        "sizes": allocate_total([entry.size or 1e-9 for entry in entries], total_tokens),
        "hashes": "".join(entry.hash for entry in entries),
    }
    estimates = zip(segment_sizes, allocate_total(list(segment_sizes.values()), total_tokens), strict=True)
    fields: EventFields = {f"estimated_{segment}_tokens": tokens for segment, tokens in estimates}
    return fields | {"prompt_profile": json.dumps(profile, separators=(",", ":"))}


def _measure_block(block: Block, tokenizer: Tokenizer | None) -> TokenCount | None:
    if block.opaque:
        return None
    return TokenCount(tokenizer(block.text)) if tokenizer else count_tokens_by_charset(block.text)


def _fit_counts_to_total(counts: Sequence[TokenCount | None], total: int) -> list[float]:
    """Return the estimated size of each block. A None count is an opaque block; such blocks share the residual.

    Without opaque blocks, ASCII and non-ASCII text share the residual in proportion to their variances. A residual too
    large for any tokenizer is text that the provider added, and goes to the last count, which is the framing.
    """
    measured = [count for count in counts if count]
    ascii_tokens = sum(count.ascii for count in measured)
    non_ascii_tokens = sum(count.non_ascii for count in measured)
    residual = total - ascii_tokens - non_ascii_tokens
    if len(measured) < len(counts) and residual > 0:
        return [sum(count) if count else residual / (len(counts) - len(measured)) for count in counts]
    non_ascii_scale = 1.0
    if non_ascii_tokens:
        ascii_variance = (ascii_tokens * _ASCII_RELATIVE_ERROR) ** 2
        non_ascii_variance = (non_ascii_tokens * _NON_ASCII_RELATIVE_ERROR) ** 2
        non_ascii_residual = residual * non_ascii_variance / (ascii_variance + non_ascii_variance)
        non_ascii_scale = min(max(1 + non_ascii_residual / non_ascii_tokens, 0.4), 5)
    ascii_scale = max((total - non_ascii_tokens * non_ascii_scale) / ascii_tokens, 0.4) if ascii_tokens else 1
    if ascii_scale > _MAX_ASCII_SCALE:
        sizes = [sum(count) if count else 0 for count in counts]
        return [*sizes[:-1], sizes[-1] + residual]
    return [count.ascii * ascii_scale + count.non_ascii * non_ascii_scale if count else 0 for count in counts]


def _build_profile_entries(blocks: Sequence[Block], sizes: Sequence[float], key: bytes) -> list[_ProfileEntry]:
    keyed_hasher = blake2b(key=key, digest_size=HASH_CHARS // 2)

    def hash_text(text: str) -> str:
        hasher = keyed_hasher.copy()
        hasher.update(text.encode(errors="replace"))
        return hasher.hexdigest()

    entries = []
    for block, size in zip(blocks, sizes, strict=True):
        kind = "f" if block.tool else block.segment[0]
        if block.opaque:  # stored context has no text here, and must not hash the same in every call
            entries.append(_ProfileEntry(kind, size, hash_text(block.text or repr(size))))
        elif kind == "s" or (kind in "hq" and len(block.text) > _LONG_TEXT_CHARS):
            for part in _split_text(block.text):
                entries.append(_ProfileEntry(kind, size * len(part) / len(block.text), hash_text(part)))
        else:
            entries.append(_ProfileEntry(kind, size, hash_text(block.text)))
    if len(entries) <= MAX_PROFILE_BLOCKS:
        return entries
    # Groups align to the start and their size is a power of two, so most of them match the next turn's groups.
    ungrouped_count = MAX_PROFILE_BLOCKS // 2
    group_size = 1 << (ceil((len(entries) - ungrouped_count) / ungrouped_count) - 1).bit_length()
    entries, remainder = entries[:ungrouped_count], entries[ungrouped_count:]
    for group in batched(remainder, group_size, strict=False):
        kinds, group_sizes, hashes = zip(*group, strict=True)
        entries.append(_ProfileEntry(kinds[0].replace("f", "t"), sum(group_sizes), hash_text("".join(hashes))))
    return entries


def _split_text(text: str) -> list[str]:
    """Split by line or sentence, so that one changing line, such as the time, does not hide the stable text near it."""
    lines = text.splitlines(keepends=True)
    if len(lines) <= _UNGROUPED_LINE_COUNT:
        lines = text.replace(". ", ". \n").replace("。", "。\n").splitlines()
    group_size = max(ceil((len(lines) - _UNGROUPED_LINE_COUNT) / _MAX_LINE_GROUPS), 1)
    groups = map("".join, batched(lines[_UNGROUPED_LINE_COUNT:], group_size, strict=False))
    return [part for part in (*lines[:_UNGROUPED_LINE_COUNT], *groups) if part] or [text]
