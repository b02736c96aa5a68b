"""Lists the bill formats, and detects a file's format from its columns."""

from collections.abc import Sequence

from tokenbook_ledger.billing.bills.files.column_names import normalize_column_name, split_units
from tokenbook_ledger.billing.bills.formats import (
    anthropic,
    aws,
    aws_cost_explorer,
    azure,
    azure_usage,
    focus,
    google,
    google_console,
    openai,
    openrouter,
    sheet,
)
from tokenbook_ledger.billing.bills.formats.layout import Layout

DAILY_ROWS_HINT = (
    "Bills are compared by day. Export daily or hourly rows, or pass a month's total to `tokenbook close --invoice`."
)
# The first layout that matches is used, so those with generic column names are last.
FORMAT_MODULES = (
    focus,
    aws,
    openai,
    anthropic,
    openrouter,
    azure,
    azure_usage,
    google_console,
    google,
    sheet,
    aws_cost_explorer,
)
LAYOUTS: tuple[Layout, ...] = tuple(layout for module in FORMAT_MODULES for layout in module.LAYOUTS)
_MONTH_COLUMNS = frozenset({"month", "billingmonth", "invoicemonth", "usagemonth"})


def detect_layout(header: Sequence[str], file_name: str) -> Layout | None:
    matches = (layout for layout in LAYOUTS if layout.columns.find_indexes(header))
    return next(matches, None) or openai.detect_empty_export_layout(set(map(normalize_column_name, header)), file_name)


def describe_unknown_format(header: Sequence[str]) -> str:
    keys = {split_units(name)[0] for name in header}
    if "unroundedsubtotal" in keys:
        return f"The report is not grouped by date and SKU. {google_console.REPORTS_HINT}"
    if keys & _MONTH_COLUMNS and any("cost" in key for key in keys):
        return f"The file has monthly rows. {DAILY_ROWS_HINT}"
    return (
        f"The columns match no bill format. Supported formats: {', '.join(layout.name for layout in LAYOUTS)}."
        " A plain sheet has the columns date, provider, model and cost."
    )
