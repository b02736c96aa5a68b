"""Where a rule's window starts. The worker, backtests and drivers all apply this rule."""

from math import gcd

import polars as pl

from tokenbook_ledger.storage.events import SLICE_SECONDS

SLICE_MS = SLICE_SECONDS * 1000
MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
_ALIGNMENTS_MS = ((48 * HOUR_MS, HOUR_MS), (15 * MINUTE_MS, MINUTE_MS), (5 * MINUTE_MS, SLICE_MS), (0, 1))
"""The minimum length of a window, and the unit that it starts at."""


def get_window_start[T: (int, pl.Expr, pl.Series)](end_ms: T, length_ms: int) -> T:
    """A long window starts at a whole slice, minute or hour, because only raw events can supply a part of one."""
    return round_down(end_ms - length_ms, _get_alignment_ms(length_ms))


def compute_bucket_size(ends_ms: range, length_ms: int) -> int:
    """Return a bucket size in milliseconds that divides each of `ends_ms`, and the start of its window."""
    end_divisor, alignment_ms = gcd(ends_ms.start, ends_ms.step), _get_alignment_ms(length_ms)
    divisor = gcd(end_divisor, length_ms)
    return divisor if divisor % alignment_ms == 0 else gcd(end_divisor, alignment_ms)


def round_down[T: (int, pl.Expr, pl.Series)](time_ms: T, unit_ms: int) -> T:
    return time_ms // unit_ms * unit_ms


def round_up(time_ms: int, unit_ms: int) -> int:
    return -round_down(-time_ms, unit_ms)


def _get_alignment_ms(length_ms: int) -> int:
    return next(unit_ms for min_length_ms, unit_ms in _ALIGNMENTS_MS if length_ms >= min_length_ms)
