"""Lists what blocks the close of a month and what only warns. No I/O."""

from collections.abc import Collection, Sequence

from tokenbook_ledger.billing.closing.allocation import Invoice
from tokenbook_ledger.billing.closing.bill_checks import iter_bill_checks
from tokenbook_ledger.billing.closing.inputs import LedgerState, MonthCosts
from tokenbook_ledger.billing.closing.ledger_checks import iter_call_checks, iter_state_checks
from tokenbook_ledger.billing.closing.links import build_page_link
from tokenbook_ledger.billing.closing.results import Check, CheckName
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DateRange


def build_checklist(
    month: DateRange, state: LedgerState, costs: MonthCosts, invoices: Sequence[Invoice]
) -> list[Check]:
    """Blockers come first."""
    checks = [
        *iter_state_checks(month, state),
        *iter_call_checks(month, costs.spend, invoices),
        *iter_bill_checks(month, costs, invoices),
    ]
    if not invoices:
        checks.append(
            Check(
                name=CheckName.NOTHING_TO_CLOSE,
                severity="blocker",
                summary=f"{month.start:%Y-%m} has no events and no bill, so there is nothing to close.",
                next_step="Choose another month, or import this month's bill.",
                link=build_page_link("/reconciliation", month),
            )
        )
    return sorted(checks, key=lambda check: check.severity != "blocker")


def require_acknowledgement(blockers: Sequence[Check], acknowledged: Collection[CheckName], reason: str) -> None:
    """Raise `UserError` unless `acknowledged` names every one of `blockers`, and `reason` says why."""
    for check in blockers:
        if not check.can_be_acknowledged:
            raise UserError(f"{check.summary} {check.next_step}")
    if remaining := [check for check in blockers if check.name not in acknowledged]:
        lines = [f"- {check.name}: {check.summary} {check.next_step}" for check in remaining]
        options = " ".join(dict.fromkeys(f"--acknowledge {check.name}" for check in blockers))
        advice = f"To close it regardless, pass {options} --reason TEXT. The statement records them."
        raise UserError("\n".join(["The month was not closed, because of these blockers:", *lines, advice]))
    if blockers and not reason:
        raise UserError("An acknowledgement needs a reason, which the statement records. Pass --reason TEXT.")
