"""The CSV downloads of Google Cloud's Reports and Cost table pages. Their rows have the billing export's SKUs."""

from collections.abc import Iterable
from dataclasses import replace

from tokenbook_ledger.billing.bills.files.aggregation import Row
from tokenbook_ledger.billing.bills.formats import google
from tokenbook_ledger.billing.bills.lines import ZERO, BillLine

REPORTS_HINT = "On Google Cloud's Reports page, group by Date > SKU, and download the CSV."
_EXPORT_LAYOUT = google.LAYOUTS[0]
_CREDIT_COLUMNS = frozendict(
    savings_programs="Savings_programs Discounts", other_savings="Other_savings Promotions_and_others"
)
_COLUMNS = replace(
    _EXPORT_LAYOUT.columns, footer_pattern="^filtered total$", undated_charge_pattern=r"(?i)^(tax(es)?|rounding error)$"
)
_NOTE = "Google's console reports days in Pacific time, so some usage is on the day before its UTC day."


def _parse_report_row(row: Row) -> Iterable[BillLine]:
    """The subtotal is net of credits, which the billing export lists separately."""
    if row["cost"] is None:
        return ()
    credits = sum((row[name] or ZERO for name in _CREDIT_COLUMNS), ZERO)
    return _EXPORT_LAYOUT.parse_row({**row, "cost": row["cost"] - credits, "credits": credits})


REPORTS = replace(
    _EXPORT_LAYOUT,
    name="Google Cloud report",
    columns=replace(
        _COLUMNS,
        time="Date",
        amounts={**_COLUMNS.amounts, **_CREDIT_COLUMNS, "cost": "Unrounded_subtotal Subtotal", "credits": ""},
    ),
    parse_row=_parse_report_row,
    allows_partial_days=False,
    note=_NOTE,
)
COST_TABLE = replace(
    _EXPORT_LAYOUT,
    name="Google Cloud cost table",
    columns=replace(_COLUMNS, time="Usage_start_date", amounts={**_COLUMNS.amounts, "cost": "Unrounded_cost"}),
    allows_partial_days=False,
    has_inclusive_end=True,
    note=_NOTE,
    daily_rows_hint=REPORTS_HINT,
)
LAYOUTS = (REPORTS, COST_TABLE)
