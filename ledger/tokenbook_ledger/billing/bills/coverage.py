"""Decides which days, hours and kinds of charge one file covers, and so supersedes. No I/O."""

from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from tokenbook_ledger.billing.bills.claims import ALL_HOURS
from tokenbook_ledger.billing.bills.formats import sheet
from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import FEE, USAGE, BillDayKey, BillLine
from tokenbook_ledger.billing.bills.reader import Bill
from tokenbook_ledger.periods import DAY, HOUR, DateRange, to_utc_midnight

_SHEET_FORMATS = frozenset(layout.name for layout in sheet.LAYOUTS)


class Coverage(NamedTuple):
    """The fields have the same meaning as in `Claim`."""

    hours: int
    is_hourly: bool
    source: str


def generate_coverage(bill: Bill) -> Iterator[tuple[BillDayKey, str, Coverage]]:
    """A file covers only the kinds of charge that it has rows of. A correction covers only its own day."""
    for key, kind in {(line.day_key, line.kind) for line in bill.lines if line.is_correction}:
        yield key, kind, Coverage(ALL_HOURS, False, bill.name)
    if not bill.days:
        return
    own_lines = [line for line in bill.lines if not line.is_correction]
    is_hourly = bool(bill.hours) or any(line.hour for line in own_lines)
    usage_days = _find_usage_days(bill, bill.days, own_lines)
    kinds_by_key = {(line.day_key[:3], line.kind) for line in own_lines if line.kind != USAGE}
    covered = {(BillDayKey(*prefix, day), kind) for prefix, kind in kinds_by_key for day in bill.days}
    # An ungrouped export has its fees inside its usage, so a bill of usage supersedes fees too.
    covered |= {(key, kind) for key in build_usage_keys(bill, usage_days) for kind in (USAGE, FEE)}
    hours_by_day = {day: _build_hour_mask(bill, day) for day in bill.days}
    for key, kind in sorted(covered):
        yield key, kind, Coverage(hours_by_day[key.day], is_hourly, bill.name)


def build_usage_keys(bill: Bill, days: DateRange) -> set[BillDayKey]:
    """Return a key for each of `days`, and each account whose usage `bill` states.

    A provider's export with only fees states that there was no usage. A sheet with only fees does not.
    """
    kinds = {USAGE} if bill.layout.name in _SHEET_FORMATS else {USAGE, FEE}
    prefixes = {(line.provider, line.account, line.feed) for line in bill.lines if line.kind in kinds}
    if not bill.lines and bill.layout.has_only_model_rows and bill.layout.is_comparable:
        prefixes = {(bill.layout.provider, bill.account, bill.layout.feed)}
    return {BillDayKey(*prefix, day) for day in days for prefix in prefixes}


def _find_usage_days(bill: Bill, days: DateRange, lines: list[BillLine]) -> DateRange:
    """In a sheet, a row such as the tax on an invoice's date does not extend the days whose usage is covered."""
    lines_by_is_usage = group_by_key(lines, lambda line: line.kind == USAGE)
    if bill.layout.name not in _SHEET_FORMATS or not lines_by_is_usage[True]:
        return days
    usage_days, other_days = ({line.day for line in lines_by_is_usage[is_usage]} for is_usage in (True, False))
    return DateRange(
        min(usage_days) if days.start in other_days else days.start,
        max(usage_days) + DAY if days.end - DAY in other_days else days.end,
    )


def _build_hour_mask(bill: Bill, day: date) -> int:
    if not bill.hours:
        return ALL_HOURS
    (first, last), midnight = bill.hours, to_utc_midnight(day)
    return sum(1 << hour for hour in range(24) if first <= midnight + hour * HOUR <= last)
