"""Rounds a reconciliation for display, so that each printed table still sums to its printed total."""

from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.reconciliation.results import GapFinding, Reconciliation, ReconciliationTotals
from tokenbook_ledger.formatting import format_count

MAX_LISTED_CAUSES = 20
_CENT = Decimal("0.01")


def round_for_display(report: Reconciliation, *, merge_causes: bool = True) -> Reconciliation:
    """Round the totals, accounts and causes. `merge_causes` merges those after `MAX_LISTED_CAUSES` by their kind."""
    causes = _merge_small_causes(report.causes) if merge_causes else report.causes
    if report.invoiced_usd is None or report.metered_usd is None:
        return report.model_copy(update={"causes": causes})
    invoiced = [account.invoiced_usd or ZERO for account in report.accounts]
    metered = [account.metered_usd or ZERO for account in report.accounts]
    cause_amounts = [finding.usd or ZERO for finding in causes]
    totals = report.invoiced_usd, report.metered_usd, report.invoiced_usd - report.metered_usd
    unit = choose_unit([*totals, *invoiced, *metered, *cause_amounts])
    invoiced, metered = round_to_total(invoiced, unit), round_to_total(metered, unit)
    rounded = _replace_amounts(report, sum(invoiced, ZERO), sum(metered, ZERO))
    accounts = list(map(_replace_amounts, report.accounts, invoiced, metered, strict=True))
    causes = [
        finding if finding.usd is None else finding.model_copy(update={"usd": usd})
        for finding, usd in zip(causes, round_to_total(cause_amounts, unit, rounded.gap_usd), strict=True)
    ]
    return rounded.model_copy(update={"accounts": accounts, "causes": causes})


def choose_unit(amounts: Sequence[Decimal]) -> Decimal:
    """Return the smallest unit whose multiples `format_amount` prints exactly, up to the largest of `amounts`."""
    largest = max(map(abs, amounts), default=ZERO)
    return Decimal(1).scaleb(largest.adjusted() - 3) if 0 < largest < Decimal("0.99") else _CENT


def round_to_total(amounts: Sequence[Decimal], unit: Decimal, total: Decimal | None = None) -> list[Decimal]:
    """Round `amounts` to `unit` by largest remainder, so that they sum to `total`. A zero amount stays zero.

    `total` defaults to their rounded sum, and must be within one `unit` of their exact sum.
    """
    total = sum(amounts, ZERO).quantize(unit, ROUND_HALF_UP) if total is None else total
    rounded = [amount.quantize(unit, ROUND_HALF_UP) for amount in amounts]
    difference = total - sum(rounded, ZERO)
    indexes = [index for index, amount in enumerate(amounts) if amount]
    indexes.sort(key=lambda index: amounts[index] - rounded[index], reverse=difference > 0)
    for index in indexes[: int(abs(difference) / unit)]:
        rounded[index] += unit.copy_sign(difference)
    return rounded


def _replace_amounts[T: ReconciliationTotals](totals: T, invoiced: Decimal, metered: Decimal) -> T:
    if totals.invoiced_usd is None:
        return totals
    return totals.model_copy(update={"invoiced_usd": invoiced, "metered_usd": metered, "gap_usd": invoiced - metered})


def _merge_small_causes(findings: Sequence[GapFinding]) -> list[GapFinding]:
    groups = group_by_key(findings[MAX_LISTED_CAUSES:], lambda finding: (finding.cause, finding.usd is None))
    return [*findings[:MAX_LISTED_CAUSES], *map(_merge_findings, groups.values())]


def _merge_findings(findings: list[GapFinding]) -> GapFinding:
    """`findings` have the same cause and the same unit."""
    first = findings[0]
    if len(findings) == 1:
        return first
    return GapFinding(
        cause=first.cause,
        provider="",
        account="",
        model=format_count(len(findings), "more model"),
        usd=None if first.usd is None else sum((finding.usd or ZERO for finding in findings), ZERO),
        tokens=None if first.tokens is None else sum(finding.tokens or 0 for finding in findings),
        detail="The sum of the smaller amounts with this cause.",
        next_step="List each of them with `tokenbook reconcile --format json`.",
    )
