"""The query parameters that every link and form of the bill pages keeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, Request

from tokenbook_console.api.billing import Account
from tokenbook_console.dashboard.forms import BackUrl, FormState
from tokenbook_console.dashboard.selection import build_link
from tokenbook_console.dashboard.selection_input import InputIssue, check_issues, parse_period_params
from tokenbook_ledger.billing.bills.results import StoredBill
from tokenbook_ledger.billing.reconciliation.report import DEFAULT_TOLERANCE_PERCENT
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.periods import DAY, DateFilter
from tokenbook_ledger.providers import normalize_account


@dataclass(frozen=True)
class BillScope:
    date_filter: DateFilter
    provider: str | None
    account: str | None
    tolerance: Decimal
    back: str | None
    period_issues: Sequence[InputIssue]
    tolerance_issues: Sequence[InputIssue]

    def build_url(self, path: str = "/reconciliation", **changes: object) -> str:
        tolerance = None if self.tolerance == DEFAULT_TOLERANCE_PERCENT else self.tolerance
        params = {"from": self.date_filter.start, "to": self.date_filter.end, "provider": self.provider}
        return build_link(path, params | {"account": self.account, "tolerance": tolerance, "back": self.back} | changes)

    def matches_bill(self, bill: StoredBill) -> bool:
        start, end = self.date_filter.start or bill.first_day, self.date_filter.end or bill.last_day + DAY
        has_account = self.account is None or normalize_account(self.account) == normalize_account(bill.account)
        return (
            start <= bill.last_day and bill.first_day < end and has_account and self.provider in (None, bill.provider)
        )


def _parse_scope(
    request: Request, provider: str | None = None, account: Account = None, back: BackUrl = None
) -> BillScope:
    date_filter, period_issues = _parse_date_filter(request)
    tolerance, tolerance_issues = _parse_tolerance(request.query_params.get("tolerance", ""))
    check_issues(request, [*period_issues, *tolerance_issues])
    return BillScope(
        date_filter, provider and provider.strip(), account, tolerance, back, period_issues, tolerance_issues
    )


def _parse_date_filter(request: Request) -> tuple[DateFilter, list[InputIssue]]:
    params, issues = parse_period_params(request.query_params)
    if since := params.pop("since", None):
        issues.append(InputIssue(f"since={since}", "Bills are compared by UTC day. Use `from` and `to`."))
    try:
        return DateFilter.parse(params.get("from"), params.get("to")), issues
    except UserError as error:
        return DateFilter(), [*issues, InputIssue(", ".join(map("=".join, params.items())), str(error))]


def _parse_tolerance(text: str) -> tuple[Decimal, list[InputIssue]]:
    form = FormState({"tolerance": text.strip().removesuffix("%")})
    percent = form.parse_decimal("tolerance")
    if percent is not None and percent <= 100:
        return percent, []
    message = form.errors.get("tolerance", "The tolerance is a percentage from 0 to 100.")
    return DEFAULT_TOLERANCE_PERCENT, [InputIssue(f"tolerance={text}", message)] if text else []


Scope = Annotated[BillScope, Depends(_parse_scope)]
