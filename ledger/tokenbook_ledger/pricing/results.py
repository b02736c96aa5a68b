"""The pricing types that API responses contain."""

from decimal import Decimal
from typing import Literal

from tokenbook_ledger.results import ExactDecimal, ResultModel

type RevisionKind = Literal["first", "apply", "reprice", "fill"]


class QuoteLine(ResultModel):
    """The cost of one unit. `rate_usd` and `cost_usd` are null if the unit has no rate."""

    unit: str
    quantity: ExactDecimal
    """Excludes the quantities that other lines charge."""
    rate_usd: ExactDecimal | None = None
    """Dollars for `per` units, before the discount."""
    per: int = 1
    discount_percent: ExactDecimal = Decimal(0)
    source: Literal["own", "list", "unpriced"] = "unpriced"
    cost_usd: ExactDecimal | None = None
