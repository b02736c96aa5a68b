"""Selects the budgets that apply to each scope."""

from collections.abc import Collection

import polars as pl

from tokenbook_ledger.budgets.catalog import Layout
from tokenbook_schemas.rules import SCOPE_KEYS, WILDCARD

_KEYS_BY_PRECEDENCE = ("tenant", "user_id", "feature")


def assign_budgets(scopes: pl.DataFrame, definitions: pl.DataFrame, layouts: Collection[Layout]) -> pl.DataFrame:
    """Return the most specific of `definitions` for each scope and period, with the scope's values in place of `*`.

    `layouts` must all have the same keys. `scopes` has the distinct values of those keys, and '' for the others.
    """
    patterns = sorted(
        {layout.wildcard_keys for layout in layouts},
        key=lambda wildcard_keys: [key in wildcard_keys for key in _KEYS_BY_PRECEDENCE],
    )
    budget_keys = {key: f"budget_{key}" for key in SCOPE_KEYS}
    candidates = [
        scopes.lazy()
        .with_columns(
            (pl.lit(WILDCARD) if key in wildcard_keys else pl.col(key)).alias(budget_keys[key]) for key in SCOPE_KEYS
        )
        .join(definitions.lazy().rename(budget_keys), list(budget_keys.values()))
        for wildcard_keys in patterns
    ]
    assigned = pl.concat(candidates).unique([*SCOPE_KEYS, "period"], keep="first")
    return assigned.select(definitions.columns).collect()
