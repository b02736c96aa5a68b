"""Detects bills that are for another account or period, are filtered, or have monthly totals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal

from tokenbook_ledger.billing.bills.formats.registry import DAILY_ROWS_HINT
from tokenbook_ledger.billing.bills.grouping import group_by_key, sum_by_key
from tokenbook_ledger.billing.bills.lines import (
    ALL_ACCOUNTS,
    COST_FEED,
    ZERO,
    is_month_boundary,
)
from tokenbook_ledger.billing.bills.merging import MergedBills
from tokenbook_ledger.billing.bills.reader import Bill
from tokenbook_ledger.billing.bills.store import BillData
from tokenbook_ledger.billing.reconciliation.comparison import Comparison, compare_bill
from tokenbook_ledger.billing.reconciliation.metered import MeteredGroup, query_metered_groups
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.periods import DAY, DateFilter, DateRange
from tokenbook_ledger.providers import normalize_account
from tokenbook_ledger.storage.database import Database

_MIN_METERED_DAYS = 5


def reject_month_totals(db: Database, merged: MergedBills, date_filter: DateFilter) -> None:
    """Reject a month's only billed day if its amount is much closer to the ledger's total for the month."""
    costs: dict[tuple[str, str], dict[date, Decimal]] = defaultdict(lambda: defaultdict(Decimal))
    for line in merged.lines:
        if line.feed == COST_FEED and line.kind == "usage":
            costs[line.provider, line.account][line.day] += line.cost_usd
    for (provider, account), by_day in costs.items():
        day, usd = min(by_day.items())
        has_one_day_per_month = len({(key.year, key.month) for key in by_day}) == len(by_day)
        is_requested_day = date_filter == DateFilter(day, day + DAY)
        if is_requested_day or not has_one_day_per_month or not all(map(is_month_boundary, by_day)):
            continue
        groups = query_metered_groups(db, {provider}, DateRange.parse_month(f"{day:%Y-%m}"), by_hour=False)
        groups = [row for row in groups if normalize_account(account) in (ALL_ACCOUNTS, normalize_account(row.account))]
        metered = sum_by_key((row.day, row.cost_usd) for row in groups)
        if len(metered) >= _MIN_METERED_DAYS and usd > sum(metered.values(), ZERO) * 3 / 4 > 3 * metered[day]:
            raise UserError(
                f"The {provider} bill for {day} looks like the total of {day:%Y-%m}. {DAILY_ROWS_HINT}"
                f" If it is only for that day, add --from {day} --to {day + DAY}."
            )


def generate_account_warnings(
    comparison: Comparison, bill_data: BillData, groups: Sequence[MeteredGroup], tolerance: Decimal
) -> Iterator[str]:
    """Warn if the bill may have been compared with the wrong accounts. `groups` has all of the provider's accounts."""
    provider, account = comparison.provider, comparison.account
    by_account = group_by_key(groups, lambda group: group.account)
    names = ", ".join(sorted(by_account))
    if account and by_account and account not in by_account:
        yield f"The ledger has no {provider} calls of the account {account} on these days. It has: {names}."
    elif not groups and bill_data.lines:
        yield f"The ledger has no {provider} calls on these days."
    elif not account and len(by_account) > 1:
        yield f"No --account was given, so the {provider} bill was compared with all these accounts: {names}."
        if comparison.is_within_tolerance(tolerance):
            return
        for name, account_groups in sorted(by_account.items()):
            if compare_bill(provider, name, bill_data, account_groups).is_within_tolerance(tolerance):
                yield f"The bill agrees with the account {name} alone. Run again with --account '{name}'."


def generate_file_warnings(bills: Sequence[Bill], date_filter: DateFilter) -> Iterator[str]:
    for bill in bills:
        yield from bill.notes
        if not bill.lines and not bill.layout.has_only_model_rows:
            yield f"{bill.name} has no LLM rows, so it was not stored."
        if excluded_count := len({line.day for line in bill.lines if line.day not in date_filter}):
            yield f"{bill.name} has {format_count(excluded_count, 'day')} outside the period: stored, but not compared."
        is_grouped = any(line.model or line.token_class for line in bill.lines)
        if bill.layout.provider == "openai" and bill.lines and not is_grouped:
            yield f"{bill.name} names no models, so day totals were compared. Group the export by line item or model."
