"""Refines the estimated block sizes of a call site's prompts with the counts that the provider reported."""

from collections.abc import Sequence
from math import hypot

import numpy as np

from tokenbook_ledger.rag.samples import ProfiledCall
from tokenbook_schemas.segments import allocate_total

_BLOCK_KINDS = "sfthcq"
# Relative standard deviations: of a reported count around the fit, and of a kind's scale factor around the mean.
_COUNT_RELATIVE_STDDEV, _SCALE_RELATIVE_STDDEV = 0.01, 0.15
SIZE_TOLERANCE = 0.15
"""A cache read that differs from a prefix's estimated size by more than this fraction is of a different prefix."""


def fit_block_sizes(calls: Sequence[ProfiledCall], hit_counts: Sequence[int], step_tokens: int) -> list[list[int]]:
    """Return each call's block sizes. `hit_counts` has each call's expected cache hit in blocks, or 0.

    A producer scales all blocks by one factor, but its counter's error differs between kinds of block. Input totals
    are exact, and cache reads are exact to `step_tokens`, so a ridge regression on both fits a factor for each kind.
    """
    observations: dict[object, tuple[list[float], float, float]] = {}  # counted by kind, reported, stddev
    for index, (call, block_count) in enumerate(zip(calls, hit_counts, strict=True)):
        if not call.profile.counted:
            continue
        observations[index] = _count_by_kind(call, len(call.hashes)), call.input, _COUNT_RELATIVE_STDDEV * call.input
        prefix_tokens = call.read + (step_tokens - 1) / 2
        if call.read and abs(sum(call.profile.sizes[:block_count]) - prefix_tokens) <= SIZE_TOLERANCE * prefix_tokens:
            stddev = hypot(_COUNT_RELATIVE_STDDEV * prefix_tokens, step_tokens / 12**0.5)
            # Every read of a prefix has the same rounding error, so each prefix is one observation.
            observations[tuple(call.hashes[:block_count])] = _count_by_kind(call, block_count), prefix_tokens, stddev
    if not observations:
        return [call.profile.sizes for call in calls]
    counted, reported, stddevs = map(np.array, zip(*observations.values(), strict=True))
    design_matrix = counted * (reported.sum() / counted.sum()) / stddevs[:, None]
    residuals = reported / stddevs - design_matrix.sum(axis=1)
    penalty = np.eye(len(_BLOCK_KINDS)) / _SCALE_RELATIVE_STDDEV**2
    corrections = np.linalg.solve(design_matrix.T @ design_matrix + penalty, design_matrix.T @ residuals)
    scale_by_kind = dict(zip(_BLOCK_KINDS, (1 + corrections.clip(-0.5, 1)).tolist(), strict=True))
    return [
        allocate_total([size * scale_by_kind[kind] for kind, size in _list_blocks(call)], call.input)
        if call.profile.counted
        else call.profile.sizes
        for call in calls
    ]


def _count_by_kind(call: ProfiledCall, block_count: int) -> list[float]:
    """Return the counter's unscaled tokens for each of `_BLOCK_KINDS`, over the first `block_count` blocks."""
    sums = dict.fromkeys(_BLOCK_KINDS, 0)
    for kind, size in _list_blocks(call)[:block_count]:
        sums[kind] += size
    return [tokens * (call.profile.counted or 0) / call.input for tokens in sums.values()]


def _list_blocks(call: ProfiledCall) -> list[tuple[str, int]]:
    return list(zip(call.profile.kinds, call.profile.sizes, strict=True))
