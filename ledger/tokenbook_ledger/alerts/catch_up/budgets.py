"""Evaluates the budget periods that ended at the last midnight. The evaluator measures only the current periods."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal

import polars as pl

from tokenbook_ledger.alerts.budget_evaluator import PENDING_ALERT_NAME, build_pending_condition
from tokenbook_ledger.alerts.catch_up.breaches import Breach
from tokenbook_ledger.alerts.catch_up.history import load_past_alerts
from tokenbook_ledger.alerts.catch_up.progress import DAY_MS, Progress
from tokenbook_ledger.alerts.cells import from_epoch_ms, to_epoch_ms
from tokenbook_ledger.alerts.conditions import AlertCondition, get_budget_severity
from tokenbook_ledger.alerts.measures.budgets import query_breaches
from tokenbook_ledger.alerts.transitions import MAX_NEW_ALERTS
from tokenbook_ledger.alerts.windows import round_down
from tokenbook_ledger.budgets.catalog import BudgetSet, load_budget_set
from tokenbook_ledger.budgets.definitions import SCOPE_SCHEMA, UNIQUE_COLUMNS
from tokenbook_ledger.frames import TIME
from tokenbook_ledger.periods import get_period_bounds
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.rules import SCOPE_KEYS, SEVERITIES, WILDCARD, RuleSet

_MILLISECOND = timedelta(milliseconds=1)
_REPORTED_SCHEMA = frozendict(name=pl.String(), **SCOPE_SCHEMA, reported_rank=pl.UInt16(), reported_at=TIME)
_CHANGED_BUDGETS_SQL = "SELECT name FROM stored_budgets WHERE at >= {since:DateTime64(6)}"
# A budget with only wildcards overrides no other.
_VACATED_SCOPES_SQL = f"""
SELECT {", ".join(UNIQUE_COLUMNS)} FROM budget_records FINAL
WHERE audit_revision = 0 AND is_removed AND at >= {{since:DateTime64(6)}}
    AND NOT hasAll(['', '{WILDCARD}'], [{", ".join(SCOPE_KEYS)}])
"""


def find_breaches(db: Database, rules: RuleSet, progress: Progress) -> list[Breach]:
    """Omit a budget that was added or changed after its period ended."""
    midnight_ms = round_down(progress.planned_through_ms, DAY_MS)
    midnight, budgets = from_epoch_ms(midnight_ms), load_budget_set(db, rules)
    ends = (get_period_bounds(item.period, midnight - _MILLISECOND, item.billing_day)[1] for item in budgets.layouts)
    if midnight_ms <= progress.started_ms or midnight not in ends:
        return []
    rows = query_breaches(db, budgets, midnight - _MILLISECOND).filter(pl.col("resets_at") == midnight)
    rows = _drop_vacated_scopes(db, rows, midnight)
    old_names = [name for name, entry in progress.entries.items() if entry.since_ms < midnight_ms]
    file_rows = rows.filter(pl.col("source") == "file", pl.col("name").is_in(old_names))
    stored_rows, free_slots = _select_unreported(db, budgets, rows.filter(source="stored"), midnight)
    breaches = list(_iter_breaches(db, budgets, pl.concat([file_rows, stored_rows.head(free_slots)]), midnight))
    if not (remaining := stored_rows.slice(free_slots)).is_empty():
        condition, count = build_pending_condition(remaining["rank"][0]), Decimal(remaining.height)
        window, interval = (midnight_ms - DAY_MS, midnight_ms), (midnight_ms, midnight_ms)
        breaches.append(Breach(condition, {}, condition.levels[0], count, window, interval, midnight_ms, 0))
    return breaches


def _drop_vacated_scopes(db: Database, rows: pl.DataFrame, midnight: datetime) -> pl.DataFrame:
    """Omit the scopes of a budget that was removed after `midnight`. It may have overridden the budget of `rows`."""
    vacated = db.query_frame(_VACATED_SCOPES_SQL, {"since": midnight}).cast(pl.String)
    for pattern in vacated.select(pl.col(SCOPE_KEYS) == WILDCARD).unique().iter_rows(named=True):
        scope = [
            pl.when(pl.col(key) != "", is_wildcard).then(pl.lit(WILDCARD)).otherwise(key)
            for key, is_wildcard in pattern.items()
        ]
        rows = rows.join(vacated, left_on=[*scope, "period"], right_on=UNIQUE_COLUMNS, how="anti")
    return rows


def _select_unreported(
    db: Database, budgets: BudgetSet, rows: pl.DataFrame, midnight: datetime
) -> tuple[pl.DataFrame, int]:
    """Return the `rows` of stored budgets without an alert, worst first, and how many may get one of their own."""
    if rows.is_empty():
        return rows, 0
    changed_names = db.query_frame(_CHANGED_BUDGETS_SQL, {"since": midnight}).cast(pl.String)
    reported, late_count, pending_rank = [], 0, -1
    for alert, _ in (past for alerts in load_past_alerts(db, None, midnight).values() for past in alerts):
        reported_at = alert.late.window_end - _MILLISECOND if alert.late else alert.started_at
        if alert.kind != "budget" or reported_at >= midnight:
            continue
        if alert.rule == PENDING_ALERT_NAME:
            pending_rank = pending_rank if alert.late else max(pending_rank, alert.rank)
        elif alert.rule not in budgets.file_budgets:
            reported.append((alert.rule, *(alert.labels.get(key, "") for key in SCOPE_KEYS), alert.rank, reported_at))
            late_count += bool(alert.late) and reported_at + _MILLISECOND == midnight
    keys = ["name", *SCOPE_KEYS]
    reported_rows = rows.join(pl.DataFrame(reported, dict(_REPORTED_SCHEMA), orient="row"), keys).filter(
        pl.col("reported_at") >= pl.col("starts_at"), pl.col("reported_rank") >= pl.col("rank")
    )
    ranks = [rank for rank in rows["rank"].unique() if SEVERITIES.index(get_budget_severity(rank)) > pending_rank]
    rows = (
        rows.filter(pl.col("rank").is_in(ranks)).join(changed_names, "name", "anti").join(reported_rows, keys, "anti")
    )
    return rows.sort("rank", "used", *keys, descending=True), max(MAX_NEW_ALERTS - late_count, 0)


def _iter_breaches(db: Database, budgets: BudgetSet, rows: pl.DataFrame, midnight: datetime) -> Iterator[Breach]:
    rows_by_name = rows.partition_by("name", as_dict=True)
    for name, budget in budgets.load_by_name(db, [name for (name,) in rows_by_name]).items():
        condition = AlertCondition.from_budget(budget, midnight - _MILLISECOND)
        for row in rows_by_name[(name,)].iter_rows(named=True):
            if levels := condition.get_breached_levels(row["spent_usd"]):
                labels = {key: row[key] for key in condition.group_keys}
                period = (to_epoch_ms(row["starts_at"]), to_epoch_ms(midnight))
                yield Breach(condition, labels, levels[-1], row["spent_usd"], period, period, period[1], 0)
