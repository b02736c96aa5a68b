"""Stores statements and revenue. A statement is stored once, as one JSON document, and never updated."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field

from tokenbook_ledger.billing.closing.adjustments import Snapshot
from tokenbook_ledger.billing.closing.overrides import InvoiceOverrides
from tokenbook_ledger.billing.closing.results import BaseStatement, ClosedMonth, ClosingChange
from tokenbook_ledger.formatting import format_amount
from tokenbook_ledger.periods import DateRange
from tokenbook_ledger.serialization import serialize_json
from tokenbook_ledger.storage.database import Database

type Revenue = Mapping[str, Decimal]
"""US dollars by tenant."""

_CLOSES_SQL = """
SELECT formatDateTime(m.month, '%Y-%m') AS month, toDateTime(at) AS closed_at, actor AS closed_by,
    toDecimal128(JSONExtractString(document, 'total', 'total_usd'), 2) AS total_usd,
    JSONExtractString(document, 'reason') AS reason,
    arrayDistinct(arrayMap(item -> JSONExtractString(item, 'name'), arrayFilter(
        item -> JSONExtractString(item, 'severity') = 'blocker', JSONExtractArrayRaw(document, 'checklist')
    ))) AS acknowledged
FROM closed_months AS m ORDER BY m.month DESC, at LIMIT 1 BY m.month"""
_REVENUES_SQL = """
SELECT formatDateTime(r.month, '%Y-%m') AS month, toDateTime(r.at) AS stored_at, actor,
    arraySum(item -> toDecimal128(item.2, 18), JSONExtractKeysAndValues(document, 'String')) AS usd
FROM month_revenues AS r ORDER BY r.at"""


class StatementDocument(BaseStatement):
    """The JSON in `closed_months.document`. Stored documents are never migrated, so the keys must not change."""

    overrides: Annotated[InvoiceOverrides, Field(alias="typed")]
    snapshot: Snapshot


def save_document(db: Database, month: DateRange, document: StatementDocument, actor: str) -> None:
    _insert_json(db, "closed_months", month, document, actor)


def load_document(db: Database, month: DateRange) -> StatementDocument | None:
    """Load the earliest row, so that concurrent closes return the same statement."""
    text = _load_json(db, "closed_months", month, "ASC")
    return StatementDocument.model_validate_json(text, extra="ignore") if text else None


def save_revenue(db: Database, month: DateRange, revenue: Revenue, actor: str) -> None:
    _insert_json(db, "month_revenues", month, dict(revenue), actor)


def load_revenue(db: Database, month: DateRange) -> Revenue:
    """Return the latest revenue by tenant. It is empty if none is stored."""
    text = _load_json(db, "month_revenues", month, "DESC")
    return {tenant: Decimal(amount) for tenant, amount in json.loads(text or "{}").items()}


def list_closed_months(db: Database) -> list[ClosedMonth]:
    """Return the closed months, latest first."""
    return [ClosedMonth.model_validate(row, extra="ignore") for row in db.query_rows(_CLOSES_SQL)]


def list_closing_changes(db: Database, limit: int) -> list[ClosingChange]:
    """Return the latest `limit` closes and revenue uploads, latest first."""
    changes = []
    for row in db.query_rows(_CLOSES_SQL):
        new = {"status": "closed", "total": format_amount(row["total_usd"])}
        new |= {"acknowledged": ", ".join(row["acknowledged"])} if row["acknowledged"] else {}
        fields = {"at": row["closed_at"], "actor": row["closed_by"], "month": row["month"], "reason": row["reason"]}
        changes.append(ClosingChange(**fields, action="close", old={"status": "open"}, new=new))
    previous_by_month: dict[str, dict[str, str]] = {}
    for row in db.query_rows(_REVENUES_SQL):
        old, new = previous_by_month.get(row["month"], {}), {"revenue": format_amount(row["usd"])}
        previous_by_month[row["month"]] = new
        fields = {"at": row["stored_at"], "actor": row["actor"], "month": row["month"], "reason": ""}
        changes.append(ClosingChange(**fields, action="revenue", old=old, new=new))
    return sorted(changes, key=lambda change: change.at)[::-1][:limit]


def _load_json(db: Database, table: str, month: DateRange, order: Literal["ASC", "DESC"]) -> str | None:
    sql = f"SELECT document FROM {table} WHERE month = {{month:Date}} ORDER BY at {order} LIMIT 1"
    rows = db.query_rows(sql, {"month": str(month.start)})
    return rows[0]["document"] if rows else None


def _insert_json(db: Database, table: str, month: DateRange, document: object, actor: str) -> None:
    db.insert_rows(table, [{"month": month.start, "document": serialize_json(document), "actor": actor}])
