"""Reads stored events with their prices, and defines how a new price differs from a stored one."""

from collections.abc import Mapping

import polars as pl

from tokenbook_ledger.frames import SCHEMA
from tokenbook_ledger.pricing.basis import UNPRICED
from tokenbook_ledger.pricing.pricer import PRICING_INPUT_COLUMNS
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.storage.scan import EVENT_ALIASES_SQL, ScanWindow
from tokenbook_ledger.storage.scan_pages import convert_to_frame, query_page

IS_SENT = pl.col("status") != "refused"
"""A comparison omits refused calls, which have no billed cost."""
COST_BEFORE, COST_AFTER = pl.col("stored_cost"), pl.col("billed_cost_usd")
_BASIS_BEFORE, _BASIS_AFTER = pl.col("stored_basis"), pl.col("price_basis")
IS_CHANGED = COST_BEFORE.ne_missing(COST_AFTER) | (_BASIS_BEFORE != _BASIS_AFTER)
IS_UNPRICED_BEFORE = _BASIS_BEFORE.str.contains(UNPRICED, literal=True)
IS_UNPRICED_AFTER = _BASIS_AFTER.str.contains(UNPRICED, literal=True)
_IS_FLAGGED_AFTER = _BASIS_AFTER.str.contains(":", literal=True)
IS_APPROXIMATE_AFTER = _IS_FLAGGED_AFTER & ~IS_UNPRICED_AFTER
IS_NEWLY_UNPRICED = IS_UNPRICED_AFTER & (~IS_UNPRICED_BEFORE | COST_BEFORE.is_not_null() & COST_AFTER.is_null())
IS_NEWLY_FLAGGED = IS_NEWLY_UNPRICED | _IS_FLAGGED_AFTER & ~_BASIS_BEFORE.str.contains(":", literal=True)


def _build_partial_flag(cost: pl.Expr, basis: pl.Expr) -> pl.Expr:
    """The union of `unpriced_calls`, `missing_usage_calls` and `partial_usage_calls` in the view `usage_measures`."""
    lacks_usage = (pl.col("usage_state") == "missing") & cost.is_null() & ~basis.str.starts_with("no_charge")
    return basis.str.contains(UNPRICED, literal=True) | lacks_usage | (pl.col("usage_state") == "partial")


IS_PARTIAL_BEFORE = _build_partial_flag(COST_BEFORE, _BASIS_BEFORE)
IS_PARTIAL_AFTER = _build_partial_flag(COST_AFTER, _BASIS_AFTER)


def query_stored_prices(
    binder: QueryBinder, window: ScanWindow, where: str, columns: Mapping[str, str]
) -> pl.DataFrame:
    """Return the pricing inputs and the stored price of each event, and the SQL expressions `columns` by name."""
    expressions = {"stored_cost": "billed_cost_usd", "stored_basis": "price_basis", **columns}
    outputs = ", ".join([*PRICING_INPUT_COLUMNS, *(f"{sql} AS {name}" for name, sql in expressions.items())])
    sql = f"WITH {EVENT_ALIASES_SQL} SELECT {outputs} FROM usage_raw FINAL WHERE {window.where} AND {where}"
    events = convert_to_frame(query_page(binder.db, sql, binder.params | window.params))
    return events.cast({name: SCHEMA[name] for name in PRICING_INPUT_COLUMNS})
