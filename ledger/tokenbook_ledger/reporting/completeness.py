"""Finds the reasons why a total may be lower than the invoice."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.periods import Period
from tokenbook_ledger.reporting.certainty import Share, compute_share
from tokenbook_ledger.reporting.dead_letter_tenants import IN_PERIOD_SQL, DeadLetterSummary, summarize_dead_letters
from tokenbook_ledger.reporting.filters import Filters
from tokenbook_ledger.reporting.results import UsageRow, UsageTotal
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.events import has_written_events
from tokenbook_ledger.storage.offsets import GapSummary, summarize_gaps
from tokenbook_ledger.storage.progress import load_freshness
from tokenbook_schemas.event import EARLIEST_TS

type GapKind = Literal["dead_letters", "dropped_events", "lost_records", "ledger_lag", "unfinished_retag"]

_MAX_LAG = timedelta(minutes=2)
_ROW_COUNTS_SQL = "SELECT " + ", ".join(
    f"(SELECT count() FROM {table}) AS {table}_count"
    for table in ("dead_letter_records", "drop_notices", "corrections", "offset_gap_records")
)
_START, _END = "{start:DateTime64(6, 'UTC')}", "{end:DateTime64(6, 'UTC')}"
_LOSS_SUBQUERIES = frozendict(
    dead_letter_records=f"SELECT count() FROM dead_letters WHERE {IN_PERIOD_SQL}",
    drop_notices=f"SELECT sum(count) FROM drop_notices FINAL WHERE until >= {_START} AND ts < {_END}",
    corrections=(
        f"SELECT min(revision) FROM unfinished_corrections WHERE kind = 'retag' AND end > {_START} AND start < {_END}"
    ),
)
"""By the table without whose rows the result is 0."""
_CALL_GAPS = frozendict(
    unpriced_calls="no price",
    missing_usage_calls="no reported usage",
    partial_usage_calls="only part of the usage reported",
)


@dataclass(frozen=True)
class CallGap:
    cost_gap: str
    """The value of the filter `cost_gap` that selects the calls."""
    call_count: int
    reason: str


@dataclass(frozen=True)
class IngestionGaps:
    """A period's records that are not stored as events. Only a dead letter can have a known tenant."""

    dead_letters: int
    dropped_events: int
    lost_records: int
    data_through: datetime | None
    reasons: list[str]
    reason_by_kind: Mapping[GapKind, str]
    dead_letter_tenants: frozenset[str | None] = frozenset({None})
    """None stands for any tenant."""

    def has_gaps_for_tenant(self, tenant: str | None) -> bool:
        """Return whether a row of only `tenant`, or of any tenants if that is None, is partial."""
        if tenant is not None and self.dead_letter_tenants.isdisjoint({tenant, None}):
            return any(reason != self.reason_by_kind.get("dead_letters") for reason in self.reasons)
        return bool(self.reasons)


def query_ingestion_gaps(
    db: Database,
    period: Period,
    max_lag: timedelta = _MAX_LAG,
    *,
    tenant: str | None = None,
    filters: Filters = frozendict(),
) -> IngestionGaps:
    """Dead letters are ignored if they belong to a tenant that `tenant` or `filters` exclude.

    Call it before the report's sums: a worker that catches up in between would otherwise make them look complete.
    Most tables of losses are empty, and counting their rows takes less time than planning a query of the period.
    """
    freshness = load_freshness(db)
    (row_counts,) = db.query_rows(_ROW_COUNTS_SQL)
    losses = dict.fromkeys(_LOSS_SUBQUERIES, 0)
    if columns := [f"({sql}) AS in_{table}" for table, sql in _LOSS_SUBQUERIES.items() if row_counts[f"{table}_count"]]:
        (row,) = db.query_rows(f"SELECT {', '.join(columns)}", {"start": period.start, "end": period.end})
        losses |= {name.removeprefix("in_"): value for name, value in row.items()}
    has_letters, dropped_events, retag_revision = losses.values()
    letters = summarize_dead_letters(db, period, tenant, filters) if has_letters else DeadLetterSummary()
    dead_letters = letters.letter_count
    offset_gaps = summarize_gaps(db, period.start, period.end) if row_counts["offset_gap_records_count"] else None
    data_through = freshness.data_through
    reasons: dict[GapKind, str] = {}
    if dead_letters:
        records = format_count(dead_letters, "record")
        reasons["dead_letters"] = f"{records} could not be read (see `tokenbook dead-letters`)"
    if dropped_events:
        events = format_count(dropped_events, "event")
        reasons["dropped_events"] = f"{events} dropped by producers whose journal was full or unusable"
    if retag_revision:
        hint = "see `tokenbook corrections list`"
        reasons["unfinished_retag"] = f"retag {retag_revision} has moved only part of its spend ({hint})"
    if offset_gaps and offset_gaps.gap_count:
        reasons["lost_records"] = _describe_offset_gaps(offset_gaps)
    if data_through and min(period.end, datetime.now(UTC)) - data_through > max_lag:
        through = f"{data_through:%Y-%m-%d %H:%M} UTC"
        reasons["ledger_lag"] = f"the worker is behind or stopped: data is complete through {through}"
    if not data_through and freshness.lag_records:
        reasons["ledger_lag"] = f"the worker has yet to read {format_count(freshness.lag_records, 'record')}"
    elif not data_through and db.query_value("SELECT count() FROM consumer_offsets"):
        reasons["ledger_lag"] = "the worker has not caught up with the topic yet"
    elif not data_through and not has_written_events(db):
        reasons["ledger_lag"] = "no worker has read the topic yet"
    lost_records = offset_gaps.lost_records if offset_gaps else 0
    return IngestionGaps(
        dead_letters, dropped_events, lost_records, data_through, list(reasons.values()), reasons, letters.tenants
    )


def _describe_offset_gaps(gaps: GapSummary) -> str:
    if not gaps.unknown_gap_count:
        loss = f"{format_count(gaps.lost_records, 'record')} expired in Kafka"
    elif gaps.lost_records:
        loss = f"at least {format_count(gaps.lost_records, 'record')} expired or were deleted in Kafka"
    else:
        loss = "an unknown number of records may have been deleted in Kafka"
    since = f"from {gaps.start:%Y-%m-%d %H:%M} " if gaps.start > EARLIEST_TS else ""
    return f"{loss} before a worker read them, for calls {since}until {gaps.end:%Y-%m-%d %H:%M} UTC"


def list_call_gaps(sums: Mapping[str, Any]) -> list[CallGap]:
    """Return the non-zero counts of calls whose cost is not fully known. `sums` may lack the counts."""
    return [
        CallGap(name.removesuffix("_calls"), count, f"{format_count(count, 'call')} with {description}")
        for name, description in _CALL_GAPS.items()
        if (count := sums.get(name))
    ]


def list_partial_reasons(sums: Mapping[str, Any], gaps: IngestionGaps) -> list[str]:
    return [gap.reason for gap in list_call_gaps(sums)] + gaps.reasons


def compute_cost_share(row: UsageRow, total: UsageTotal) -> Share:
    """Return the share of `total` that `row`, one of its groups or `total` itself, has."""
    if row is total:
        return compute_share(row.billed_cost_usd, row.billed_cost_usd, is_part_partial=False, is_rest_partial=False)
    has_ingestion_gaps = len(total.partial_reasons) > len(list_call_gaps(vars(total)))
    is_rest_partial = has_ingestion_gaps or any(getattr(total, name) > getattr(row, name) for name in _CALL_GAPS)
    return compute_share(
        row.billed_cost_usd, total.billed_cost_usd, is_part_partial=row.cost_is_partial, is_rest_partial=is_rest_partial
    )


def compute_cost_flags(sums: Mapping[str, Any], gaps: IngestionGaps, tenant: str | None = None) -> dict[str, bool]:
    """Pass `tenant` if `sums` cover only that tenant."""
    is_partial = gaps.has_gaps_for_tenant(tenant) or any(sums[name] for name in _CALL_GAPS)
    return {"cost_is_partial": is_partial, "cost_is_approximate": sums["approximate_calls"] > 0}
