"""Keeps refused calls out of the results that list charges."""

HAS_USAGE_SQL = (
    "(calls + billed_input_tokens + billed_output_tokens + unpriced_calls + missing_usage_calls"
    " + partial_usage_calls > 0 OR billed_cost_usd != 0 OR estimated_cost_usd != 0)"
)
"""False for a row of a rollup, or of `usage_measures`, that has only refused calls."""
