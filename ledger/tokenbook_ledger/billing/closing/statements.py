"""Previews and closes a month, and loads a closed month's statement with its adjustments."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from tokenbook_ledger.billing.closing import allocation, inputs, store
from tokenbook_ledger.billing.closing.adjustments import build_snapshot, iter_adjustments
from tokenbook_ledger.billing.closing.checklist import build_checklist, require_acknowledgement
from tokenbook_ledger.billing.closing.invoices import build_invoices
from tokenbook_ledger.billing.closing.margin import add_margins
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.results import Adjustment, BaseStatement, CheckName, Statement
from tokenbook_ledger.billing.closing.store import Revenue, StatementDocument
from tokenbook_ledger.digests import compute_digest
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.serialization import serialize_json
from tokenbook_ledger.storage.database import Database


@dataclass(frozen=True)
class Confirmation:
    acknowledged: Collection[CheckName] = ()
    reason: str = ""
    digest: str | None = None
    """The `digest` of a preview. The close fails if the statement no longer has it."""


CHANGED_PREVIEW_MESSAGE = "The amounts or the checklist changed after the preview. Review a new preview, then close."
_UNFINISHED_NOTE = "A re-pricing or a retag is unfinished, so the amounts and causes of the adjustments will change."
_NO_CONFIRMATION = Confirmation()
_NO_REVENUE: Revenue = frozendict()


def preview_month(
    db: Database, month: DateRange, overrides: InvoiceOverrides, revenue: Revenue = _NO_REVENUE
) -> Statement:
    """Return the statement that `close_month` would return, with the checklist. Store nothing."""
    if not (document := store.load_document(db, month)):
        return _build_statement(_build_document(db, month, overrides, revenue), [], revenue)
    _require_same_close(document, overrides, None)
    return _build_closed_statement(db, month, document, revenue)


def close_month(
    db: Database,
    month: DateRange,
    actor: str,
    overrides: InvoiceOverrides,
    revenue: Revenue = _NO_REVENUE,
    confirmation: Confirmation = _NO_CONFIRMATION,
) -> Statement:
    """For a closed month, only replace the revenue, which is stored separately."""
    if not (document := store.load_document(db, month)):
        document = _store_draft(db, month, _build_document(db, month, overrides, revenue), actor, confirmation)
    _require_same_close(document, overrides, confirmation.digest)
    if revenue:
        store.save_revenue(db, month, revenue, actor)
    return _build_closed_statement(db, month, document, revenue)


def replace_revenue(db: Database, month: DateRange, revenue: Revenue, actor: str) -> None:
    """Raise `NotFound` if `month` is not closed."""
    _require_document(db, month)
    store.save_revenue(db, month, revenue, actor)


def load_statement(db: Database, month: DateRange) -> Statement:
    """Return the stored statement with the adjustments since. Raise `NotFound` if `month` is not closed."""
    return _build_closed_statement(db, month, _require_document(db, month), _NO_REVENUE)


def _require_document(db: Database, month: DateRange) -> StatementDocument:
    if not (document := store.load_document(db, month)):
        raise NotFound(f"{month.start:%Y-%m} is not closed.")
    return document


def _require_same_close(document: StatementDocument, overrides: InvoiceOverrides, digest: str | None) -> None:
    if overrides not in (InvoiceOverrides(), document.overrides) or digest not in (None, document.digest):
        closer = f"{document.closed_by} already closed {document.month}"
        raise UserError(f"{closer} with other amounts, and a statement is immutable.")


def _build_document(db: Database, month: DateRange, overrides: InvoiceOverrides, revenue: Revenue) -> StatementDocument:
    revisions = inputs.query_rate_revisions(db, month)
    state = inputs.query_ledger_state(db, month, revisions)
    costs = inputs.query_month_costs(db, month)
    invoices = build_invoices(costs, overrides)
    if state.missing_record_reasons:
        # The records that the ledger lacks may belong to any tenant.
        invoices = [replace(row, partial_tenants=frozenset(row.metered or [allocation.UNTAGGED])) for row in invoices]
    tenants = allocation.summarize_tenants(invoices)
    document = StatementDocument(
        month=f"{month.start:%Y-%m}",
        closed_at=None,
        closed_by=None,
        total=allocation.sum_amounts(tenants),
        tenants=tenants,
        invoices=[allocation.summarize_invoice(invoice) for invoice in invoices],
        notes=[],
        checklist=build_checklist(month, state, costs, invoices),
        overrides=overrides,
        snapshot=build_snapshot(costs, max((key for key, is_applied in revisions.items() if is_applied), default=0)),
    )
    return document.model_copy(update={"digest": _compute_statement_digest(document, revenue)})


def _compute_statement_digest(statement: BaseStatement, revenue: Revenue) -> str:
    """The summary of `ledger_lag` is left out, because it has a time that advances while the amounts are constant."""
    checks = [
        (check.name, check.summary if check.name != CheckName.LEDGER_LAG else "") for check in statement.checklist
    ]
    parts = [statement.month, statement.tenants, statement.invoices, checks, sorted(revenue.items())]
    return compute_digest(serialize_json(parts))


def _store_draft(
    db: Database, month: DateRange, draft: StatementDocument, actor: str, confirmation: Confirmation
) -> StatementDocument:
    """Return the month's stored document, which is not `draft` if a concurrent close was stored first."""
    if confirmation.digest not in (None, draft.digest):
        raise UserError(CHANGED_PREVIEW_MESSAGE)
    reason = confirmation.reason.strip()
    require_acknowledgement(draft.blockers, confirmation.acknowledged, reason)
    fields = {"closed_at": datetime.now(UTC).replace(microsecond=0), "closed_by": actor, "reason": reason}
    document = draft.model_copy(update=fields)
    store.save_document(db, month, document, actor)
    return store.load_document(db, month) or document


def _build_closed_statement(db: Database, month: DateRange, document: StatementDocument, revenue: Revenue) -> Statement:
    """An empty `revenue` stands for the stored revenue."""
    revisions = inputs.query_rate_revisions(db, month)
    state = inputs.query_ledger_state(db, month, revisions)
    current = build_snapshot(inputs.query_month_costs(db, month), max(revisions, default=0))
    invoiced_providers = {invoice.provider for invoice in document.invoices if invoice.basis == "invoice"}
    adjustments = list(iter_adjustments(document.snapshot, current, invoiced_providers))
    notes = [_UNFINISHED_NOTE] if adjustments and state.is_being_rewritten else []
    notes += [f"The adjustments may be incomplete: {reason}." for reason in state.missing_record_reasons]
    document = document.model_copy(update={"notes": [*document.notes, *notes]})
    return _build_statement(document, adjustments, revenue or store.load_revenue(db, month))


def _build_statement(document: StatementDocument, changes: list[Adjustment], revenue: Revenue) -> Statement:
    fields = {name: value for name, value in document if name in Statement.model_fields}
    statement = Statement(**fields, adjustments=changes)
    return add_margins(statement, revenue) if revenue else statement
