"""The columns of the rollups. The `usage_measures` view defines the summed columns, `MEASURES`."""

import polars as pl

from tokenbook_ledger.frames import MONEY
from tokenbook_schemas.limits import TOKEN_COUNTERS

HOURLY_FIELDS = ("tenant", "feature", "step", "category", "provider", "account", "model")
MEASURES = (
    "calls",
    "error_calls",
    "cancelled_calls",
    "untagged_calls",
    "unpriced_calls",
    "approximate_calls",
    "missing_usage_calls",
    "partial_usage_calls",
    *TOKEN_COUNTERS,
    "billed_cost_usd",
    "estimated_input_tokens",
    "estimated_output_tokens",
    "estimated_cost_usd",
    "refused_calls",
)
QUERY_LIMITS = frozendict(max_execution_time=30, max_result_rows=3_000_000)
SINGLE_THREAD = frozendict(max_threads=1)
"""Query settings that halve the CPU time of a small query."""


def get_sum_dtype(name: str) -> pl.DataType:
    return MONEY if name.endswith("_usd") else pl.Int64()
