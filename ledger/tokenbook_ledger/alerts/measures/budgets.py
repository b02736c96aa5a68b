"""Measures budgets for alerts."""

from collections.abc import Sequence
from datetime import datetime

import polars as pl

from tokenbook_ledger.alerts.alert import Alert
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.measurement import Measurement
from tokenbook_ledger.budgets.catalog import BudgetSet
from tokenbook_ledger.budgets.definitions import SCOPE_SCHEMA
from tokenbook_ledger.budgets.utilization import SumSource, build_unused_spending, iter_spending
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import SCOPE_KEYS

_ROW_KEYS = ("name", *SCOPE_KEYS)
_ALERT_SCHEMA = frozendict(name=pl.String(), **SCOPE_SCHEMA, alert_id=pl.String(), alert_rank=pl.UInt16())


def query_breaches(
    db: Database, budgets: BudgetSet, now: datetime, alerts: Sequence[Alert] = (), sum_source: SumSource | None = None
) -> pl.DataFrame:
    """Return each budget and scope that has reached a threshold, or has calls and one of the active `alerts`.

    `rank` is the highest threshold reached, or 0. `alert_id` and `alert_rank` are null without an alert.
    """
    rows = [
        (alert.rule, *(alert.labels.get(key, "") for key in SCOPE_KEYS), alert.alert_id, alert.rank) for alert in alerts
    ]
    active = pl.DataFrame(rows, dict(_ALERT_SCHEMA), orient="row")
    parts = [_select_breaches(spending, active) for spending in iter_spending(db, budgets, now, sum_source=sum_source)]
    return pl.concat(parts or [_select_breaches(build_unused_spending(budgets.file_definitions.clear(), now), active)])


def build_measurement(condition: AlertCondition, breaches: pl.DataFrame) -> Measurement:
    """`breaches` are the rows of the condition's budget."""
    return Measurement(condition, breaches.select(*SCOPE_KEYS, value="spent_usd", has_min_volume=pl.lit(True)))


def _select_breaches(spending: pl.DataFrame, active: pl.DataFrame) -> pl.DataFrame:
    rank = pl.lit(0, pl.UInt16)
    for index in range(spending.select(pl.col("thresholds").list.len().max()).item() or 0):
        percent = pl.col("thresholds").list.get(index, null_on_oob=True)
        is_reached = pl.col("spent_usd") * 100 >= pl.col("limit_usd") * percent
        rank = pl.max_horizontal(rank, pl.when(is_reached).then(percent))
    columns = (*_ROW_KEYS, "source", "spent_usd", "used", "period", "starts_at", "resets_at")
    rows = spending.select(columns, rank=rank).join(active, _ROW_KEYS, "left")
    return rows.filter((pl.col("rank") > 0) | pl.col("alert_id").is_not_null())
