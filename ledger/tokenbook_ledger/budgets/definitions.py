"""Budgets as rows of a frame, so that a million of them need no Python objects. An omitted scope key is ''."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl
import pyarrow as pa

from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.storage.database import Database, Params
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD, Budget

SCOPE_SCHEMA = frozendict.fromkeys(SCOPE_KEYS, pl.String())
DEFINITION_SCHEMA = pl.Schema(
    {
        "name": pl.String(),
        **SCOPE_SCHEMA,
        "period": pl.String(),
        "billing_day": pl.UInt8(),
        "limit_usd": MONEY,
        "count_estimates": pl.Boolean(),
        "unpriced_call_usd": MONEY,
        "thresholds": pl.List(pl.UInt16()),
    }
)
UNIQUE_COLUMNS = (*SCOPE_KEYS, "period")
"""At most one budget applies for each combination of these columns."""
HAS_WILDCARD = pl.any_horizontal(pl.col(SCOPE_KEYS) == WILDCARD)

type ScopeFilter = Mapping[str, Collection[str]]
"""The accepted values of some scope keys."""


def build_definition_frame(budgets: Sequence[Budget]) -> pl.DataFrame:
    columns = {name: [getattr(budget, name) for budget in budgets] for name in DEFINITION_SCHEMA}
    thresholds = pl.Series(pa.array(columns["thresholds"], pa.list_(pa.uint16())))  # polars converts tuples slowly
    frame = pl.DataFrame(columns | {"thresholds": thresholds}, DEFINITION_SCHEMA)
    return frame.with_columns(pl.col(SCOPE_KEYS).fill_null(""))


def build_filter_sql(scope_filter: ScopeFilter) -> tuple[str, dict[str, list[str]]]:
    """Return a SQL condition and its parameters."""
    condition = " AND ".join(f"{key} IN {{{key}_values:Array(String)}}" for key in scope_filter) or "true"
    return condition, {f"{key}_values": list(values) for key, values in scope_filter.items()}


def load_stored_definitions(
    db: Database, condition: str, params: Params = None, *, extra_columns: Sequence[str] = (), suffix: str = ""
) -> pl.DataFrame:
    """Return the stored budgets that satisfy the SQL `condition`. `suffix` may order and limit them."""
    columns = ", ".join([*DEFINITION_SCHEMA, *extra_columns])
    frame = db.query_frame(f"SELECT {columns} FROM stored_budgets WHERE {condition} {suffix}", params)
    return frame.cast(DEFINITION_SCHEMA)
