"""OpenRouter's activity: the CSV has a row for each request, and the API's JSON one for each day and endpoint.

`cost_total` includes cache, search and file costs. With the user's own key it has only OpenRouter's fee, and the
upstream provider bills `byok_usage_inference`. The ledger has their sum.
"""

from collections.abc import Iterator
from decimal import Decimal

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.formats.layout import Layout, build_line, round_count
from tokenbook_ledger.billing.bills.lines import FEE, OWN_KEY_MODEL, ZERO, BillLine
from tokenbook_ledger.frames import to_money

_COST_PRECISION_USD = Decimal("0.000001")  # OpenRouter truncates costs to this precision


def _parse_activity_row(row: Row) -> Iterator[BillLine]:
    """Include own-key usage in the model's line, for the comparison, and deduct it in a separate line."""
    own_key_usd = to_money(row["own_key_cost"] or ZERO)
    if own_key_usd:
        yield build_line("openrouter", row, model=OWN_KEY_MODEL, token_class=FEE, cost_usd=-own_key_usd)
    yield build_line(
        "openrouter",
        row,
        cost_usd=to_money(row["cost"] or ZERO) + own_key_usd,
        rounding_usd=_COST_PRECISION_USD * row["row_count"] * (2 if own_key_usd else 1),
        tokens=round_count((row["prompt"] or ZERO) + (row["completion"] or ZERO)),
        requests=round_count(row["requests"]) or row["row_count"],
    )


_COLUMNS = ColumnSpec(
    "time cost model",
    "created_at date",
    labels={"model": "model_permaslug", "key": "api_key_name"},
    amounts={"cost": "cost_total usage", "own_key_cost": "byok_usage_inference"},
    counts={
        "prompt": "tokens_prompt prompt_tokens",
        "completion": "tokens_completion completion_tokens",
        "requests": "requests",
    },
    identity="generation_id",
)
LAYOUTS = (Layout("OpenRouter activity", _COLUMNS, _parse_activity_row, "openrouter", allows_partial_days=True),)
