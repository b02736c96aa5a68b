"""Replaces the token counts of stored calls, so that the pricer can price a change."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.frames import build_column
from tokenbook_ledger.rag.samples import TOKEN_COLUMNS

LONG_CACHE_WRITE_UNIT = "cache_write_1h_tokens"


class SimulatedTokens(NamedTuple):
    input: int
    """Includes the cache's `read` and `write` tokens."""
    read: int
    write: int
    output: int


def replace_token_counts(
    frame: pl.DataFrame,
    simulated: Sequence[SimulatedTokens],
    *,
    uses_long_lifetime: bool = False,
    force_long_lifetime: bool = False,
) -> pl.DataFrame:
    """`frame` has the pricing inputs, with a row for each of `simulated`.

    `uses_long_lifetime` gives the long cache lifetime to each write that changes, `force_long_lifetime` to every write.
    """
    simulated_units = []
    billed_writes = frame["billed_cache_write_tokens"].fill_null(0)
    for tokens, billed_write, units in zip(simulated, billed_writes, frame["billed_units"].to_list(), strict=True):
        if tokens.write != billed_write or force_long_lifetime:
            units = {name: count for name, count in units.items() if not name.startswith("cache_write")}
            if force_long_lifetime or uses_long_lifetime:
                units[LONG_CACHE_WRITE_UNIT] = tokens.write
        simulated_units.append(units)
    token_columns = map(build_column, TOKEN_COLUMNS, zip(*simulated, strict=True), strict=True)
    frame = frame.with_columns(*token_columns, build_column("billed_units", simulated_units))
    return frame.with_columns(pl.col("billed_reasoning_tokens").clip(upper_bound=pl.col("billed_output_tokens")))
