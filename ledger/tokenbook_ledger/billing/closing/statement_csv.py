"""Flattens a statement into the rows of its CSV file, for the CLI and the dashboard. No I/O."""

from typing import NamedTuple

from tokenbook_ledger.billing.closing.results import Statement, StatementAmounts
from tokenbook_ledger.errors import NotFound

_DETAIL_COLUMNS = ("line", "provider", "account", "cause", "ledger_adjustment_usd", "bill_adjustment_usd")


class CsvTable(NamedTuple):
    columns: list[str]
    rows: list[dict[str, object]]
    """An empty cell is None."""


def build_statement_table(statement: Statement, tenant: str | None = None) -> CsvTable:
    """There is no totals row, and each amount has one column, so the sum of a column is its total.

    With `tenant`, the table has only that tenant's rows. It omits revenue and margin, so that it can be sent to them.
    """
    amount_columns = statement.amount_columns if tenant is None else list(StatementAmounts.model_fields)
    records: list[dict[str, object]] = [dict(row) | {"line": "statement"} for row in statement.tenants]
    records += [
        dict(row) | {"line": f"{table.side} adjustment", "cause": row.reason, f"{table.side}_adjustment_usd": row.usd}
        for table in statement.adjustment_tables
        for row in table.rows
    ]
    if tenant is not None and not (records := [record for record in records if record["tenant"] == tenant]):
        raise NotFound(f"The statement of {statement.month} has no tenant {tenant!r}.")
    columns = ["tenant", *amount_columns, *_DETAIL_COLUMNS]
    constants = {"month": statement.month, "status": _describe_status(statement)}
    rows = [{name: record.get(name) for name in columns} | constants for record in records]
    return CsvTable([*columns, *constants], rows)


def _describe_status(statement: Statement) -> str:
    if not statement.closed_at:
        return "preview"
    names = " ".join(dict.fromkeys(check.name for check in statement.blockers))
    return f"closed with acknowledged blockers: {names}" if names else "closed"
