"""Merges the histories of the ledger's audited operations into one log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from tokenbook_console.dashboard.filters import (
    format_date_range,
    format_month,
    format_number,
    format_timestamp,
    format_usd,
)
from tokenbook_ledger.access.history import list_token_changes
from tokenbook_ledger.alerts import silence_store
from tokenbook_ledger.alerts.messages import format_subject
from tokenbook_ledger.billing.bills.history import list_bill_history
from tokenbook_ledger.billing.bills.results import BillChange
from tokenbook_ledger.billing.closing.store import list_closing_changes
from tokenbook_ledger.corrections.history import ERASED_VALUE, query_corrections
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.ingestion.dead_letter_queries import list_resolutions
from tokenbook_ledger.pricing.timeline import Timeline, TimelineEntry, load_timeline
from tokenbook_ledger.rates.history import list_revision_changes
from tokenbook_ledger.rates.repricing import load_pending_revisions
from tokenbook_ledger.storage.database import Database
from tokenbook_schemas.event import EARLIEST_TS

MAX_ENTRIES_PER_KIND = 50_000
_REVISION_ACTIONS = frozendict(
    first="First list prices", apply="Rates changed", reprice="Calls re-priced", fill="Unpriced calls priced"
)
_CLOSING_ACTIONS = frozendict(close="Month closed", revenue="Revenue uploaded")
_BILL_ACTIONS = frozendict({"import": "Bill imported", "remove": "Bill removed", "restore": "Bill restored"})


class ValueChange(NamedTuple):
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class AuditEntry:
    at: datetime
    actor: str
    action: str
    subject: str
    reason: str
    list_changes: Callable[[], Sequence[ValueChange]]
    """A function, because a comparison of two cards is too slow to run for the entries of other pages."""
    url: str | None = None
    summary: str = ""
    is_finished: bool = True


class AuditLog(NamedTuple):
    entries: list[AuditEntry]
    """Latest first."""
    truncated_kinds: list[str]
    """The kinds of which `entries` has only the latest `MAX_ENTRIES_PER_KIND`."""


def query_audit_log(db: Database, kind: str | None) -> AuditLog:
    """`kind` is a key of `SOURCES`, or None for all."""
    groups = {name: list(source(db, MAX_ENTRIES_PER_KIND)) for name, source in SOURCES.items() if kind in (None, name)}
    entries = sorted(chain.from_iterable(groups.values()), key=attrgetter("at"), reverse=True)
    return AuditLog(entries, [name for name, group in groups.items() if len(group) >= MAX_ENTRIES_PER_KIND])


def describe_coverage(entry: TimelineEntry) -> str:
    if entry.kind == "first":
        return "All calls"
    return _describe_period(entry.start, None if entry.kind == "apply" else entry.end)


def _describe_period(start: datetime, end: datetime | None) -> str:
    since = f"from {format_timestamp(start)}" if start > EARLIEST_TS else ""
    until = f"until {format_timestamp(end)}" if end else ""
    return " ".join(filter(None, ["Calls", since, until]))


def _list_value_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[ValueChange]:
    return [ValueChange(name, old.get(name), new.get(name)) for name in {**old, **new}]


def _iter_rate_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    timeline = load_timeline(db)
    pending = load_pending_revisions(db, timeline)
    for entry in timeline.entries[::-1][:limit]:
        change_usd = entry.previewed_change_usd
        yield AuditEntry(
            entry.recorded_at,
            entry.actor,
            _REVISION_ACTIONS[entry.kind],
            f"Revision {entry.revision}. {describe_coverage(entry)}",
            entry.reason,
            partial(_list_rate_changes, timeline, entry.revision),
            f"/rates/revisions/{entry.revision}",
            "" if change_usd is None else f"Recorded cost: {format_usd(change_usd, signed=True)}",
            entry.revision not in pending,
        )


def _list_rate_changes(timeline: Timeline, revision: int) -> list[ValueChange]:
    rows = list_revision_changes(timeline, revision)
    return [ValueChange(f"{row.section} {row.subject}".strip() + f": {row.key}", row.before, row.after) for row in rows]


def _iter_closing_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for change in list_closing_changes(db, limit):
        yield AuditEntry(
            change.at,
            change.actor,
            _CLOSING_ACTIONS[change.action],
            format_month(change.month),
            change.reason,
            partial(_list_value_changes, change.old, change.new),
            f"/months/{change.month}",
        )


def _iter_bill_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for operation in list_bill_history(db, limit):
        yield AuditEntry(
            operation.at,
            operation.actor,
            _BILL_ACTIONS[operation.action],
            f"{operation.file}, {format_date_range(operation.first_day, operation.last_day)}",
            operation.reason,
            partial(_list_bill_changes, operation.changes),
            f"/reconciliation/bills/{operation.bill}",
        )


def _list_bill_changes(changes: Sequence[BillChange]) -> list[ValueChange]:
    values = []
    for change in changes:
        name = " ".join(filter(None, [change.provider, change.account, change.month])) + f": {change.kind}"
        if change.kind == "tokens":
            values.append(ValueChange(name, format_number(change.before_tokens), format_number(change.after_tokens)))
        else:
            values.append(ValueChange(name, format_usd(change.before_usd), format_usd(change.after_usd)))
    return values


def _iter_correction_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for record in query_corrections(db, limit).rows:
        is_retag = record.kind == "retag"
        conditions = ", ".join(f"{name} {value or '(none)'}" for name, value in record.where.items())
        # A retag overwrites any value of a label that it does not select by.
        old = {name: record.where.get(name, "(any)") for name in record.set} if is_retag else {"user_id": "(an id)"}
        change = f". Recorded cost: {format_usd(record.change_usd, signed=True)}" if record.change_usd else ""
        yield AuditEntry(
            record.recorded_at,
            record.actor,
            "Calls retagged" if is_retag else "User erased",
            f"{_describe_period(record.start, record.end)}, with {conditions}",
            record.reason,
            partial(_list_value_changes, old, record.set if is_retag else {"user_id": ERASED_VALUE}),
            summary=f"{format_count(record.events, 'event')}{change}",
            is_finished=record.is_finished,
        )


def _iter_dead_letter_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for row in list_resolutions(db, limit):
        ids = ", ".join(row.first_ids) + (", …" if row.record_count > len(row.first_ids) else "")
        subject = f"{format_count(row.record_count, 'record')}: {ids}"
        changes = partial(_list_value_changes, {"state": "open"}, {"state": row.action})
        yield AuditEntry(row.at, row.actor, f"Dead letters {row.action}", subject, row.reason, changes)


def _iter_token_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for row in list_token_changes(db, limit):
        grant = {"scope": row.scope} | ({} if row.tenant is None else {"tenant": row.tenant})
        changes = partial(_list_value_changes, *(({}, grant) if row.action == "created" else (grant, {})))
        yield AuditEntry(row.at, row.actor, f"Token {row.action}", row.name, row.reason, changes)


def _iter_silence_entries(db: Database, limit: int) -> Iterator[AuditEntry]:
    for row in silence_store.list_records(db, limit):
        action = f"{row.kind.capitalize()} {'created' if row.action == 'create' else 'ended'}"
        changes = partial(_list_value_changes, {}, {"expires": format_timestamp(row.expires_at)})
        subject = format_subject(row.rule or "Every rule", row.labels)
        yield AuditEntry(row.at, row.actor, action, subject, row.reason, changes)


SOURCES = frozendict(
    rates=_iter_rate_entries,
    bills=_iter_bill_entries,
    months=_iter_closing_entries,
    corrections=_iter_correction_entries,
    dead_letters=_iter_dead_letter_entries,
    tokens=_iter_token_entries,
    silences=_iter_silence_entries,
)
