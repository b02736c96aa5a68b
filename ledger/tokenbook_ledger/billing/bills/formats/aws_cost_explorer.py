"""The CSV download of AWS Cost Explorer, which has a row for each day and a column for each service."""

from collections.abc import Iterator
from unicodedata import normalize

import polars as pl

from tokenbook_ledger.billing.bills.files.aggregation import ColumnSpec, Row
from tokenbook_ledger.billing.bills.files.column_names import split_units
from tokenbook_ledger.billing.bills.files.table import Table
from tokenbook_ledger.billing.bills.formats import aws
from tokenbook_ledger.billing.bills.formats.layout import Layout
from tokenbook_ledger.billing.bills.lines import BillLine
from tokenbook_ledger.errors import UserError

_REPORT_LAYOUT = aws.LAYOUTS[0]
_EMPTY_REPORT_ROW = frozendict(_REPORT_LAYOUT.columns.default_row)
# The date column is named after the dimension by which the report is grouped.
_COLUMNS = ColumnSpec(
    "time cost",
    "Service Usage_type Linked_account Region API_operation Charge_type Instance_type Legal_entity Billing_entity",
    labels={"service": "service_name", "currency": "currency"},
    amounts={"cost": "Total_costs"},
    footer_pattern="total",
)


def _build_service_table(table: Table) -> Table:
    """Return a table with a row for each day and service. A day's total becomes 0, so that an idle day is covered."""
    indexes = _COLUMNS.find_indexes(table.header) or {}
    date_name, total_name = table.header[indexes["time"]], table.header[indexes["cost"]]
    if table.keys[indexes["time"]] != "service":
        raise UserError(f"The report is grouped by {date_name[:40]!r}. In Cost Explorer, set Dimension to Service.")
    has_units = bool(split_units(total_name)[1])
    services = {
        str(index): _split_service_column(name)
        for index, name in enumerate(normalize("NFKC", name).strip() for name in table.header)
        if index not in indexes.values() and name and (name.endswith(")") or not has_units)
    }
    if not services:
        raise UserError("The report has only totals. In Cost Explorer, set Dimension to Service.")
    services["total"] = "", _split_service_column(normalize("NFKC", total_name))[1]
    path = table.path.with_suffix(".unpivoted")
    columns = {"date": indexes["time"], "total": indexes["cost"]} | {key: int(key) for key in services if key.isdigit()}
    with path.open("wb") as output:
        for batch in table.iter_batches(columns):
            batch = batch.with_columns(total=pl.when(pl.col("total") != "").then(pl.lit("0")).otherwise(pl.lit("")))
            cells = batch.unpivot(index="date").filter(pl.col("value") != "", pl.col("date") != date_name.strip())
            labels = (
                pl.col("variable").replace({key: pair[index] for key, pair in services.items()}).alias(str(index))
                for index in (0, 1)
            )
            cells.select("date", "value", *labels).write_csv(
                output, include_header=False, separator=table.delimiter or ","
            )
        output.write(b"\n")
    header = [date_name, "Total costs", "service_name", "currency"]
    return Table(path, header, table.delimiter or ",", preamble=table.preamble, sheet_name=table.sheet_name)


def _split_service_column(name: str) -> tuple[str, str]:
    """Return the service and the currency of a name such as `S3($)`. Cost Explorer's `$` is the US dollar."""
    service, separator, unit = name.strip().removesuffix(")").rpartition("(")
    if not separator or "edition" in unit.lower():
        return name.strip(), ""
    return service.strip(), "USD" if unit == "$" else unit


def _parse_row(row: Row) -> Iterator[BillLine]:
    report_row = _EMPTY_REPORT_ROW | {name: row[name] for name in ("timestamp", "row_count", "cost")}
    yield from _REPORT_LAYOUT.parse_row(report_row | {"product": row["service"], "charge_type": "Usage"})


LAYOUTS = (
    Layout(
        "AWS Cost Explorer",
        _COLUMNS,
        _parse_row,
        "aws",
        reshape_table=_build_service_table,
        may_be_monthly=True,
        daily_rows_hint="In Cost Explorer, set Granularity to Daily.",
        note="Cost Explorer includes credits and refunds in each service's cost, unless its filters exclude them.",
    ),
)
