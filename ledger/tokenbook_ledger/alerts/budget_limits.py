"""Limits the alerts of all stored budgets together, because a limit for each one does not bound a million of them."""

from collections.abc import Mapping
from datetime import datetime

import polars as pl

from tokenbook_ledger.alerts.conditions import get_budget_severity
from tokenbook_ledger.alerts.transitions import MAX_NEW_ALERTS, NEW_ALERT_WINDOW, RuleState
from tokenbook_schemas.rules import SCOPE_KEYS

MAX_NEW_STORED_ALERTS = 100
MAX_ACTIVE_STORED_ALERTS = 1000
_SHARE_BY_SEVERITY = frozendict(info=0.5, warning=0.8, critical=1.0)
"""How much of each limit may be used when an alert is added, so that low severities leave capacity for higher ones."""


def split_by_limits(
    breaches: pl.DataFrame, states: Mapping[str, RuleState], now: datetime
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split `breaches`, which have no alert yet, into those that get one now and the pending ones, worst first.

    `states` are those of the stored budgets.
    """
    recent_counts = {
        name: sum(now - fired_at < NEW_ALERT_WINDOW for fired_at in state.firing_times)
        for name, state in states.items()
    }
    recent_count = sum(recent_counts.values())
    active_count = sum(len(state.active) for state in states.values())
    free_slots = {}
    for rank in breaches["rank"].unique():
        share = _SHARE_BY_SEVERITY[get_budget_severity(rank)]
        free_slots[rank] = int(
            min(share * MAX_NEW_STORED_ALERTS - recent_count, share * MAX_ACTIVE_STORED_ALERTS - active_count)
        )
    row_index = pl.int_range(pl.len())
    own_count = row_index.over("name") + pl.col("name").replace_strict(recent_counts, default=0, return_dtype=pl.Int64)
    ranked = breaches.with_columns(free_slots=pl.col("rank").replace_strict(free_slots, return_dtype=pl.Int64)).sort(
        "free_slots", "used", "name", *SCOPE_KEYS, descending=[True, True, False, False, False, False]
    )
    is_eligible = own_count < MAX_NEW_ALERTS
    is_admitted = ranked.select(is_eligible & (is_eligible.cum_sum() <= pl.col("free_slots"))).to_series()
    ranked = ranked.drop("free_slots")
    return ranked.filter(is_admitted), ranked.filter(~is_admitted)
