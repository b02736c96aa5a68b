"""Prompt segment definitions that producers and the ledger share. Imports only the standard library."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

SEGMENTS = ("system", "tools", "history", "chunk", "question", "framing")
"""Each has an `estimated_<segment>_tokens` field."""

HASH_CHARS = 10
MAX_PROFILE_BLOCKS = 320
"""A profile with this many blocks still fits in `MAX_DETAIL_CHARS`."""


def allocate_total(sizes: Sequence[float], total: int) -> list[int]:
    """Scale `sizes` to integers that sum to `total` exactly. At least one size must be positive."""
    ends = list(accumulate(sizes))
    return [end - start for start, end in pairwise([0, *(round(end / ends[-1] * total) for end in ends)])]
