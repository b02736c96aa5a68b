"""Previews and records an erasure. Only these functions receive the user's id: the timeline keeps its hash."""

from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from typing import Any
from uuid import uuid4

from tokenbook_ledger.corrections import history
from tokenbook_ledger.corrections.completion import finish_correction
from tokenbook_ledger.corrections.erasure.documents import is_named_in_running_rules, redact_text
from tokenbook_ledger.corrections.erasure.records import list_erased_budgets, list_erased_dead_letters
from tokenbook_ledger.corrections.requests import ConfirmErasureRequest, ErasureRequest
from tokenbook_ledger.corrections.results import CorrectionResult, ErasureConfirmation, ErasurePreview
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.ingestion.corrections.timeline import Correction, CorrectionTimeline
from tokenbook_ledger.pricing.timeline import query_server_time
from tokenbook_ledger.rates.repricing import Job
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import EARLIEST_TS

_MAX_LISTED_NAMES = 10
_USAGE_SQL = """
SELECT tenant, if(original_labels = '', tenant, JSONExtractString(original_labels, 'tenant')) AS sent_tenant,
    count() AS event_count, ifNull(sum(billed_cost_usd), 0) AS cost_usd, max(ts) AS latest
FROM usage_raw FINAL WHERE user_id = {user_id:String} GROUP BY tenant, sent_tenant ORDER BY tenant
"""
_MENTIONS_SQL = """
SELECT DISTINCT id FROM dead_letter_records
WHERE position(payload, {quoted_id:String}) > 0 AND position(payload, '"tenant"') = 0 AND id NOT IN {ids:Array(String)}
"""

type _Usage = list[dict[str, Any]]
"""The rows of `_USAGE_SQL`."""


def preview_erasure(db: Database, request: ErasureRequest) -> ErasurePreview:
    timeline = history.load_appendable_timeline(db)
    erasure, usage = _propose_erasure(db, timeline, request)
    event_count, cost_usd = _sum_usage(usage, request.tenant)
    proposed = CorrectionTimeline([erasure], timeline.hash_key)
    notes = [*_iter_event_notes(usage, request.tenant), *_iter_record_notes(db, proposed, request.user_id)]
    confirm = ErasureConfirmation(revision=erasure.revision)
    return ErasurePreview(events=event_count, cost_usd=cost_usd, notes=notes, confirm=confirm)


def erase_user(db: Database, request: ConfirmErasureRequest, actor: str) -> Job[CorrectionResult]:
    """Record the erasure immediately. The job removes the identifiers as it is iterated."""
    timeline = history.load_appendable_timeline(db)
    erasure, usage = _propose_erasure(db, timeline, request)
    if erasure.revision != request.revision:
        raise UserError(history.STALE_PREVIEW_MESSAGE)
    reason = redact_text(request.reason, request.user_id)
    audit = history.AuditFields(uuid4().hex, actor, reason, *_sum_usage(usage, request.tenant))
    history.append_correction(db, timeline, erasure, audit)
    return finish_correction(db, erasure.revision)


def _propose_erasure(db: Database, timeline: CorrectionTimeline, request: ErasureRequest) -> tuple[Correction, _Usage]:
    if not request.user_id.strip():
        raise UserError("`user_id` is empty.")
    usage = db.query_rows(_USAGE_SQL, {"user_id": request.user_id})
    own_usage = [row for row in usage if row["tenant"] == request.tenant]
    # A sender's clock may be ahead of the server's.
    end = max([query_server_time(db), *(row["latest"] + timedelta.resolution for row in own_usage)])
    remaining_tenants = {row["tenant"] for row in usage} - {request.tenant}
    other_tenants = {row["sent_tenant"] for row in own_usage} - remaining_tenants - {request.tenant, ""}
    if not remaining_tenants:
        other_tenants.add("")
    conditions = {"tenant": request.tenant, "user_id": history.ERASED_VALUE}
    hashes = {"user_id": timeline.hash_identifier(request.user_id)}
    erasure = Correction(
        timeline.revision + 1, "erase", EARLIEST_TS, end, conditions, hashes, {}, sorted(other_tenants)
    )
    return erasure, usage


def _sum_usage(usage: _Usage, tenant: str) -> tuple[int, Decimal]:
    rows = [row for row in usage if row["tenant"] == tenant]
    return sum(row["event_count"] for row in rows), sum((row["cost_usd"] for row in rows), Decimal(0))


def _iter_event_notes(usage: _Usage, tenant: str) -> Iterator[str]:
    others = [row for row in usage if row["tenant"] != tenant]
    if len(others) == len(usage):
        yield "No stored call has this tenant and this user id. Both must match exactly, including their case."
    if others:
        tenants = _format_names([row["tenant"] for row in others])
        event_count = format_count(sum(row["event_count"] for row in others), "event")
        yield f"The id stays in {event_count} of other tenants: {tenants}."
    if moved_to := [row["tenant"] for row in others if row["sent_tenant"] == tenant]:
        yield f"A retag moved calls of this user to {_format_names(moved_to)}. Erase the user there too."


def _iter_record_notes(db: Database, proposed: CorrectionTimeline, user_id: str) -> Iterator[str]:
    if budgets := list_erased_budgets(db, proposed):
        yield f"These stored budgets name the user, and are removed with their history: {_format_names(budgets)}."
    if letter_ids := list_erased_dead_letters(db, proposed):
        yield (
            f"The user's dead letters lose their bytes, and cannot be replayed afterwards: {_format_names(letter_ids)}."
        )
    if mentions := db.query_rows(_MENTIONS_SQL, {"quoted_id": f'"{user_id}"', "ids": letter_ids}):
        letters = _format_names([row["id"] for row in mentions])
        yield f"These dead letters contain the id but name no tenant, and are not changed: {letters}."
    if is_named_in_running_rules(db, proposed):
        yield "The running rules name the user, and are not changed. Edit the rules file, and then erase again."


def _format_names(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    omitted_count = len(distinct) - _MAX_LISTED_NAMES
    listed = ", ".join(map(repr, distinct[:_MAX_LISTED_NAMES]))
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
