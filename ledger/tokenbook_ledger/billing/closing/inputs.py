"""Queries the ledger for the inputs of a month's statement and checklist."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import polars as pl

from tokenbook_ledger.billing.billers import SOURCE_COLUMNS, build_biller_join, choose_biller_grain
from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import COST_FEED, NO_ACCOUNT, BillDayKey, BillLine
from tokenbook_ledger.billing.bills.store import load_bill_data
from tokenbook_ledger.corrections.history import query_retag_movements
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.reporting.completeness import GapKind, query_ingestion_gaps
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.refusals import HAS_USAGE_SQL
from tokenbook_ledger.results import ExactDecimal
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.sources import retry_stale_reads

_SPEND_MEASURES = (
    *("calls", "billed_input_tokens", "billed_output_tokens", "billed_cost_usd", "estimated_cost_usd"),
    *("unpriced_calls", "approximate_calls", "missing_usage_calls", "partial_usage_calls"),
)
_SPEND_SQL = """
SELECT grouping(day) AS is_by_tenant, biller, payer, day, {first_day} AS first_day, provider, tenant,
    if(unpriced_calls + approximate_calls > 0, model, '') AS flagged_model,
    sum(billed_cost_usd) AS usd, sum(calls + billed_input_tokens + billed_output_tokens) AS volume,
    sum(unpriced_calls) AS unpriced_count, sum(approximate_calls) AS approximate_count,
    sum(missing_usage_calls + partial_usage_calls) AS missing_usage_count
FROM {usage}
GROUP BY GROUPING SETS ((biller, payer, day), (biller, payer, first_day, provider, tenant, flagged_model))"""
# No event is stored before revision 1, so that revision has no progress row.
_REVISIONS_SQL = """
SELECT revision, revision = 1 OR ifNull(reached, start) >= least(end, {end:DateTime}) AS is_applied
FROM rate_timeline
LEFT JOIN (SELECT revision, toNullable(max(through)) AS reached FROM rate_timeline_progress GROUP BY revision) AS p
USING revision
WHERE start < {end:DateTime} AND end > {start:DateTime}"""


class SpendRow(NamedTuple):
    """A tenant's sums over the days of a month that the same accounts' bills cover."""

    biller: str
    """The provider whose bill has the calls. It differs from `provider` for a gateway."""
    payer: str
    """The account."""
    day: date
    """The first of those days."""
    provider: str
    tenant: str
    usd: Decimal
    volume: int
    """Calls plus tokens. It changes with late events, but not with re-pricing."""
    flagged_model: str = ""
    """The model, if `unpriced_count` or `approximate_count` is positive."""
    unpriced_count: int = 0
    approximate_count: int = 0
    missing_usage_count: int = 0


class DailySpend(NamedTuple):
    biller: str
    payer: str
    day: date
    usd: Decimal


class RetaggedSpend(NamedTuple):
    """The spend that a retag moved to one tenant and account. It is negative for the source of a move."""

    tenant: str
    provider: str
    account: str
    usd: ExactDecimal
    volume: int


@dataclass(frozen=True)
class MonthCosts:
    """A month's metered spend, and its bills that have dollar amounts."""

    spend: list[SpendRow]
    daily_spend: list[DailySpend]
    """The same cost by day. One query returns both, so that they agree."""
    lines: list[BillLine]
    """A line whose day is not in `provisional_by_key`, such as tax alone, adds to the metered cost of that day."""
    provisional_by_key: dict[BillDayKey, bool]
    """The days whose usage a bill covers."""
    retagged: Sequence[RetaggedSpend] = ()

    def list_billers(self) -> list[str]:
        billed = {key.provider for key in self.provisional_by_key} | {line.provider for line in self.lines}
        return sorted({row.biller for row in self.daily_spend} | billed)


@dataclass(frozen=True)
class LedgerState:
    """The conditions that make a month's metered spend incomplete for an unknown set of tenants."""

    has_month_ended: bool
    gap_reasons: dict[GapKind, str]
    unfinished_revisions: list[int]

    @property
    def is_being_rewritten(self) -> bool:
        return bool(self.unfinished_revisions) or "unfinished_retag" in self.gap_reasons

    @property
    def missing_record_reasons(self) -> list[str]:
        return [reason for kind, reason in self.gap_reasons.items() if kind != "unfinished_retag"]


def query_month_costs(db: Database, month: DateRange) -> MonthCosts:
    bill_data = load_bill_data(db, month)
    provisional_by_key = {key: value for key, value in bill_data.provisional_by_key.items() if key.feed == COST_FEED}
    return MonthCosts(
        *_query_spend(db, month, provisional_by_key.keys()),
        [line for line in bill_data.lines if line.feed == COST_FEED],
        provisional_by_key,
        list(_iter_retagged_spend(db, month)),
    )


@retry_stale_reads
def _query_spend(
    db: Database, month: DateRange, covered: Iterable[BillDayKey]
) -> tuple[list[SpendRow], list[DailySpend]]:
    period = month.to_period()
    grain = choose_biller_grain(db, period)
    binder = QueryBinder(db, fields={grain, "tenant", *SOURCE_COLUMNS})
    columns = ", ".join(("hour", "tenant", *SOURCE_COLUMNS, *_SPEND_MEASURES))
    # Inside the union, this alias would shadow the column that selects a day's seal.
    daily_sql = f"SELECT *, toDate(hour) AS day FROM ({binder.build_union_sql(columns, period, HAS_USAGE_SQL)})"
    usage_sql = build_biller_join(binder, daily_sql, period, grain)
    first_days = binder.bind_value(_list_first_days(month, covered), "Array(Date)")
    sql = _SPEND_SQL.format(first_day=f"{first_days}[toDayOfMonth(day)]", usage=usage_sql)
    # Under an older `compatibility` setting, ClickHouse sends a date as an integer.
    frame = db.query_frame(sql, binder.params).cast({"day": pl.Date, "first_day": pl.Date})
    by_tenant = frame.filter(is_by_tenant=1).with_columns(day="first_day")
    return (
        list(map(SpendRow._make, by_tenant.select(SpendRow._fields).iter_rows())),
        list(map(DailySpend._make, frame.filter(is_by_tenant=0).select(DailySpend._fields).iter_rows())),
    )


def _list_first_days(month: DateRange, covered: Iterable[BillDayKey]) -> list[date]:
    """For each day of `month`, return the first day that the bills of the same accounts cover."""
    keys_by_day = group_by_key(covered, lambda key: key.day)
    first_days: dict[frozenset[tuple[str, str]], date] = {}
    return [
        first_days.setdefault(frozenset((key.provider, key.account) for key in keys_by_day[day]), day) for day in month
    ]


def _iter_retagged_spend(db: Database, month: DateRange) -> Iterator[RetaggedSpend]:
    for move in query_retag_movements(db, month.start):
        old_account, new_account = move.old_account or NO_ACCOUNT, move.new_account or NO_ACCOUNT
        yield RetaggedSpend(move.old_tenant, move.provider, old_account, -move.old_cost_usd, -move.volume)
        yield RetaggedSpend(move.new_tenant, move.provider, new_account, move.new_cost_usd, move.volume)


def query_rate_revisions(db: Database, month: DateRange) -> dict[int, bool]:
    """Map each rate revision whose period overlaps `month` to whether the month's events have its prices."""
    rows = db.query_rows(_REVISIONS_SQL, asdict(month.to_period()))
    return {row["revision"]: bool(row["is_applied"]) for row in rows}


def query_ledger_state(db: Database, month: DateRange, revisions: dict[int, bool]) -> LedgerState:
    """Call this before `query_month_costs`, so that the costs include all work that the state reports as finished."""
    period = month.to_period()
    has_month_ended = datetime.now(UTC) >= period.end
    # A running worker is always a few seconds behind the present, which is no finding for the current month.
    gaps = query_ingestion_gaps(db, period, timedelta(0)) if has_month_ended else query_ingestion_gaps(db, period)
    unfinished_revisions = sorted(revision for revision, is_applied in revisions.items() if not is_applied)
    return LedgerState(has_month_ended, dict(gaps.reason_by_kind), unfinished_revisions)
