"""Builds the paths of the dashboard pages that the checklist refers to."""

from urllib.parse import urlencode

from tokenbook_ledger.periods import DateRange


def build_month_path(month: DateRange) -> str:
    return f"/months/{month.start:%Y-%m}"


def build_period_params(month: DateRange) -> dict[str, str]:
    return {"from": f"{month.start:%Y-%m}", "to": f"{month.end:%Y-%m}"}


def build_report_link(path: str, month: DateRange, **params: str) -> str:
    return f"{path}?{urlencode(build_period_params(month) | params, safe='/')}"


def build_page_link(path: str, month: DateRange, **params: str) -> str:
    """For the pages of bills and rates, which accept `back` and link to it."""
    return build_report_link(path, month, **params, back=build_month_path(month))
