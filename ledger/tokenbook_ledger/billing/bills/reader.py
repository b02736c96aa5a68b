"""Parses one file into a bill."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property

import polars as pl

from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.files.unpacking import AmbiguousSheetError, open_table
from tokenbook_ledger.billing.bills.formats.layout import Layout
from tokenbook_ledger.billing.bills.formats.registry import DAILY_ROWS_HINT, describe_unknown_format, detect_layout
from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ALL_ACCOUNTS, COST_FEED, NO_ACCOUNT, BillLine
from tokenbook_ledger.billing.bills.omissions import FileTotals
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.billing.bills.rows import parse_rows
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DAY, DateBounds, DateRange
from tokenbook_ledger.providers import normalize_account, normalize_provider_name

_FILE_NAME_DATE_PATTERN = re.compile(r"(?<!\d)(20\d\d)[-_](\d\d)[-_](\d\d)(?!\d)")


@dataclass(frozen=True)
class Bill:
    name: str
    layout: Layout
    lines: list[BillLine]
    days: DateRange | None
    """The range in the file's name, or from its first row to its last. None if it has neither."""
    account: str = ALL_ACCOUNTS
    row_count: int = 0
    file_total_usd: Decimal | None = None
    """The sum of all rows, including those of other services."""
    has_request_ids: bool = False
    """Whether each row has an id. If so, rows that an earlier file had are already removed."""
    is_json: bool = False
    hours: tuple[datetime, datetime] | None = None
    """The first and last hour, inclusive, if the file may cover only part of its first and last day."""
    providers: frozenset[str] = frozenset()
    """The providers of all rows, including those of other services."""
    omitted_usd_by_service: frozendict[str, Decimal] = frozendict()
    """With the cost of `lines`, these amounts sum to `file_total_usd`."""
    notes: tuple[str, ...] = ()
    """The conversions and assumptions of the reader. Each begins with the file's name."""

    @cached_property
    def last_usage_day(self) -> date:
        return max(line.day for line in self.lines)


def read_bill(upload: Upload, options: ReadOptions, id_hashes: list[pl.Series] | None = None) -> Bill:
    """Raise `UserError` unless `upload` is a bill whose amounts are in US dollars, or can be converted to them."""
    try:
        return _parse_bill(upload, options, id_hashes)
    except AmbiguousSheetError as error:
        raise UserError(f"{error} Or select one with --sheet.") from None


def _parse_bill(upload: Upload, options: ReadOptions, id_hashes: list[pl.Series] | None) -> Bill:
    date_filter, file_name_days = options.date_filter, _parse_file_name_dates(upload.name)
    with open_table(upload, lambda header: detect_layout(header, upload.name), options.sheet) as table:
        if not (layout := detect_layout(table.header, upload.name)):
            raise UserError(describe_unknown_format(table.header))
        rows = parse_rows(layout.reshape_table(table), layout, options, file_name_days or date_filter, id_hashes)
        row_days = sorted({timestamp.date() for timestamp in rows.timestamps})
        if not rows.row_count and not file_name_days and not (date_filter.start and date_filter.end):
            raise UserError("The file has no rows. If that is correct, pass its period as --from and --to.")
        if layout.may_be_monthly:
            _reject_monthly_rows(row_days, date_filter, layout)
        days = DateRange.from_days(row_days) if row_days else None
        lines = _assign_accounts(rows.lines, options.account, rows.totals)
    is_hourly = any(timestamp.hour for timestamp in rows.timestamps)
    hours = (min(rows.timestamps), max(rows.timestamps)) if layout.allows_partial_days and is_hourly else None
    if file_name_days and all(day in file_name_days for day in row_days):
        days, hours = file_name_days, None
    sheet_notes = [f"Only the worksheet {table.sheet_name!r} was read."] if table.sheet_name else []
    return Bill(
        upload.name,
        layout,
        lines,
        days,
        options.account,
        rows.row_count,
        file_total_usd=rows.totals.total_usd if layout.feed == COST_FEED else None,
        omitted_usd_by_service=rows.totals.omitted_usd_by_service,
        has_request_ids="identity" in (layout.columns.find_indexes(table.header) or ()),
        is_json=table.is_json,
        hours=hours,
        providers=frozenset(map(normalize_provider_name, rows.providers)),
        notes=tuple(f"{upload.name}: {note}" for note in (*sheet_notes, *rows.notes)),
    )


def _reject_monthly_rows(row_days: Sequence[date], date_filter: DateBounds, layout: Layout) -> None:
    """Each row of a monthly report is dated the first of its month, except that the report may start on any day."""
    if not row_days or any(day.day > 1 for day in row_days[1:]):
        return
    days = DateRange.from_days(row_days)
    message = f"The file has only one row for each month. {DAILY_ROWS_HINT} {layout.daily_rows_hint}"
    if list(days) != list(row_days):
        raise UserError(message)
    if (date_filter.start, date_filter.end) != (days.start, days.end):
        raise UserError(f"{message} If its rows are daily, add --from {days.start} --to {days.end}.")


def _assign_accounts(lines: list[BillLine], account: str, totals: FileTotals) -> list[BillLine]:
    """Label `lines` with `account`. If the file has its own account column, select that account's lines."""
    labeled = {line.provider for line in lines if line.account}
    lines = [line._replace(account=line.account or NO_ACCOUNT) if line.provider in labeled else line for line in lines]
    if not account:
        return lines
    selected_accounts = ALL_ACCOUNTS, normalize_account(account)
    lines_by_selection = group_by_key(lines, lambda line: normalize_account(line.account) in selected_accounts)
    selected_lines = [line._replace(account=account) for line in lines_by_selection[True]]
    if lines and not selected_lines:
        account_names = ", ".join(sorted({line.account for line in lines})[:20])
        raise UserError(f"No row has the account {account}. The sheet has: {account_names}.")
    totals.add_other_accounts(lines_by_selection[False])
    return selected_lines


def _parse_file_name_dates(name: str) -> DateRange | None:
    """Parse the dates in a name such as `cost_2026-08-01_2026-08-31.csv`, whose last day is inclusive."""
    with suppress(ValueError, UserError):
        first, last = (date(*map(int, parts)) for parts in _FILE_NAME_DATE_PATTERN.findall(name))
        return DateRange(first, last + DAY) if first <= last else None
    return None
