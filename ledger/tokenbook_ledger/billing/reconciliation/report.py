"""Builds the reconciliation of uploaded files or stored bills, for the API, the CLI and the dashboard."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl

from tokenbook_ledger.billing.bills import operations, store
from tokenbook_ledger.billing.bills.files.table import Upload
from tokenbook_ledger.billing.bills.lines import (
    ALL_ACCOUNTS,
    COST_FEED,
    ZERO,
    BillDayKey,
    is_provisional,
)
from tokenbook_ledger.billing.bills.merging import merge_bills
from tokenbook_ledger.billing.bills.operations import OperationRequest
from tokenbook_ledger.billing.bills.options import ReadOptions
from tokenbook_ledger.billing.bills.reader import Bill, read_bill
from tokenbook_ledger.billing.bills.store import BillData
from tokenbook_ledger.billing.reconciliation import bill_warnings, results
from tokenbook_ledger.billing.reconciliation.comparison import Comparison, compare_bill
from tokenbook_ledger.billing.reconciliation.metered import query_metered_groups
from tokenbook_ledger.billing.reconciliation.results import Cause, GapFinding, Reconciliation, ReconciliationTotals
from tokenbook_ledger.errors import NotFound, UserError
from tokenbook_ledger.formatting import format_amount, format_count
from tokenbook_ledger.periods import DAY, DateFilter, DateRange
from tokenbook_ledger.providers import normalize_account
from tokenbook_ledger.reporting.completeness import query_ingestion_gaps
from tokenbook_ledger.storage.database import Database

DEFAULT_TOLERANCE_PERCENT = Decimal(2)
_ALL_DATES = DateFilter()
_DEFAULT_OPTIONS = ReadOptions()


def reconcile_files(
    db: Database,
    uploads: Sequence[Upload],
    request: OperationRequest,
    options: ReadOptions = _DEFAULT_OPTIONS,
    tolerance: Decimal = DEFAULT_TOLERANCE_PERCENT,
) -> Reconciliation:
    """Import all rows of `uploads`, and compare those in the date filter. If any file is invalid, store nothing."""
    id_hashes: list[pl.Series] = []
    bills, date_filter = [read_bill(upload, options, id_hashes) for upload in uploads], options.date_filter
    merged = merge_bills(bills, date_filter)
    ranges = [bill.days for bill in bills if bill.days and bill.lines]
    if ranges and not any(day in date_filter for days in ranges for day in days):
        raise UserError(f"The files cover {', '.join(map(str, ranges))}, which is outside `from` and `to`.")
    bill_warnings.reject_month_totals(db, merged, date_filter)
    merged.notes[:0] = bill_warnings.generate_file_warnings(bills, date_filter)
    plan, now = operations.plan_import(db, merged), datetime.now(UTC)
    idle_days = merged.assumed_idle_days | _filter_days_with_usage(db, merged.non_model_days)
    imported = plan.build_bill_data()
    day_keys = {key: is_provisional(key, now) for key in idle_days} | dict(imported.provisional_by_key)
    report = _build_report(db, BillData(imported.lines, day_keys).filter_by(date_filter), tolerance)
    bill_import = operations.save_import(db, plan, request)
    notes = [*bill_import.notes]
    uncovered = {(key.provider, key.day) for key in idle_days} - {(key.provider, key.day) for key in merged.usage_days}
    if days := {row.day for row in report.rows if (row.provider, row.day) in uncovered}:
        notes.append(f"The files do not cover {format_count(len(days), 'day')} with metered usage, from {min(days)}.")
    files = list(map(_summarize_bill, bills))
    return report.model_copy(update={"files": files, "bill_import": bill_import, "notes": notes + report.notes})


def reconcile_stored(
    db: Database,
    date_filter: DateFilter = _ALL_DATES,
    account: str | None = None,
    tolerance: Decimal = DEFAULT_TOLERANCE_PERCENT,
    provider: str | None = None,
) -> Reconciliation:
    """Compare the days that stored bills cover. Raise `NotFound` if there are none."""
    bill_data = store.load_bill_data(db, date_filter).filter_by(date_filter, provider, account)
    if not bill_data.provisional_by_key:
        raise NotFound("No stored bill matches. Pass a file to `tokenbook reconcile`, or run `tokenbook bills pull`.")
    return _build_report(db, bill_data, tolerance)


def _filter_days_with_usage(db: Database, day_keys: set[BillDayKey]) -> set[BillDayKey]:
    if not day_keys:
        return set()
    days = DateRange.from_days({key.day for key in day_keys})
    groups = query_metered_groups(db, {key.provider for key in day_keys}, days, by_hour=False)
    days_with_usage = {(group.provider, group.day) for group in groups}
    return {key for key in day_keys if (key.provider, key.day) in days_with_usage}


def _build_report(db: Database, bill_data: BillData, tolerance: Decimal) -> Reconciliation:
    day_keys = bill_data.provisional_by_key
    days = DateRange.from_days({key.day for key in day_keys}) if day_keys else None
    ingestion_gaps = query_ingestion_gaps(db, days.to_period()) if days else None
    comparisons = list(_compare_accounts(db, bill_data, days, tolerance)) if days else []
    notes = [warning for comparison in comparisons for warning in comparison.warnings]
    provisional_days = sorted({key.day for key, provisional in day_keys.items() if provisional})
    if provisional_days:
        day_count = format_count(len(provisional_days), "day")
        notes.append(f"The bill may still increase for {day_count} from {provisional_days[0]}.")
    if lines := [line for line in bill_data.lines if line.charge == "usage" and line.day_key not in day_keys]:
        amount, first_day = format_amount(sum((line.cost_usd for line in lines), ZERO)), min(line.day for line in lines)
        notes.append(f"{amount} of fees and corrections, from {first_day}, are on days that are not compared here.")
    if ingestion_gaps:
        notes += [f"The ledger may be incomplete: {reason}." for reason in ingestion_gaps.reasons]

    in_usd = not day_keys or any(key.feed == COST_FEED for key in day_keys)
    has_gaps = bool(ingestion_gaps and ingestion_gaps.reasons)
    accounts = [
        _summarize_account(comparison, tolerance, in_usd).model_copy(
            update={"metered_is_partial": comparison.is_partial or has_gaps}
        )
        for comparison in comparisons
    ]
    rows = [row for comparison in comparisons for row in comparison.rows]
    totals = _compute_totals(rows, in_usd, all(account.within_tolerance for account in accounts))
    totals = totals.model_copy(update={"metered_is_partial": any(row.metered_is_partial for row in accounts)})
    if not in_usd:
        totals = totals.model_copy(update={"metered_usd": sum(comparison.metered_usd for comparison in comparisons)})
    return Reconciliation(
        **dict(totals),
        tolerance_percent=tolerance,
        disputed_usd=sum((comparison.disputed_usd for comparison in comparisons), ZERO) if in_usd else None,
        credits_usd=sum((line.cost_usd for line in bill_data.lines if line.charge == "credit"), ZERO),
        tax_usd=sum((line.cost_usd for line in bill_data.lines if line.charge == "tax"), ZERO),
        start=days.start if days else None,
        end=days.end if days else None,
        provisional_days=provisional_days,
        data_through=ingestion_gaps.data_through if ingestion_gaps else None,
        notes=notes,
        accounts=accounts,
        causes=_rank_findings([finding for comparison in comparisons for finding in comparison.findings]),
        rows=sorted(rows, key=lambda row: (row.provider, row.day)),
        files=[],
    )


def _compare_accounts(db: Database, bill_data: BillData, days: DateRange, tolerance: Decimal) -> Iterator[Comparison]:
    accounts = sorted({(key.provider, key.account) for key in bill_data.provisional_by_key})
    providers, by_hour = {provider for provider, _ in accounts}, any(line.hour for line in bill_data.lines)
    groups = query_metered_groups(db, providers, DateRange(days.start - DAY, days.end), by_hour=by_hour)
    for provider, account in accounts:
        bill = bill_data.filter_by(_ALL_DATES, provider, account)
        bill = replace(bill, lines=[line for line in bill.lines if line.day_key in bill.provisional_by_key])
        provider_groups = [
            replace(group, account=account) if normalize_account(group.account) == normalize_account(account) else group
            for group in groups
            if group.provider == provider
        ]
        account_groups = [group for group in provider_groups if account in (ALL_ACCOUNTS, group.account)]
        comparison = compare_bill(provider, account, bill, account_groups)
        covered_days = {key.day for key in bill.provisional_by_key}
        comparison.is_partial = any(
            group.day in covered_days and (group.unpriced or group.partly_unpriced or group.unreported_calls)
            for group in account_groups
        )
        covered_groups = [group for group in provider_groups if group.day in covered_days]
        comparison.warnings += bill_warnings.generate_account_warnings(comparison, bill, covered_groups, tolerance)
        yield comparison


def _summarize_account(comparison: Comparison, tolerance: Decimal, in_usd: bool) -> results.AccountReconciliation:
    """An account without rows uses the report's unit, `in_usd`."""
    in_usd = comparison.in_usd or (in_usd and not comparison.rows)
    totals = _compute_totals(comparison.rows, in_usd, comparison.is_within_tolerance(tolerance))
    return results.AccountReconciliation(provider=comparison.provider, account=comparison.account, **dict(totals))


def _compute_totals(rows: list[results.ReconciliationRow], in_usd: bool, is_within: bool) -> ReconciliationTotals:
    """Sum tokens only over the rows for which the bill has token counts."""
    invoiced_usd = sum((row.invoiced_usd or ZERO for row in rows), ZERO)
    metered_usd = sum((row.metered_usd or ZERO for row in rows), ZERO)
    token_rows = [row for row in rows if row.invoiced_tokens is not None]
    invoiced_tokens = sum(row.invoiced_tokens or 0 for row in token_rows)
    metered_tokens = sum(row.metered_tokens for row in token_rows)
    has_tokens = bool(token_rows) or not in_usd
    invoiced, metered = (invoiced_usd, metered_usd) if in_usd else (Decimal(invoiced_tokens), Decimal(metered_tokens))
    default_coverage = None if metered else 1.0
    return ReconciliationTotals(
        invoiced_usd=invoiced_usd if in_usd else None,
        metered_usd=metered_usd if in_usd else None,
        gap_usd=invoiced_usd - metered_usd if in_usd else None,
        coverage=round(float(metered / invoiced), 6) if invoiced else default_coverage,
        invoiced_tokens=invoiced_tokens if has_tokens else None,
        metered_tokens=metered_tokens if has_tokens else None,
        gap_tokens=invoiced_tokens - metered_tokens if has_tokens else None,
        within_tolerance=is_within,
    )


def _rank_findings(findings: Sequence[GapFinding]) -> list[GapFinding]:
    """Sort by descending absolute amount, with the rounding of all models merged into one finding."""
    ranked = [finding for finding in findings if finding.cause != Cause.ROUNDING]
    rounding = [finding for finding in findings if finding.cause == Cause.ROUNDING]
    if usd := sum(finding.usd or ZERO for finding in rounding):
        ranked.append(rounding[0].model_copy(update={"provider": "", "account": "", "model": "", "usd": usd}))
    return sorted(ranked, key=lambda finding: (-abs(finding.usd or ZERO), -abs(finding.tokens or 0)))


def _summarize_bill(bill: Bill) -> results.BillFileSummary:
    token_counts = [line.tokens for line in bill.lines if line.tokens is not None]
    usage_usd = sum((line.cost_usd for line in bill.lines if line.charge == "usage"), ZERO)
    return results.BillFileSummary(
        name=bill.name,
        format=bill.layout.name,
        row_count=bill.row_count,
        start=bill.days.start if bill.days else None,
        end=bill.days.end if bill.days else None,
        file_total_usd=bill.file_total_usd,
        invoiced_usd=usage_usd if bill.layout.feed == COST_FEED else None,
        credits_usd=sum((line.cost_usd for line in bill.lines if line.charge == "credit"), ZERO),
        tax_usd=sum((line.cost_usd for line in bill.lines if line.charge == "tax"), ZERO),
        omitted_usd_by_service=dict(bill.omitted_usd_by_service),
        tokens=sum(token_counts) if token_counts else None,
    )
