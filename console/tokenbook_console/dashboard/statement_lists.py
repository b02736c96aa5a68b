"""The lists of a month's statement."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from fastapi import Request

from tokenbook_console.dashboard.listing import ListPage, MemoryList
from tokenbook_ledger.billing.closing.results import (
    Adjustment,
    AdjustmentTable,
    InvoiceAmounts,
    Statement,
    StatementAmounts,
)

_INVOICES = MemoryList(
    "invoices",
    "invoice",
    sort_keys={name: name for name in ("provider", "account", "basis", *StatementAmounts.model_fields)},
    default_sort="provider",
    search_hint="provider or account",
    search_fields=["provider", "account"],
)


@dataclass(frozen=True)
class StatementPages:
    tenants: ListPage[Any]
    invoices: ListPage[InvoiceAmounts]
    adjustments: Sequence[tuple[AdjustmentTable, ListPage[Adjustment]]]

    @classmethod
    def from_request(cls, request: Request, statement: Statement) -> Self:
        return cls(
            _build_tenant_list(statement).paginate_rows(request, statement.tenants),
            _INVOICES.paginate_rows(request, statement.invoices),
            [
                (table, _build_adjustment_list(table).paginate_rows(request, table.rows))
                for table in statement.adjustment_tables
            ],
        )


def select_statement_rows(request: Request, statement: Statement) -> tuple[Statement, list[str]]:
    """Return `statement` with the tenants and adjustments of all pages in the screen's order, and the searches."""
    tenant_list = _build_tenant_list(statement)
    tables = [(_build_adjustment_list(table), table.rows) for table in statement.adjustment_tables]
    adjustments = [row for spec, rows in tables for row in spec.select_requested_rows(request, rows)]
    tenants = tenant_list.select_requested_rows(request, statement.tenants)
    searches = [spec.parse_state(request).search for spec in (tenant_list, *(spec for spec, _ in tables))]
    return statement.model_copy(update={"tenants": tenants, "adjustments": adjustments}), list(filter(None, searches))


def _build_tenant_list(statement: Statement) -> MemoryList:
    sort_keys = {name: name for name in ("tenant", *statement.amount_columns)}
    return MemoryList("tenants", "tenant", sort_keys, "-total_usd", "tenant", search_fields=["tenant"])


def _build_adjustment_list(table: AdjustmentTable) -> MemoryList:
    fields = ("tenant", "provider", "account", "reason") if table.side == "ledger" else ("provider", "reason")
    sort_keys = {name: name for name in (*fields, "usd")}
    hint = "tenant, provider or cause" if table.side == "ledger" else "provider or cause"
    return MemoryList(f"{table.side}-adjustments", "adjustment", sort_keys, "-usd", hint, search_fields=fields)
