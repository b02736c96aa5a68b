"""Merges the files of one import into one set of lines, without counting a day twice or losing one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache

from tokenbook_ledger.billing.bills.coverage import Coverage, build_usage_keys, generate_coverage
from tokenbook_ledger.billing.bills.grouping import group_by_key, sum_by_key
from tokenbook_ledger.billing.bills.lines import (
    ALL_ACCOUNTS,
    CLOUD_PROVIDERS,
    COST_FEED,
    FEE,
    USAGE,
    ZERO,
    BillDayKey,
    BillLine,
)
from tokenbook_ledger.billing.bills.reader import Bill
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DAY, DateFilter, DateRange
from tokenbook_ledger.providers import normalize_account
from tokenbook_schemas.event import EARLIEST_TS

# As in `report-00002.csv.gz` or `part_1_0001.csv`. Two leading zeros distinguish a part number from a date.
_PART_NUMBER_PATTERN = re.compile(r"(?:(?<=part)_\d+)?[-_]00\d{2,4}(?=(?:\.[a-z]+)+$)", re.IGNORECASE)

type _Candidate = tuple[Bill, list[BillLine]]
"""A file, and its lines for one `BillDayKey` and kind of charge."""


@dataclass
class MergedBills:
    lines: list[BillLine] = field(default_factory=list)
    coverage: dict[tuple[BillDayKey, str], Coverage] = field(default_factory=dict)
    """By day and kind of charge."""
    assumed_idle_days: set[BillDayKey] = field(default_factory=set)
    """Requested days that no file covers. They are compared as days without charges, and never stored."""
    non_model_days: set[BillDayKey] = field(default_factory=set)
    """The days of a cloud export without model rows. They are compared only if the ledger has calls on them."""
    omitted_usd_by_service: dict[str, Decimal] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def usage_days(self) -> set[BillDayKey]:
        return {key for key, kind in self.coverage if kind == USAGE}


def merge_bills(bills: Sequence[Bill], date_filter: DateFilter, *, accepts_empty: bool = False) -> MergedBills:
    """Sum files of different projects. If two files have the same project and day, use the more complete one.

    A file without rows covers no day, unless `accepts_empty` is True.
    """
    merged = MergedBills(omitted_usd_by_service=_sum_omissions(bills))
    bills = _join_multipart_exports(_normalize_bills(bills))
    candidates_by_key: dict[tuple[BillDayKey, str], list[_Candidate]] = defaultdict(list)
    for bill in bills:
        if bill.row_count or accepts_empty:
            for key, lines in _add_coverage(merged, bill).items():
                candidates_by_key[key].append((bill, lines))
        elif bill.layout.has_only_model_rows:
            merged.notes.append(f"{bill.name} has no rows, so it was not stored.")
    _reject_mixed_accounts(merged)
    shared_days = set()
    for (day_key, _), candidates in candidates_by_key.items():
        merged.lines += (selected_lines := _resolve_overlap(day_key, candidates))
        if len(selected_lines) < sum(len(lines) for _, lines in candidates):
            shared_days.add(day_key.day)
    if shared_days:
        merged.notes.append(f"The files overlap on {len(shared_days)} of their days. The most complete file is used.")
    for bill in bills:
        days = _resolve_requested_days(date_filter, bill.days)
        clouds = bill.providers.intersection(CLOUD_PROVIDERS) - {line.provider for line in bill.lines}
        merged.non_model_days |= {BillDayKey(name, bill.account, COST_FEED, day) for name in clouds for day in days}
        merged.assumed_idle_days |= build_usage_keys(bill, days)
    merged.non_model_days -= (usage_days := merged.usage_days)
    merged.assumed_idle_days -= usage_days
    return merged


def _normalize_bills(bills: Sequence[Bill]) -> list[Bill]:
    """Give each account its first spelling, and each correction a billing month: by default, its file's last."""
    spellings: dict[str, str] = {}

    @cache
    def get_spelling(account: str) -> str:
        return spellings.setdefault(normalize_account(account), account.strip(" "))

    def normalize_line(line: BillLine, bill: Bill) -> BillLine:
        if line.is_correction and not line.billing_month:
            line = line._replace(billing_month=(bill.days.end - DAY if bill.days else line.day).replace(day=1))
        return line if line.account == get_spelling(line.account) else line._replace(account=get_spelling(line.account))

    return [
        replace(bill, account=get_spelling(bill.account), lines=[normalize_line(line, bill) for line in bill.lines])
        for bill in bills
    ]


def _sum_omissions(bills: Sequence[Bill]) -> dict[str, Decimal]:
    """A file that is passed twice counts once."""
    distinct = {(bill.days, bill.file_total_usd, bill.omitted_usd_by_service): bill for bill in bills}.values()
    totals = sum_by_key(item for bill in distinct for item in bill.omitted_usd_by_service.items())
    return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))


def _add_coverage(merged: MergedBills, bill: Bill) -> dict[tuple[BillDayKey, str], list[BillLine]]:
    """Add the coverage of `bill` to `merged`. Return its lines by day and kind, with a day's fees in its usage."""
    usage_days = set()
    for key, kind, coverage in generate_coverage(bill):
        if kind == USAGE:
            usage_days.add(key)
        if earlier := merged.coverage.get((key, kind)):
            source = earlier.source if earlier.source == bill.name else f"{earlier.source}, {bill.name}"
            coverage = Coverage(earlier.hours | coverage.hours, earlier.is_hourly and coverage.is_hourly, source)
        merged.coverage[key, kind] = coverage
    return group_by_key(
        bill.lines, lambda line: (line.day_key, USAGE if line.kind == FEE and line.day_key in usage_days else line.kind)
    )


def _reject_mixed_accounts(merged: MergedBills) -> None:
    for (key, kind), coverage in merged.coverage.items():
        if key.account and (other := merged.coverage.get((key._replace(account=ALL_ACCOUNTS), kind))):
            raise UserError(
                f"{other.source} has the {key.provider} bill of all accounts for {key.day}, and {coverage.source} has"
                f" that of the account {key.account}, so the day would count twice. Import one of them."
            )


def _resolve_requested_days(date_filter: DateFilter, days: DateRange | None) -> DateRange:
    """Default the missing bounds of `date_filter` to those of `days`, and clamp it to days that can have events."""
    today = datetime.now(UTC).date()
    days = days or DateRange(today, today + DAY)
    start = max(date_filter.start or days.start, EARLIEST_TS.date())
    return DateRange(start, min(date_filter.end or days.end, max(days.end + 31 * DAY, today + DAY)))


def _join_multipart_exports(bills: Sequence[Bill]) -> list[Bill]:
    """Concatenate the numbered parts of a cloud export, and the per-request files, which are already deduplicated."""
    joined: list[Bill] = []
    parts: dict[tuple[str, str], list[Bill]] = defaultdict(list)
    for bill in bills:
        if bill.has_request_ids:
            parts[bill.layout.name, ""].append(bill)
        elif not bill.layout.has_only_model_rows and (stem := _PART_NUMBER_PATTERN.sub("", bill.name)) != bill.name:
            if all(other.lines != bill.lines for other in parts[bill.layout.name, stem]):
                parts[bill.layout.name, stem].append(bill)
        else:
            joined.append(bill)
    for group in parts.values():
        spans = [bill.days for bill in group if bill.days]
        days = DateRange(min(span.start for span in spans), max(span.end for span in spans)) if spans else None
        lines = [line for bill in group for line in bill.lines]
        hour_bounds = [hour for bill in group for hour in bill.hours or ()]
        is_partial = hour_bounds and all(bill.hours or not bill.days for bill in group)
        hours = (min(hour_bounds), max(hour_bounds)) if is_partial else None
        name = ", ".join(bill.name for bill in group)
        row_count = sum(bill.row_count for bill in group)
        joined.append(replace(group[0], name=name, lines=lines, days=days, hours=hours, row_count=row_count))
    return joined


def _resolve_overlap(day_key: BillDayKey, candidates: list[_Candidate]) -> list[BillLine]:
    if len(candidates) == 1:
        return candidates[0][1]
    # Projects and keys are comparable only if every file has them, and all files have the same format.
    is_same_format = len({(bill.layout.name, bill.is_json) for bill, _ in candidates}) == 1
    labels = [
        label
        for label in ("project", "key")
        if is_same_format and all(any(getattr(line, label) for line in lines) for _, lines in candidates if lines)
    ]
    if all(bill.hours for bill, _ in candidates):
        labels.append("hour")
    partitions: dict[tuple[str, ...], list[_Candidate]] = defaultdict(list)
    for bill, lines in candidates:
        lines_by_labels = group_by_key(lines, lambda line: tuple(getattr(line, label) for label in labels))
        for label_values, partition_lines in lines_by_labels.items():
            partitions[label_values].append((bill, partition_lines))
    return [line for partition in partitions.values() for line in _select_most_complete_lines(day_key, partition)]


def _select_most_complete_lines(day_key: BillDayKey, candidates: list[_Candidate]) -> list[BillLine]:
    """Raise `UserError` if the totals differ, unless the lower one may have been exported before the day ended."""
    tolerance = sum(line.rounding_usd for _, lines in candidates for line in lines) + Decimal("1e-9")
    totals = [_sum_magnitude(lines) for _, lines in candidates]
    highest_bill, _ = candidates[totals.index(max(totals))]
    complete = []
    for (bill, lines), total in zip(candidates, totals, strict=True):
        if max(totals) - total <= tolerance:
            complete.append(lines)
        elif day_key.day < bill.last_usage_day - DAY:
            raise UserError(
                f"{bill.name} and {highest_bill.name} have different {day_key.provider} bills for {day_key.day}."
                " If they are for two accounts, reconcile each with its own --account. Otherwise pass only the newer."
            )
    return max(
        complete, key=lambda lines: (len({(line.model, line.token_class) for line in lines}), _sum_magnitude(lines))
    )


def _sum_magnitude(lines: list[BillLine]) -> Decimal:
    """`lines` are of one kind. Credits are negative, and grow in magnitude until their day is final."""
    return abs(sum((line.amount for line in lines), ZERO))
