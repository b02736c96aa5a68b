"""Appends timeline entries. An entry records its actor and reason before any stored price changes.

A function that returns a `Job` appends its entry immediately, and the job rewrites stored events as it is iterated.
"""

from dataclasses import replace
from decimal import Decimal

from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import Period
from tokenbook_ledger.pricing.card import Card
from tokenbook_ledger.pricing.results import RevisionKind
from tokenbook_ledger.pricing.timeline import (
    Timeline,
    TimelineEntry,
    append_entry,
    load_timeline,
    query_server_time,
    store_card,
)
from tokenbook_ledger.rates.dashboard_entries import describe_dropped_entries
from tokenbook_ledger.rates.diff import compare_cards
from tokenbook_ledger.rates.queries import describe_revision
from tokenbook_ledger.rates.repricing import Job, apply_pending_revisions, load_pending_revisions
from tokenbook_ledger.rates.requests import ApplyRequest, ConfirmRepriceRequest, RepriceRequest
from tokenbook_ledger.rates.results import CardApplyResult, RepriceResult, RepriceResumeResult
from tokenbook_ledger.storage import retention
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import EARLIEST_TS

_STALE_PREVIEW_MESSAGE = "The rates changed after the preview, so nothing was written. Preview the re-pricing again."


def apply_card(db: Database, request: ApplyRequest, actor: str) -> Job[CardApplyResult]:
    timeline = load_timeline(db)
    card = request.resolve_card(timeline, refresh_list_prices=True)
    if not request.drop_dashboard_entries and (problem := describe_dropped_entries(timeline.current, card)):
        raise UserError(f"{problem} To apply it anyway, pass --drop-dashboard-entries. Nothing was written.")
    diff = compare_cards(db, timeline.current, card)
    entry = activate_card(db, card, actor, request.reason)
    return finish_revisions(db, CardApplyResult(**dict(diff), revision=describe_revision(entry) if entry else None))


def reprice_events(db: Database, request: ConfirmRepriceRequest, actor: str) -> Job[RepriceResult]:
    entry, card = resolve_repricing(db, load_timeline(db), request)
    if (entry.revision, card.id) != (request.revision, request.previewed_card):
        raise UserError(_STALE_PREVIEW_MESSAGE)
    entry = confirm_repricing(db, entry, card, actor, request.reason, request.previewed_change_usd)
    return finish_revisions(db, RepriceResult(revision=describe_revision(entry)))


def resume_repricing(db: Database) -> Job[RepriceResumeResult]:
    return finish_revisions(db, RepriceResumeResult(resumed=list(load_pending_revisions(db, load_timeline(db)))))


def finish_revisions[T](db: Database, result: T) -> Job[T]:
    yield from apply_pending_revisions(db)
    return result


def activate_card(db: Database, card: Card, actor: str, reason: str) -> TimelineEntry | None:
    """Price new calls by `card`, or return None if it is current. The caller must run `apply_pending_revisions`."""
    timeline = load_timeline(db)
    while timeline.current.id != card.id:
        if entry := append_card(db, timeline, card, actor, reason):
            return entry
        timeline = load_timeline(db, timeline)
    return None


def append_card(db: Database, timeline: Timeline, card: Card, actor: str, reason: str) -> TimelineEntry | None:
    """Append the revision that makes `card` current. Return None if another writer appended to `timeline` first."""
    store_card(db, card)
    now = query_server_time(db)
    entry = TimelineEntry(timeline.revision + 1, "apply", card.id, now, actor=actor, reason=reason, recorded_at=now)
    return entry if append_entry(db, entry) else None


def resolve_repricing(db: Database, timeline: Timeline, request: RepriceRequest) -> tuple[TimelineEntry, Card]:
    if not (request.start or request.only_unpriced):
        raise UserError("`from` is required unless `only_unpriced` is true.")
    card, period = request.resolve_card(timeline), Period.parse(request.start, request.end)
    return propose_repricing(db, timeline, card, period, only_unpriced=request.only_unpriced), card


def require_no_pending_revision(db: Database, timeline: Timeline) -> None:
    if pending := load_pending_revisions(db, timeline):
        raise UserError(f"Revision {min(pending)} is still being written. Finish it: tokenbook rates reprice --resume")


def propose_repricing(
    db: Database, timeline: Timeline, card: Card, period: Period, *, only_unpriced: bool
) -> TimelineEntry:
    """Build the entry that a re-pricing would append. `period` is clamped to the retention cutoff and to now."""
    require_no_pending_revision(db, timeline)
    cutoff, now = retention.load_retention_cutoff(db), query_server_time(db)
    if EARLIEST_TS < period.start < cutoff:
        raise UserError(f"Events before {cutoff:%F %R} UTC are past the retention limit, and cannot be re-priced.")
    start, end = max(period.start, cutoff), min(period.end, now)
    if start >= end:
        raise UserError("The period contains no past calls. To change the price of future calls, use `rates apply`.")
    kind: RevisionKind = "fill" if only_unpriced else "reprice"
    return TimelineEntry(timeline.revision + 1, kind, card.id, start, end, recorded_at=now)


def confirm_repricing(
    db: Database, proposed: TimelineEntry, card: Card, actor: str, reason: str, change_usd: Decimal | None
) -> TimelineEntry:
    """Append `proposed`, unless its revision is taken. The caller must then run `apply_pending_revisions`."""
    entry = replace(proposed, actor=actor, reason=reason, previewed_change_usd=change_usd)
    store_card(db, card)
    if not append_entry(db, entry):
        raise UserError(_STALE_PREVIEW_MESSAGE)
    return entry
