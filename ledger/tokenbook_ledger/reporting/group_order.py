"""The order and the first row of one page of a usage report."""

from collections.abc import Sequence
from dataclasses import dataclass

MEASURE_SORT_EXPRESSIONS = frozendict(
    cost="sum_billed_cost_usd",
    estimate="sum_estimated_cost_usd",
    calls="sum_calls",
    refused="sum_refused_calls",
    per_call="toFloat64(sum_billed_cost_usd) / nullIf(sum_calls, 0)",
    input="sum_billed_input_tokens",
    cached="sum_billed_cache_read_tokens / nullIf(sum_billed_input_tokens, 0)",
    output="sum_billed_output_tokens",
)
COMPARISON_SORT_EXPRESSIONS = frozendict(
    previous="previous_sum_billed_cost_usd", change="sum_billed_cost_usd - previous_sum_billed_cost_usd"
)


@dataclass(frozen=True)
class GroupOrder:
    sort_key: str | int
    """A key of the sort expressions above, or the index of a dimension in `group_by`."""
    is_descending: bool
    offset: int = 0

    def build_sort_sql(self, keys: Sequence[str]) -> str:
        expressions = MEASURE_SORT_EXPRESSIONS | COMPARISON_SORT_EXPRESSIONS
        expression = keys[self.sort_key] if isinstance(self.sort_key, int) else expressions[self.sort_key]
        return f"{expression} {'DESC' if self.is_descending else 'ASC'}"
