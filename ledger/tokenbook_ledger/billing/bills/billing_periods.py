"""Detects corrections: rows for a period before that of the invoice that has them.

A format opts in with the labels `billing_period`, `invoice_month` or `charge_class`.
"""

import re
from datetime import date, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from tokenbook_ledger.billing.bills.files.aggregation import Row
from tokenbook_ledger.billing.bills.files.times import list_interpretations, parse_months
from tokenbook_ledger.billing.bills.lines import BillLine
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateFilter


def is_correction_row(row: Row) -> bool:
    if row.get("charge_class", "").lower() == "correction":
        return True
    start, timestamp = _find_period_start(row), row["timestamp"]
    if start is None or timestamp >= start:
        return False
    # A period can start after midnight UTC. A daily row of its first day is within it, and an hourly row may not be.
    return timestamp.date() < start.date() or timestamp.hour > 0 or bool(re.search(r"[T ]01:00", row.get("end", "")))


def mark_correction_lines(row: Row, lines: list[BillLine]) -> list[BillLine]:
    """Return `lines`, which were parsed from `row`, with `is_correction` and `billing_month` set if it is one."""
    if not lines or not is_correction_row(row):
        return lines
    start = _find_period_start(row)
    month = date(start.year, start.month, 1) if start else None
    return [line._replace(is_correction=True, billing_month=month) for line in lines]


def _find_period_start(row: Row) -> datetime | None:
    return _parse_invoice_month(row.get("invoice_month", "")) or _parse_period_start(row.get("billing_period", ""))


@lru_cache(maxsize=256)
def _parse_invoice_month(text: str) -> datetime | None:
    """Google writes `202612`, and its months start at midnight Pacific time."""
    if not re.search(r"\d", text):
        return None
    [month] = parse_months([re.sub(r"^(\d{4})(\d\d)(\.0+)?$", r"\1-\2", text)], DateFilter()).values()
    return datetime(month.year, month.month, 1, tzinfo=ZoneInfo("America/Los_Angeles"))


@lru_cache(maxsize=256)
def _parse_period_start(text: str) -> datetime | None:
    """For an ambiguous `01/12/2026`, use the first day of a month, or else the earlier date, which marks fewer rows."""
    if not re.search(r"\d", text):
        return None
    if not (starts := list_interpretations(text)):
        raise UserError(f"The billing period {text[:40]!r} is not a date. Write dates as 2027-01-31.")
    return min(starts, key=lambda start: (start.day != 1, start))
