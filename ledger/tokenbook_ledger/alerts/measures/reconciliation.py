"""Measures of the difference between imported bills and the ledger."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

import polars as pl

from tokenbook_ledger.alerts.cells import FieldFilters, filter_cells
from tokenbook_ledger.alerts.conditions import AlertCondition
from tokenbook_ledger.alerts.measures.measurement import (
    EvaluationContext,
    Measurement,
    aggregate_values,
    compute_ratio,
)
from tokenbook_ledger.frames import MONEY
from tokenbook_ledger.providers import normalize_account
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.measures import QUERY_LIMITS, SINGLE_THREAD
from tokenbook_schemas.rules import GAP_FIELDS, Rule

_GAP_SCHEMA = frozendict(dict.fromkeys(GAP_FIELDS, pl.String()), gap=MONEY, larger=MONEY)
# The absolute difference is taken for each day, so that an excess on one day cannot cancel a shortfall on another.
_DAILY_GAPS_SQL = """
SELECT provider, account, toString(g.day) AS day, abs(invoiced_usd - metered_usd) AS gap,
    greatest(abs(invoiced_usd), abs(metered_usd)) AS larger
FROM reconciliation_gaps AS g WHERE NOT provisional AND g.day BETWEEN {first_day:Date} AND {last_day:Date}
"""
# The bounds keep the query of the gaps from aggregating the current hour, which no final bill covers.
_INPUTS_SQL = """
WITH (
    SELECT (min(day), max(day), count()) FROM
    (SELECT day, provisional FROM bill_claims UNION ALL SELECT day, provisional FROM bill_day_claims)
    WHERE NOT provisional AND day >= {since:Date}
) AS billed
SELECT billed.1 AS first_day, billed.2 AS last_day, billed.3 AS final_claim_count,
    (SELECT count() FROM bill_claims) AS claim_count, (SELECT count() FROM bill_operations) AS operation_count,
    (SELECT max(revision) FROM rate_timeline) AS rate_revision,
    (SELECT sum(bumps) FROM hour_bumps WHERE toDate(hour) BETWEEN billed.1 AND billed.2) AS write_count
"""


class GapMeasurer:
    """Queries the gaps again only after a change to the bills, to the rate cards, or to the events of a billed day."""

    def __init__(self) -> None:
        self._inputs: dict[str, Any] = {}
        self._days = pl.DataFrame(schema=_GAP_SCHEMA)

    def measure_rules(self, rules: Sequence[Rule], db: Database, context: EvaluationContext) -> Iterator[Measurement]:
        self._refresh_days(db, (context.now - max(rule.lookback for rule in rules)).date())
        gap, larger = pl.col("gap").sum(), pl.col("larger").sum()
        expressions = {"reconciliation_gap_usd": gap, "reconciliation_gap_share": compute_ratio(gap, larger)}
        for rule in rules:
            in_window = pl.col("day") >= f"{context.now - rule.lookback:%Y-%m-%d}"
            rows = filter_cells(self._days, *map(self._normalize_account_spellings, (rule.where, rule.unless))).filter(
                in_window
            )
            values = aggregate_values(rows, rule.group_by, expressions[rule.measure], larger >= rule.min_usd)
            yield Measurement(AlertCondition.from_rule(rule), values)

    def _normalize_account_spellings(self, filters: FieldFilters) -> FieldFilters:
        """Accounts of bills are case-insensitive, and have the spelling of their latest import."""
        if "account" not in filters:
            return filters
        keys = set(map(normalize_account, filters["account"]))
        names = (name for name in self._days["account"].unique() if normalize_account(name) in keys)
        return {**filters, "account": tuple(names)}

    def _refresh_days(self, db: Database, since: date) -> None:
        (inputs,) = db.query_rows(_INPUTS_SQL, {"since": since}, SINGLE_THREAD)
        if inputs != self._inputs:
            bounds = {name: inputs[name] for name in ("first_day", "last_day")}
            has_bills = inputs["final_claim_count"] > 0
            days = db.query_frame(_DAILY_GAPS_SQL, bounds, QUERY_LIMITS) if has_bills else self._days.clear()
            self._days, self._inputs = days.with_columns(pl.col(*GAP_FIELDS).cast(pl.String)), inputs
