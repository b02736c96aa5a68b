"""Previews and records a retag."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import cast
from uuid import uuid4

import polars as pl

from tokenbook_ledger.corrections import history
from tokenbook_ledger.corrections.completion import finish_correction
from tokenbook_ledger.corrections.requests import ConfirmRetagRequest, RetagRequest, is_identifier
from tokenbook_ledger.corrections.results import (
    CorrectionResult,
    RetagConfirmation,
    RetagGroup,
    RetagPreview,
    RetagTotals,
)
from tokenbook_ledger.corrections.retag_scan import SUMS, sum_changed_events
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.timeline import load_timeline, query_server_time
from tokenbook_ledger.rates.repricing import Job
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import EARLIEST_TS

MAX_RETAGS = 4000  # `usage_raw.version` has 12 bits for the number of retags of a row
MAX_PREVIEW_GROUPS = 100


def preview_retag(db: Database, request: RetagRequest) -> Job[RetagPreview]:
    """An invalid request raises immediately. The job writes nothing."""
    timeline, rates, now = history.load_appendable_timeline(db), load_timeline(db), query_server_time(db)
    retag = _propose_retag(db, timeline, request, now)
    confirm = RetagConfirmation(revision=retag.revision, rate_revision=rates.revision, previewed_at=now)

    def run_job() -> Job[RetagPreview]:
        sums = yield from sum_changed_events(db, retag, rates)
        keys = list(dict.fromkeys(["tenant", *retag.labels]))
        groups = sums.group_by(keys).agg(SUMS).sort(-pl.col("old_cost_usd"), *keys).drop("volume")
        rows = groups.head(MAX_PREVIEW_GROUPS).select(pl.exclude(keys), labels=pl.struct(keys))
        return RetagPreview(
            start=retag.start,
            end=retag.end,
            rows=[RetagGroup(**row) for row in rows.to_dicts()],
            other=_sum_totals(groups[MAX_PREVIEW_GROUPS:]) if groups.height > MAX_PREVIEW_GROUPS else None,
            total=_sum_totals(groups),
            notes=list(_iter_notes(db, retag, sums, has_start=bool(request.start))),
            confirm=confirm,
        )

    return run_job()


def retag_events(db: Database, request: ConfirmRetagRequest, actor: str) -> Job[CorrectionResult]:
    """An invalid or stale request raises immediately. The job sums the events again, records the retag and writes."""
    timeline, rates = history.load_appendable_timeline(db), load_timeline(db)
    retag = _propose_retag(db, timeline, request, min(request.previewed_at, query_server_time(db)))
    if (retag.revision, rates.revision) != (request.revision, request.rate_revision):
        raise UserError(history.STALE_PREVIEW_MESSAGE)

    def run_job() -> Job[CorrectionResult]:
        sums = yield from _report_no_progress(sum_changed_events(db, retag, rates))
        if not (total := _sum_totals(sums)).events:
            raise UserError("The retag would change no stored call, so nothing was written.")
        change_usd = total.new_cost_usd - total.old_cost_usd
        audit = history.AuditFields(uuid4().hex, actor, request.reason, total.events, total.old_cost_usd, change_usd)
        _store_movements(db, retag, sums, audit.claim)
        hashes = {key: timeline.hash_identifier(value) for key, value in retag.conditions.items() if is_identifier(key)}
        history.append_correction(db, timeline, replace(retag, condition_hashes=hashes), audit)
        return (yield from finish_correction(db, retag.revision))

    return run_job()


def _report_no_progress[T](job: Job[T]) -> Job[T]:
    """Count no row of `job` as done. Until the retag is recorded, an interruption leaves nothing to resume."""
    try:
        while True:
            yield next(job)._replace(done=0)
    except StopIteration as stop:
        return cast("T", stop.value)


def _propose_retag(db: Database, timeline: CorrectionTimeline, request: RetagRequest, now: datetime) -> Correction:
    conditions, period = request.resolve_conditions(), Period.parse(request.start, request.end)
    if len(timeline.retags) >= MAX_RETAGS:
        raise UserError(f"A ledger can have at most {MAX_RETAGS:,} retags.")
    cutoff = retention.load_retention_cutoff(db)
    if request.start and period.start < cutoff and cutoff > EARLIEST_TS:
        raise UserError(f"Calls before {cutoff:%F %R} UTC are past the retention limit. Give a later `from`.")
    start, end = max(period.start, cutoff), min(period.end, now)
    if start >= end:
        raise UserError("The period has no past call that is retained. A retag never applies to future calls.")
    return Correction(timeline.revision + 1, "retag", start, end, conditions, {}, request.set)


def _sum_totals(groups: pl.DataFrame) -> RetagTotals:
    return RetagTotals(**groups.select(RetagTotals.model_fields.keys()).sum().row(0, named=True))


def _store_movements(db: Database, retag: Correction, sums: pl.DataFrame, claim: str) -> None:
    names = ("tenant", "account")
    if any(name in retag.labels for name in names):
        movements = sums.group_by(
            "day",
            "provider",
            *(pl.col(name).alias(f"old_{name}") for name in names),
        ).agg(pl.col("volume", "old_cost_usd", "new_cost_usd").sum())
        new_values = {
            f"new_{name}": pl.lit(retag.labels[name]) if name in retag.labels else f"old_{name}" for name in names
        }
        db.insert("retag_movements", movements.with_columns(claim=pl.lit(claim), **new_values))


def _iter_notes(db: Database, retag: Correction, sums: pl.DataFrame, *, has_start: bool) -> Iterator[str]:
    expired_sql = "SELECT count() FROM hour_bumps WHERE hour < {start:DateTime64(6, 'UTC')}"
    if not has_start and db.query_value(expired_sql, {"start": retag.start}):
        yield f"Calls before {retag.start:%F %R} UTC are past the retention limit, and keep their labels."
    months = set(sums["day"].dt.month_start())
    for row in db.query_rows("SELECT DISTINCT month FROM closed_months ORDER BY month"):
        if row["month"] in months and {"tenant", "account"} & retag.labels.keys():
            yield f"{row['month']:%Y-%m} is closed. Its statement keeps its figures, and gets an adjustment."
    if unpriced_count := (sums["new_partial_events"] - sums["old_partial_events"]).clip(0).sum():
        yield f"Under the new account, {format_count(int(unpriced_count), 'more event')} would have no full price."
